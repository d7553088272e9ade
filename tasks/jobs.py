"""Running side work, such as an upload or an evaluation, as jobs."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from tasks.policy.stopping import pause
from tasks.policy.waiting import waiting
from trainflow.errors import InputError
from trainflow.jobs.control import enforce_wishes
from trainflow.jobs.submit import submit
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.watcher import Watcher
from trainflow.jobs.work import Work

POLL_SECONDS = 0.5

watcher = Watcher()
"""Shared by every task of the process, so that Slurm is asked once for all their jobs."""


def run_jobs(works: Sequence[Work], *, again: Callable[[Status], bool]) -> Iterator[tuple[Work, Status | InputError]]:
    """Adopt or submit each work, at once. The iterator gives each when it is over, or with its refusal.

    Work that is already over is yielded as it is, unless `again` says that it is to run anew. A lost job is replaced,
    and so is a failed one within `limits.max_failures`. The jobs go on if the caller dies or stops iterating.
    """
    pending, refusals = _start(works, again)
    return chain(refusals, _follow(pending))


def run_job(work: Work, *, again: Callable[[Status], bool]) -> Status:
    """`run_jobs` for one work, whose refusal is raised."""
    [(_, ending)] = run_jobs([work], again=again)
    if isinstance(ending, InputError):
        raise ending
    return ending


def _start(
    works: Sequence[Work], again: Callable[[Status], bool]
) -> tuple[list[Work], list[tuple[Work, Status | InputError]]]:
    pause()
    seen = _look_at(works, now=True)
    refusals = submit([(work, one) for work, one in seen if one.phase.needs_job or (one.phase.is_over and again(one))])
    taken = [work for work in works if work.folder.path not in refusals]
    return taken, [(work, refusals[work.folder.path]) for work in works if work.folder.path in refusals]


def _follow(works: Sequence[Work]) -> Iterator[tuple[Work, Status | InputError]]:
    just_submitted, began = True, time.monotonic()
    with waiting("Queued") as show:
        while works:
            seen = _look_at(works, now=just_submitted)
            for work, status in seen:
                if status.phase is Phase.NEW:
                    yield work, InputError(f"The records of its job, in {work.folder.path}, are gone.")
                elif status.phase.is_over:
                    yield work, status
            enforce_wishes([status for _, status in seen])
            live = [(work, status) for work, status in seen if status.phase.is_live]
            lost = [work for work, status in seen if status.phase is Phase.RETRYING]
            replaced, refusals = _start(lost, lambda _: False) if lost else ([], [])
            yield from refusals
            works, just_submitted = [*(work for work, _ in live), *replaced], bool(replaced)
            is_queued = bool(live) and all(status.phase is Phase.QUEUED for _, status in live)
            show(is_queued and time.monotonic() - began > POLL_SECONDS)
            pause(min(max(0.05, (time.monotonic() - began) / 10), POLL_SECONDS) if works else 0)


def _look_at(works: Sequence[Work], now: bool) -> list[tuple[Work, Status]]:
    return list(zip(works, watcher.poll([work.folder for work in works], now), strict=True))
