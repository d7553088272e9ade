"""A run's goodput as a table, a few lines, and a picture."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trainflow.evaluations.plot import draw_metric, plotted_metrics, png
from trainflow.evaluations.scores import Score
from trainflow.lifecycle.tables import Table, span
from trainflow.records import write_atomically, write_record
from trainflow.runs.goodput import Goodput, Use
from trainflow.runs.run import Run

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
_ONLY_IF_ANY = {Use.UNSAVED, Use.ROLLED_BACK, Use.NO_JOB}
_MOST_MARKED_SAVES = 500
"""More would make a black line."""


def goodput_table(goodput: Goodput) -> Table:
    """A row for each use of the time."""
    return parts_table(goodput.to_json())


def parts_table(report: Mapping[str, Any]) -> Table:
    """As `goodput_table`, from the JSON."""
    return [
        {
            "time spent": use,
            "time": span(part["seconds"]),
            "share": f"{part['seconds'] / (report['wall_seconds'] or 1):.1%}",
            "steps": str(part.get("steps") or ""),
            "GPU-hours": f"{part['gpu_hours']:.2f}" if report["gpu_hours"] else "",
            "how it is known": part["method"],
        }
        for use, part in report["parts"].items()
        if part["seconds"] or use not in _ONLY_IF_ANY
    ]


def findings(goodput: Goodput) -> list[str]:
    """The totals, the largest losses, and the checkpoint interval that they suggest."""
    wall, gpu_hours = goodput.wall or 1, goodput.gpu_hours(*Use)
    lines = [
        f"Wall time: {span(goodput.wall)}. Attempts: {len(goodput.attempts)}. GPU-hours: {gpu_hours:.2f}.",
        f"Productive: {goodput.seconds(Use.PRODUCTIVE) / wall:.1%}. {_how_known(goodput)}",
        *["The largest losses:"] * bool(goodput.remedies),
    ]
    for place, remedy in enumerate(goodput.remedies, 1):
        lines.append(f"{place}. {remedy.use}, {span(remedy.seconds)} ({remedy.seconds / wall:.1%}). {remedy.advice}")
    if not (between := goodput.between_failures):
        return [*lines, "No unplanned failure so far, so there is nothing to base a checkpoint interval on."]
    lines.append(f"Mean time between failures: {span(between)} of running, from {goodput.failures} of them.")
    if goodput.best_interval is None:
        return [*lines, "Give --save-time to learn the checkpoint interval that would lose least."]
    since = "since" if goodput.save_seconds == goodput.measured_save_seconds else "if"
    saving = f"{since} a save holds training up for {goodput.save_seconds:.3g} s"
    interval = span(max(goodput.best_interval, 1))  # A span has no fraction of a second.
    return [*lines, f"A checkpoint every {interval} would lose least (an estimate), {saving}."]


def write_timeline(run: Run, goodput: Goodput, scores: Sequence[Score]) -> bytes:
    """Write `reports/goodput.json` and `reports/timeline.png`, and return the picture."""
    names = plotted_metrics(scores)[:3]
    height = min(max(1.6 + 0.28 * len(goodput.attempts), 2.6), 7)
    figure = Figure(figsize=(11, height + 2.6 * bool(names)), layout="constrained")
    grid = figure.add_gridspec(1 + bool(names), len(names) or 1, height_ratios=[height, 2.6][: 1 + bool(names)])
    _draw_timeline(figure.add_subplot(grid[0, :]), goodput, run.name)
    for place, name in enumerate(names):
        draw_metric(figure.add_subplot(grid[1, place]), name, scores)
    write_record(run.reports / "goodput.json", goodput.to_json())
    write_atomically(run.reports / "timeline.png", image := png(figure))
    return image


def _how_known(goodput: Goodput) -> str:
    if not goodput.timings:
        return "That is an estimate, since too few steps are known between saves. `metrics` says where to read them."
    pace = f"A step usually takes {goodput.step_seconds:.3g} s."
    if others := len(goodput.attempts) - len(goodput.timings):
        return f"{pace} Too few steps are known of {others} of the attempts, whose time is estimated."
    return pace


def _draw_timeline(axes: Axes, goodput: Goodput, name: str) -> None:
    zero, wall = goodput.stretches[0].start if goodput.stretches else 0, goodput.wall
    unit, size = next(
        (unit for unit in (("days", 86400), ("hours", 3600), ("minutes", 60)) if wall > 3 * unit[1]), ("seconds", 1)
    )
    row, bars = 1, []
    for stretch in goodput.stretches:
        row = stretch.attempt or row
        left, right = (stretch.start - zero) / size, (stretch.end - zero) / size
        bars.append([(left, row - 0.35), (right, row - 0.35), (right, row + 0.35), (left, row + 0.35)])
    # As one collection, since matplotlib takes a millisecond for each bar of its own.
    colours = [_COLOURS[stretch.use] for stretch in goodput.stretches]
    axes.add_collection(PolyCollection(bars, facecolors=colours, linewidths=0))
    saves = [(when, attempt.number) for attempt in goodput.attempts for when in goodput.save_times(attempt)]
    if len(saves) > _MOST_MARKED_SAVES:
        saves = []
    axes.plot([(when - zero) / size for when, _ in saves], [number - 0.35 for _, number in saves], "kv", markersize=3)
    axes.autoscale_view()
    shown = goodput.attempts[:: max(1, len(goodput.attempts) // 20)]
    axes.set_yticks([one.number for one in shown], [f"{one.number}: {one.outcome or 'running'}" for one in shown])
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel(f"{unit} since the first submission")
    axes.set_title(f"{name}: {goodput.seconds(Use.PRODUCTIVE) / (wall or 1):.0%} productive", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=colour, label=str(use)) for use, colour in _COLOURS.items() if goodput.seconds(use)]
    saved = Line2D([], [], color="k", marker="v", markersize=3, linestyle="", label="checkpoint")
    axes.legend(
        handles=[*keys, saved] if saves else keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9
    )
