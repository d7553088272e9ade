"""How the training jobs of a flow's runs stand, told as it changes, and when one that failed is to be replaced."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainflow import disk
from trainflow.curves.standing import Standing, read_standing
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.attempts import FAILURES, backoff, fruitless_failures
from trainflow.jobs.control import enforce_wishes
from trainflow.jobs.folder import HELD, JobFolder, Wish, readable
from trainflow.jobs.packages import package_changes, packages_file
from trainflow.jobs.slurm_queue import SlurmUnavailable, slurm
from trainflow.jobs.waiting_line import WaitingLine
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.watcher import Watcher
from trainflow.lifecycle.queueing import explain_wait, queued_since
from trainflow.progress import SILENT_SECONDS as A_MOMENT
from trainflow.records import warn_once
from trainflow.runs.flow_records import watched_runs
from trainflow.runs.launch import Action, Launch
from trainflow.runs.output import Follower
from trainflow.runs.run import Run
from trainflow.runs.stages import Init, read_init, why_wait

log, output = logging.getLogger(__name__), logging.getLogger("trainflow.output")

SILENT_SECONDS = 600
"""How long a run may be unknown, or held after a failed launch, before someone is told."""
_LAUNCH_FAILED = "launch failed requeued held"
_RELEASE_SECONDS = 60
_MOST_LINES = 20
_STAGE_SECONDS = _CURVE_SECONDS = 2
_DROP_SECONDS = 10
_SETTLED = {Phase.FINISHED, Phase.DROPPED}


class TrainingJob:
    """One run's job, through all that replace it."""

    def __init__(self, run: Run, status: Status) -> None:
        self.run, self.status = run, status
        self.problem = ""
        """Why the run cannot go on, although its records would let it."""
        self.full_disk = ""
        """The last error that came of a full disk or quota."""
        self.is_admitted = False
        """It is waiting, and Slurm now has room for it, or what it begins with is there."""
        self.delay = ""
        """What someone is to be told of the flow's runs that Slurm holds up. One run tells of them all."""
        self.standing = Standing()
        """Of its curve, a moment ago."""
        self._next_look_at_curve = 0.0
        self._look_at_curve()
        self._stuck_since: float | None = None
        self._said = ""
        self._compared = 0
        # The end of a run that is over is told again, to whoever attaches.
        is_told_again = status.phase.is_over and status.phase is not Phase.DROPPED
        self._explained = max(0, _ended_attempts(status) - 1) if is_told_again else _ended_attempts(status)
        self._failed_at: float | None = None
        self._failed_submissions = 0
        self._released_after: int | None = None
        self._next_release = 0.0

    @property
    def is_over(self) -> bool:
        """Whether no trainer will run again."""
        return self.status.phase.is_over or bool(self.problem)

    @property
    def is_cancelled(self) -> bool:
        """Whether it has been, or is about to be."""
        return self.status.phase is Phase.CANCELLED or self.status.wish is Wish.CANCEL

    @property
    def last_step(self) -> int:
        """Of the newest checkpoint that its last attempt saw on its node, or 0."""
        return (self.status.attempts[-1].last_step or 0) if self.status.attempts else 0

    @property
    def is_held_up(self) -> bool:
        """Whether Slurm has turned it away, or has long said nothing of it."""
        is_silent = self._is_stuck and self.status.phase is Phase.UNKNOWN
        lacks_room = self.status.phase is Phase.WAITING and not self.status.is_held
        return not self.is_over and (lacks_room or is_silent)

    @property
    def needs_release(self) -> bool:
        """Whether Slurm has long held it after a failed launch, so that it is now for a person to release."""
        return self._is_stuck and _failed_to_launch(self.status)

    @property
    def _is_stuck(self) -> bool:
        return self._stuck_since is not None and time.monotonic() - self._stuck_since > SILENT_SECONDS

    def update(self, status: Status) -> None:
        """Take in a new observation."""
        self.is_admitted &= status.submissions == self.status.submissions
        is_stuck = status.phase is Phase.UNKNOWN or _failed_to_launch(status)
        self._stuck_since = (self._stuck_since or time.monotonic()) if is_stuck else None
        self.full_disk = status.detail if disk.is_full(status.error) else self.full_disk
        has_changed = (status.phase, status.attempts[-1:]) != (self.status.phase, self.status.attempts[-1:])
        # Records that cannot be read just now say nothing against what they said before.
        self.status = status if status.attempts or not status.error else replace(status, attempts=self.status.attempts)
        if has_changed or (status.phase is Phase.RUNNING and time.monotonic() >= self._next_look_at_curve):
            self._look_at_curve()

    def _look_at_curve(self) -> None:
        self._next_look_at_curve = time.monotonic() + _CURVE_SECONDS
        with suppress(OSError, TrainflowError):
            self.standing = read_standing(self.run.jobs) if self.status.attempts else self.standing

    def release_failed_launch(self) -> None:
        """Once for each attempt. If it is the job that fails each node's prolog, more would drain the cluster."""
        status = self.status
        is_due = self._released_after != len(status.attempts) and time.monotonic() >= self._next_release
        if not (is_due and _failed_to_launch(status) and status.submission and status.job_id):
            return
        what = f"job {status.job_id}, which Slurm held after a node failed to launch it"
        try:
            slurm("scontrol", "release", status.job_id, cluster=status.submission.cluster)
        except SlurmUnavailable as error:
            self._next_release = time.monotonic() + _RELEASE_SECONDS
            warn_once(f"{self.run.name}: could not release {what}: {error}")
        else:
            self._released_after, self._stuck_since = len(status.attempts), None
            log.warning("%s: released %s", self.run.name, what)

    def give_up(self, problem: str) -> None:
        """Let it have no other job."""
        self.problem = problem
        log.error("%s: %s", self.run.name, problem)

    def relaunch_time(self, now: float) -> float | None:
        """When it is to get a new job, or None if it needs none."""
        status = self.status
        if status.phase is Phase.WAITING and self.is_admitted and not self.problem:
            return now
        if status.phase is not Phase.RETRYING or self.problem:
            self._failed_at, self._failed_submissions = None, 0
            return None
        if self._failed_at is None:
            self._failed_at = now
        return self._failed_at + backoff(len(fruitless_failures(status.series)) + self._failed_submissions)

    def relaunch(self) -> Launch:
        """What `submit_job` takes to give it a new job, with the same code."""
        self._failed_at, self.is_admitted = None, False
        return Launch(self.run, self.status, Action.SUBMIT)

    def postpone(self, reason: str) -> None:
        """Its relaunch failed for a reason that can pass."""
        self._failed_submissions += 2
        log.warning("%s waits for its new job. %s", self.run.name, reason)

    def news(self) -> str | None:
        """Its status, if that has changed since this was last asked."""
        said, self._said = self._said, str(self.status)
        return self._said if self._said != said else None

    def compare_packages(self) -> None:
        """Say once how a job's packages differ from the last one's, or from those of the run that it reproduces."""
        status = self.status
        if not status.submission or status.submission.number == self._compared or not status.attempts:
            return
        with suppress(OSError, TrainflowError):
            if disk.exists(packages_file(status.folder, number := status.submission.number)):
                self._compared = number
                for change in (one for one in package_changes(status.folder) if one.submission == number):
                    lines = "".join(f"\n  {line}" for line in change.differences)
                    log.log(logging.WARNING if lines else logging.INFO, "%s: %s%s", self.run.name, change, lines)

    def explain_attempts(self) -> None:
        """Say how each attempt ended, once, and show the log of one that failed."""
        status, name, ended = self.status, self.run.name, _ended_attempts(self.status)
        for attempt in status.attempts[self._explained : ended]:
            if attempt.outcome in FAILURES:
                tail = status.log_tail(attempt=attempt)
                log.error("%s: attempt %d %s. The end of its log:\n%s", name, attempt.number, attempt, tail)
            elif attempt is not status.attempts[-1] or not status.phase.is_over:
                log.info("%s: attempt %d %s", name, attempt.number, attempt)
        self._explained = ended


class TrainingJobs:
    """The jobs of one flow, which Slurm is asked about together."""

    def __init__(self, runs: Sequence[Run], watcher: Watcher) -> None:
        self._watcher = watcher
        statuses = watcher.poll([run.jobs for run in runs], now=True)
        self.of = {run.folder: TrainingJob(run, status) for run, status in zip(runs, statuses, strict=True)}
        """By the run's folder."""
        self._line, self._is_delayed = WaitingLine(watched_runs, is_training=True), False
        self._next_look_at_stages = self._next_look_at_drops = 0.0
        self._explained_waits: set[str] = set()
        self._output = Follower(runs[0].jobs, attempt=len(statuses[0].attempts) or 1) if len(runs) == 1 else None

    def give_up(self, refusals: Mapping[Path, str]) -> None:
        """Take in what `submit_job` returned."""
        for folder, refusal in refusals.items():
            self.of[folder].give_up(refusal)

    def poll(self, now: bool = False) -> None:
        """Bring each status up to date, and say what has changed. `now` follows a submission."""
        live = [job for job in self.of.values() if not job.is_over]
        for job, status in zip(live, self._watcher.poll([job.run.jobs for job in live], now), strict=True):
            if status.phase is Phase.NEW:
                job.give_up(f"The records of its job, in {job.run.folder}, are gone.")
            else:
                job.update(status)
                job.release_failed_launch()
        enforce_wishes([job.status for job in live])
        self._note_drops()
        self._note_delay([job for job in live if job.is_held_up])
        with suppress(OSError):  # The next poll goes on from there.
            self._relay_output()
        self._tell_news()
        for status in self._line.admit([(job.run.experiment.resources, job.status) for job in live]):
            self.of[status.folder.path].is_admitted = True
        self._admit_held([job for job in live if job.status.is_held and not job.is_admitted])

    def _note_drops(self) -> None:
        """A run that has failed is not looked at again, and is the very kind that gets dropped."""
        if time.monotonic() < self._next_look_at_drops:
            return
        self._next_look_at_drops = time.monotonic() + _DROP_SECONDS
        for job in self.of.values():
            with suppress(TrainflowError, OSError):
                if job.is_over and job.status.phase not in _SETTLED and job.run.jobs.is_dropped():
                    job.problem = ""
                    job.update(self._watcher.poll([job.run.jobs], now=True)[0])

    def _admit_held(self, held: Sequence[TrainingJob]) -> None:
        """Those whose `init_from` is there, or never will be. `submit_job` finds out which."""
        if not held or time.monotonic() < self._next_look_at_stages:
            return
        self._next_look_at_stages = time.monotonic() + _STAGE_SECONDS
        waiting: dict[Init | None, list[TrainingJob]] = {}
        for job in held:
            if job.run.is_outdated():  # It may wait for another checkpoint now.
                job.run = Run.open(job.run.folder)
            waiting.setdefault(read_init(job.run), []).append(job)
        for init, jobs in waiting.items():
            try:
                reason = init and why_wait(init, self._watcher.poll([JobFolder(Path(init.source))])[0])
            except InputError:
                reason = None
            parent = self.of.get(Path(init.source)) if init else None
            for job in jobs:
                if reason and parent and parent.problem:
                    job.give_up(f"It waits {reason}, which cannot go on.")
                job.is_admitted = not reason
                if reason and reason != job.status.detail and job.status.submission:
                    job.run.jobs.defer(job.status.submission.number, reason, HELD)

    def _note_delay(self, held_up: Sequence[TrainingJob]) -> None:
        """The last in line tells, since a later flow that finds the sweep still waiting finds that one too."""
        if held_up and not self._is_delayed:
            last, others = held_up[-1], f" and {len(held_up) - 1} more" if held_up[1:] else ""
            last.delay = f"{last.run.name}{others}: {last.status}. It goes on by itself once Slurm allows."
        self._is_delayed = bool(held_up)

    def _relay_output(self) -> None:
        if not self._output:
            return
        for _, chunk in self._output.read(at_most=2**16):
            if text := readable(chunk, lines=10):
                output.info("%s", text)

    def _tell_news(self) -> None:
        changed = [(job.run.name, news) for job in self.of.values() if (news := job.news())]
        if len(changed) > _MOST_LINES:
            phases = [job.status.phase for job in self.of.values()]
            log.info("%s", ", ".join(f"{phases.count(phase)} {phase}" for phase in Phase if phase in phases))
        else:
            for name, news in changed:
                log.info("%s: %s", name, news)
        for job in self.of.values():
            self._explain_wait(job)
            job.compare_packages()
            job.explain_attempts()

    def _explain_wait(self, job: TrainingJob) -> None:
        """Once for each of Slurm's reasons, and not for a wait that is over in a moment."""
        status, now = job.status, time.time()
        if status.phase is not Phase.QUEUED or not status.detail or status.detail in self._explained_waits:
            return
        if now - (queued_since(status) or now) > A_MOMENT:
            self._explained_waits.add(status.detail)
            wait = explain_wait(job.run, status, now)
            level = logging.WARNING if wait.needs_a_person else logging.INFO
            log.log(level, "%s: %s\n%s", job.run.name, wait.cause, wait.remedy)


def _failed_to_launch(status: Status) -> bool:
    """A hold that a person has asked for has another reason."""
    return status.phase is Phase.QUEUED and status.detail.replace("_", " ") == _LAUNCH_FAILED


def _ended_attempts(status: Status) -> int:
    return sum(attempt.ended is not None for attempt in status.attempts)
