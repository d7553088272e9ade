"""What `doctor` says of a run's `metrics`: the points that are taken from a sample, or from the run's last attempt."""

import stat
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainflow import disk
from trainflow.config.experiment import Experiment
from trainflow.config.paths import existing_path, naming
from trainflow.curves.formats import FORMATS
from trainflow.curves.jsonl import JsonlReader
from trainflow.curves.logs import LogReader
from trainflow.curves.pattern import CPU_SECONDS
from trainflow.curves.points import Point, PointReader
from trainflow.curves.reading import open_reader
from trainflow.drill.verdicts import CheckResult, Grade, failed
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.spec import CurveSource
from trainflow.placeholders import fill
from trainflow.runs.run import Run
from trainflow.runs.training import curve_source

_SHOWN_AT_EACH_END = 3


@dataclass
class _Taken:
    """What a reader has made of all that there is."""

    source: str = ""
    count: int = 0
    final_step: int | None = None
    problem: str = ""
    first: list[Point] = field(default_factory=list)
    last: deque[Point] = field(default_factory=lambda: deque(maxlen=_SHOWN_AT_EACH_END))
    is_too_slow: bool = False
    note: str = ""
    """What is left out, where that is no fault."""

    def __str__(self) -> str:
        lines = []
        if self.count:
            end = f", of a run that ends at step {self.final_step}" if self.final_step else ""
            between = ["..."] if self.count > len(self.first) + len(self.last) else []
            lines = [f"{self.count} point{'s' * (self.count > 1)} from {self.source}{end}"]
            lines += [*map(_line_of, self.first), *between, *map(_line_of, self.last)]
        return "\n".join(filter(None, [*lines, self.problem or self.note]))


def check_sample(experiment: Experiment | None, sample: Path) -> CheckResult:
    """Without an experiment, the usual lines are read."""
    source = curve_source(experiment.metrics) if experiment else CurveSource()
    with naming("--sample"):
        sample = existing_path(sample)
    _require_sample(source, sample)
    try:
        taken = _from_sample(source, sample)
    except OSError as error:
        return failed(f"{sample} cannot be read: {error.strerror}.")
    if taken.is_too_slow or not taken.count:
        return failed(str(taken))
    return CheckResult(Grade.WARNING if taken.problem else Grade.OK, str(taken))


def check_last_attempt(run: Run) -> CheckResult | None:
    """An attempt may have ended before its first step, so a lack of points is only a warning."""
    try:
        if not (taken := _from_last_attempt(run)):
            return None
    except (TrainflowError, OSError) as error:
        return CheckResult(Grade.WARNING, f"what the last attempt wrote cannot be read: {error}")
    if taken.is_too_slow:
        return failed(str(taken))
    return CheckResult(Grade.WARNING if taken.problem else Grade.OK, str(taken))


def _require_sample(source: CurveSource, sample: Path) -> None:
    if not disk.exists(sample):
        raise InputError(f"--sample: there is no {sample}.")
    mode = sample.stat().st_mode
    if source.tensorboard and not stat.S_ISDIR(mode):
        raise InputError(f"--sample: {sample} is no folder, and metrics.tensorboard is set. Give the folder it is in.")
    if not source.tensorboard and not stat.S_ISREG(mode):
        raise InputError(
            f"--sample: {sample} is no plain file. Give a log, or a config whose `metrics` reads TensorBoard's folder."
        )


def _from_sample(source: CurveSource, sample: Path) -> _Taken:
    """The sample stands in for what the source names."""
    place = str(sample)
    source = replace(source, tensorboard=source.tensorboard and place, jsonl=source.jsonl and place)
    taken = _take(open_reader(source, [sample]))
    taken.source = taken.source.removesuffix(" in the log of rank 0")
    taken.problem = taken.problem or ("" if taken.count else _why_none(source, place))
    return taken


def _from_last_attempt(run: Run) -> _Taken | None:
    """None if there is nothing to read yet, or if only the job knows where it is."""
    attempt, source = run.jobs.last("attempt"), curve_source(run.experiment.metrics)
    folder = run.jobs.rank_log(attempt, 0).parent
    if not (count := len(disk.glob(folder, "rank-[0-9]*.log"))):
        return None
    last = run.jobs.attempt(attempt)
    if place := source.tensorboard or source.jsonl:
        spec = run.jobs.submission(last.submission).spec
        path = Path(spec.work_dir, fill(place, {**spec.values, "attempt": attempt}))
        return None if "{" in str(path) else _from_sample(source, path)
    logs = [run.jobs.rank_log(attempt, rank) for rank in range(count)]
    taken = _take(open_reader(source, logs, resume_step=last.resume_step))
    if not taken.count:
        taken.note = _why_none(source, f"the logs of attempt {attempt}")
        is_needed = source.pattern or run.experiment.recovery.on_divergence != "notify"
        taken.problem = taken.problem or (taken.note if is_needed else "")
    return taken


def _take(reader: PointReader) -> _Taken:
    taken = _Taken()
    while True:
        points = reader.read(is_last=True)
        room = _SHOWN_AT_EACH_END - len(taken.first)
        taken.first += points[:room]
        taken.last += points[room:]
        taken.count += len(points)
        if not reader.is_behind:
            break
    taken.source, taken.final_step, taken.problem = reader.name, reader.final_step, reader.problem
    if isinstance(reader, JsonlReader) and reader.unreadable_lines:
        taken.note = f"lines that are no JSON object, and are left out: {reader.unreadable_lines}"
    taken.is_too_slow = isinstance(reader, LogReader) and reader.has_stalled
    if taken.is_too_slow:
        taken.problem = (
            f"metrics.pattern is too slow: it took over {CPU_SECONDS:g} s of CPU time on a part of the log. "
            "Start it with plain text, and repeat nothing that itself repeats, as (a+)+ does."
        )
    return taken


def _why_none(source: CurveSource, place: str) -> str:
    if source.tensorboard or source.jsonl:
        return f"no step with a training loss is in {place}. If it has other names, set them in `metrics`."
    if source.pattern:
        return f"metrics.pattern takes no point from {place}. It is searched in each line, without colour codes."
    return (
        f"no line in {place} is like those of {', '.join(one.trainer for one in FORMATS)}. "
        "For a curve, set metrics.pattern, metrics.tensorboard or metrics.jsonl."
    )


def _line_of(point: Point) -> str:
    values = {"loss": point.loss, **point.others}
    return "  ".join([f"step {point.step}", *(f"{name} {value:g}" for name, value in values.items())])
