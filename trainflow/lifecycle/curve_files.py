"""A run's training curve as `reports/metrics.csv` and `reports/metrics.png`, which go to the store with its logs."""

import csv
import io
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from trainflow.curves.standing import read_standing
from trainflow.curves.traces import Curve, read_saves, read_traces
from trainflow.evaluations.scores import as_text, swept_cells
from trainflow.records import write_atomically
from trainflow.runs.run import Run
from trainflow.runs.sweeps import Swept, column_names, labels, swept_by_name
from trainflow.secret_values import masked_text

PICTURE, SWEEP_PICTURE = "metrics.png", "sweep.png"
_COLUMNS = "step", "attempt", "time", "loss", "checkpoint", "event"


def read_curve(run: Run) -> Curve:
    set_aside = run.scanner().aside.set_aside()
    saves = [save for save in read_saves(run.jobs) if save.name not in set_aside]
    return Curve(read_traces(run.jobs), saves, read_standing(run.jobs).divergences)


def write_curve(run: Run) -> bytes | None:
    """Returns the picture, or None while no step is logged."""
    if not (curve := read_curve(run)).traces:
        return None
    from trainflow.lifecycle.curve_plot import plot_curve  # matplotlib takes a second to import.

    swept = swept_by_name([run])
    title = f"{run.name} ({labels(swept)[run.name]})" if swept else run.name
    write_atomically(run.reports / "metrics.csv", curve_csv(curve, swept.get(run.name)))
    write_atomically(run.reports / PICTURE, image := plot_curve(title, curve))
    return image


def write_sweep_plot(runs: Sequence[Run]) -> bytes | None:
    """The first member's `reports` get it."""
    outlines = {run.name: outline for run in runs if (outline := read_standing(run.jobs).outline)}
    if not outlines:
        return None
    from trainflow.lifecycle.curve_plot import plot_sweep  # matplotlib takes a second to import.

    named = labels(swept_by_name(run for run in runs if run.name in outlines))
    image = plot_sweep({named.get(name, name): outline for name, outline in outlines.items()})
    if runs[0].is_still_here():
        write_atomically(runs[0].reports / SWEEP_PICTURE, image)
    return image


def curve_csv(curve: Curve, swept: Swept | None = None) -> bytes:
    """A row for each step, from the attempt that survived. A checkpoint is on the first row that is not before it."""
    content, others = io.BytesIO(), curve.others
    with io.TextIOWrapper(content, "utf-8", "replace", newline="") as text:
        writer = csv.writer(text, lineterminator="\n")
        names = [f"logged_{name}" if name in _COLUMNS else as_text(masked_text(name)) for name in others]
        swept_names = column_names(swept or {}, taken=[*_COLUMNS, *names])
        settings = swept_cells(swept or {}, swept_names)
        writer.writerow([*_COLUMNS[:4], *names, *_COLUMNS[4:], *map(as_text, swept_names.values())])
        checkpoints, events = _marks(curve)
        for trace in curve.traces:
            columns = [trace.others.get(name) for name in others]
            for index in range(trace.surviving):
                step, when = trace.steps[index], trace.times[index]
                values = ("" if not one or math.isnan(one[index]) else one[index] for one in columns)
                marks = ("; ".join(found[step]) if step in found else "" for found in (checkpoints, events))
                time = "" if math.isnan(when) else f"{when:.3f}"
                writer.writerow([step, trace.attempt, time, trace.losses[index], *values, *marks, *settings])
        text.flush()
        return content.getvalue()


def _marks(curve: Curve) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    """The checkpoints and the events, by the step of their row."""
    traces = [trace for trace in curve.traces if trace.surviving]
    ends = [trace.steps[trace.surviving - 1] for trace in traces]

    def row_of(step: int) -> int:
        if (place := bisect_left(ends, step)) == len(ends):
            return ends[-1]
        return traces[place].steps[bisect_left(traces[place].steps, step)]

    checkpoints, events = defaultdict[int, list[str]](list), defaultdict[int, list[str]](list)
    for save in curve.saves:
        checkpoints[row_of(save.logged_step)].append(as_text(save.name))
    for one in curve.divergences:
        events[row_of(one.first_bad)].append("diverged" if one.action == "notify" else "rolled back")
    return checkpoints, events
