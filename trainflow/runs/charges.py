"""What each live flow is in charge of, kept where `reconcile` finds it once that flow has died."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainflow.errors import TransientError
from trainflow.evaluations.scores import pair_folders
from trainflow.home import home
from trainflow.jobs import control
from trainflow.jobs.folder import JobFolder, Wish, read_if_there
from trainflow.jobs.watch import Status, observe
from trainflow.processes import Process
from trainflow.records import create_record, write_record


@dataclass(frozen=True)
class Charge:
    flow_run: str
    runs: list[str] = field(default_factory=list)
    """The folders of the runs that it trains."""
    jobs: list[str] = field(default_factory=list)
    """The folders of other work, which is cancelled with the flow but gets no new one."""
    process: Process | None = field(default_factory=lambda: Process.of(os.getpid()))
    """None for a flow run that has been scheduled, and has not started."""

    def write(self, unless_there: bool = False) -> None:
        (create_record if unless_there else write_record)(_path(self.flow_run), asdict(self))

    def remove(self) -> None:
        _path(self.flow_run).unlink(missing_ok=True)

    def cancel(self) -> list[Status]:
        return cancel_work([Path(run) for run in self.runs], [Path(job) for job in self.jobs])

    def detach(self) -> None:
        for folder in map(JobFolder, map(Path, self.runs)):
            if (submission := folder.current_submission()) and folder.wish(submission.series) is Wish.RUN:
                folder.write_wish(Wish.DETACH, submission.series)


def charges() -> list[Charge]:
    records = filter(None, map(read_if_there, sorted((home() / "flows").glob("*.json"))))
    return [Charge(r["flow_run"], r["runs"], r["jobs"], r["process"] and Process(**r["process"])) for r in records]


def cancel_work(runs: Sequence[Path], jobs: Sequence[Path] = ()) -> list[Status]:
    """Cancel these runs with their evaluations, and these other jobs. Returns those that were not over."""
    folders = [*map(JobFolder, [*runs, *jobs]), *(folder for run in runs for folder in pair_folders(run))]
    statuses = [status for status in observe(folders) if status.submission and not status.phase.is_over]
    with suppress(TransientError):  # The wishes are written, and each job reads its own.
        control.cancel(statuses)
    return statuses


def _path(flow_run: str) -> Path:
    return home() / "flows" / f"{flow_run}.json"
