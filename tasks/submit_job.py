"""Give each run its job, or adopt the one that it has.

Never cached: a cached submission would answer with a job that is long dead. What stops a second job is the numbered
submission in the run's folder, and the token in the job's name.
"""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

from tasks.credentials import Destination
from tasks.make_ready import make_ready
from tasks.policy.retries import can_pass, with_backoff
from tasks.policy.stopping import Stopped, pause
from trainflow.advice import option
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.jobs import control
from trainflow.jobs.folder import Wish
from trainflow.jobs.submit import submit
from trainflow.jobs.watch import Phase
from trainflow.jobs.work import Work, executor_of
from trainflow.runs.flow_records import watched_runs
from trainflow.runs.launch import Action, Launch
from trainflow.runs.moves import note_taken_over
from trainflow.runs.preparing import discard
from trainflow.runs.run import Run, name_of
from trainflow.store.owner import TakenOver
from trainflow.stored.saving import save_run

log = logging.getLogger("trainflow")

_STORE_SECONDS = 30


def _run_name() -> str:
    launches = task_run.parameters["launches"]
    verb = (
        "resubmit"
        if all(launch.status.phase.is_between_jobs and launch.status.attempts for launch in launches)
        else "submit"
    )
    return f"{verb} {name_of([launch.run for launch in launches])}"


def _retries(arguments: Mapping[str, Any]) -> int:
    """What can pass here is the store, from which a run that has no checkpoint on the disk gets one."""
    return max(int(launch.run.experiment.store.retries) for launch in arguments["launches"])


@task(name="submit_job", task_run_name=_run_name, cache_policy=NO_CACHE, persist_result=False, **with_backoff(_retries))
def submit_job(launches: Sequence[Launch]) -> dict[Path, str]:
    """Submit the prepared runs, those with equal resources as one array.

    Returns why each run that cannot have a job was refused, by its folder. If none can, that is raised.
    """
    _stop_replaced([launch for launch in launches if launch.action is Action.REPLACE])
    for launch in launches:
        if launch.status.submission and launch.status.wish is Wish.DETACH:
            launch.run.jobs.write_wish(Wish.RUN, launch.status.submission.series)
    wanted = [launch for launch in launches if launch.action is not Action.ATTACH]
    _ask_who_owns([launch.run for launch in wanted if launch.status.submission])
    to_train = {launch.run.folder for launch in wanted}
    changed = {launch.run.folder for launch in wanted if launch.changes}
    requests, errors = [], dict[Path, TrainflowError]()
    for launch in wanted:
        try:
            requests += [(work, launch.status)] if (work := make_ready(launch, to_train)) else []
        except Stopped:
            raise
        except TrainflowError as error:  # One run's trouble must not hold up the others.
            errors[launch.run.folder] = error
    refusals = submit(requests, watched_runs())
    for launch in wanted:
        if launch.run.folder in refusals:
            discard(launch)
    errors |= {
        work.folder.path: _overtaken(work) for work, _ in requests if work.folder.path in changed and _lost(work)
    }
    errors |= refusals
    asked = {work.folder.path for work, _ in requests}
    submitted = [launch for launch in wanted if launch.run.folder in asked - errors.keys()]
    passing = {folder: error for folder, error in errors.items() if can_pass(error)}
    for launch in wanted:
        if launch.run.folder not in passing:  # Its status is stale now, so a retry for the others must leave it alone.
            launch.action, launch.refusal = Action.ATTACH, errors.get(launch.run.folder)
    _note_submitted(submitted)
    if passing:
        raise next(iter(passing.values()))
    refused = {launch.run.folder: launch.refusal for launch in launches if launch.refusal}
    if refused and len(refused) == len(launches):
        raise next(iter(refused.values()))
    return {folder: str(error) for folder, error in refused.items()}


def _ask_who_owns(runs: Sequence[Run]) -> None:
    """Mark those that have been taken over. A run whose store does not answer goes on, and cannot publish if it was."""

    def ask(run: Run) -> None:
        with suppress(TrainflowError, OSError):
            try:
                Destination.of(run).open().require_free_for(run.identity.owner)
            except TakenOver as error:
                if run.is_still_here():
                    note_taken_over(run.folder, error)

    pool = ThreadPoolExecutor(8)
    wait([pool.submit(copy_context().run, ask, run) for run in runs], _STORE_SECONDS + len(runs) / 10)
    pool.shutdown(wait=False, cancel_futures=True)


def _lost(work: Work) -> bool:
    """Whether the run's job is another flow's, with other settings."""
    job = work.folder.current_submission()
    return bool(
        job and (job.tasks, replace(job.spec, values={})) != (work.resources.tasks, replace(work.spec, values={}))
    )


def _overtaken(work: Work) -> InputError:
    return InputError(
        f"Another flow has just given {work.name} a job with its earlier settings. Add {option('--replace')}."
    )


def _note_submitted(launches: Sequence[Launch]) -> None:
    if taken := [launch.run for launch in launches if not launch.run.jobs.is_deferred()]:
        executors = " and ".join(sorted({executor_of(run.experiment.resources) for run in taken}))
        log.info("Submitted %s to the %s executor", name_of(taken), executors)
    for launch in launches:
        if launch.status.phase is Phase.NEW or launch.status.is_held:
            with suppress(TrainflowError, OSError):  # Its first upload tries again, and reports what is wrong.
                store = Destination.of(launch.run).open()
                owner = store.claim(launch.run.identity.owner)
                if launch.successor:  # From now on a launch after a purge means this run, and needs its origin.
                    save_run(store, owner, launch.run, is_attended=True)


def _stop_replaced(launches: Sequence[Launch]) -> None:
    for launch in launches:
        log.info("%s: waiting for its job to save and stop", launch.run.name)
    with suppress(TransientError):  # The wishes are written, and the wait sees to the rest.
        control.stop([launch.status for launch in launches])
    for launch, status in zip(launches, control.await_ends([one.run.jobs for one in launches], pause), strict=True):
        old, new = launch.status.submission, status.submission
        # It may have finished meanwhile, or another launch may have replaced it.
        is_ours = status.phase is Phase.STOPPED and old and new and old.series == new.series
        # Either way it is not stopped again, if this task is retried.
        goes_on = is_ours or (launch.changes and not status.phase.is_live)
        launch.action, launch.status = Action.RESUBMIT if goes_on else Action.ATTACH, status
        if launch.changes and not goes_on:
            launch.refusal = InputError(f"Another launch has given {launch.run.name} a job, without these changes.")
