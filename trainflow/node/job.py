"""The leader of a job: it makes sure that the job is wanted and alone, and runs attempts for as long as it can."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from trainflow.jobs.attempts import FAILURES, Attempt, Outcome, backoff, fruitless_failures
from trainflow.jobs.closing import close_abandoned
from trainflow.jobs.folder import NOT_SUBMITTED, REFUSED, Claim, JobFolder, Submission, Wish
from trainflow.jobs.queue import Job
from trainflow.jobs.watch import QUEUES
from trainflow.node.attempt import AttemptRunner
from trainflow.node.hosts import Host, LocalHost
from trainflow.node.insisting import insist
from trainflow.node.recovery import Allocation, Move, next_move
from trainflow.node.requeueing import requeue
from trainflow.node.rollback import why_wait_for_a_flow
from trainflow.node.signals import Signals
from trainflow.node.silence import Silence
from trainflow.node.slurm_host import SlurmHost
from trainflow.node.wanted import is_superseded, reason_to_exit
from trainflow.processes import Process

log = logging.getLogger(__name__)

R = TypeVar("R")

_CLAIM_PATIENCE = 120
_NOT_ALONE = 75


def run_job(folder: JobFolder, number: int, srun: Sequence[str]) -> int:
    signals = Signals()
    submission = insist(lambda: folder.submission(number), folder, "")
    if not submission.spec.command:
        log.error("The job exits, since the record of its submission is damaged. A flow submits another.")
        return 1

    def surely(work: Callable[..., R], *arguments: object) -> R:
        return insist(
            lambda: work(folder, submission, *arguments), folder, submission.token, lambda: signals.terminated
        )

    deputy = sys.executable, "-I", sys.argv[0], "deputy", str(folder.path), str(number)
    host: Host = SlurmHost(submission, srun, deputy) if submission.executor == "slurm" else LocalHost(submission)
    if not surely(reason_to_exit):
        host.guard()
        if not surely(_take_claim, host):
            log.error("Job %s exits: another job holds the claim.", host.job_id)
            return _NOT_ALONE
        surely(_close_predecessor, host)
    outcome, silence = None, Silence()
    while not (reason := surely(reason_to_exit)):
        outcome = AttemptRunner(folder, submission, host, signals, silence, in_place=bool(outcome)).run().outcome
        if not surely(reason_to_exit) and not surely(_goes_on_here, host, signals):
            return 1
    log.info("Job %s exits: %s.", host.job_id, reason)
    host.cancel_followers()
    return 0 if outcome in {None, Outcome.FINISHED, Outcome.STOPPED} else 1


def _goes_on_here(folder: JobFolder, submission: Submission, host: Host, signals: Signals) -> bool:
    """Make the move that follows an attempt. Returns False where the job is to end."""
    attempts, limits = folder.attempts(), submission.spec.limits
    training, last = submission.spec.training, attempts[-1]
    has_saved = bool(training) and folder.has_saved()

    def must_end() -> bool:
        return signals.terminated or folder.wish(submission.series) in {Wish.STOP, Wish.CANCEL}

    def move() -> Move:
        if training and why_wait_for_a_flow(last.divergence, last.last_step, training):
            return Move.EXIT
        allocation = host.allocation(attempts, must_end) if limits.in_place else None
        if host.has_scheduler and (not allocation or signals.was_warned or signals.terminated):
            allocation = Allocation(seconds=0)
        return next_move(last, limits, has_saved, allocation)

    chosen = move()
    if chosen is Move.RESTART and last.outcome in FAILURES:
        failures = fruitless_failures([attempt for attempt in attempts if attempt.series == submission.series])
        if seconds := backoff(len(failures)):
            _pause(seconds, lambda: must_end() or signals.warned)
            chosen = move()
    is_ending = signals.terminated or (chosen is Move.REQUEUE and host.is_ending())  # SIGTERM may be on its way.
    if is_ending and (why := host.explain_termination())[0] is Outcome.CANCELLED:
        _record_cancel(folder, submission, host, why[1])
    if reason_to_exit(folder, submission):  # The user has spoken meanwhile, which the caller sees to.
        return True
    if chosen is Move.REQUEUE:
        folder.mend_submission(submission)
        log.info("Job %s gives its nodes back.", host.job_id)
        requeue(folder, submission, host, attempts)
    elif chosen is Move.EXIT:
        host.steer_followers(attempts)
    return chosen is Move.RESTART


def _pause(seconds: float, is_cut_short: Callable[[], bool]) -> None:
    """What made several attempts fail may need a moment to pass."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not is_cut_short():
        time.sleep(0.5)


def _take_claim(folder: JobFolder, submission: Submission, host: Host) -> bool:
    """Take the next claim once its holder has provably ended. A requeued job keeps its own."""
    deadline = time.monotonic() + submission.spec.limits.grace + _CLAIM_PATIENCE
    folder.mend_last_attempt()
    while time.monotonic() < deadline and not is_superseded(folder, submission):
        holder = folder.claim()
        if holder and (holder.submission, holder.job_id) == (submission.number, host.job_id):
            return True
        if holder and not _has_ended(folder, holder):
            time.sleep(2)
        elif folder.add_claim(
            Claim(holder.number + 1 if holder else 1, submission.number, host.job_id, Process.of(os.getpid()))
        ):
            return True
    return False


def _has_ended(folder: JobFolder, holder: Claim) -> bool:
    if (end := folder.end(holder.submission)) and end.state not in {NOT_SUBMITTED, REFUSED}:
        return True
    submission = folder.submission(holder.submission)
    return QUEUES[submission.executor].has_ended(Job(folder, submission, None), holder)


def _close_predecessor(folder: JobFolder, submission: Submission, host: Host) -> None:
    attempts = folder.attempts()
    if attempts and attempts[-1].ended is None:
        close_abandoned(folder, attempts[-1], Outcome.LOST, "its job ended without a word, as when a node fails")
    if host.follows_a_cancel():
        _record_cancel(folder, submission, host, "the job before it was cancelled")


def _record_cancel(folder: JobFolder, submission: Submission, host: Host, detail: str) -> None:
    """Of one that came while no attempt ran. Slurm forgets it."""
    now, numbers = time.time(), (folder.last("attempt") + 1, submission.number, submission.series)
    folder.add_attempt(Attempt(*numbers, host.job_id, now, ended=now, outcome=Outcome.CANCELLED, detail=detail))
