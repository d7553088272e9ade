"""Running side work, such as an upload or an evaluation, as jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from tasks.policy.stopping import pause
from tasks.policy.waiting import waiting
from trainflow.errors import InputError
from trainflow.jobs.control import enforce_wishes
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.submit import submit
from trainflow.jobs.waiting_line import WaitingLine
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.watcher import Watcher
from trainflow.jobs.work import Work
from trainflow.runs.flow_records import watched_runs

log = logging.getLogger("trainflow")

POLL_SECONDS = 0.5

_Runs = Callable[[], Sequence[JobFolder]]

watcher = Watcher()
"""Shared by every task of the process, so that Slurm is asked once for all their jobs."""
_submitting = threading.Lock()
"""Held from measuring the room in Slurm's queue to taking it."""
_waiting: dict[Path, str] = {}


def run_jobs(
    works: Sequence[Work], *, again: Callable[[Status], bool], gives_way: bool = True
) -> Iterator[tuple[Work, Status | InputError]]:
    """Adopt or submit each work, at once. The iterator gives each when it is over, or with its refusal.

    Work that is already over is yielded as it is, unless `again` says that it is to run anew. A lost job is replaced,
    and so is a failed one within `limits.max_failures`. What Slurm has no room for goes in as room appears. The jobs
    go on if the caller dies or stops iterating. Work that `gives_way` leaves room for the runs that need a job.
    """
    runs: _Runs = watched_runs if gives_way else list
    pending, refusals = _start(works, again, runs)
    return chain(refusals, _follow(pending, runs))


def run_job(work: Work, *, again: Callable[[Status], bool], gives_way: bool = True) -> Status:
    """`run_jobs` for one work, whose refusal is raised."""
    [(_, ending)] = run_jobs([work], again=again, gives_way=gives_way)
    if isinstance(ending, InputError):
        raise ending
    return ending


def waiting_under(folder: Path) -> list[str]:
    """Why each work in this folder that a task is following has no job yet."""
    return [reason for path, reason in _waiting.copy().items() if path.is_relative_to(folder)]


def _start(
    works: Sequence[Work], again: Callable[[Status], bool], runs: _Runs
) -> tuple[list[Work], list[tuple[Work, Status | InputError]]]:
    pause()
    seen = _look_at(works, now=True)
    for _, status in seen:
        status.require_readable()
    unstarted = {Phase.NEW, Phase.RETRYING}
    due = [(work, one) for work, one in seen if one.phase in unstarted or (one.phase.is_over and again(one))]
    return _submit(works, due, runs)


def _submit(
    works: Sequence[Work], requests: Sequence[tuple[Work, Status]], runs: _Runs
) -> tuple[list[Work], list[tuple[Work, Status | InputError]]]:
    """The works that are still to be followed, and the refusals of the others."""
    with _submitting:
        refusals = submit(requests, runs()) if requests else {}
    taken = [work for work in works if work.folder.path not in refusals]
    return taken, [(work, refusals[work.folder.path]) for work in works if work.folder.path in refusals]


def _follow(works: Sequence[Work], runs: _Runs) -> Iterator[tuple[Work, Status | InputError]]:
    just_submitted, began = True, time.monotonic()
    line = WaitingLine(runs, is_training=False)
    with waiting("Queued") as show, _telling_of_waits() as tell:
        while works:
            seen = _look_at(works, now=just_submitted)
            tell([status for _, status in seen if status.phase is Phase.WAITING])
            for work, status in seen:
                if status.phase is Phase.NEW:
                    yield work, InputError(f"The records of its job, in {work.folder.path}, are gone.")
                elif status.phase.is_over:
                    yield work, status
            enforce_wishes([status for _, status in seen])
            left = [(work, status) for work, status in seen if status.phase.is_live or status.phase.is_between_jobs]
            admitted = {status.folder.path for status in line.admit([(work.resources, one) for work, one in left])}
            due = [(work, one) for work, one in left if one.phase is Phase.RETRYING or one.folder.path in admitted]
            pause()
            works, refusals = _submit([work for work, _ in left], due, runs)
            yield from refusals
            just_submitted = bool(due)
            is_queued = bool(left) and all(status.phase in {Phase.QUEUED, Phase.WAITING} for _, status in left)
            show(is_queued and time.monotonic() - began > POLL_SECONDS)
            pause(min(max(0.05, (time.monotonic() - began) / 10), POLL_SECONDS) if works else 0)


@contextmanager
def _telling_of_waits() -> Iterator[Callable[[Sequence[Status]], None]]:
    """Gives a function for the works that are waiting now. It logs the first of them, and feeds `waiting_under`."""
    told: set[Path] = set()

    def tell(statuses: Sequence[Status]) -> None:
        if statuses and not told:
            log.info("%d job(s) go in as room appears. %s", len(statuses), statuses[0].detail)
        for path in told - {status.folder.path for status in statuses}:
            _waiting.pop(path, None)
        _waiting.update({status.folder.path: status.detail for status in statuses})
        told.update(status.folder.path for status in statuses)

    try:
        yield tell
    finally:
        tell([])


def _look_at(works: Sequence[Work], now: bool) -> list[tuple[Work, Status]]:
    return list(zip(works, watcher.poll([work.folder for work in works], now), strict=True))
