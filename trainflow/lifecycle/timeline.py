"""Drawing where a run's time went: a row for each attempt, or for a long run, the shares over time."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from trainflow.runs.goodput import Goodput, Use

_COLOURS = {
    Use.QUEUED: "#c7ccd4",
    Use.STARTING: "#f0c05a",
    Use.PRODUCTIVE: "#2f9e73",
    Use.SAVING: "#3b7dd8",
    Use.SLOW: "#f08a3c",
    Use.UNSAVED: "#a5dcc6",
    Use.LOST: "#d9534f",
    Use.ROLLED_BACK: "#8c2f39",
    Use.HUNG: "#7a4fa3",
    Use.ENDING: "#c9a8d8",
    Use.NO_JOB: "#5c6470",
}
_MOST_ROWS, _MOST_STRETCHES = 60, 5000
"""With more, most would be less than a pixel."""
_COLUMNS = 150


def timeline_height(goodput: Goodput) -> float:
    """In inches."""
    return min(max(1.6 + 0.28 * len(goodput.attempts), 2.6), 7) if _fits_in_rows(goodput) else 4


def draw_timeline(axes: Axes, goodput: Goodput, name: str) -> None:
    zero, wall = goodput.stretches[0].start if goodput.stretches else 0, goodput.wall
    unit, size = next(
        (unit for unit in (("days", 86400), ("hours", 3600), ("minutes", 60)) if wall > 3 * unit[1]), ("seconds", 1)
    )
    keys: list[Artist] = [Patch(color=colour, label=use) for use, colour in _COLOURS.items() if goodput.seconds(use)]
    if _fits_in_rows(goodput):
        _draw_rows(axes, goodput, zero, size)
        keys.append(_mark_saves(axes, goodput, zero, size))
    else:
        _draw_shares(axes, goodput, zero, size)
    axes.set_xlim(left=0)
    axes.set_xlabel(f"{unit} since the first submission")
    axes.set_title(f"{name}: {goodput.seconds(Use.PRODUCTIVE) / (wall or 1):.0%} productive", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def _fits_in_rows(goodput: Goodput) -> bool:
    return len(goodput.attempts) <= _MOST_ROWS and len(goodput.stretches) <= _MOST_STRETCHES


def _draw_rows(axes: Axes, goodput: Goodput, zero: float, size: float) -> None:
    row, bars = 1, []
    for stretch in goodput.stretches:
        row = stretch.attempt or row
        left, right = (stretch.start - zero) / size, (stretch.end - zero) / size
        bars.append([(left, row - 0.35), (right, row - 0.35), (right, row + 0.35), (left, row + 0.35)])
    # As one collection, since matplotlib takes a millisecond for each bar of its own.
    colours = [_COLOURS[stretch.use] for stretch in goodput.stretches]
    axes.add_collection(PolyCollection(bars, facecolors=colours, linewidths=0))
    axes.autoscale_view()
    shown = goodput.attempts[:: max(1, len(goodput.attempts) // 20)]
    axes.set_yticks([one.number for one in shown], [f"{one.number}: {one.outcome or 'running'}" for one in shown])
    axes.invert_yaxis()


def _mark_saves(axes: Axes, goodput: Goodput, zero: float, size: float) -> Artist:
    saves = [(when, attempt.number) for attempt in goodput.attempts for when in goodput.save_times(attempt)]
    places, rows = [(when - zero) / size for when, _ in saves], [number - 0.35 for _, number in saves]
    return axes.plot(places, rows, "kv", markersize=3, label="checkpoint")[0]


def _draw_shares(axes: Axes, goodput: Goodput, zero: float, size: float) -> None:
    ends = np.array([0, *(stretch.end - zero for stretch in goodput.stretches)])
    edges, below = np.linspace(0, ends[-1] or 1, _COLUMNS + 1), np.zeros(_COLUMNS)
    for use in sorted(filter(goodput.seconds, Use), key=lambda use: use is not Use.PRODUCTIVE):
        is_of_use = np.array([stretch.use is use for stretch in goodput.stretches])
        so_far = np.concatenate([[0], np.cumsum(np.diff(ends) * is_of_use)])
        above = below + np.diff(np.interp(edges, ends, so_far)) / np.diff(edges)
        axes.stairs(above, edges / size, baseline=below, fill=True, color=_COLOURS[use], linewidth=0)
        below = above
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("share of the time")
