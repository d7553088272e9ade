"""Each metric against steps. It draws on a bare Figure, since pyplot's state is shared between threads."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trainflow.evaluations.metrics import headline
from trainflow.evaluations.scores import Score

_COLUMNS, _MOST_LABELS = 3, 10

Curves = tuple[tuple[str, tuple[tuple[int, float], ...]], ...]
"""Each run's label, with its steps and values."""


def plotted_metrics(scores: Sequence[Score]) -> list[str]:
    """The names of the metrics that get a panel."""
    return headline((name for score in scores if not score.checkpoint.origin for name in score.named_metrics), most=24)


def plot_scores(scores: Sequence[Score], labels: Mapping[str, str] | None = None) -> bytes | None:
    """A PNG with a panel for each metric and a line for each run, or None while there is nothing to draw.

    `labels` are what the legend has in place of the runs' names.
    """
    if not (names := plotted_metrics(scores)):
        return None
    return _plot(tuple((name, _curves(name, scores, labels or {})) for name in names))


@lru_cache(maxsize=8)
def _plot(panels: tuple[tuple[str, Curves], ...]) -> bytes:
    """Drawing takes most of a second, and a flow wants each picture twice: as a file and as an artifact."""
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(3.8 * columns, 6), 2.8 * rows), layout="constrained")
    for place, (name, curves) in enumerate(panels, 1):
        _draw_curves(figure.add_subplot(rows, columns, place), name, curves)
    if 1 < len(panels[0][1]) <= _MOST_LABELS:
        lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
        lines = {label: line for label, line in lines.items() if not str(label).startswith("_")}
        # About twelve characters go into an inch.
        side_by_side = int(12 * figure.get_figwidth() / (max(len(str(label)) for label in ["", *lines]) + 8))
        place_of_legend: dict[str, Any] = {"loc": "outside lower center", "ncols": min(max(side_by_side, 1), 3)}
        for text in figure.legend(lines.values(), map(str, lines), frameon=False, **place_of_legend).get_texts():
            text.set_parse_math(False)
    return png(figure)


def draw_metric(axes: Axes, name: str, scores: Sequence[Score]) -> None:
    """One metric against steps, with a line for each run."""
    _draw_curves(axes, name, _curves(name, scores, {}))


def _curves(name: str, scores: Sequence[Score], labels: Mapping[str, str]) -> Curves:
    curves = []
    for run in sorted({score.run for score in scores}):
        own = [one for one in scores if one.run == run and not one.checkpoint.origin]
        points = sorted((one.checkpoint.step, value) for one in own if (value := one.metric(name)) is not None)
        curves.append((labels.get(run, run), tuple(points)))
    return tuple(curves)


def _draw_curves(axes: Axes, name: str, curves: Curves) -> None:
    for number, (run, points) in enumerate(curves):
        colour, steps = f"C{number % 10}", [step for step, _ in points]
        axes.plot(steps, [value for _, value in points], marker="o", markersize=3, color=colour, label=run)
        for step in (step for step, value in points if not math.isfinite(value)):
            axes.axvline(step, color=colour, linestyle=":")
            axes.annotate("NaN or inf", (step, 0.5), xycoords=axes.get_xaxis_transform(), rotation=90, ha="right")
    axes.set_title(name[-48:], fontsize=10, parse_math=False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def png(figure: Figure) -> bytes:
    """The figure as a PNG file's bytes."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return image.getvalue()
