"""Where each piece of work stands, from its records and one query to each executor."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum

from trainflow import disk
from trainflow.errors import TrainflowError
from trainflow.jobs.attempts import (
    FAILURES,
    FULL_DISK,
    INTERRUPTIONS,
    Attempt,
    Outcome,
    reason_to_give_up,
    unloadable_step,
)
from trainflow.jobs.closing import close_abandoned
from trainflow.jobs.folder import (
    DEFERRED,
    HELD,
    NOT_SUBMITTED,
    VANISHED,
    End,
    Executor,
    JobFolder,
    Submission,
    Wish,
    tail,
)
from trainflow.jobs.local_queue import LocalQueue
from trainflow.jobs.queue import Job, JobState, Presence, Queue
from trainflow.jobs.slurm_queue import SlurmQueue
from trainflow.jobs.spec import Limits
from trainflow.secret_values import masked_text

QUEUES: dict[Executor, Queue] = {"local": LocalQueue(), "slurm": SlurmQueue()}

# A job that is in no list counts as never submitted once its submitter has been gone, or silent, for this long. A job
# that turns up later all the same finds that verdict in its folder, and exits.
_SBATCH_SECONDS = 15
_SUBMITTER_SECONDS = 300
JUST_SUBMITTED = "not in the queue yet"


class Phase(StrEnum):
    """Where a piece of work stands, over all its jobs."""

    NEW = "new"
    QUEUED = "queued"
    RUNNING = "running"
    UNKNOWN = "unknown"
    """The executor cannot say just now. That is never a reason to submit again."""
    RETRYING = "retrying"
    """Its job has ended, and it may have another."""
    WAITING = "waiting"
    """It is to have a job, and Slurm has no room for one just now, or what it begins with is not there yet."""
    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    FAILED = "failed"
    DROPPED = "dropped"
    """Its user has ended it for good, whatever it had come to."""

    @property
    def is_live(self) -> bool:
        return self in {Phase.QUEUED, Phase.RUNNING, Phase.UNKNOWN}

    @property
    def is_between_jobs(self) -> bool:
        """Whether it has been launched, and its next job would go on with that series."""
        return self in {Phase.RETRYING, Phase.WAITING}

    @property
    def needs_job(self) -> bool:
        return self is Phase.NEW or self.is_between_jobs

    @property
    def is_over(self) -> bool:
        return not self.is_live and not self.needs_job


@dataclass(frozen=True)
class Status:
    """A piece of work, as it was observed at one moment."""

    folder: JobFolder
    phase: Phase
    submissions: int
    """How many were on record. Whoever acts on this status takes the next number, or learns that it is stale."""
    submission: Submission | None = None
    job_id: str | None = None
    detail: str = ""
    """Why it waits, or why it ended."""
    attempts: list[Attempt] = field(default_factory=list)
    """Those of every series, oldest first."""
    error: Exception | None = None
    """What kept its records from being read or written. Its phase is then unknown."""
    is_held: bool = False
    """It is waiting for something other than room."""
    expected_start: float | None = None
    """Slurm's guess, while it is queued."""

    def __str__(self) -> str:
        job = f" (job {self.job_id})" if self.job_id else ""
        return f"{self.phase}{job}: {self.detail}" if self.detail else f"{self.phase}{job}"

    @property
    def wish(self) -> Wish:
        try:
            return self.folder.wish(self.submission.series) if self.submission else Wish.RUN
        except (TrainflowError, OSError):
            if not self.error:
                raise
            return Wish.RUN  # Its phase is unknown, so it gets no new job.

    def require_readable(self) -> None:
        """For whoever is about to act on it. A full disk keeps nothing from being read."""
        if self.error and not disk.is_full(self.error):
            raise TrainflowError(f"{self.folder.path}: {self.detail}") from self.error

    @property
    def had_checkpoints(self) -> bool:
        """Whether any attempt ended with a checkpoint on the disk."""
        return any(attempt.last_step is not None for attempt in self.attempts)

    @property
    def series(self) -> list[Attempt]:
        """The attempts since the user last launched it."""
        return [one for one in self.attempts if self.submission and one.series == self.submission.series]

    def log_tail(self, lines: int = 20, attempt: Attempt | None = None) -> str:
        """The end of the log that best explains an attempt, by default the last: the failing rank's, or the job's."""
        last = attempt or (self.attempts[-1] if self.attempts else None)
        output = last and tail(self.folder.rank_log(last.number, last.failed_rank or 0), lines)
        return masked_text(output or tail(self.folder.job_log, lines))


def observe(folders: Sequence[JobFolder]) -> list[Status]:
    """The status of each folder's work. The end of a job that has left the queue is recorded on the way.

    Work whose records cannot be read or written is unknown, and says why. No other work is the worse for it.
    """
    statuses, jobs = dict[JobFolder, Status](), list[Job]()
    for folder in folders:
        statuses[folder] = Status(folder, Phase.NEW, 0)
        with _unknown_on_error(statuses, folder):
            count, submission = folder.last("submission"), folder.current_submission()
            statuses[folder] = Status(folder, Phase.NEW, count, submission)
            if not submission:
                statuses[folder] = _without_a_job(folder, count)
            elif folder.end(submission.number):
                statuses[folder] = _status(folder, count, submission, None)
            else:
                jobs.append(Job(folder, submission, folder.receipt(submission.number)))
    for executor, queue in QUEUES.items():
        own = [job for job in jobs if job.submission.executor == executor]
        for job, state in zip(own, disk.patiently(queue.states, own) if own else (), strict=True):
            folder, count = job.folder, statuses[job.folder].submissions
            with _unknown_on_error(statuses, folder):
                try:
                    if end := _end_of(job, state):
                        _settle(job, end)
                finally:  # On a full disk, what can be read is still shown.
                    statuses[folder] = _status(folder, count, job.submission, state)
    return [statuses[folder] for folder in folders]


def as_recorded(folder: JobFolder) -> Status:
    """What the records alone say, for where the executor is not to be asked, or is another site's."""
    count, submission = folder.last("submission"), folder.current_submission()
    if not submission:
        return _without_a_job(folder, count)
    last = folder.attempt(number) if (number := folder.last("attempt")) else None
    if last and last.submission == submission.number:
        presence = (
            Presence.RUNNING if last.ended is None else Presence.QUEUED if last.was_requeued else Presence.UNKNOWN
        )
        return _status(folder, count, submission, JobState(presence, job_id=last.job_id))
    receipt = folder.receipt(submission.number)
    return _status(folder, count, submission, JobState(Presence.QUEUED, job_id=receipt.job_id if receipt else None))


@contextmanager
def _unknown_on_error(statuses: dict[JobFolder, Status], folder: JobFolder) -> Iterator[None]:
    try:
        yield
    except (TrainflowError, OSError) as error:
        problem = "its job has ended, and there is no room to record that" if disk.is_full(error) else "its records"
        if not (known := statuses[folder]).phase.is_over:
            statuses[folder] = replace(known, phase=Phase.UNKNOWN, detail=f"{problem}: {error}", error=error)


def phase_after(end: End, attempts: Sequence[Attempt], wish: Wish, limits: Limits) -> tuple[Phase, str]:
    """What follows a job's end, given the attempts of its series."""
    last = attempts[-1] if attempts else None
    if last and last.outcome is Outcome.FINISHED:
        return Phase.FINISHED, ""
    if wish is Wish.CANCEL:
        return Phase.CANCELLED, ""
    if wish is Wish.STOP:
        return Phase.STOPPED, ""
    if end.state == HELD and not (last and last.outcome is Outcome.REFUSED):
        return Phase.WAITING, end.reason
    if end.state == DEFERRED:
        return Phase.WAITING, f"Slurm cannot take its job yet: {end.reason}"
    if last and last.outcome in {Outcome.STOPPED_EARLY, Outcome.CANCELLED}:
        return Phase(last.outcome), last.detail
    if not end.state.startswith("CANCELLED") and (step := unloadable_step(attempts, limits)) is not None:
        return Phase.RETRYING, f"every attempt from step {step} failed, so the next starts from an earlier checkpoint"
    if reason := reason_to_give_up(attempts, limits):
        return Phase.FAILED, reason
    if end.state.startswith("CANCELLED"):
        return Phase.CANCELLED, f"Slurm says {end.state}"
    # A pending array member that is cancelled leaves no trace, and a cancel must never be undone.
    is_explained = last and last.outcome in {*FAILURES, Outcome.LOST, Outcome.DIVERGED} and not last.was_requeued
    if end.state == VANISHED and not is_explained:
        return Phase.CANCELLED, "its job left the queue without a trace"
    return Phase.RETRYING, str(last) if last and end.state != NOT_SUBMITTED else "its submission did not arrive"


def _end_of(job: Job, state: JobState) -> End | None:
    if state.presence is Presence.ENDED:
        return End(state.state, state.job_id)
    if state.presence not in {Presence.ABSENT, Presence.UNACCOUNTED}:
        return None
    attempts = [attempt for attempt in job.folder.attempts() if attempt.submission == job.submission.number]
    job_id = attempts[-1].job_id if attempts else job.receipt and job.receipt.job_id
    if job_id:
        explained = attempts and attempts[-1].outcome not in {None, *INTERRUPTIONS} and not attempts[-1].was_requeued
        explained = explained or job.folder.wish(job.submission.series) in {Wish.STOP, Wish.CANCEL}
        return End(VANISHED, job_id) if explained or state.presence is Presence.ABSENT else None
    submitter, age = job.submission.submitter, time.time() - job.submission.created
    if job.receipt:
        overdue = time.time() - job.receipt.time > _SBATCH_SECONDS
    else:
        overdue = age > (_SBATCH_SECONDS if submitter.is_here and not submitter.is_alive() else _SUBMITTER_SECONDS)
    return End(NOT_SUBMITTED) if overdue else None


def _settle(job: Job, end: End) -> None:
    """Record what the job could not record itself."""
    folder, submission = job.folder, job.submission
    attempts = folder.attempts()
    own = [attempt for attempt in attempts if attempt.submission == submission.number]
    cancelled = end.state.startswith("CANCELLED")
    wanted = folder.wish(submission.series) in {Wish.RUN, Wish.DETACH}
    was_full = folder.met_full_disk(submission.token)
    detail = f"the job ended as {end.state}, and {FULL_DISK}" if was_full else f"the job ended as {end.state}"
    if own and own[-1].ended is None and end.state != NOT_SUBMITTED:
        crashed = end.state in {"FAILED", "OUT_OF_MEMORY"} and not was_full
        outcome = Outcome.CANCELLED if cancelled else Outcome.CRASHED if crashed else Outcome.LOST
        close_abandoned(folder, own[-1], outcome, detail)
    elif (was_full or not own) and wanted and not cancelled and end.state not in {NOT_SUBMITTED, VANISHED}:
        now, detail = time.time(), f"{detail}; see {folder.job_log}"
        numbers = len(attempts) + 1, submission.number, submission.series
        outcome = Outcome.LOST if was_full else Outcome.NOT_STARTED
        folder.add_attempt(Attempt(*numbers, end.job_id or "", now, ended=now, outcome=outcome, detail=detail))
    folder.unmark_full_disk(submission.token)
    folder.add_end(submission.number, end)


def _without_a_job(folder: JobFolder, count: int) -> Status:
    return Status(folder, Phase.DROPPED if folder.is_dropped() else Phase.NEW, count)


def _status(folder: JobFolder, count: int, submission: Submission, state: JobState | None) -> Status:
    # The end is read first: the attempts that come after it are final.
    end = folder.end(submission.number)
    attempts, wish = folder.attempts(), folder.wish(submission.series)
    series = [attempt for attempt in attempts if attempt.series == submission.series]
    is_dropped = wish is Wish.CANCEL and folder.is_dropped()
    if end:
        phase, detail = (Phase.DROPPED, "") if is_dropped else phase_after(end, series, wish, submission.spec.limits)
        ran_last = series[-1].job_id if series and series[-1].submission == submission.number else None
        is_held = phase is Phase.WAITING and end.state == HELD
        return Status(folder, phase, count, submission, ran_last or end.job_id, detail, attempts, is_held=is_held)
    state = state or JobState(Presence.UNKNOWN)  # Its end was there a moment ago.
    phase = {Presence.QUEUED: Phase.QUEUED, Presence.RUNNING: Phase.RUNNING}.get(state.presence, Phase.UNKNOWN)
    if phase is Phase.UNKNOWN and series and series[-1].outcome is Outcome.FINISHED:
        phase = Phase.DROPPED if is_dropped else Phase.FINISHED
        return Status(folder, phase, count, submission, series[-1].job_id, "", attempts)
    unusual = state.state.lower() if state.state not in {"PENDING", "RUNNING"} else ""
    detail = state.reason or unusual or (JUST_SUBMITTED if state.presence is Presence.ABSENT else "")
    return Status(folder, phase, count, submission, state.job_id, detail, attempts, expected_start=state.expected_start)
