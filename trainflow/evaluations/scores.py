"""What each pair scored, read from its job's records and its output."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from trainflow import disk
from trainflow.config import vjepa
from trainflow.config.checkpoints import Best
from trainflow.evaluations.metrics import BadMetrics, read_metrics, strict
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.records import read_if_there
from trainflow.runs.run import Run, pair_folders_in, read_identity
from trainflow.runs.sweeps import Swept, column_names, keys_of, value_text

DEFINITION, GONE = "definition.json", "gone.json"
SCORE = "score.json"
"""In the folder of a pair that was scored before its run moved."""

_MOST_WARNINGS = 20
# Where a spreadsheet would see a formula begin. In some languages it also starts a cell after a semicolon or a tab.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\n]))(?=[ \"]*[-=+@\t\n\uff0b\uff0d\uff1d\uff20])")


@dataclass(frozen=True)
class CheckpointId:
    """Which checkpoint is meant, wherever its files are now."""

    name: str
    step: int
    origin: str = ""
    """The path or URL of one that is not the run's own."""


@dataclass(frozen=True)
class Score:
    """What one evaluation made of one checkpoint."""

    run: str
    evaluation: str
    checkpoint: CheckpointId
    state: Literal["done", "waiting", "running", "failed", "gone"]
    """`waiting` is for room in Slurm. `gone` means that the trainer deleted the checkpoint first."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    problem: str = ""
    """Why it failed, with the end of its log."""
    warnings: tuple[str, ...] = ()
    """What of its output is not among the metrics, or is there under another name."""

    @property
    def is_under_way(self) -> bool:
        return self.state in {"waiting", "running"}

    def metric(self, name: str) -> float | None:
        """The value of EVALUATION/METRIC, where this score has one."""
        evaluation, _, own = name.partition("/")
        if evaluation != self.evaluation:
            return None
        # A stored `checkpoints.best` may name a score of the harness 0.3 by its whole path in the file.
        return self.metrics.get(own, self.metrics.get(own.removeprefix("results/")))

    @property
    def named_metrics(self) -> dict[str, float]:
        return {f"{self.evaluation}/{name}": value for name, value in self.metrics.items()}

    def to_json(self) -> dict[str, Any]:
        checkpoint = {"checkpoint": self.checkpoint.origin or self.checkpoint.name, "step": self.checkpoint.step}
        outcome = {"state": self.state, "metrics": strict(self.metrics), "problem": self.problem or None}
        return {"run": self.run, **checkpoint, "evaluation": self.evaluation, **outcome, "warnings": [*self.warnings]}

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> Self:
        """To show it. Someone else's checkpoint has its path or URL for a name."""
        checkpoint = CheckpointId(row["checkpoint"], row["step"], row["checkpoint"] if "/" in row["checkpoint"] else "")
        metrics = {name: float(value) for name, value in row["metrics"].items()}
        outcome = row["state"], metrics, row["problem"] or "", tuple(row["warnings"])
        return cls(row["run"], row["evaluation"], checkpoint, *outcome)

    def to_record(self) -> dict[str, Any]:
        """What its pair's folder does not say by its path."""
        checkpoint = {"step": self.checkpoint.step, "origin": self.checkpoint.origin}
        outcome = {"state": self.state, "metrics": strict(self.metrics), "problem": self.problem}
        return {**checkpoint, **outcome, "warnings": [*self.warnings]}

    @classmethod
    def from_record(cls, run: str, pair: Path, fields: Mapping[str, Any]) -> Self:
        checkpoint = CheckpointId(pair.name, fields["step"], fields["origin"])
        metrics = {name: float(value) for name, value in fields["metrics"].items()}
        outcome = fields["state"], metrics, fields["problem"], tuple(fields["warnings"])
        return cls(run, pair.parent.parent.name, checkpoint, *outcome)


def output_dir(folder: JobFolder, series: int) -> Path:
    """Where a pair writes, the `series`th time that it is asked for."""
    return folder.path / f"output-{series}"


def score_of(run: Run, status: Status) -> Score | None:
    """None for a pair that was never submitted, or whose submission's record is torn."""
    if not status.submission and (record := read_if_there(status.folder.path / SCORE)):
        return Score.from_record(run.name, status.folder.path, record)
    if not status.submission or not status.submission.spec.command:
        return None
    folder, values = status.folder, status.submission.spec.values
    known = (
        run.name,
        folder.path.parent.parent.name,
        CheckpointId(folder.path.name, int(values["step"]), values["origin"]),
    )
    if status.phase is Phase.WAITING:
        return Score(*known, "waiting", warnings=(status.detail,))
    if not status.phase.is_over:
        return Score(*known, "running")
    if disk.exists(output_dir(folder, status.submission.series) / GONE):
        return Score(*known, "gone")
    problem = f"{status.phase}: {status.detail}".removeprefix("failed: ").rstrip(": ")
    if status.phase is Phase.FINISHED:
        try:
            settings = _settings(run, folder.path.parent)
            # A pair is held to the limit that it was submitted with, so no new limit takes a stored score away.
            most = int(values["most_metrics"]) if "most_metrics" in values else None
            warnings: list[str] = []
            output = output_dir(folder, status.submission.series)
            metrics = disk.patiently(read_metrics, output, settings, warnings.append, most)
            return Score(*known, "done", metrics, warnings=_first_of(warnings))
        except BadMetrics as error:
            problem = str(error)
    return Score(*known, "failed", problem=f"{problem}\n{status.log_tail()}".strip())


def belongs_to(run: Run, checkpoint: CheckpointId) -> bool:
    """Whether its scores go into the run's tables. A file that trains nothing is there to score others' checkpoints."""
    if not checkpoint.origin:
        return True
    return (vjepa.only_evaluates(run.experiment) or not run.experiment.has_trainer) and not read_identity(run.folder)


def read_scores(runs: Sequence[Run], only: Collection[str] | None = None) -> dict[Path, list[Score]]:
    """By run folder and then by step: the scores of each evaluation, in the form that it was last used in.

    `only` names the checkpoints to read them for. Someone else's are left out.
    """
    pairs = [(run, folder) for run in runs for form in _current(run) for folder in pair_folders_in(form, only)]
    scores: dict[Path, list[Score]] = {run.folder: [] for run in runs}
    for (run, _), status in zip(pairs, observe([folder for _, folder in pairs]), strict=True):
        if (score := score_of(run, status)) and belongs_to(run, score.checkpoint):
            scores[run.folder].append(score)
    return {folder: in_order(found) for folder, found in scores.items()}


def in_order(scores: Iterable[Score]) -> list[Score]:
    """By run, and then by step."""
    return sorted(scores, key=lambda one: (one.run, one.checkpoint.step, one.checkpoint.name, one.evaluation))


def best_of(scores: Sequence[Score], best: Best | None, set_aside: Collection[str] = ()) -> CheckpointId | None:
    """Of equal ones, the earliest. NaN never wins, nor does one that is set aside."""
    if not best:
        return None
    own = (one for one in scores if not one.checkpoint.origin and one.checkpoint.name not in set_aside)
    values = [(one.metric(best.metric), one.checkpoint) for one in own]
    sign = 1 if best.mode == "min" else -1
    ranked = [(sign * value, checkpoint) for value, checkpoint in values if value is not None and not math.isnan(value)]
    return min(ranked, key=lambda row: (row[0], row[1].step))[1] if ranked else None


def as_csv(scores: Sequence[Score], swept: Mapping[str, Swept] | None = None) -> str:
    """A row for each metric of each score. The `swept` values, by the run's name, follow in the last columns."""
    swept, columns = swept or {}, ["run", "checkpoint", "step", "evaluation", "metric", "value"]
    names = column_names(keys_of(swept.values()), taken=columns)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*columns, *map(as_text, names.values())])
    for score in scores:
        checkpoint = as_text(score.checkpoint.origin or score.checkpoint.name)
        place = as_text(score.run), checkpoint, score.checkpoint.step, as_text(score.evaluation)
        values = swept_cells(swept.get(score.run, {}), names)
        writer.writerows([*place, as_text(name), value, *values] for name, value in strict(score.metrics).items())
    return text.getvalue()


def swept_cells(values: Swept, keys: Iterable[str]) -> list[str]:
    """For a CSV file. A negative number stays a number."""
    cells = (value_text(values[key]) if key in values else "" for key in keys)
    return [cell if re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell) else as_text(cell) for cell in cells]


def as_text(cell: str) -> str:
    """After an apostrophe, a spreadsheet runs nothing."""
    return _FORMULA.sub("'", cell.replace("\r", "\n"))  # The writer would not quote a carriage return.


def _settings(run: Run, form: Path) -> dict[str, Any]:
    """Those that an evaluation was run with. Where their record is torn, those that it has now."""
    if definition := read_if_there(form / DEFINITION):
        return dict(definition["settings"])
    return next((one.model_dump() for one in run.experiment.evaluations if one.name == form.parent.name), {})


def _first_of(warnings: Sequence[str]) -> tuple[str, ...]:
    more = len(warnings) - _MOST_WARNINGS
    return (*warnings[:_MOST_WARNINGS], f"And {more:,} more warnings.") if more > 0 else tuple(warnings)


def _current(run: Run) -> list[Path]:
    forms = [disk.glob(folder, f"*/{DEFINITION}") for folder in disk.glob(run.folder, "evaluations/*/")]
    return [max(paths, key=_last_used).parent for paths in forms if paths]


def _last_used(definition: Path) -> float:
    return float(record["used"]) if (record := read_if_there(definition)) else disk.current_stat(definition).st_mtime
