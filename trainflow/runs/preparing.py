"""Writing a launch's run folder, and taking it away again if Slurm refuses the first job."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.advice import option
from trainflow.config.data import Data
from trainflow.errors import InputError
from trainflow.records import read_if_there
from trainflow.runs.code import Freezer, copy_in_use
from trainflow.runs.launch import Action, Launch, require_same_run
from trainflow.runs.lineage import add_successor, remove_successor
from trainflow.runs.ownership import claim_checkpoint_dir, release_checkpoint_dir
from trainflow.runs.registry import register
from trainflow.runs.run import Run, read_identity
from trainflow.runs.stages import read_init, write_init
from trainflow.runs.sweeps import write_swept
from trainflow.runs.training import require_training_secrets
from trainflow.shards import make_plan


def inherited_plan(run: Run) -> dict[str, Any] | None:
    """A run that starts from another's checkpoint goes on with its plan, unless the data were changed."""
    if not (origin := run.identity.origin) or not read_identity(Path(origin.folder)):
        return None
    old = Run.open(Path(origin.folder))
    data, plan = run.experiment.data, read_if_there(old.plan_file)
    if not data or not plan or old.experiment.data != data:
        return None
    if old.world_size == run.world_size and origin.step >= old.planned_from:
        return plan
    if origin.step not in old.steps[:-1]:
        return None
    trained = [segment for segment in plan["segments"] if segment["step"] <= origin.step]
    return make_plan(data, run.world_size, {**plan, "segments": trained}).to_json()


def data_to_plan(launches: Sequence[Launch]) -> dict[tuple[Data, int], list[Path]]:
    """The folders of the runs that have no plan and inherit none, by their data and their number of ranks."""
    wanted: dict[tuple[Data, int], list[Path]] = {}
    for run in (launch.run for launch in launches if launch.needs_plan):
        if run.experiment.data and not inherited_plan(run):
            wanted.setdefault((run.experiment.data, run.world_size), []).append(run.folder)
    return wanted


def prepare(launch: Launch, plan: Mapping[str, Any] | None, freezer: Freezer) -> None:
    """Safe to repeat, and beside another launch of the same config."""
    run = launch.run
    if launch.action is not Action.ATTACH:
        require_training_secrets(run)  # Before anything is written, or a live job is stopped.
    steps = [segment["step"] for segment in plan["segments"]] if plan else []
    if launch.successor and not launch.has_its_number:
        if not add_successor(Path(run.identity.base), launch.successor):
            raise InputError(f"Another launch has just made a new run of {run.identity.base}. See `trainflow status`.")
        launch.has_its_number = True
    if launch.is_new:
        run.identity = replace(run.identity, steps=steps)
        if not run.create() and (first := read_identity(run.folder)) and first != run.identity:
            launch.is_new, run.identity = False, first
            require_same_run(run)
    else:
        run.mend_record()
    if not launch.changes:  # Those are written once the run has no job.
        run.write_config()
        run.install_plan()
    if launch.init and (not (known := read_init(run)) or known.lacks_its_run):
        write_init(run, launch.init)
    try:
        claim_checkpoint_dir(run)
    except InputError:
        discard(launch)
        raise
    if plan:
        if steps != run.steps:
            raise InputError(
                f"{run.plan_file} is lost, and the data now give another plan. Restore it, or use {option('--from')}."
            )
        run.freeze_plan(plan)
    if launch.action is not Action.ATTACH:
        disk.make_folder(run.experiment.checkpoint_dir)
        launch.code = freezer.freeze(run.experiment) if launch.takes_code else None
    if launch.wanted:
        write_swept(run, launch.wanted.swept)
    register(run, launch.wanted.sweep if launch.wanted else None)


def discard(launch: Launch) -> None:
    """Remove a run that this launch made and no job ever had, so that the corrected config finds its name free."""
    run = launch.run
    if launch.is_new and not launch.had_folder and not run.jobs.current_submission():
        if launch.successor:
            remove_successor(Path(run.identity.base), launch.successor)
        release_checkpoint_dir(run)
        shutil.rmtree(run.folder, ignore_errors=True)


def code_in_use(run: Run) -> Path:
    """The copy that the last job started in."""
    if not (copy := copy_in_use(run.folder, run.jobs.current_submission())):
        raise InputError(f"{run.folder} has no copy of its code. Launch it with {option('--retry')}.")
    return copy
