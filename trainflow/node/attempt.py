"""One attempt, as the job's leader runs it."""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from trainflow import disk
from trainflow.checkpoints import Checkpoint
from trainflow.checkpoints.keeper import TrainerState
from trainflow.errors import TransientError
from trainflow.jobs.attempts import FULL_DISK, Attempt, Outcome, reason_to_give_up
from trainflow.jobs.closing import closed
from trainflow.jobs.folder import JobFolder, Submission, Wish
from trainflow.node import family
from trainflow.node.hang import HangDetector, Stopwatch
from trainflow.node.hosts import Child, Host
from trainflow.node.insisting import insist
from trainflow.node.judging import judge_attempt
from trainflow.node.reports import Ending, Reports, Start, stamp
from trainflow.node.saves import SaveWatcher
from trainflow.node.starting import CannotStart, checkpoints_to_start_from
from trainflow.processes import free_port

log = logging.getLogger(__name__)

R = TypeVar("R")

_SHORT_GRACE = 10
"""For an attempt that nobody is waiting to save."""
_STUCK_SECONDS = 30


class Signals:
    """SIGUSR2 warns of the time limit or a preemption. SIGTERM means that the end has begun."""

    def __init__(self) -> None:
        self.warned = self.terminated = False
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "warned", True))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        signal.signal(signal.SIGUSR1, lambda *_: None)


def is_superseded(folder: JobFolder, submission: Submission) -> bool:
    """Whether a submission was recorded as ended, or another has followed it."""
    return bool(folder.end(submission.number)) or folder.last("submission") != submission.number


class AttemptRunner:
    """The leader's part in one attempt, from starting its tasks to recording its outcome."""

    def __init__(self, folder: JobFolder, submission: Submission, host: Host, signals: Signals) -> None:
        self.folder, self.submission, self.host, self.signals = folder, submission, host, signals
        self.spec, self.limits = submission.spec, submission.spec.limits
        number = self._insist(lambda: folder.last("attempt")) + 1
        self.attempt = Attempt(number, submission.number, submission.series, host.job_id, time.time(), host.nodes())
        self.reports = Reports(folder, number)
        self._children: list[Child] = []
        self._deadline = float("inf")
        self._termination_seen = False
        self._stopwatch = Stopwatch()
        self._next_look = 0.0
        self._hang: HangDetector | None = None
        self._saves: SaveWatcher | None = None
        self._is_on_record = True

    def run(self) -> Attempt:
        try:
            return self._run()
        except (OSError, TransientError):
            if self.signals.terminated and not self._termination_seen:  # It came while we waited for the disk.
                self._on_termination()
            raise

    def _run(self) -> Attempt:
        if not self._insist(lambda: self.folder.add_attempt(self.attempt)):
            raise FileExistsError(f"another job has started attempt {self.attempt.number}")
        try:
            checkpoints = self._insist(self._prepare)
        except CannotStart as refusal:
            checkpoints = []
            self._update(outcome=refusal.outcome, detail=str(refusal))
        self.folder.unmark_full_disk(self.submission.token)
        if self.limits.health_check and not self.attempt.outcome:
            self._run_tasks("health")
            if unhealthy := self._insist(self.reports.unhealthy):
                evidence = "; ".join(f"on {node}, {evidence}" for node, evidence in unhealthy.items())
                self._update(outcome=Outcome.UNHEALTHY, detail=evidence, bad_nodes=unhealthy)
        if not self.attempt.outcome:
            self._hang = self._hang_detector()
            if self.spec.training:
                self._saves = SaveWatcher(self.folder, self.spec.training, checkpoints, self._is_trainer_running)
                self._saves.start()
            self._run_tasks("task")
        if not family.kill_all(family.mark(self.folder.path, self.attempt.number)):
            here = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            self._update(bad_nodes=self.attempt.bad_nodes | {here: family.UNKILLABLE})
        if self._saves:
            self._take_last_save(self._saves)
        self._insist(self._close)
        self.folder.unmark_full_disk(self.submission.token)
        log.info("Attempt %s: %s", self.attempt.number, self.attempt)
        return self.attempt

    def _close(self) -> None:
        self._look_at_output()
        exits = self.reports.exits()
        attempt = closed(self.attempt, self.spec.training)
        attempt = replace(attempt, bad_nodes=self.reports.unhealthy() | attempt.bad_nodes)
        attempt = replace(attempt, **judge_attempt(attempt, exits, self.submission))
        if attempt.outcome in {Outcome.CRASHED, Outcome.HUNG} and self.folder.met_full_disk(self.submission.token):
            attempt = replace(attempt, outcome=Outcome.INTERRUPTED, detail=f"{FULL_DISK}, and {attempt.detail}")
        self.folder.exit_if_deleted(self.submission.token)
        self.folder.write_attempt(attempt)
        self.attempt = attempt

    def _is_trainer_running(self) -> bool:
        return not self.attempt.outcome and self._deadline == float("inf")

    def _take_last_save(self, saves: SaveWatcher) -> None:
        """It decides whether the plan was met, and a flow can upload it while the job is queued again."""
        exited_well = self._insist(lambda: self.reports.exited_well(self.submission.tasks))
        saves.finish(TrainerState.EXITED_WELL if exited_well else TrainerState.FAILED, self._must_end)
        if saves.lower and self.attempt.outcome is not Outcome.CANCELLED:
            self._update(outcome=Outcome.STARTED_OVER, detail=saves.explain())
            if not self._insist(lambda: self.folder.has_attempt(self.attempt.number + 1)):
                self._insist(lambda: saves.undo(self.attempt.number))
        if self.signals.terminated and self.attempt.outcome is Outcome.INTERRUPTED:  # It came during a long copy.
            self._insist(self._look)

    def _insist(self, work: Callable[[], R]) -> R:
        return insist(work, self.folder, self.submission.token, self._must_end)

    def _must_end(self) -> bool:
        return self.signals.terminated

    def _prepare(self) -> list[Checkpoint]:
        """Wait out what is left of earlier attempts, whose tasks end as they see ours, then pick the checkpoint."""
        self.folder.mend_submission(self.submission)
        for earlier in self.folder.attempts()[-4:-1]:
            family.kill_all(family.mark(self.folder.path, earlier.number))
            if earlier.number == self.attempt.number - 1 or not earlier.first_output:
                Reports(self.folder, earlier.number).await_silence()
        number, training = self.attempt.number, self.spec.training
        checkpoints = checkpoints_to_start_from(self.folder, training, number, self._must_end) if training else []
        if checkpoints:
            self._update(resume_from=str(checkpoints[-1].trainers_path), resume_step=checkpoints[-1].step)
        resume_from = self.attempt.resume_from
        values = self.spec.values | {
            "attempt": str(number),
            "resume_from": resume_from,
            "resume_step": str(checkpoints[-1].step) if checkpoints else "",
            "resuming": "1" if resume_from or number > 1 else "",
            "heartbeat": str(self.reports.heartbeat),
            "signal": self.limits.signal,
            "world_size": str(self.submission.tasks),
            "node_count": str(len(self.attempt.nodes) or 1),
            "master_addr": self.host.address(),
            "master_port": str(free_port("")),
        }
        for logs in self.folder.job_log.parent, self.folder.rank_log(number, 0).parent:
            disk.make_folder(logs, parents=False)  # One by one, so that a run that was just deleted stays so.
        self.reports.write_start(Start(self.spec.work_dir, values))
        log.info("Attempt %s, in job %s, starts from %s", number, self.host.job_id, resume_from or "the beginning")
        return checkpoints

    def _hang_detector(self) -> HangDetector | None:
        if not self.limits.hang_timeout:
            return None
        self._stopwatch = Stopwatch()
        logs = [self.folder.rank_log(self.attempt.number, rank) for rank in range(self.submission.tasks)]
        checkpoint_dir = self.spec.training.checkpoint_dir if self.spec.training else None
        timeouts = self.limits.hang_timeout, self.limits.startup_timeout
        return HangDetector([self.reports.heartbeat, *logs], checkpoint_dir, *timeouts)

    def _run_tasks(self, role: str) -> None:
        self._insist(self._look)
        if self.attempt.outcome:
            return
        command = [self.spec.values["python"], "-I", sys.argv[0], role, str(self.folder.path), str(self.attempt.number)]
        try:
            self._children = self.host.launch(command, self.spec.work_dir)
        except OSError as error:
            self._update(outcome=Outcome.NOT_STARTED, detail=str(error))
            return
        while None in (statuses := [child.poll() for child in self._children]):
            if any(statuses) and self._deadline == float("inf"):
                self._tell_tasks(Ending(min(self.limits.grace, _SHORT_GRACE)))
            with suppress(OSError, TransientError):  # A file system that stalls must not end the training.
                self._look()
            if time.monotonic() > self._deadline:
                for child in self._children:
                    child.kill()
            if time.monotonic() > self._deadline + _STUCK_SECONDS:
                break  # Not even that has ended them.
            time.sleep(0.05)
        # When a node fails, srun may exit with 0 before any task has reported.
        done = sum(not report.interrupted for report in self._insist(self.reports.exits))
        cut_short = any(statuses) or (role == "task" and done < self.submission.tasks)
        if cut_short and not self.attempt.outcome and not self.host.restarts_in_place:
            self._update(bad_nodes=self.host.failed_nodes())
            time.sleep(1)  # srun and the tasks may hear of a failed node just before we do.
        if self.signals.terminated:
            self._insist(self._look)

    def _look(self) -> None:
        """See whether there is a reason to end the attempt."""
        if self.signals.terminated and not self._termination_seen:
            self._termination_seen = True
            self._on_termination()
        if self.signals.warned:
            self.signals.warned = False
            self._end(Outcome.INTERRUPTED, "warned of the time limit or a preemption", Ending(self.limits.grace))
        if time.monotonic() < self._next_look:
            return
        self._next_look, seconds = time.monotonic() + 0.5, self._stopwatch.seconds()
        self.folder.exit_if_deleted(self.submission.token)
        self._look_at_output()
        if not self._is_on_record:
            self._update()
        wish, limit = self.folder.wish(self.submission.series), self.submission.time_limit
        if wish is Wish.CANCEL:
            self._end(Outcome.CANCELLED, "", Ending(min(self.limits.grace, _SHORT_GRACE)))
        elif wish is Wish.STOP:
            self._end(Outcome.STOPPED, "", Ending(self.limits.grace))
        elif self._saves and self._saves.lower:  # With no time to save, which would write over more.
            self._end(Outcome.STARTED_OVER, self._saves.explain(), Ending(0))
        elif is_superseded(self.folder, self.submission):
            self._end(Outcome.STOPPED, "a later job took over", Ending(self.limits.grace))
        elif self.limits.timeout and seconds > self.limits.timeout:
            self._end(Outcome.TIMED_OUT, f"not done after {self.limits.timeout:g} s", Ending(_SHORT_GRACE))
        elif self.host.restarts_in_place and limit and seconds > max(limit - self.limits.grace, limit / 2):
            self._end(Outcome.INTERRUPTED, "the time limit", Ending(self.limits.grace))
        elif self._hang and not self.attempt.outcome and self._hang.is_hung(seconds):
            self.attempt = replace(self.attempt, quiet_since=self._hang.quiet_since)
            detail = f"no progress for {self.limits.hang_timeout:g} s; each rank's log ends with its stack"
            self._end(Outcome.HUNG, detail, Ending(_SHORT_GRACE, dump_stacks=True))

    def _look_at_output(self) -> None:
        if (
            not self.attempt.first_output
            and (found := stamp(self.folder.rank_log(self.attempt.number, 0)))
            and found[0]
        ):
            self._update(first_output=time.time())

    def _on_termination(self) -> None:
        """SIGKILL is near, so all that must happen does now, while the trainer saves."""
        outcome, detail = self.host.explain_termination()
        with suppress(OSError):  # The next leader reads it.
            if self.folder.wish(self.submission.series) is Wish.CANCEL:
                outcome, detail = Outcome.CANCELLED, ""
        cancelled = outcome is Outcome.CANCELLED
        self._end(outcome, detail, Ending(min(self.limits.grace, _SHORT_GRACE) if cancelled else self.limits.grace))
        if cancelled:
            self.host.cancel_followers()
        elif self.attempt.outcome is Outcome.INTERRUPTED:
            self._update(bad_nodes=self.attempt.bad_nodes | self.host.failed_nodes())
            with suppress(OSError):
                if reason_to_give_up(self.folder.attempts(self.submission.series), self.limits):
                    return
                self.folder.mend_submission(self.submission)
            self.host.requeue()

    def _end(self, outcome: Outcome, detail: str, ending: Ending) -> None:
        """The first reason stands, except that what a user asks for beats any other."""
        current = self.attempt.outcome
        by_user = outcome is Outcome.CANCELLED or (outcome is Outcome.STOPPED and current is Outcome.INTERRUPTED)
        if not current or (by_user and current is not outcome):
            self._tell_tasks(ending)
            self._update(outcome=outcome, detail=detail)

    def _tell_tasks(self, ending: Ending) -> None:
        self._deadline = min(self._deadline, time.monotonic() + ending.grace + _STUCK_SECONDS)
        with suppress(OSError):  # On a full disk the signal must still go out.
            self.folder.exit_if_deleted(self.submission.token)  # That looks as if a later job had taken over.
            self.reports.write_ending(ending)
        for child in self._children:
            child.send_signal(signal.SIGUSR2)

    def _update(self, **changes: Any) -> None:
        """A record that cannot be written now is tried again at each look."""
        self.attempt, self._is_on_record = replace(self.attempt, **changes), False
        with suppress(OSError):
            self.folder.exit_if_deleted(self.submission.token)
            self.folder.write_attempt(self.attempt)
            self._is_on_record = True
