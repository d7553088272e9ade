"""Every path and record of one piece of work, through all of its jobs.

jobs/submission-N.json   the intent to submit, with its token: created before sbatch, by one process only
jobs/receipt-N.json      what sbatch answered
jobs/end-N.json          how the job ended, kept because Slurm forgets
jobs/claim-N.json        the job that may run the command
jobs/attempt-N.json      one start of the command; jobs/attempt-N/ is where its tasks report
jobs/TOKEN/              a submission's batch script, node runner and input files
jobs/wish.json           what the user last asked for
logs/job.log, logs/attempt-N/rank-R.log

What a job writes never makes `jobs/`, so that it cannot bring back a folder that has just been deleted.
"""

import os
import re
import secrets
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.spec import Spec
from trainflow.processes import Process
from trainflow.records import create_record, read_record, write_record

Executor = Literal["local", "slurm"]


class Wish(StrEnum):
    RUN = "run"
    DETACH = "detach"
    STOP = "stop"
    CANCEL = "cancel"


@dataclass(frozen=True)
class Submission:
    number: int
    series: int
    """Counts the user's launches. The jobs that follow a crash share a series, and with it one failure budget."""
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

    def __repr__(self) -> str:
        return f"JobFolder({str(self.path)!r})"

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.path / "logs" / f"attempt-{attempt}" / f"rank-{rank}.log"

    def inputs(self, token: str) -> Path:
        return self.records / token

    def exit_if_deleted(self, token: str) -> None:
        """For a job. Whoever deletes a run's folder may launch into it again, and knows nothing of the old job."""
        if not self.inputs(token).exists():
            raise SystemExit(f"trainflow: {self.inputs(token)} was deleted, so the job ends.")

    def reports(self, attempt: int) -> Path:
        return self.records / f"attempt-{attempt}"

    def last(self, kind: Literal["submission", "claim", "attempt"]) -> int:
        """The highest number in use, or 0."""
        try:
            names = os.listdir(self.records)  # noqa: PTH208
        except FileNotFoundError:
            return 0
        return max(
            (int(match[1]) for name in names if (match := re.fullmatch(rf"{kind}-(\d+)\.json", name))), default=0
        )

    def add_submission(self, submission: Submission) -> bool:
        return create_record(self._record("submission", submission.number), asdict(submission))

    def submission(self, number: int) -> Submission:
        fields = read_record(self._record("submission", number))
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
        create_record(self._record("end", number), asdict(end))

    def end(self, number: int) -> End | None:
        return End(**fields) if (fields := read_if_there(self._record("end", number))) else None

    def add_claim(self, claim: Claim) -> bool:
        return create_record(self._record("claim", claim.number), asdict(claim), make_folder=False)

    def claim(self) -> Claim | None:
        if not (number := self.last("claim")):
            return None
        fields = read_record(self._record("claim", number))
        fields["process"] = Process(**fields["process"])
        return Claim(**fields)

    def add_attempt(self, attempt: Attempt) -> bool:
        return create_record(self._record("attempt", attempt.number), asdict(attempt), make_folder=False)

    def write_attempt(self, attempt: Attempt) -> None:
        write_record(self._record("attempt", attempt.number), asdict(attempt), make_folder=False)

    def attempt(self, number: int) -> Attempt:
        fields = read_record(self._record("attempt", number))
        fields |= {"outcome": fields["outcome"] and Outcome(fields["outcome"]), "saved": [*map(tuple, fields["saved"])]}
        return Attempt(**fields)

    def has_attempt(self, number: int) -> bool:
        return self._record("attempt", number).exists()

    def attempts(self, series: int | None = None) -> list[Attempt]:
        attempts = map(self.attempt, range(1, self.last("attempt") + 1))
        return [attempt for attempt in attempts if series in (None, attempt.series)]

    def write_wish(self, wish: Wish, series: int) -> None:
        write_record(self.records / "wish.json", {"wish": wish, "series": series})

    def wish(self, series: int) -> Wish:
        """A wish binds its own series only, so a new launch need not race to take it back."""
        fields = read_if_there(self.records / "wish.json")
        return Wish(fields["wish"]) if fields and fields["series"] == series else Wish.RUN

    def request_save(self) -> None:
        write_record(self.records / "save.json", {"request": secrets.token_hex(8)})

    def save_request(self) -> str | None:
        return (read_if_there(self.records / "save.json") or {}).get("request")

    def _record(self, kind: str, number: int) -> Path:
        return self.records / f"{kind}-{number}.json"


def read_if_there(path: Path) -> dict[str, Any] | None:
    try:
        return read_record(path)
    except FileNotFoundError:
        return None


def tail(path: Path, lines: int = 20) -> str:
    try:
        with path.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))
            return readable(log.read(), lines)
    except FileNotFoundError:
        return ""


def readable(output: bytes, lines: int) -> str:
    """The last lines as a terminal would show them: a progress bar leaves its last state only."""
    text = output.decode(errors="replace")
    shown = (line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n")[-lines:])
    return "\n".join(re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]", "", line)[:1000] for line in shown)
