"""Running side work, such as an upload or an evaluation, as jobs."""

from collections.abc import Callable, Iterator, Sequence

from tasks.background import pause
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
    """Adopt or submit each work, and yield it once it is over, or with its refusal. Call it inside a task.

    Work that is already over is yielded as it is, unless `again` says that it is to run anew. A lost job is replaced,
    and so is a failed one within `limits.max_failures`. The jobs go on if the caller dies or stops iterating.
    """
    pending = _look_at(works, now=True)
    wanted = [(work, one) for work, one in pending if one.phase.needs_job or (one.phase.is_over and again(one))]
    while pending:
        pause(POLL_SECONDS if not wanted and all(status.phase.is_live for _, status in pending) else 0)
        refusals = submit(wanted)
        yield from ((work, refusals[work.folder.path]) for work, _ in pending if work.folder.path in refusals)
        pending = _look_at([work for work, _ in pending if work.folder.path not in refusals], now=bool(wanted))
        for work, status in pending:
            if status.phase is Phase.NEW:
                yield work, InputError(f"The records of its job, in {work.folder.path}, are gone.")
            elif status.phase.is_over:
                yield work, status
        enforce_wishes([status for _, status in pending])
        pending = [(work, one) for work, one in pending if one.phase.is_live or one.phase is Phase.RETRYING]
        wanted = [(work, one) for work, one in pending if one.phase is Phase.RETRYING]


def run_job(work: Work, *, again: Callable[[Status], bool]) -> Status:
    [(_, ending)] = run_jobs([work], again=again)
    if isinstance(ending, InputError):
        raise ending
    return ending


def _look_at(works: Sequence[Work], now: bool) -> list[tuple[Work, Status]]:
    return list(zip(works, watcher.poll([work.folder for work in works], now), strict=True))
