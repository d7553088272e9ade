"""A run's goodput as a table, a few lines, and a picture."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from trainflow.evaluations.plot import draw_metric, plotted_metrics, png
from trainflow.evaluations.scores import Score
from trainflow.lifecycle.tables import Table, span
from trainflow.lifecycle.timeline import draw_timeline, timeline_height
from trainflow.records import write_atomically, write_record
from trainflow.runs.goodput import Goodput, Use
from trainflow.runs.run import Run

_ONLY_IF_ANY = {Use.UNSAVED, Use.ROLLED_BACK, Use.NO_JOB}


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
        *_diverged(goodput),
        *["The largest losses:"] * bool(goodput.remedies),
    ]
    for place, remedy in enumerate(goodput.remedies, 1):
        lines.append(f"{place}. {remedy.use}, {span(remedy.seconds)} ({remedy.seconds / wall:.1%}). {remedy.advice}")
    if not (between := goodput.between_failures):
        return [*lines, "No unplanned failure so far, so the best checkpoint interval is not known."]
    lines.append(f"Mean time between failures: {span(between)} of running, from {goodput.failures} of them.")
    if goodput.best_interval is None:
        return [*lines, "Give --save-time to learn the checkpoint interval that would lose least."]
    saving = f"if a save holds training up for {goodput.save_seconds:.3g} s"
    interval = span(max(goodput.best_interval, 1))  # A span has no fraction of a second.
    return [*lines, f"A checkpoint every {interval} would lose least (an estimate), {saving}."]


def write_timeline(run: Run, goodput: Goodput, scores: Sequence[Score]) -> bytes:
    """Write `reports/goodput.json` and `reports/timeline.png`, and return the picture."""
    names = plotted_metrics(scores)[:3]
    height = timeline_height(goodput)
    figure = Figure(figsize=(11, height + 2.6 * bool(names)), layout="constrained")
    grid = figure.add_gridspec(1 + bool(names), len(names) or 1, height_ratios=[height, 2.6][: 1 + bool(names)])
    draw_timeline(figure.add_subplot(grid[0, :]), goodput, run.name)
    for place, name in enumerate(names):
        draw_metric(figure.add_subplot(grid[1, place]), name, scores)
    write_record(run.reports / "goodput.json", goodput.to_json())
    write_atomically(run.reports / "timeline.png", image := png(figure))
    return image


def _diverged(goodput: Goodput) -> list[str]:
    if not (divergence := goodput.trained_on_after):
        return []
    return [
        f"The loss diverged at step {divergence.first_bad}, and the later steps count as productive all the same. "
        "With recovery.on_divergence: rollback, the run would have gone back."
    ]


def _how_known(goodput: Goodput) -> str:
    if not goodput.timings:
        return "That is an estimate, since too few steps are known between saves. `metrics` says where to read them."
    pace = f"A step usually takes {goodput.step_seconds:.3g} s."
    if others := len(goodput.attempts) - len(goodput.timings):
        return f"{pace} Too few steps are known of {others} of the attempts, whose time is estimated."
    return pace
