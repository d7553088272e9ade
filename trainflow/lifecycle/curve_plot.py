"""Training curves as pictures. They are drawn on a bare Figure, since pyplot's state is shared between threads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from trainflow.curves.traces import Curve, Trace
from trainflow.evaluations.plot import png

Values = NDArray[np.float64]

_MOST_POINTS, _MOST_LABELS, _MOST_PANELS = 4000, 10, 3
_FIRST = "grad_norm", "lr"
_BLUE, _GREY, _RED, _GREEN = "#2a6fb0", "#b9bec6", "#d9534f", "#2f9e73"
_LARGEST = 1e30
"""matplotlib overflows on the way to a loss that has blown up."""


def plot_curve(name: str, curve: Curve) -> bytes:
    """The loss with its attempts, checkpoints and rollbacks, and below it the speed and two other values."""
    others = sorted(curve.others, key=lambda name: (name not in _FIRST, name))[: _MOST_PANELS - 1]
    figure = Figure(figsize=(11, 6.2), layout="constrained")
    grid = figure.add_gridspec(2, 1 + len(others), height_ratios=[2.4, 1])
    _draw_loss(axes := figure.add_subplot(grid[0, :]), curve)
    axes.set_title(f"{name}: training loss", loc="left", parse_math=False)
    _draw_speed(figure.add_subplot(grid[1, 0]), curve.traces)
    for place, other in enumerate(others, 1):
        axes = figure.add_subplot(grid[1, place])
        axes.plot(*_thinned(*_surviving(curve.traces, _column(other))), color=_BLUE, linewidth=1)
        axes.set_title(other[-48:], fontsize=10, parse_math=False)
    for axes in figure.axes:
        _finish(axes)
    return png(figure)


def plot_sweep(outlines: Mapping[str, Sequence[Sequence[Any]]]) -> bytes:
    """Each member's loss. Those that stand lowest are named."""
    lines = {name: np.array([part[:2] for part in parts], dtype=float) for name, parts in outlines.items()}
    for line in lines.values():
        line[np.abs(line[:, 1]) > _LARGEST, 1] = np.nan
    ranked = sorted(lines, key=lambda name: np.nan_to_num(lines[name][-1, 1], nan=np.inf))
    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.add_subplot()
    if rest := [lines[name] for name in ranked[_MOST_LABELS:]]:
        axes.add_collection(LineCollection(rest, colors=_GREY, linewidths=0.7, label=f"{len(rest)} more"))
    for name in ranked[:_MOST_LABELS]:
        steps, losses = lines[name].T
        axes.plot(steps, losses, linewidth=1.3, marker="." * (len(steps) == 1), label=f"{name}: {losses[-1]:.4g}")
    _scale(axes, np.concatenate([line[:, 1] for line in lines.values()]))
    axes.set_title(f"{len(lines)} runs: training loss", loc="left")
    _finish(axes)
    _legend(axes)
    return png(figure)


def _draw_loss(axes: Axes, curve: Curve) -> None:
    steps, losses = _surviving(curve.traces, lambda trace: trace.losses)
    axes.plot(*_thinned(steps, losses), color=_BLUE, linewidth=1.2, marker="." * (len(steps) < 2), zorder=3)
    undone = [_undone(trace) for trace in curve.traces if trace.surviving < len(trace.steps)]
    if undone:
        axes.add_collection(LineCollection(undone, colors=_GREY, linewidths=1, label="trained again"))
    axes.margins(y=0.14)  # Room for the marks.
    after_start = np.concatenate([losses[len(losses) // 100 :], *(line[:, 1] for line in undone)])
    _scale(axes, after_start)
    if len(losses) > _MOST_POINTS and axes.get_yscale() == "linear" and (height := np.ptp(after_start)):
        # The fall of its first steps would leave a long run a flat line.
        axes.set_ylim(after_start.min() - 0.16 * height, after_start.max() + 0.1 * height)
    not_finite = np.concatenate([np.asarray(one.steps)[~np.isfinite(one.losses)] for one in curve.traces])
    _mark(axes, not_finite, 0.98, "x", _RED, "NaN or inf")
    _mark(axes, [save.logged_step for save in curve.saves], 0.02, "^", _GREEN, "checkpoint")
    _mark(axes, [trace.after for trace in curve.traces[1:]], 0.07, "|", "black", "new attempt")
    for label, style in ("diverged", ":"), ("rollback", "--"):
        found = [one.first_bad for one in curve.divergences if (one.action == "notify") == (label == "diverged")]
        if found:
            options = {"colors": _RED, "linestyles": style, "linewidths": 1, "label": label}
            axes.vlines(found, 0, 1, transform=axes.get_xaxis_transform(), **options)  # type: ignore[arg-type]
    _legend(axes)


def _draw_speed(axes: Axes, traces: Sequence[Trace]) -> None:
    """Within attempts, and over enough steps that the times of single ones do not show."""
    stride, points = max(1, sum(trace.surviving for trace in traces) // 300), []
    for trace in traces:
        chosen = [*range(0, trace.surviving - 1, stride), trace.surviving - 1][: trace.surviving]
        steps, times = (np.asarray(one, dtype=float)[chosen] for one in (trace.steps, trace.times))
        points.append(np.column_stack([steps[1:], np.diff(steps), np.diff(times)]))
    steps, trained, seconds = np.concatenate(points).T
    axes.plot(steps[seconds > 0], trained[seconds > 0] / seconds[seconds > 0], color=_BLUE, linewidth=1)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set_title("steps a second", fontsize=10)


def _column(name: str) -> Callable[[Trace], Any]:
    return lambda trace: trace.others.get(name) or np.full(len(trace.steps), np.nan)


def _surviving(traces: Sequence[Trace], column: Callable[[Trace], Any]) -> tuple[Values, Values]:
    """The steps that have a finite value, and those values."""
    steps = np.concatenate([np.asarray(trace.steps, dtype=float)[: trace.surviving] for trace in traces])
    values = np.concatenate([np.asarray(column(trace))[: trace.surviving] for trace in traces])
    return steps[np.abs(values) < _LARGEST], values[np.abs(values) < _LARGEST]


def _undone(trace: Trace) -> Values:
    """What a later attempt has trained again, from where it leaves the curve."""
    steps, losses = (np.asarray(one, dtype=float)[max(0, trace.surviving - 1) :] for one in (trace.steps, trace.losses))
    return np.column_stack(_thinned(steps[np.abs(losses) < _LARGEST], losses[np.abs(losses) < _LARGEST]))


def _thinned(steps: Values, values: Values) -> tuple[Values, Values]:
    """The lowest and the highest of each stretch, so that no spike is lost."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    starts = np.linspace(0, len(steps), _MOST_POINTS // 2, endpoint=False).astype(int)
    extremes = np.column_stack([np.maximum.reduceat(values, starts), np.minimum.reduceat(values, starts)])
    return np.repeat(steps[starts], 2), extremes.ravel()


def _mark(axes: Axes, steps: Any, height: float, marker: str, colour: str, label: str) -> None:
    if len(steps):
        shown = np.asarray(steps)[:: max(1, len(steps) // _MOST_POINTS)]
        style = {"marker": marker, "color": colour, "markersize": 6 if len(shown) < 100 else 2, "linestyle": ""}
        axes.plot(shown, [height] * len(shown), transform=axes.get_xaxis_transform(), label=label, **style)  # type: ignore[arg-type]


def _scale(axes: Axes, losses: Values) -> None:
    """On a linear one, a loss that has blown up would flatten all the rest."""
    losses = losses[np.isfinite(losses)]
    if len(losses) and 0 < 100 * losses.min() < losses.max():
        axes.set_yscale("log")
        # The default is mathtext, which is not thread-safe.
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.minorticks_off()
    axes.autoscale_view()


def _legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)


def _finish(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
