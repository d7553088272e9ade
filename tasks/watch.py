"""What a flow has under way: its folders, their jobs, and the future of each task that it has submitted."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from prefect import Task
from prefect.context import FlowRunContext

from tasks.artifacts import Artifacts
from tasks.due_work import DueWork, Future, PublishedExport
from tasks.jobs import watcher
from tasks.policy.results import Results
from tasks.policy.stopping import pause
from tasks.watched_folder import WatchedFolder
from trainflow.errors import InputError
from trainflow.evaluations.pairs import Pair
from trainflow.evaluations.scores import Score
from trainflow.jobs.watch import Phase
from trainflow.lifecycle.due import Failure, Need, TaskName, due, still_open
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.needs import Goal, Scoring
from trainflow.lifecycle.own_tasks import add_own_tasks, own_tasks_of
from trainflow.lifecycle.summary import summarize_training
from trainflow.lifecycle.tables import some_of
from trainflow.lifecycle.training_jobs import TrainingJobs
from trainflow.progress import SILENT_SECONDS, show_progress, waits
from trainflow.runs.launch import Launch
from trainflow.runs.run import Run, name_of

log = logging.getLogger("trainflow")

F = TypeVar("F", bound=Future)
OwnTask = Task[[PublishedExport], Any]
"""A task of the user's, for each published export."""


def require_exports(launches: Sequence[Launch], after_export: Sequence[OwnTask]) -> None:
    """Refuse tasks of the user's that could never run, or could not be told apart."""
    for task in after_export:
        if not isinstance(task, Task):
            raise InputError(f"after_export: {task!r} is not a Prefect task. Decorate it with `prefect.task`.")
    if len({task.name for task in after_export}) < len(after_export):
        raise InputError("after_export: two tasks have one name. Give one another, with `with_options(name=...)`.")
    if after_export and (
        run := next((one.run for one in launches if not one.run.experiment.checkpoints.convert), None)
    ):
        raise InputError(f"after_export: {run.name} makes no exports, since checkpoints.convert is false. Turn it on.")


class Watch:
    """The state of one flow, for `await_checkpoint`. It is all in memory: the next flow reads the facts again."""

    def __init__(
        self,
        name: str,
        folders: Sequence[WatchedFolder],
        jobs: TrainingJobs | None = None,
        own_tasks: Sequence[OwnTask] = (),
        wait_for_others: bool | float = True,
    ) -> None:
        self.name, self.jobs = name, jobs
        self.folders = {folder.path: folder for folder in folders}
        self.goal = folders[0].goal
        self.own_tasks = {task.name: task for task in own_tasks}
        self.wait_for_others = wait_for_others
        """Whether its tasks wait for another flow that is at the same work, or for how many seconds."""
        self.artifacts = Artifacts(name)
        self.drawing = threading.Lock()
        self.has_ended = False
        """It has been drawn for the last time, so a round that was still under way must not show it as live."""
        self.is_paused = False
        self.running: dict[Need, Future] = {}
        self._awaited: tuple[set[Need] | None, float] = None, 0
        self._open = dict(self.folders)
        self._handed_out: list[Need] = []
        self._ended: set[Future] = set()
        self._ending = threading.Condition()
        self._has_submitted = True
        context = FlowRunContext.get()
        self._links: dict[int, Any] = context.run_results if context else {}
        self._earlier_links: set[int] | None = None

    @classmethod
    def of_runs(
        cls, runs: Sequence[Run], after_export: Sequence[OwnTask] = (), refusals: Mapping[Path, str] | None = None
    ) -> Self:
        """Watch these runs' jobs to their ends, and do with each checkpoint all that its run's settings ask.

        `refusals` are what `submit_job` returned.
        """
        names = tuple(task.name for task in after_export)
        goal = Goal(scoring=Scoring.BY_SCHEDULE, own_tasks=names, prunes=True, draws_timeline=len(runs) == 1)
        for run in runs:
            add_own_tasks(run, names)
            for name, file in own_tasks_of(run).items():
                if name not in names:
                    waiting = f"its checkpoints are not pruned until the flow that has {name} is run again"
                    log.warning("%s: %s. If that task is gone for good, delete %s.", run.name, waiting, file)
        jobs = TrainingJobs(runs, watcher)
        jobs.give_up(refusals or {})
        inventories = Inventory.of_runs(runs, [Results(run.folder).recall for run in runs])
        folders = [WatchedFolder(one, goal, jobs.of[one.folder.path]) for one in inventories]
        return cls(name_of(runs), folders, jobs, after_export)

    @property
    def is_over(self) -> bool:
        """Whether every trainer has ended, and no work is left that this flow can do."""
        return not self._open

    @property
    def failures(self) -> dict[Need, Failure]:
        """The work whose last task run did not get it done."""
        return {need: one for folder in self.folders.values() for need, one in folder.failures.copy().items()}

    def track(self, needs: Sequence[Need], future: F) -> F:
        """Have a task's end meet these needs, or count as their failure. Returns the future."""
        for need in needs:
            self.running[need] = future
        future.add_done_callback(self._note_end)
        return future

    def add_score(self, pair: Pair, score: Score) -> None:
        """For `evaluate` to call."""
        self.folders[pair.run.folder].inventory.add_score(score)

    def poll(self) -> DueWork | None:
        """Read the tasks that have ended, the jobs and the disk, and return what is due."""
        self._collect(now := time.monotonic())
        if self.jobs:
            self.jobs.poll(now=self._has_submitted)
            self._has_submitted = False
            if (done := self.fraction_done()) is not None:
                show_progress(f"{self.name}: training", done, 1)
        needs, failures = list[Need](), dict[Need, Failure]()
        busy = {need.folder for need in self.running}
        for path, folder in list(self._open.items()):
            folder.scan()
            own = still_open(folder.needs(now), folder.failures)
            needs += own
            failures |= folder.failures
            if folder.is_closed and not own and path not in busy:
                del self._open[path]
        found = due(needs, self.running, failures, now, one_array=self.goal.scoring is Scoring.ALL)
        closing = {TaskName.WRITE_REPORT, TaskName.SYNC_LOGS}
        found = [one for one in found if one.task not in closing or self.folders[one.folder].end_refreshes()]
        work = self._hand_out(found) if found else None
        if not found and not self.is_over:
            self._tell_of_wait(now)
        self._handed_out = found  # Only now, so that after an error it is offered again.
        return work

    def wait(self, seconds: float) -> None:
        """Sleep, but no longer than until the last task that is under way has ended."""
        with self._ending:
            self._ending.wait_for(lambda: self.running and self._ended.issuperset(self.running.values()), seconds)
        pause()

    def fraction_done(self) -> float | None:
        """How much of the runs' plans is saved in checkpoints, or None if none has a plan."""
        fractions = []
        for folder in self.folders.values():
            if folder.job and (final_step := folder.job.run.final_step):
                is_finished = folder.job.status.phase is Phase.FINISHED
                fractions.append(1 if is_finished else min(1, folder.inventory.newest_step / final_step))
        return sum(fractions) / len(fractions) if fractions else None

    def owed(self) -> list[Path]:
        """The runs of which the store lacks something that another flow may yet get there."""
        return [path for path, folder in self.folders.items() if folder.owes_uploads()]

    def summarize(self) -> dict[str, Any]:
        """What `pretrain` returns, once the watch is over. Raises `FlowFailed` with it."""
        assert self.jobs
        inventories = {path: folder.inventory for path, folder in self.folders.items()}
        return summarize_training(self.jobs.of, inventories, self.failures)

    def _tell_of_wait(self, now: float) -> None:
        """Once no trainer is left to explain why the flow goes on."""
        is_training = self.jobs and not all(job.is_over for job in self.jobs.of.values())
        if is_training or self.running.keys() != self._awaited[0]:
            self._awaited = set(self.running), now
        elif now - self._awaited[1] > SILENT_SECONDS:
            tasks = [" ".join(filter(None, [need.task, self._place_of(need)])) for need in self.running]
            waits.info("Waiting for %s", some_of(tasks) or "the last checkpoint to show on this host, or for a retry")

    def _place_of(self, need: Need) -> str:
        place = f"{self.folders[need.folder].inventory.folder.name}/{need.checkpoint}".removesuffix("/")
        return f"{need.name} of {place}" if need.task in {TaskName.EVALUATE, TaskName.AFTER_EXPORT} else place

    def _note_end(self, future: Future) -> None:
        with self._ending:
            self._ended.add(future)
            self._ending.notify()

    def _collect(self, now: float) -> None:
        for need in self._handed_out:
            if need not in self.running:  # The flow has no use for it.
                self.folders[need.folder].failures[need] = Failure("", now, is_final=True)
        self._handed_out, ended = [], self._ended.copy()
        for need, future in list(self.running.items()):
            if future in ended:
                self.folders[need.folder].note_ended(need, future, now)
                self._has_submitted |= need.task is TaskName.SUBMIT_JOB
                del self.running[need]
        self._ended -= ended

    def _hand_out(self, needs: Sequence[Need]) -> DueWork:
        self._forget_links()
        by_folder: dict[Path, list[Need]] = {}
        for need in needs:
            by_folder.setdefault(need.folder, []).append(need)
        work = [self.folders[path].hand_out(own, self.running) for path, own in by_folder.items()]
        checkpoints = [checkpoint for found, _ in work for checkpoint in found]
        checkpoints.sort(key=lambda one: -one.step)
        failed = [self.folders[need.folder].job for need in needs if need.task is TaskName.SUBMIT_JOB]
        return DueWork(needs, [job.relaunch() for job in failed if job], checkpoints, [folder for _, folder in work])

    def _forget_links(self) -> None:
        """Prefect remembers each task's result by its address, to draw edges, for as long as the flow runs.

        Over weeks that is memory, and false edges from whatever had an address before. Ours are drawn from futures.
        """
        if self._earlier_links is None:
            self._earlier_links = set(self._links)
        for address in self._links.copy().keys() - self._earlier_links:
            self._links.pop(address, None)
