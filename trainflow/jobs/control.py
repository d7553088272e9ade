"""Ending work. The wish is written first, so that it holds for a job that is being submitted or requeued just then."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs.folder import JobFolder, Wish
from trainflow.jobs.queue import Job
from trainflow.jobs.watch import QUEUES, Phase, Status
from trainflow.jobs.watcher import Watcher


def cancel(statuses: Sequence[Status]) -> None:
    """End the jobs now, and let no other follow. A TransientError means that the wishes are written all the same."""
    _wish_and_cancel(Wish.CANCEL, statuses, jobs=statuses)


def drop(statuses: Sequence[Status]) -> None:
    """As `cancel`, and for good. Work that this ends counts as stopped, if the drop is ever taken back."""
    for status in statuses:
        series = status.submission.series if status.submission else 0
        is_ended_by_this = not status.phase.is_over and status.wish is not Wish.CANCEL
        try:
            status.folder.drop(series, Wish.STOP if is_ended_by_this else status.wish)
        except OSError as error:
            problem = f"{status.folder.records}: {error.strerror}"
            raise TrainflowError(f"The drop is not on record. {problem}. Put that right, and drop it again.") from None
    _cancel_jobs(statuses)


def stop(statuses: Sequence[Status]) -> None:
    """Have the trainers save and exit. A job's runner reads the wish and sends the signal."""
    _wish_and_cancel(Wish.STOP, statuses, jobs=[status for status in statuses if status.phase is Phase.QUEUED])


def await_ends(folders: Sequence[JobFolder], pause: Callable[[float], None] = time.sleep) -> list[Status]:
    """Wait for the jobs that were told to stop or were cancelled, seeing to any that the request has missed."""
    watcher = Watcher()
    while True:
        statuses = watcher.poll(folders)
        if not any(one.phase.is_live and not one.error and one.wish in {Wish.STOP, Wish.CANCEL} for one in statuses):
            return statuses
        enforce_wishes(statuses)
        pause(0.5)


def enforce_wishes(statuses: Sequence[Status]) -> None:
    """Take the jobs that are no longer wanted out of the queue. A running one ends by itself."""
    with suppress(TransientError):
        _cancel_jobs([one for one in statuses if one.phase is Phase.QUEUED and one.wish in {Wish.STOP, Wish.CANCEL}])


def _wish_and_cancel(wish: Wish, statuses: Sequence[Status], jobs: Sequence[Status]) -> None:
    problems = {status.folder: problem for status in statuses if (problem := _write_wish(wish, status))}
    if not problems:
        return _cancel_jobs(jobs)
    first, done = next(iter(problems.values())), ""
    with suppress(TransientError):
        # Without its wish, a job that leaves the queue counts as cancelled, and not as stopped.
        _cancel_jobs([status for status in jobs if wish is Wish.CANCEL or status.folder not in problems])
        if wish is Wish.CANCEL and all(status.submission for status in jobs):
            done = "Any job that it has is cancelled all the same. "
    raise TrainflowError(f"The {wish} is not on record. {first}. {done}Put that right, and {wish} it again.")


def _write_wish(wish: Wish, status: Status) -> str | None:
    """Returns what kept it from being written. A stop never softens a cancel."""
    if not status.submission:
        return f"{status.folder.path}: {status.error}" if status.error else None
    try:
        if not status.phase.is_over and status.folder.wish(status.submission.series) is not Wish.CANCEL:
            status.folder.write_wish(wish, status.submission.series)
    except OSError as error:
        return f"{status.folder.records}: {error.strerror}"
    except TrainflowError as error:
        return str(error).removesuffix(".")
    return None


def _cancel_jobs(statuses: Sequence[Status]) -> None:
    jobs = [Job(one.folder, one.submission, None) for one in statuses if one.submission and one.phase.is_live]
    for executor, queue in QUEUES.items():
        if own := [job for job in jobs if job.submission.executor == executor]:
            queue.cancel(own)
