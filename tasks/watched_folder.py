"""One folder under a flow's watch: what it needs, and what the end of each of its tasks means for its inventory."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect.exceptions import UnfinishedRun

from tasks.credentials import Destination
from tasks.due_work import DueCheckpoint, DueFolder, Future
from tasks.evaluate import EvaluationFailed
from tasks.jobs import waiting_under
from tasks.policy.results import Results
from tasks.policy.retries import can_pass
from trainflow import disk
from trainflow.errors import TrainflowError, TransientError
from trainflow.evaluations.scores import Score
from trainflow.jobs import control
from trainflow.jobs.watch import Phase, observe
from trainflow.lifecycle import keys
from trainflow.lifecycle.due import Failure, Need, TaskName, still_open
from trainflow.lifecycle.failing import FailedWork, failed_work, write_failing
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.needs import Goal, Scoring, checkpoint_needs
from trainflow.lifecycle.notices import Notice, Notices
from trainflow.lifecycle.retention import beyond_policy
from trainflow.lifecycle.summary import describe_failure, problems_of
from trainflow.lifecycle.thinning import may_thin
from trainflow.lifecycle.training_jobs import TrainingJob
from trainflow.runs.moves import note_taken_over
from trainflow.runs.run import Run
from trainflow.store.errors import Conflict
from trainflow.store.owner import TakenOver

log = logging.getLogger("trainflow")

UNREADABLE_SECONDS = 120.0
"""How long the checkpoint folder of a run that is over may stay unreadable before the flow leaves it to the next."""
LAGGING_SECONDS = 90.0
"""How long the last checkpoint may take to show here, or to lie still, once its job is over."""
_MOST_EDGES = 20
"""Into one task run of `prune`, `thin` or `write_report`. Any earlier ones say nothing new."""
_WARNED_OF = {"uploads-behind", "disk-full", "unknown-weights", "diverged", "slowed", "loss-unread"}
_SENDING = {TaskName.LIST_PUBLISHED, TaskName.UPLOAD, TaskName.CONVERT, TaskName.UPLOAD_EXPORT, TaskName.SYNC_LOGS}
_DELETING: dict[TaskName, Callable[[Run, Inventory], object]] = {TaskName.PRUNE: beyond_policy, TaskName.THIN: may_thin}
"""Each with whether it could find anything to do."""


class WatchedFolder:
    """With a `job`, the disk is scanned until that is over. Without, the inventory is taken as it is."""

    def __init__(self, inventory: Inventory, goal: Goal, job: TrainingJob | None = None, ended: bool = False) -> None:
        self.inventory, self.goal, self.job = inventory, goal, job
        self.path, self.destination = inventory.folder.path, Destination.of(inventory.folder)
        self.failures: dict[Need, Failure] = {}
        self.sent: set[str] = set()
        """The checkpoints of which this flow has committed an upload."""
        self.synced: list[str] = []
        self.is_closed = job is None
        """No more checkpoints will come."""
        self.is_unreadable = False
        self.is_closing = False
        """Its last report and sync are due, so nothing is to be refreshed in the background any more."""
        self._refresh = threading.Lock()
        self._ended = ended
        self._failing: list[FailedWork] = []
        self._done: set[Need] = set()
        self._found_again: set[Need] = set()
        self._only_stored: set[str] = set()
        """The checkpoints that a listing or `prune` has found in the store, and that are no longer here."""
        self._looked_at: dict[TaskName, object] = {}
        """What `_prunable` gave when `prune`, and `thin`, were last handed out."""
        self._unreadable_since = 0.0
        self._look_until: float | None = None
        self._has_seen_it_live = bool(job and not job.is_over)
        self._succeeded: dict[str, dict[TaskName, Future]] = {}
        """By checkpoint, while that has needs. They are only for the edges of the tasks that follow."""
        self._just_ended: dict[Future, None] = {}
        self._notices = Notices(job, inventory) if job else None
        self._to_notify: dict[Need, tuple[Notice, str | None]] = {}

    def scan(self) -> None:
        """Look for new checkpoints, and for the last time once the trainer is gone."""
        if self.is_closed or not (job := self.job):
            return
        try:
            self.inventory.scan(ended=job.status.phase.is_over)
        except (TrainflowError, OSError) as error:
            self.inventory.warn_once(f"{job.run.name}: {error}")
            self._unreadable_since = self._unreadable_since or time.monotonic()
            is_lasting = not can_pass(error) or time.monotonic() - self._unreadable_since > UNREADABLE_SECONDS
            if job.is_over and is_lasting:
                job.give_up(job.problem or str(error))
                self.is_closed, self.is_unreadable = True, can_pass(error)
        else:
            self._unreadable_since, self.is_closed = 0, job.is_over and not self._is_lagging(job)

    def _is_lagging(self, job: TrainingJob) -> bool:
        """Whether the last checkpoint of a job that has just ended is still to show on this host."""
        if self._look_until is None:
            ended = job.status.attempts[-1].ended if job.status.attempts else None
            # A flow that has watched the end needs no node's clock for it.
            is_recent = self._has_seen_it_live or (ended and time.time() - ended < LAGGING_SECONDS)
            self._look_until = time.monotonic() + (LAGGING_SECONDS if is_recent else 0)
        is_settling = self.inventory.scanner.is_settling and job.status.phase in {Phase.FINISHED, Phase.STOPPED}
        is_behind = job.last_step > self.inventory.newest_step
        return (is_behind or is_settling) and time.monotonic() < self._look_until

    def needs(self, now: float) -> list[Need]:
        """All that is not done, whether or not it is under way."""
        for need in [need for need in self.failures if need.task is TaskName.CONVERT and self._has_changed(need)]:
            del self.failures[need]  # What it lacked may have come.
        for need in [need for need in self.failures if need.checkpoint in self.inventory.scanner.set_aside]:
            del self.failures[need]  # The run has gone on without it.
        job, needs = self.job, list(self._work())
        if self._need(TaskName.LIST_PUBLISHED) not in needs:  # Until then they are not all known.
            self._forget_needless_failures(needs)
        self._write_failing()
        self._succeeded = {need.checkpoint: self._succeeded.get(need.checkpoint, {}) for need in needs}
        if job and (not_before := job.relaunch_time(now)) is not None:
            needs.append(Need(TaskName.SUBMIT_JOB, self.path, name=str(job.status.submissions), not_before=not_before))
        if self.is_closed:
            needs += [need for need in self._closing() if need not in self._done]
        if self._notices and disk.exists(self.path):
            self._add_notices(self._notices.new(self.failures, waiting_under(self.path)))
            if self.is_closed and not still_open(needs, self.failures):
                self._add_notices(self._notices.last(problems_of(self.inventory, self.failures)))
        return needs + [self._need(need.task, need.name) for need in self._to_notify]

    def hand_out(self, needs: Sequence[Need], running: Mapping[Need, Future]) -> tuple[list[DueCheckpoint], DueFolder]:
        """What these needs' tasks are to be given."""
        by_name: dict[str, list[Need]] = {}
        for need in needs:
            by_name.setdefault(need.checkpoint, []).append(need)
        own, inventory, follows = by_name.pop("", []), self.inventory, list[Future]()
        tasks = {need.task for need in own}
        self._looked_at |= dict.fromkeys(tasks & _DELETING.keys(), self._prunable())
        if tasks & {*_DELETING, TaskName.WRITE_REPORT, TaskName.SYNC_LOGS}:
            follows, self._just_ended = list(self._just_ended), {}
        checkpoints = []
        for name, found in by_name.items():
            inputs = {need.after.task: running[need.after] for need in found if need.after and need.after in running}
            earlier = self._succeeded[name] | inputs
            checkpoints.append(DueCheckpoint(found, inventory, inventory.checkpoints[name], self.destination, earlier))
        ended = TaskName.SYNC_LOGS in tasks and self.has_ended()
        notices = {need: self._to_notify[need] for need in own if need.task is TaskName.NOTIFY}
        return checkpoints, DueFolder(own, inventory, self.destination, follows=follows, notices=notices, ended=ended)

    @contextmanager
    def refreshing(self) -> Iterator[bool]:
        """For writing its reports or syncing its logs in the background. Gives whether that may still be done."""
        with self._refresh:
            yield not self.is_closing

    def end_refreshes(self, wait: bool = False) -> bool:
        """Returns False while one is still under way, which would write over the last report or sync."""
        self.is_closing = True
        if is_free := self._refresh.acquire(blocking=wait):
            self._refresh.release()
        return is_free

    def let_go(self, error: TakenOver) -> None:
        """The run has gone on elsewhere, so its job here saves and stops."""
        if self.job and not self.job.problem:
            with suppress(TrainflowError, OSError):
                if self.job.run.is_still_here():
                    note_taken_over(self.path, error)
                    control.stop([self.job.status])
            self.job.give_up(str(error))

    def has_ended(self) -> bool:
        """Whether no trainer is running."""
        if self.job:
            return self.job.status.phase.is_over
        run = self.inventory.folder.run
        return bool(self._ended or (run and observe([run.jobs])[0].phase.is_over))

    def note_ended(self, need: Need, future: Future, now: float) -> None:
        """Take in a task run's result, or its error."""
        try:
            result = future.result(raise_on_failure=False)
        except UnfinishedRun as error:
            if need.after:
                return  # It never started, since that failed. It is due again once that has been made up for.
            result = error
        except Exception as error:
            result = error
        if need.checkpoint or need.task in {*_DELETING, TaskName.WRITE_REPORT}:
            self._just_ended[future] = None
        if len(self._just_ended) > _MOST_EDGES:
            del self._just_ended[next(iter(self._just_ended))]
        if need.task is TaskName.EVALUATE:
            self._take_score(need, result, now)
        elif isinstance(result, BaseException):
            self._fail(need, result, now)
        else:
            self.failures.pop(need, None)
            self._take(need, future, result, now)

    def owes_uploads(self) -> bool:
        """Whether the store lacks something that is still here to be sent, and that another flow may get there."""
        local = {state.name for state in self.inventory.local()} | {""}
        failed = {need: one for need, one in self.failures.items() if one.problem and need.checkpoint in local}
        return self.is_unreadable or any(
            need.task in _SENDING and not one.needs_a_person for need, one in failed.items()
        )

    def _write_failing(self) -> None:
        """An earlier flow's record stands until this one has something to say. `status` sees what is outdated in it."""
        if self.inventory.folder.run and (failed := failed_work(self.failures)) != self._failing:
            with suppress(TrainflowError, OSError):
                write_failing(self.path, failed)
                self._failing = failed

    def _need(self, task: TaskName, name: str = "") -> Need:
        return Need(task, self.path, name=name, is_last_try=self.is_closed)

    def _work(self) -> Iterator[Need]:
        inventory, goal, run = self.inventory, self.goal, self.inventory.folder.run
        # A run that has never had a checkpoint has nothing in the store. A sweep's thousand need not all ask at once.
        has_had_any = inventory.checkpoints or (self.job and self.job.status.had_checkpoints)
        if goal.uploads and has_had_any and not inventory.knows_store:
            yield (listing := self._need(TaskName.LIST_PUBLISHED))
            if listing not in self.failures:
                return  # Most of what seems undone may well be done.
        if job := self.job:
            goal = replace(goal, scoring=self._scoring(job))
        yield from checkpoint_needs(inventory, goal, is_last_try=self.is_closed)
        if not (goal.prunes and run and inventory.knows_store):
            return
        for task, may_delete in _DELETING.items():
            has_news = self._prunable() != self._looked_at.get(task) or self._need(task) in self.failures
            if has_news and may_delete(run, inventory):
                yield self._need(task)

    def _prunable(self) -> object:
        """Changes with whatever may let another checkpoint be pruned or thinned."""
        if not (job := self.job) or job.standing.step is None:
            return self.inventory.changes
        return self.inventory.changes, job.standing.proven, job.standing.is_left_diverged, job.is_over

    def _scoring(self, job: TrainingJob) -> Scoring:
        if job.is_cancelled:
            return Scoring.NONE
        has_last = self.is_closed and job.status.phase is not Phase.FAILED
        return Scoring.BY_SCHEDULE_AND_LAST if has_last else Scoring.BY_SCHEDULE

    def _closing(self) -> Iterator[Need]:
        if not disk.exists(self.path):
            return
        has_timeline = self.goal.draws_timeline and self.job and self.job.status.attempts
        has_curve = self.job and self.job.standing.step is not None
        if has_timeline or has_curve or (self.goal.scoring is not Scoring.NONE and self.inventory.scores):
            yield self._need(TaskName.WRITE_REPORT)
        yield self._need(TaskName.SYNC_LOGS)

    def _add_notices(self, notices: Sequence[Notice]) -> None:
        assert self.job and self.inventory.recall
        for notice in notices:
            if notice.kind in _WARNED_OF:
                log.warning("%s", notice.text)
            for block in None, *self.job.run.experiment.notify:
                if not self.inventory.recall(key := keys.notify_key(notice.kind, notice.occasion, block)):
                    self._to_notify[self._need(TaskName.NOTIFY, key)] = notice, block

    def _take(self, need: Need, future: Future, result: Any, now: float) -> None:
        inventory, name = self.inventory, need.checkpoint
        match need.task:
            case TaskName.UPLOAD | TaskName.CONVERT | TaskName.UPLOAD_EXPORT if result["status"] == "busy":
                self._rest(need, now, "", was_busy=True)
            case TaskName.UPLOAD | TaskName.CONVERT | TaskName.UPLOAD_EXPORT if result["status"] == "gone":
                self._take_gone(need, now)
            case TaskName.UPLOAD | TaskName.UPLOAD_EXPORT if result["status"] == "thinned":
                self._take_thinned()
            case TaskName.UPLOAD | TaskName.CONVERT | TaskName.UPLOAD_EXPORT:
                self._take_done(need, future, result)
            case TaskName.LIST_PUBLISHED:
                stored = [state for state in inventory.all() if not state.uploaded.is_owed]
                self._only_stored.update(state.name for state in stored if not state.local)
            case TaskName.AFTER_EXPORT:
                key = keys.after_export_key(need.name, name, inventory.export_tag(name) or "")
                Results(inventory.folder.work_dir).write(key, True)
                inventory.add_own_task(name, need.name)
            case TaskName.PRUNE:
                inventory.remove_local(result)
                self._only_stored.update(result)
            case TaskName.NOTIFY:
                del self._to_notify[need]
            case TaskName.SUBMIT_JOB if self.job and self.path in result:
                self.job.give_up(result[self.path])
            case TaskName.SYNC_LOGS:
                self.synced = result
                self._done.add(need)
            case TaskName.WRITE_REPORT:
                self._done.add(need)

    def _take_done(self, need: Need, future: Future, result: Any) -> None:
        inventory, name, is_current = self.inventory, need.checkpoint, not self._has_changed(need)
        if is_current:  # Otherwise the work is due again.
            self._succeeded.setdefault(name, {})[need.task] = future
        if need.task is not TaskName.CONVERT:
            of_export = need.task is TaskName.UPLOAD_EXPORT
            inventory.add_upload(name, result["tag"], of_export=of_export, is_current=is_current)
            if result["committed"]:
                self.sent.add(name)
            self.failures.pop(self._need(TaskName.LIST_PUBLISHED), None)  # The store is back, so that is due now.
        elif is_current:
            inventory.add_export(name, Path(result["path"]))

    def _take_thinned(self) -> None:
        """The store could not be read when this flow began, or the checkpoint was missing from a scan."""
        self.inventory.knows_store = False  # So it is listed again, and nothing is due until then.
        self.failures.pop(self._need(TaskName.LIST_PUBLISHED), None)

    def _has_changed(self, need: Need) -> bool:
        """Whether its checkpoint has other files now than when it was handed out."""
        state = self.inventory.checkpoints[need.checkpoint]
        return state.local is not None and state.fingerprint != need.fingerprint

    def _take_gone(self, need: Need, now: float) -> None:
        """That is no failure, unless the checkpoint is still complete and this flow is about to end without it."""
        if self.goal.uploads:
            with suppress(TrainflowError, OSError):  # The next scan or try says so.
                self.inventory.look_again(need.checkpoint)
        if not (self.goal.uploads and need.is_last_try and self.inventory.checkpoints[need.checkpoint].local):
            self._rest(need, now, "")
        elif need in self._found_again:
            self._fail(need, TransientError("It is complete, but its files keep disappearing as they are read."), now)
        else:
            self._found_again.add(need)  # With no failure, it is due at once.

    def _forget_needless_failures(self, needs: Sequence[Need]) -> None:
        """What was tried while the store was away may turn out to have been done long ago."""
        needed = set(needs)
        self._only_stored.difference_update(need.checkpoint for need in needs if need.task in _SENDING)  # It is back.
        for need in [need for need in self.failures if need.checkpoint and need.task in _SENDING]:
            state = self.inventory.checkpoints[need.checkpoint]
            if need not in needed and (state.local or state.name in self._only_stored):
                del self.failures[need]

    def _take_score(self, need: Need, result: Any, now: float) -> None:
        """The scores themselves have come in one by one. A pair whose conversion failed has none."""
        score = self.inventory.scores.get((need.name, need.checkpoint))
        if score and score.state == "done":
            self.failures.pop(need, None)
        elif isinstance(result, BaseException) and not isinstance(result, EvaluationFailed):
            self._fail(need, result, now)
        elif score and score in (result.scores if isinstance(result, EvaluationFailed) else result):
            # It is not run again before someone has had the chance to mend it.
            problem = score.problem.partition("\n")[0] if score.state == "failed" else ""
            self.failures[need] = Failure(problem, now, needs_a_person=True, is_final=True)

    def _fail(self, need: Need, error: BaseException, now: float) -> None:
        problem = str(error) if isinstance(error, TrainflowError) else repr(error)
        if self.job and disk.is_full(error):
            self.job.full_disk = problem
        if isinstance(error, TakenOver):
            self.let_go(error)
        if need.task is TaskName.SUBMIT_JOB and self.job:
            (self.job.postpone if can_pass(error) else self.job.give_up)(problem)
            return
        log.error("%s", describe_failure(self.inventory, need, problem))
        # Access to a store can be put right during a run. A checkpoint that cannot be converted stays so.
        is_unconvertible = need.task is TaskName.CONVERT and not can_pass(error)
        self._rest(need, now, problem, needs_a_person=is_unconvertible or isinstance(error, Conflict | TakenOver))
        if need.task is TaskName.EVALUATE:
            self._fail_score(need, problem)
        elif need.task is TaskName.CONVERT:
            for waiting in self._work():
                if waiting.task is TaskName.EVALUATE and waiting.after == need:
                    self._fail_score(waiting, f"it has no export. {problem}")

    def _fail_score(self, need: Need, problem: str) -> None:
        checkpoint = self.inventory.checkpoints[need.checkpoint].id
        self.inventory.add_score(Score(self.inventory.folder.name, need.name, checkpoint, "failed", problem=problem))

    def _rest(self, need: Need, now: float, problem: str, needs_a_person: bool = False, was_busy: bool = False) -> None:
        count = self.failures[need].count + 1 if need in self.failures else 1
        is_final = need.is_last_try or (needs_a_person and need.task is TaskName.CONVERT)
        self.failures[need] = Failure(
            problem, now, count, needs_a_person=needs_a_person, is_final=is_final, was_busy=was_busy
        )
