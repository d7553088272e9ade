"""Give each run its job, or adopt the one that it has.

Never cached: a cached submission would answer with a job that is long dead. What stops a second job is the numbered
submission in the run's folder, and the token in the job's name.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.background import log, pause
from tasks.credentials import Destination
from tasks.policy import retrying
from tasks.restore import restore_start
from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs import control
from trainflow.jobs.folder import Wish
from trainflow.jobs.submit import submit
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.work import executor_of
from trainflow.runs.launch import Action, Launch
from trainflow.runs.preparing import code_in_use, discard
from trainflow.runs.run import Run
from trainflow.runs.training import training_work


@task(name="submit_job", cache_policy=NO_CACHE, persist_result=False)
def _submit_job(launches: Sequence[Launch]) -> dict[Path, str]:
    _stop_replaced([launch for launch in launches if launch.action is Action.REPLACE])
    wanted = [launch for launch in launches if launch.action is not Action.ATTACH]
    for launch in launches:
        if launch.status.submission and launch.status.wish is Wish.DETACH:
            launch.run.jobs.write_wish(Wish.RUN, launch.status.submission.series)
    for launch in wanted:
        if launch.has_uploads or launch.run.identity.origin or _had_checkpoints(launch.status):
            _restore_if_empty(launch.run, launch.run.experiment.store.retries)
    requests = [(one.run, one.code or code_in_use(one.run), one.status) for one in wanted]
    refusals = submit([(training_work(run, code, status.attempts), status) for run, code, status in requests])
    for launch in wanted:
        if launch.run.folder in refusals:
            discard(launch)
    if len(refusals) == len(launches):
        raise next(iter(refusals.values()))
    if wanted := [launch for launch in wanted if launch.run.folder not in refusals]:
        executors = " and ".join(sorted({executor_of(launch.run.experiment.resources) for launch in wanted}))
        log.info("Submitted %s to the %s executor", _names([launch.run for launch in wanted]), executors)
    for launch in (launch for launch in wanted if launch.status.phase is Phase.NEW):
        with suppress(TrainflowError):  # Its first upload tries again, and reports what is wrong.
            Destination.of(launch.run).open().claim(launch.run.identity.owner)
    return {folder: str(refusal) for folder, refusal in refusals.items()}


def submit_job(launches: Sequence[Launch]) -> dict[Path, str]:
    """Returns Slurm's refusal for each member of a sweep that it did not take. If it took none, that is raised."""
    name = f"submit {_names([launch.run for launch in launches])}"
    return _submit_job.with_options(task_run_name=lambda: name)(launches)


def resubmit(failed: Sequence[tuple[Run, Status]]) -> dict[Path, str]:
    """Give runs whose jobs ended badly new ones, with the same code. Returns why any run cannot go on."""
    requests, problems = [], {}
    for run, status in failed:
        try:
            if _had_checkpoints(status):
                _restore_if_empty(run, 0)
            requests.append((training_work(run, code_in_use(run), status.attempts), status))
        except TransientError as error:
            log.warning("%s waits for a checkpoint to resume from. %s", run.name, error)
        except TrainflowError as error:
            problems[run.folder] = str(error)
    return problems | {folder: str(refusal) for folder, refusal in submit(requests).items()}


def _stop_replaced(launches: Sequence[Launch]) -> None:
    for launch in launches:
        log.info("%s: waiting for its job to save and stop", launch.run.name)
    with suppress(TransientError):  # The wishes are written, and the wait sees to the rest.
        control.stop([launch.status for launch in launches])
    for launch, status in zip(launches, control.await_ends([one.run.jobs for one in launches], pause), strict=True):
        old, new = launch.status.submission, status.submission
        # It may have finished meanwhile, or another launch may have replaced it.
        if status.phase is not Phase.STOPPED or not old or not new or old.series != new.series:
            launch.action = Action.ATTACH
        launch.status = status


def _had_checkpoints(status: Status) -> bool:
    return any(attempt.last_step is not None for attempt in status.attempts)


def _restore_if_empty(run: Run, retries: int) -> None:
    if not run.scanner().complete(ended=True):
        retrying(restore_start, retries)(run)


def _names(runs: Sequence[Run]) -> str:
    return runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
