"""What comes before each job of a run: the checkpoint that it starts from, its plan, and what it begins with."""

import logging
from collections.abc import Collection
from pathlib import Path

from tasks.fetch_init import fetch_init
from tasks.go_back import change_run, fall_back
from tasks.restore import restore_start
from trainflow import disk
from trainflow.advice import option
from trainflow.errors import InputError
from trainflow.jobs.attempts import unloadable_step
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.submit import hold
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.jobs.work import Work
from trainflow.runs.changing import Changes
from trainflow.runs.launch import Launch
from trainflow.runs.moves import read_moves, require_not_taken_over
from trainflow.runs.ownership import require_own_checkpoint_dir
from trainflow.runs.preparing import code_in_use
from trainflow.runs.run import Run
from trainflow.runs.stages import Kind, find_inits, why_wait
from trainflow.runs.training import refuse, take_back_futile, training_work
from trainflow.store.errors import StoreError

log = logging.getLogger("trainflow")


def make_ready(launch: Launch, to_train: Collection[Path]) -> Work | None:
    """Make the run ready for a job. None where it is to have none just now, which its records then say.

    `to_train` are the folders of the runs that are about to get a job, whatever their records say so far.
    """
    if read_moves(launch.run.folder) and not launch.run.is_still_here():
        raise InputError(f"{launch.run.folder} has been made anew by another launch, which looks after it.")
    if launch.run.is_outdated() and not launch.changes:
        launch.run = Run.open(launch.run.folder)
    run, status = launch.run, launch.status
    require_not_taken_over(run.folder)
    require_own_checkpoint_dir(run)
    limits = status.submission.spec.limits if status.submission else None
    counts_from = limits.counts_from if limits else 0
    if status.phase is Phase.FAILED:
        take_back_futile(run, status)
    elif limits and status.phase is Phase.RETRYING and (step := unloadable_step(status.series, limits)) is not None:
        if not launch.changes and not fall_back(run, status, step):
            refuse(status, f"every attempt from step {step} failed, and there is no earlier checkpoint to fall back on")
            return None
        counts_from = len(status.attempts) + 1
    if not _has_its_start(launch):
        return None
    _apply_changes(launch)
    reason = _await_init(launch, to_train)
    work = training_work(run, launch.code or code_in_use(run), status.attempts, counts_from)
    if reason:
        hold(work, status, reason)
    return None if reason else work


def _has_its_start(launch: Launch) -> bool:
    """A run that has had checkpoints never starts from nothing."""
    run, status = launch.run, launch.status
    has_moved = any(move.submissions == status.submissions for move in read_moves(run.folder))
    if has_moved or _lacks_what_it_was_rolled_back_to(launch):
        restore_start(run)  # Whatever is here may be older than what the store has.
    had_any = launch.has_uploads or run.identity.origin or run.jobs.has_saved()
    if not had_any or run.scanner().complete(ended=True) or restore_start(run) or not run.jobs.has_saved():
        return True
    gone = (
        f"the run has had checkpoints, and neither {run.experiment.checkpoint_dir} nor its store has a complete one. "
        f"Put one back, or start anew with {option('--fresh')}"
    )
    if status.phase is not Phase.RETRYING:
        raise InputError(f"{run.name}: {gone}.")
    refuse(status, gone)
    return False


def _lacks_what_it_was_rolled_back_to(launch: Launch) -> bool:
    good = next((one.divergence.checkpoint for one in reversed(launch.status.attempts) if one.divergence), None)
    return good is not None and all(one.step < good.step for one in launch.run.scanner().complete(ended=True))


def _apply_changes(launch: Launch) -> None:
    run, changes = launch.run, launch.changes
    if run.planned_from and all(one.step < run.planned_from for one in run.scanner().complete(ended=True)):
        lines = changes.lines if changes else [f"the plan before step {run.planned_from} was for other settings"]
        changes = Changes(lines, need_consent=False, extends=False, replans=True, are_accepted=True)
    if changes:
        change_run(run, launch.status, changes)
        launch.changes = None


def _await_init(launch: Launch, to_train: Collection[Path]) -> str | None:
    """Get what `init_from` names. Returns what it waits for, if that is not there yet."""
    run = launch.run
    if not (init := find_inits([run]).get(run.folder)) or (init.path and disk.exists(Path(init.path))):
        return None
    try:
        if init.kind is Kind.RUN and not init.path:
            parent = JobFolder(Path(init.source))
            status = Status(parent, Phase.NEW, 0) if parent.path in to_train else observe([parent])[0]
            if reason := why_wait(init, status):
                return reason
        fetch_init(run, init)
    except (InputError, StoreError) as error:
        if launch.status.is_held:
            refuse(launch.status, str(error).removesuffix("."))
        if not run.jobs.has_saved():
            raise
        log.warning("%s goes on from its own checkpoint, without what it began with. %s", run.name, error)
    return None
