"""Every path and record of one piece of work, through all of its jobs.

jobs/submission-N.json   the intent to submit, with its token: created before sbatch, by one process only
jobs/receipt-N.json      what sbatch answered
jobs/end-N.json          how the job ended, kept because Slurm forgets
jobs/claim-N.json        the job that may run the command
jobs/attempt-N.json      one start of the command; jobs/attempt-N/ is where its tasks report
jobs/TOKEN/              a submission's batch script, node runner and input files, and a mark if the disk was full
jobs/wish.json           what the user last asked for, and whether the run is dropped
jobs/saved.json          whether the trainer has had a checkpoint, after which no attempt starts from nothing
logs/job.log, logs/attempt-N/rank-R.log

What a job writes never makes `jobs/`, so that it cannot bring back a folder that has just been deleted.
"""

import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from trainflow import disk
from trainflow.jobs import stand_ins
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.culprit import Culprit
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.spec import Spec
from trainflow.processes import Process
from trainflow.records import (
    TornRecord,
    create_record,
    ensure_record,
    read_if_there,
    read_record,
    warn_once,
    write_record,
)
from trainflow.secret_values import mode_for

Executor = Literal["local", "slurm"]
OWN_FOLDERS = "changes", "checks", "code", "exports", "init", "jobs", "publishing", "restored", "results"
"""Those of a run that hold nothing of the trainer's."""


class Wish(StrEnum):
    RUN = "run"
    DETACH = "detach"
    STOP = "stop"
    CANCEL = "cancel"


@dataclass(frozen=True)
class Submission:
    number: int
    series: int
    """Counts the user's launches. The jobs that follow a failure share a series, and with it one failure budget."""
    token: str
    job_name: str
    index: int
    """Its place in the job array, or 0."""
    executor: Executor
    user: str
    submitter: Process
    created: float
    tasks: int
    gpus: int
    time_limit: float | None
    spec: Spec
    cluster: str | None = None
    """None is the one that Slurm's commands talk to by themselves."""


@dataclass(frozen=True)
class Receipt:
    """Without a job id, sbatch gave no clear answer, and the job may exist all the same."""

    time: float
    job_id: str | None = None
    dispatcher: Process | None = None


@dataclass(frozen=True)
class End:
    state: str
    job_id: str | None = None
    reason: str = ""


REFUSED, NOT_SUBMITTED, VANISHED = "REFUSED", "NOT_SUBMITTED", "VANISHED"
DEFERRED = "DEFERRED"
"""Slurm has no room for it just now."""
HELD = "HELD"
"""It was not given to Slurm, since its input is not there yet."""
_FULL = "disk-was-full"
_AFTER_DROP = "after_drop"


@dataclass(frozen=True)
class Claim:
    number: int
    submission: int
    job_id: str
    process: Process


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records = path / "jobs"
        self.job_log = path / "logs" / "job.log"
        self._wish = self.records / "wish.json"

    def __repr__(self) -> str:
        return f"JobFolder({str(self.path)!r})"

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.path / "logs" / f"attempt-{attempt}" / f"rank-{rank}.log"

    def inputs(self, token: str) -> Path:
        return self.records / token

    def exit_if_deleted(self, token: str) -> None:
        """For a job. Whoever deletes a run's folder may launch into it again, and knows nothing of the old job."""
        if not disk.exists(self.inputs(token)):
            raise SystemExit(f"trainflow: {self.inputs(token)} was deleted, so the job ends.")

    def mark_full_disk(self, token: str) -> None:
        """Leave word where no record can be written. A second name for a file takes neither a block nor an inode."""
        with suppress(OSError):
            os.link(self.inputs(token) / "job.sh", self.inputs(token) / _FULL)

    def unmark_full_disk(self, token: str) -> None:
        with suppress(OSError):
            (self.inputs(token) / _FULL).unlink()

    def met_full_disk(self, token: str) -> bool:
        """Whether the submission's job has found no room to write, since its last attempt began."""
        return disk.exists(self.inputs(token) / _FULL)

    def reports(self, attempt: int) -> Path:
        return self.records / f"attempt-{attempt}"

    def last(self, kind: Literal["submission", "claim", "attempt"]) -> int:
        """The highest number in use, or 0."""
        matches = (re.fullmatch(rf"{kind}-(\d+)\.json", entry.name) for entry in disk.entries(self.records))
        return max((int(match[1]) for match in matches if match), default=0)

    def add_submission(self, submission: Submission) -> bool:
        fields = asdict(submission)
        return create_record(self._record("submission", submission.number), fields, mode=mode_for(fields["spec"]))

    def mend_submission(self, submission: Submission) -> None:
        """For a job, which has it in memory."""
        path, fields = self._record("submission", submission.number), asdict(submission)
        ensure_record(path, fields, make_folder=False, mode=mode_for(fields["spec"]))

    def submission(self, number: int) -> Submission:
        fields = self._read("submission", number, stand_ins.submission)
        fields |= {"submitter": Process(**fields["submitter"]), "spec": Spec.from_json(fields["spec"])}
        return Submission(**fields)

    def current_submission(self) -> Submission | None:
        """The last one that Slurm did not refuse."""
        for number in range(self.last("submission"), 0, -1):
            if not (end := self.end(number)) or end.state != REFUSED:
                return self.submission(number)
        return None

    def write_receipt(self, number: int, receipt: Receipt) -> None:
        write_record(self._record("receipt", number), asdict(receipt))

    def receipt(self, number: int) -> Receipt | None:
        if not (fields := read_if_there(self._record("receipt", number))):
            return None
        fields["dispatcher"] = fields["dispatcher"] and Process(**fields["dispatcher"])
        return Receipt(**fields)

    def add_end(self, number: int, end: End) -> None:
        ensure_record(self._record("end", number), asdict(end))

    def defer(self, number: int, reason: str, state: str = DEFERRED) -> None:
        """Record that a submission got no job for now, or why it still has none."""
        write_record(self._record("end", number), asdict(End(state, reason=reason)))

    def is_deferred(self) -> bool:
        """Whether the last submission has yet to get a job."""
        return bool((end := self.end(self.last("submission"))) and end.state in {DEFERRED, HELD})

    def end(self, number: int) -> End | None:
        return End(**fields) if (fields := read_if_there(self._record("end", number))) else None

    def add_claim(self, claim: Claim) -> bool:
        return create_record(self._record("claim", claim.number), asdict(claim), make_folder=False)

    def claim(self) -> Claim | None:
        if not (number := self.last("claim")):
            return None
        fields = self._read("claim", number, stand_ins.claim)
        fields["process"] = Process(**fields["process"])
        return Claim(**fields)

    def add_attempt(self, attempt: Attempt) -> bool:
        return create_record(self._record("attempt", attempt.number), asdict(attempt), make_folder=False)

    def mend_last_attempt(self) -> None:
        """Before a new claim, since what stands in for a torn one goes by the last."""
        if number := self.last("attempt"):
            ensure_record(self._record("attempt", number), asdict(self.attempt(number)), make_folder=False)

    def write_attempt(self, attempt: Attempt) -> None:
        write_record(self._record("attempt", attempt.number), asdict(attempt), make_folder=False)

    def attempt(self, number: int) -> Attempt:
        return attempt_from(self._read("attempt", number, stand_ins.attempt))

    def has_attempt(self, number: int) -> bool:
        return disk.exists(self._record("attempt", number))

    def attempts(self, series: int | None = None) -> list[Attempt]:
        attempts = map(self.attempt, range(1, self.last("attempt") + 1))
        return [attempt for attempt in attempts if series in (None, attempt.series)]

    def write_wish(self, wish: Wish, series: int) -> None:
        """A drop stands until it is taken back."""
        if not self.is_dropped():
            write_record(self._wish, {"wish": wish, "series": series})

    def drop(self, series: int, wish_after: Wish) -> None:
        """To the runner of an earlier release, this is a cancel. `wish_after` is for when it is taken back."""
        if not self.is_dropped():
            write_record(self._wish, {"wish": Wish.CANCEL, "series": series, _AFTER_DROP: wish_after})

    def is_dropped(self) -> bool:
        return _AFTER_DROP in self._wish_fields()

    def take_drop_back(self) -> None:
        if _AFTER_DROP in (fields := self._wish_fields()):
            series = max(fields["series"], submission.series if (submission := self.current_submission()) else 0)
            write_record(self._wish, {"wish": fields[_AFTER_DROP], "series": series})

    def wish(self, series: int) -> Wish:
        """A wish binds its own series only, so a new launch need not race to take it back. A drop binds all."""
        try:
            fields = read_record(self._wish)
        except FileNotFoundError:
            return Wish.RUN
        except TornRecord as error:
            warn_once(f"{error} Going by how the last attempt ended.")
            last = [attempt.outcome for attempt in self.attempts(series)][-1:]
            return Wish.STOP if Outcome.STOPPED in last else Wish.CANCEL if Outcome.CANCELLED in last else Wish.RUN
        return Wish(fields["wish"]) if fields["series"] == series or _AFTER_DROP in fields else Wish.RUN

    def note_saved(self, has_saved: bool = True) -> None:
        """False is for a run that has gone back to its very start on purpose."""
        if read_if_there(self.records / "saved.json") != {"saved": has_saved}:
            write_record(self.records / "saved.json", {"saved": has_saved}, make_folder=False)

    def has_saved(self) -> bool:
        """The attempts alone would miss a checkpoint that its trainer deleted before the attempt's end."""
        if record := read_if_there(self.records / "saved.json"):
            return bool(record["saved"])
        return any(attempt.last_step is not None for attempt in self.attempts())

    def request_save(self) -> None:
        write_record(self.records / "save.json", {"request": secrets.token_hex(8)})

    def save_request(self) -> str | None:
        return (read_if_there(self.records / "save.json") or {}).get("request")

    def _wish_fields(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, NotADirectoryError, TornRecord):  # `wish` warns of a torn one.
            return read_record(self._wish)
        return {}

    def _record(self, kind: str, number: int) -> Path:
        return self.records / f"{kind}-{number}.json"

    def _read(self, kind: str, number: int, stand_in: Callable[[Path, int], dict[str, Any]]) -> dict[str, Any]:
        try:
            return read_record(self._record(kind, number))
        except TornRecord as error:
            warn_once(f"{error} Going on without it.")
            return stand_in(self.records, number)


def attempt_from(record: Mapping[str, Any]) -> Attempt:
    fields = {name: value for name, value in record.items() if name != "format"}
    fields |= {"outcome": fields["outcome"] and Outcome(fields["outcome"]), "saved": [*map(tuple, fields["saved"])]}
    if fields.get("culprit"):
        fields["culprit"] = Culprit.from_json(fields["culprit"])
    if fields.get("divergence"):
        fields["divergence"] = Divergence.from_json(fields["divergence"])
    return Attempt(**fields)


def tail(path: Path, lines: int = 20) -> str:
    """The end of a log, or nothing where it cannot be read."""

    def read(path: Path) -> bytes:
        with path.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))
            return log.read()

    with suppress(OSError):
        return readable(disk.afresh(read, path), lines)
    return ""


def readable(output: bytes, lines: int) -> str:
    """The last lines as a terminal would show them: a progress bar leaves its last state only."""
    text = output.decode(errors="replace")
    shown = (line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n")[-lines:])
    return "\n".join(re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]", "", line)[:1000] for line in shown)
