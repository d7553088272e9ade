"""One attempt, as the job's leader runs it."""

import logging
import os
import socket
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
from trainflow.jobs.bad_nodes import blamed_twice, choose_nodes
from trainflow.jobs.closing import closed, complete_checkpoints
from trainflow.jobs.culprit import name_ranks
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.folder import JobFolder, Submission, Wish
from trainflow.jobs.spec import Training, warning_seconds
from trainflow.node import family
from trainflow.node.hang import Hang, HangDetector, hang_limit
from trainflow.node.hosts import Host
from trainflow.node.insisting import insist
from trainflow.node.judging import all_done, judged
from trainflow.node.placeholders import start_of
from trainflow.node.recording import Recording
from trainflow.node.reports import SHORT_GRACE, Ending, Reports, stamp
from trainflow.node.rollback import roll_back, still_to_undo, why_wait_for_a_flow
from trainflow.node.saves import SaveWatcher
from trainflow.node.signals import Signals
from trainflow.node.silence import Silence
from trainflow.node.starting import CannotStart, checkpoints_to_start_from, last_trainer
from trainflow.node.step import Step
from trainflow.node.stopwatch import Stopwatch
from trainflow.node.wanted import is_superseded

log = logging.getLogger(__name__)

R = TypeVar("R")


class AttemptRunner:
    """The leader's part in one attempt, from starting its tasks to recording its outcome."""

    def __init__(
        self,
        folder: JobFolder,
        submission: Submission,
        host: Host,
        signals: Signals,
        silence: Silence,
        in_place: bool = False,
    ) -> None:
        self.folder, self.submission, self.host, self.signals = folder, submission, host, signals
        self.spec, self.limits = submission.spec, submission.spec.limits
        self._earlier, self._silence = self._insist(folder.attempts), silence
        number, nodes = len(self._earlier) + 1, choose_nodes(host.nodes(), self._earlier, self.spec.nodes.count)
        self.attempt = Attempt(
            number, submission.number, submission.series, host.job_id, time.time(), nodes, began_in_place=in_place
        )
        self.reports = Reports(folder, number)
        self._step = Step(folder, submission, self.reports, host, silence)
        self._checkpoints: list[Checkpoint] = []
        self._out_of_service: dict[str, str] = {}
        self._termination_seen = False
        self._stopwatch = Stopwatch()
        self._next_look = 0.0
        self._hang: HangDetector | None = None
        self._fell_silent: list[int] = []
        self._saves: SaveWatcher | None = None
        self._recording: Recording | None = None
        self._values: dict[str, str] = {}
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
            self._insist(self._prepare)
        except CannotStart as refusal:
            self._update(outcome=refusal.outcome, detail=str(refusal))
        self.folder.unmark_full_disk(self.submission.token)
        if self.limits.health_check and not self.attempt.outcome:
            self._check_health()
        if not self.attempt.outcome:
            self._hang = self._hang_detector()
            if self.spec.training:
                self._saves = SaveWatcher(self.folder, self.spec.training, self._checkpoints, self._is_trainer_running)
                self._saves.start()
            if self.spec.guarding:
                self._recording = self._insist(
                    lambda: Recording(self.folder, self.submission, [*self._earlier, self.attempt], self._values)
                )
            self._run_tasks("task")
        if not family.kill_all(family.mark(self.folder.path, self.attempt.number)):
            here = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            self._add_bad_nodes({here: family.UNKILLABLE})
        if self._saves:
            self._take_last_save(self._saves)
        if self._recording:
            self._take_last_steps(self._recording)
        self._insist(self._close)
        self.folder.unmark_full_disk(self.submission.token)
        log.info("Attempt %s: %s", self.attempt.number, self.attempt)
        return self.attempt

    def _check_health(self) -> None:
        """A node that fails is swapped for a spare at once, which costs no attempt."""
        while True:
            self._run_tasks("health")
            found = self._insist(self.reports.unhealthy)
            unhealthy = {node: found[node] for node in self.attempt.nodes if node in found}
            if self.attempt.outcome or not unhealthy:
                return
            self._add_bad_nodes(unhealthy)
            nodes = choose_nodes(self.host.nodes(), [*self._earlier, self.attempt], self.spec.nodes.count)
            if len(set(nodes) - found.keys()) < len(self.attempt.nodes):
                evidence = "; ".join(f"on {node}, {evidence}" for node, evidence in unhealthy.items())
                self._update(outcome=Outcome.UNHEALTHY, detail=evidence)
                return
            log.info("Spare nodes take the place of %s, where the health check failed", ", ".join(unhealthy))
            self._update(nodes=nodes)
            self._insist(self._write_start)

    def _close(self) -> None:
        self._look_at_output()
        exits = self.reports.exits()
        attempt = judged(
            closed(self.attempt, self.spec.training),
            exits,
            self.reports.unreported(),
            self.submission,
            self._fell_silent,
        )
        bad_nodes = blamed_twice([*self._earlier, attempt], self.spec.nodes) | self.reports.unhealthy()
        if attempt.culprit and (why := self._out_of_service.get(attempt.culprit.node)):
            bad_nodes[attempt.culprit.node] = why  # Any other that is draining can go on until the job ends.
        attempt = replace(attempt, bad_nodes=bad_nodes | attempt.bad_nodes)
        if self._hang:
            attempt = replace(attempt, longest_silence=self._hang.longest_silence)
        if attempt.outcome in {Outcome.CRASHED, Outcome.HUNG} and self.folder.met_full_disk(self.submission.token):
            attempt = replace(attempt, outcome=Outcome.INTERRUPTED, detail=f"{FULL_DISK}, and {attempt.detail}")
        self.folder.exit_if_deleted(self.submission.token)
        self.folder.write_attempt(attempt)
        self.attempt = attempt

    def _is_trainer_running(self) -> bool:
        return not self.attempt.outcome and not self._step.is_ending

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

    def _take_last_steps(self, recording: Recording) -> None:
        exits = self._insist(self.reports.exits)
        by_itself = not self.attempt.outcome or all_done(exits, self.submission)
        divergence = recording.finish(exits if by_itself else [], self._must_end)
        if not divergence or self.attempt.outcome is Outcome.STARTED_OVER:
            return
        self._update(divergence=divergence)
        if self.attempt.outcome is not Outcome.CANCELLED:
            self._update(outcome=Outcome.DIVERGED, detail=divergence.what)
        if not self._insist(lambda: self.folder.has_attempt(self.attempt.number + 1)):
            self._insist(lambda: self._roll_back(divergence))

    def _roll_back(self, divergence: Divergence) -> None:
        assert self.spec.training
        roll_back(self.folder, self.spec.training, divergence, [*self._earlier, self.attempt])

    def _insist(self, work: Callable[[], R]) -> R:
        return insist(work, self.folder, self.submission.token, self._must_end)

    def _must_end(self) -> bool:
        return self.signals.terminated

    def _prepare(self) -> None:
        """Wait out what is left of earlier attempts, whose tasks end as they see ours, then pick the checkpoint."""
        self.folder.mend_submission(self.submission)
        number, training = self.attempt.number, self.spec.training
        for earlier in self._earlier[-3:]:
            family.kill_all(family.mark(self.folder.path, earlier.number))
            if earlier.number == number - 1 or not earlier.first_output:
                self._silence.await_end(Reports(self.folder, earlier.number))
        self._checkpoints = self._checkpoints_to_start_from(training) if training else []
        for newest in self._checkpoints[-1:]:
            self._update(resume_from=str(newest.trainers_path), resume_step=newest.step)
        for logs in self.folder.job_log.parent, self.folder.rank_log(number, 0).parent:
            disk.make_folder(logs, parents=False)  # One by one, so that a run that was just deleted stays so.
        self._write_start()
        start = self.attempt.resume_from or "the beginning"
        log.info("Attempt %s, in job %s, starts from %s", number, self.host.job_id, start)

    def _checkpoints_to_start_from(self, training: Training) -> list[Checkpoint]:
        if (last := last_trainer(self.folder, self.attempt.number)) and last.attempt.divergence:
            before = complete_checkpoints(training)
            if undone := still_to_undo(last.attempt):
                self._roll_back(undone)
            left = [one.step for one in complete_checkpoints(training)]
            # Before a new submission, a flow has done what it can about the checkpoints that it saw.
            is_new = last.attempt.submission == self.submission.number or len(left) < len(before)
            if is_new and (why := why_wait_for_a_flow(last.attempt.divergence, max(left, default=None), training)):
                raise CannotStart(Outcome.NOT_STARTED, why)
        return checkpoints_to_start_from(self.folder, training, self.attempt.number, self._must_end)

    def _write_start(self) -> None:
        start = start_of(self.attempt, self.submission, self.host, self._earlier)
        self.reports.write_start(start)
        self._values = start.values

    def _hang_detector(self) -> HangDetector | None:
        longest_silence = max((attempt.longest_silence for attempt in self._earlier), default=0)
        if not hang_limit(self.limits, longest_silence):
            return None
        self._stopwatch = Stopwatch()
        nodes = len(self.attempt.nodes) or 1
        return HangDetector(self.folder, self.submission, self.attempt.number, nodes, longest_silence)

    def _run_tasks(self, role: str) -> None:
        self._insist(self._look)
        if self.attempt.outcome:
            return
        try:
            self._step.start(role, self.attempt.number, self.attempt.nodes)
        except OSError as error:
            self._update(outcome=Outcome.NOT_STARTED, detail=str(error))
            return
        has_failed = self._step.wait(self.attempt.nodes, self._look, self._lose)
        # When a node fails, srun may exit with 0 before any task has reported.
        done = sum(not report.interrupted for report in self._insist(self.reports.exits))
        cut_short = has_failed or (role == "task" and done < self.submission.tasks)
        if cut_short and self.attempt.outcome in {None, Outcome.HUNG, Outcome.LOST} and self.host.has_scheduler:
            self._survey_nodes()
        if self.signals.terminated:
            self._insist(self._look)

    def _survey_nodes(self) -> None:
        """Find out whether it was a node that ended the attempt."""
        if self.host.is_ending():  # srun and the tasks may hear of it just before we do.
            self.signals.terminated = True
            return
        self._out_of_service, held = self.host.failed_nodes(), set(self.host.nodes())
        gone = {node: why for node, why in self._out_of_service.items() if node not in held}
        reported = {report.node for report in self._insist(self.reports.exits)}
        silent = [node for node in self.attempt.nodes if node in held - reported]
        self._lose(gone | (self.host.unreachable(silent) if silent else {}))

    def _lose(self, evidence: dict[str, str]) -> None:
        """Record these nodes as bad. If the trainer's are among those that are gone, that is why it ends."""
        self._add_bad_nodes(evidence)
        if lost := [node for node in self.attempt.nodes if node in evidence and node not in self.host.nodes()]:
            self._end(Outcome.LOST, "; ".join(f"{node} was lost, {evidence[node]}" for node in lost), Ending(0))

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
        self._step.heed_failure()
        wish, limit = self.folder.wish(self.submission.series), self.submission.time_limit
        if wish is Wish.CANCEL:
            self._end(Outcome.CANCELLED, "", Ending(min(self.limits.grace, SHORT_GRACE)))
        elif wish is Wish.STOP:
            self._end(Outcome.STOPPED, "", Ending(self.limits.grace))
        elif self._saves and self._saves.lower:  # With no time to save, which would write over more.
            self._end(Outcome.STARTED_OVER, self._saves.explain(), Ending(0))
        elif self._recording and not self.attempt.outcome and (divergence := self._recording.divergence()):
            self.attempt = replace(self.attempt, divergence=divergence)
            self._end(Outcome.DIVERGED, divergence.what, Ending(0))  # What it would save is of no use.
        elif is_superseded(self.folder, self.submission):
            self._end(Outcome.STOPPED, "a later job took over", Ending(self.limits.grace))
        elif self.limits.timeout and seconds > self.limits.timeout:
            self._end(Outcome.TIMED_OUT, f"not done after {self.limits.timeout:g} s", Ending(SHORT_GRACE))
        elif not self.host.has_scheduler and limit and seconds > limit - warning_seconds(self.limits.grace, limit):
            self._end(Outcome.INTERRUPTED, "the time limit", Ending(self.limits.grace))
        elif self._hang and self._is_trainer_running() and (hang := self._hang.look(seconds)):
            self._end_hang(hang)

    def _end_hang(self, hang: Hang) -> None:
        detail = f"no progress for {hang.limit:.0f} s"
        if hang.ranks:
            detail = f"no sign of life from {name_ranks(hang.ranks)} for {hang.limit:.0f} s, while the others went on"
        self._fell_silent = hang.ranks
        self.attempt = replace(self.attempt, quiet_since=time.time() - hang.silence)
        self._end(Outcome.HUNG, detail, Ending(SHORT_GRACE, dump_stacks=True))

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
        self._end(outcome, detail, Ending(min(self.limits.grace, SHORT_GRACE) if cancelled else self.limits.grace))
        if cancelled:
            self.host.cancel_followers()
        elif self.attempt.outcome is Outcome.INTERRUPTED:
            self._add_bad_nodes(self.host.failed_nodes())
            with suppress(OSError):
                # Only its end shows whether it has brought a checkpoint. If not, the requeued job exits at once.
                is_known = not self.limits.requeues_in_a_row
                if is_known and reason_to_give_up(self.folder.attempts(self.submission.series), self.limits):
                    return
                self.folder.mend_submission(self.submission)
            self.host.requeue([*self._earlier, self.attempt])

    def _end(self, outcome: Outcome, detail: str, ending: Ending) -> None:
        """The first reason stands, except that what a user asks for beats any other."""
        current = self.attempt.outcome
        by_user = outcome is Outcome.CANCELLED or (outcome is Outcome.STOPPED and current is Outcome.INTERRUPTED)
        if not current or (by_user and current is not outcome):
            self._step.end(ending)
            self._update(outcome=outcome, detail=detail)

    def _add_bad_nodes(self, evidence: dict[str, str]) -> None:
        if evidence:
            self._update(bad_nodes=evidence | self.attempt.bad_nodes)

    def _update(self, **changes: Any) -> None:
        """A record that cannot be written now is tried again at each look."""
        self.attempt, self._is_on_record = replace(self.attempt, **changes), False
        with suppress(OSError):
            self.folder.exit_if_deleted(self.submission.token)
            self.folder.write_attempt(self.attempt)
            self._is_on_record = True
