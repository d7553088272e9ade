"""Whether a run's owner may still be at work, from what it last wrote to the store."""

import os
from dataclasses import dataclass
from pathlib import Path

from trainflow.errors import TrainflowError
from trainflow.processes import Process
from trainflow.runs.run import is_folder_of
from trainflow.stored.first_release import last_write
from trainflow.stored.stored_run import StoredRun

BEAT_SECONDS = 300
"""A live flow writes at least this often."""
SILENT_SECONDS = 3 * BEAT_SECONDS


@dataclass(frozen=True)
class LastWord:
    """What an owner was doing when it was last heard of, if that was not the end of its work."""

    what: str
    time: float


def last_word(run: StoredRun, taker: Path) -> LastWord | None:
    """`taker` is the folder that asks."""
    owner, summary = run.owner, run.summary
    if summary.number != owner.number and owner.process and owner.since:
        is_this_launch = owner.process.pid == os.getpid() and owner.folders[-1] == taker
        is_at_it = owner.process.is_alive() and not is_this_launch
        if is_at_it or not _is_gone(owner.process, owner.folders[-1], owner.owner):
            return LastWord("it took the run over", owner.since)
        return None
    if not summary.time or not summary.process or not summary.state:
        written = last_write(run.store) if owner.folders[-1] != taker else None
        return LastWord("it wrote to the store", written) if written else None
    if _is_gone(summary.process, Path(summary.folder), owner.owner):
        return None
    if not summary.state.is_over:
        job = f" (job {summary.job_id})" if summary.job_id else ""
        return LastWord(f"it was {summary.state}{job}", summary.time)
    if summary.is_attended and (summary.process.is_alive() or not summary.process.is_here):
        return LastWord("its flow was at work", summary.time)
    return None


def _is_gone(writer: Process, folder: Path, owner: str) -> bool:
    """A job ends once its folder is deleted. Only on the same host is a path known to mean the same folder."""
    try:
        return writer.is_here and not is_folder_of(owner, folder)
    except (TrainflowError, OSError):
        return False
