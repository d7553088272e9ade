"""Asking this machine. A local job is a detached process, which a dispatcher starts once there is room for it."""

import signal
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from trainflow.jobs.folder import NOT_SUBMITTED, Claim, read_if_there
from trainflow.jobs.queue import Job, JobState, Presence
from trainflow.processes import Process
from trainflow.records import create_record

_PROCESS = "process.json"


def record_start(inputs: Path, process: Process) -> None:
    create_record(inputs / _PROCESS, {"process": asdict(process)})


def is_waiting(inputs: Path) -> bool:
    return not (inputs / _PROCESS).exists()


class LocalQueue:
    def states(self, jobs: Sequence[Job]) -> list[JobState]:
        return [_state(job) for job in jobs]

    def cancel(self, jobs: Sequence[Job]) -> None:
        # Last first, so that none is started in the room that another leaves.
        for record in (job.folder.inputs(job.submission.token) / _PROCESS for job in reversed(jobs)):
            if not create_record(record, {"process": None}) and (process := _process(record)):
                process.signal(signal.SIGTERM)

    def has_ended(self, job: Job, claim: Claim) -> bool:
        return claim.process.is_here and not claim.process.is_alive()


def _process(record: Path) -> Process | None:
    fields = (read_if_there(record) or {}).get("process")
    return Process(**fields) if fields else None


def _state(job: Job) -> JobState:
    if not job.submission.submitter.is_here:
        return JobState(Presence.UNKNOWN, reason=f"it is a local job on {job.submission.submitter.host}")
    inputs = job.folder.inputs(job.submission.token)
    dispatcher = job.receipt and job.receipt.dispatcher
    # Asked first: a dispatcher that has exited has recorded all that it started.
    dispatching = bool(dispatcher and dispatcher.is_alive())
    if is_waiting(inputs):
        if dispatching:
            return JobState(Presence.QUEUED, "PENDING", reason="waiting for room" * bool(job.submission.index))
        return JobState(Presence.ENDED, NOT_SUBMITTED) if dispatcher else JobState(Presence.ABSENT)
    if not (process := _process(inputs / _PROCESS)):
        return JobState(Presence.ENDED, "CANCELLED")
    if process.is_alive():
        return JobState(Presence.RUNNING, "RUNNING", str(process.pid))
    return JobState(Presence.ENDED, "EXITED", str(process.pid))
