"""What about a run needs someone's attention."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from rich.filesize import decimal

from trainflow.errors import TrainflowError
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.watch import Phase
from trainflow.lifecycle.due import Failure, Need, TaskName
from trainflow.lifecycle.inventory import InStore, Inventory
from trainflow.lifecycle.training_jobs import TrainingJob
from trainflow.lifecycle.training_view import tell_divergence, tell_slowdown
from trainflow.lifecycle.unseen import unseen_saves
from trainflow.runs.training import remedy
from trainflow.store.manifest import escape, export_name

_BEHIND = 3
"""Checkpoints that wait for their upload."""
_RECENT_SECONDS = 3600
"""Of the restarts that came longer before a flow began, it tells only of the run's last."""
_FIRST_SEARCH_SECONDS, _SEARCH_SECONDS = 5, 120
_MOST_OF_THE_CURVE = 5
"""Of the divergences, and of the slowdowns, that a flow finds when it attaches."""


@dataclass(frozen=True)
class Notice:
    """One thing to tell people and automations."""

    kind: str
    """Ends the name of its event, `trainflow.run.KIND`."""
    occasion: str
    """Tells it from other notices of its kind."""
    text: str


def warn_of_damage(inventory: Inventory, failures: Mapping[Need, Failure] | None = None) -> dict[str, str]:
    """Warn once of each damaged upload that nothing here can mend. Returns what was said, by the upload's name."""
    if not inventory.damaged:
        return {}
    folder, mendable = inventory.folder, set[str]()
    for state in inventory.local():
        sends = {TaskName.UPLOAD: state.name}
        if folder.convert:
            sends[TaskName.UPLOAD_EXPORT] = export_name(state.name)
        for task, name in sends.items():
            failure = (failures or {}).get(Need(task, folder.path, state.name))
            if not (failure and failure.needs_a_person):
                mendable.add(escape(name))
    said = {}
    for name in sorted(inventory.damaged - mendable):
        url = inventory.url_of(name)
        said[name] = f"{url} is damaged, and there is no good copy here to mend it from. See: trainflow verify {url}"
        inventory.warn_once(said[name])
    return said


class Notices:
    """Gives each notice of a run once, and one about a lasting state again only after that has passed."""

    def __init__(self, job: TrainingJob, inventory: Inventory) -> None:
        self._job, self._inventory, self._given = job, inventory, set[tuple[str, str]]()
        self._behind_since: str | None = None
        self._newest: str | None = None
        self._backlog: set[str] = set()
        self._next_search = 0.0
        recent = sum(attempt.started > time.time() - _RECENT_SECONDS for attempt in job.status.attempts)
        self._first_attempt = max(0, len(job.status.attempts) - 1 - max(1, recent))

    def new(self, failures: Mapping[Need, Failure], waiting: Sequence[str] = ()) -> list[Notice]:
        """Those that have come up since the last call. `waiting` says why Slurm has no room for its other jobs."""
        found = [
            *self._of_job(),
            *self._of_curve(),
            *self._of_delays(waiting),
            *self._of_uploads(failures),
            *self._of_damage(failures),
            *self._of_disk(),
            *self._of_weights(),
        ]
        return self._not_given(found)

    def last(self, problems: Sequence[str]) -> list[Notice]:
        """Once all of the run's work has ended, with these problems."""
        run = self._job.run
        if self._job.status.phase is not Phase.FINISHED:
            return []
        text = "\n".join([f"{run.name} finished. Its store is {run.store_url}.", *problems])
        return self._not_given([Notice("finished", self._series(), text)])

    def _not_given(self, notices: Sequence[Notice]) -> list[Notice]:
        found = [notice for notice in notices if (notice.kind, notice.occasion) not in self._given]
        self._given |= {(notice.kind, notice.occasion) for notice in found}
        return found

    def _series(self) -> str:
        submission = self._job.status.submission
        return str(submission.series if submission else 0)

    def _of_job(self) -> Iterator[Notice]:
        job = self._job
        run, status, attempts = job.run, job.status, job.status.attempts
        # In one allocation, several attempts may come and go between two looks.
        for before, attempt in pairwise(attempts[self._first_attempt :]):
            is_a_start = attempt.ended != attempt.started  # A cancel between two is recorded as an attempt of no time.
            is_told = before.divergence in job.standing.divergences
            if before.series == attempt.series and is_a_start and not is_told:
                start = f"attempt {attempt.number}"
                text = f"{run.name} restarted, as {start}. The one before: {before}.{_culprit_of(before)}"
                yield Notice("restarted", start, text)
        self._first_attempt = max(self._first_attempt, len(attempts) - 1)
        for record in self._inventory.scanner.set_aside.values():
            if record.attempt:
                yield Notice("fell-back", f"attempt {record.attempt}", f"{run.name} fell back: {record.reason}.")
        if job.problem or status.phase in {Phase.FAILED, Phase.STOPPED_EARLY}:
            advice = remedy(run, status, [state.id.step for state in self._inventory.all()])
            culprit = _culprit_of(attempts[-1]) if attempts else ""
            yield Notice(
                "gave-up", self._series(), f"{run.name} cannot go on: {job.problem or status}{culprit}\n{advice}"
            )

    def _of_curve(self) -> Iterator[Notice]:
        run, standing, attempts = self._job.run, self._job.standing, self._job.status.attempts
        for one in standing.divergences[-_MOST_OF_THE_CURVE:]:
            yield Notice(
                "diverged", f"{one.attempt} {one.first_bad}", f"{run.name} diverged. {tell_divergence(run, one)}"
            )
        for fall in standing.slowdowns[-_MOST_OF_THE_CURVE:]:
            if (kind := "slowed", occasion := f"{fall.attempt} {fall.step}") not in self._given:
                yield Notice(kind, occasion, f"{run.name} has slowed down. {tell_slowdown(fall, attempts)}")
        if standing.problem:
            yield Notice("loss-unread", self._series(), f"The loss of {run.name} is not watched: {standing.problem}")

    def _of_delays(self, waiting: Sequence[str]) -> Iterator[Notice]:
        job = self._job
        delay, job.delay = job.delay, ""
        if delay:
            yield Notice("waiting", f"{self._series()} after attempt {len(job.status.attempts)}", delay)
        if job.needs_release and (submission := job.status.submission):
            scontrol = f"scontrol --clusters={submission.cluster}" if submission.cluster else "scontrol"
            advice = f"`sinfo -R` may say why. It goes on after: {scontrol} release {job.status.job_id}"
            occasion = f"{self._series()} held after attempt {len(job.status.attempts)}"
            yield Notice("waiting", occasion, f"{job.run.name}: {job.status}. {advice}")
        if waiting:
            text = f"Evaluations, conversions or uploads of {job.run.name} go in as room appears. {waiting[0]}"
            yield Notice("waiting", f"{self._series()} other jobs", text)

    def _of_uploads(self, failures: Mapping[Need, Failure]) -> Iterator[Notice]:
        run, local = self._job.run, self._inventory.local()
        if not self._backlog:
            self._backlog = {state.name for state in local}  # What a flow finds at its start has not fallen behind.
        waiting = [state.name for state in local if state.uploaded.is_owed]
        failed = (failures.get(Need(TaskName.UPLOAD, run.folder, name)) for name in waiting)
        late = {state.name for state in local if state.uploaded in {InStore.NO, InStore.CHANGED}} - self._backlog
        if not waiting:
            self._behind_since = None
        elif any(one and one.problem for one in failed) or len(late) >= _BEHIND:
            self._behind_since = self._behind_since or waiting[0]
            text = f"Uploads of {run.name} are falling behind. Not in the store: {', '.join(waiting[:10])}."
            yield Notice("uploads-behind", self._behind_since, text)

    def _of_damage(self, failures: Mapping[Need, Failure]) -> Iterator[Notice]:
        for name, text in warn_of_damage(self._inventory, failures).items():
            yield Notice("damaged", f"{name} {self._inventory.tags.get(name)}", text)

    def _of_weights(self) -> Iterator[Notice]:
        """Searching costs more than a scan, so it is done less and less often, up to every two minutes."""
        job, now = self._job, time.monotonic()
        if job.status.phase is not Phase.RUNNING or not job.status.attempts or now < self._next_search:
            return
        age = time.time() - job.status.attempts[-1].started
        self._next_search = now + min(max(_FIRST_SEARCH_SECONDS, age / 4), _SEARCH_SECONDS)
        with suppress(TrainflowError, OSError):
            for where, text in unseen_saves(self._inventory, job.status).items():
                yield Notice("unknown-weights", f"{self._series()} {where}", f"{job.run.name}: {text}")

    def _of_disk(self) -> Iterator[Notice]:
        local, job = self._inventory.local(), self._job
        problem, job.full_disk = job.full_disk, ""
        if problem:
            yield Notice("disk-full", time.strftime("%F"), f"{job.run.name}: {problem}. It goes on once there is room.")
        if self._job.is_over or not local or local[-1].name == self._newest or not (checkpoint := local[-1].local):
            return
        self._newest = checkpoint.name
        with suppress(TrainflowError, OSError):
            size = sum(path.stat().st_size for path in checkpoint.files().values())
            if (free := shutil.disk_usage(checkpoint.path).free) < size * 1.1:
                text = f"{checkpoint.path.parent} has {decimal(free)} free, and a checkpoint takes {decimal(size)}."
                yield Notice("disk-full", time.strftime("%F"), f"{text} Make room, or set checkpoints.keep_last.")


def _culprit_of(attempt: Attempt) -> str:
    return f"\nAt fault: {attempt.culprit}" if attempt.culprit else ""
