"""Running side work, such as an upload or an evaluation, as jobs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress

from trainflow.errors import TransientError
from trainflow.jobs.control import enforce_wish
from trainflow.jobs.submit import submit
from trainflow.jobs.watch import Phase, Status, Watcher
from trainflow.jobs.work import Work

POLL_SECONDS = 0.5


def run_jobs(
    works: Sequence[Work], *, again: Callable[[Status], bool] = lambda status: False
) -> Iterator[tuple[Work, Status]]:
    """Adopt or submit each work, and yield it once it is over. Call it inside a task.

    Work that is already over is yielded as it is, unless `again` says that it is to run anew. A lost job is replaced,
    and so is a failed one within `limits.max_failures`. The jobs go on if the caller dies or stops iterating.
    """
    watcher, reported = Watcher([work.folder for work in works]), set[int]()
    statuses = watcher.poll()
    wanted = [status.phase.needs_job or (status.phase.is_over and again(status)) for status in statuses]
    while len(reported) < len(works):
        if any(wanted):
            submit(list(compress(zip(works, statuses, strict=True), wanted)))
        else:
            time.sleep(POLL_SECONDS * any(status.phase.is_live for status in statuses))
        statuses = watcher.poll(now=any(wanted))
        wanted = [status.phase.needs_job for status in statuses]
        for index, status in enumerate(statuses):
            if status.phase.is_over and index not in reported:
                reported.add(index)
                yield works[index], status
            with suppress(TransientError):
                enforce_wish(status)


def run_job(
    work: Work, *, again: Callable[[Status], bool] = lambda status: status.phase is not Phase.FINISHED
) -> Status:
    """Run one work to its end. By default, one that had failed or was cancelled is run anew."""
    [(_, status)] = run_jobs([work], again=again)
    return status
