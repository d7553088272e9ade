"""Ending work. The wish is written first, so that it holds for a job that is being submitted or requeued just then."""

import time
from collections.abc import Sequence

from trainflow.jobs.folder import JobFolder, Wish
from trainflow.jobs.queue import Job
from trainflow.jobs.watch import QUEUES, Phase, Status, Watcher


def cancel(status: Status) -> None:
    """End the job now, and let no other follow."""
    if status.submission and not status.phase.is_over:
        status.folder.write_wish(Wish.CANCEL, status.submission.series)
        _cancel_job(status)


def stop(status: Status) -> None:
    """Have the trainer save and exit. The job's runner reads the wish and sends the signal."""
    if status.submission and not status.phase.is_over:
        status.folder.write_wish(Wish.STOP, status.submission.series)
        if status.phase is Phase.QUEUED:
            _cancel_job(status)


def await_ends(folders: Sequence[JobFolder]) -> list[Status]:
    """Wait until no job of these is left, seeing to any that a stop or a cancel has missed."""
    watcher = Watcher(folders)
    while True:
        statuses = watcher.poll()
        if not any(status.phase.is_live for status in statuses):
            return statuses
        for status in statuses:
            enforce_wish(status)
        time.sleep(0.5)


def enforce_wish(status: Status) -> None:
    """Take a job out of the queue if it is no longer wanted. A running one ends by itself."""
    if status.phase is Phase.QUEUED and status.wish in {Wish.STOP, Wish.CANCEL}:
        _cancel_job(status)


def _cancel_job(status: Status) -> None:
    if status.submission and status.phase.is_live:
        QUEUES[status.submission.executor].cancel(Job(status.folder, status.submission, None))
