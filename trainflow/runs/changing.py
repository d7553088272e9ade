"""Going on with a run under other settings: which may change, and what becomes of the plan."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainflow.advice import option
from trainflow.checkpoints import Scanner
from trainflow.config.document import dump_document
from trainflow.config.experiment import Experiment
from trainflow.config.signature import differences
from trainflow.errors import InputError
from trainflow.jobs.watch import Status
from trainflow.records import FORMAT, read_if_there
from trainflow.runs.history import Change, add_change, next_number, stage_plan
from trainflow.runs.run import Run
from trainflow.shards import make_plan


@dataclass(frozen=True)
class Changes:
    """How a launch's settings differ from those that the run has trained with."""

    lines: list[str]
    need_consent: bool
    """They are more than a longer plan or other ranks."""
    extends: bool
    replans: bool
    """The segments that are still to come no longer fit."""
    are_accepted: bool = False
    """By `--accept-changes`."""


def changes_of(run: Run) -> Changes | None:
    """Raises InputError for those that no run can take."""
    old, new = run.accepted_experiment, run.experiment
    lines = differences(old, new)
    is_longer, need_consent = _is_longer(old, new), needs_consent(old, new, lines)
    data_lines = [line for line in lines if line.startswith("data.")]
    replans = len(data_lines) > is_longer * any(line.startswith("data.checkpoints:") for line in data_lines)
    # Format 1 counted no GPUs that `sbatch` asked for, so its number may be another than the same settings give now.
    if run.steps and new.resources.world_size not in (run.world_size, old.resources.world_size):
        lines.append(f"ranks, which its plan is made for: {run.world_size} -> {new.resources.world_size}")
        replans = True
    if _checkpoint_place(old) != _checkpoint_place(new):
        _require_none_left_behind(run, old)
        lines.append(f"checkpoints.dir: {old.checkpoint_dir} -> {new.checkpoint_dir}")
        need_consent = True
    return Changes(lines, need_consent, is_longer and bool(data_lines), replans) if lines else None


def needs_consent(old: Experiment, new: Experiment, lines: list[str]) -> bool:
    """Whether these differences are more than a longer plan."""
    return any(not (_is_longer(old, new) and line.startswith("data.checkpoints:")) for line in lines)


def refusal(run: Run, changes: Changes) -> InputError:
    return InputError(
        f"{run.folder} holds a run with other settings:{listed(changes)}\n"
        f"To go on with these, add {option('--accept-changes')}. For another run, give it another name, "
        f"or start anew with {option('--fresh')}."
    )


def listed(changes: Changes) -> str:
    return "".join(f"\n  {line}" for line in changes.lines)


def last_segment_end(run: Run, step: int) -> int:
    """Only there is it known which shards a trainer has read, whatever order it reads them in."""
    return max((end for end in run.steps if end <= step), default=0)


def lacks_a_job(run: Run, status: Status) -> bool:
    """Whether its last change is on record, and its launch was killed or refused before it had a job."""
    return bool(run.changes and status.submission and status.submission.number <= run.changes[-1].submissions)


def revised_plan(run: Run, step: int, *, replans: bool) -> dict[str, Any] | None:
    """The plan under the run's present settings, for a trainer that resumes at `step`.

    With `replans`, the segments up to that step stay. Without, they all do, and more are added.
    """
    if not (data := run.experiment.data):
        return None
    if not run.steps and step:
        raise InputError(
            f"data: {run.name} has trained {step:,} steps without a plan, so none can tell which shards are left. "
            "Start a new run from its weights, with init_from."
        )
    if not (old := read_if_there(run.plan_file) if run.steps else {"segments": []}):
        raise InputError(f"{run.plan_file} is lost, and it tells which shards were trained on. Restore it first.")
    kept = [segment for segment in old["segments"] if segment["step"] <= step or not replans]
    return make_plan(data, run.experiment.resources.world_size, {**old, "segments": kept}).to_json()


def commit(run: Run, changes: Changes, step: int, submissions: int) -> None:
    """Record the changes, with the step that the run goes on from. It had no job after that many `submissions`."""
    last = run.changes[-1] if run.changes else None
    steps, plan_name, planned_from = run.steps, last.plan if last else None, run.planned_from
    world_size = run.world_size if run.steps else run.experiment.resources.world_size
    if changes.extends or changes.replans:
        plan = revised_plan(run, step, replans=changes.replans)
        steps = [segment["step"] for segment in plan["segments"]] if plan else []
        plan_name = stage_plan(run.folder, {"format": FORMAT, **plan}) if plan else None
        world_size = run.experiment.resources.world_size
        planned_from = last_segment_end(run, step) if changes.replans else planned_from
    change = Change(
        number=next_number(run.folder),
        time=time.time(),
        step=step,
        differences=changes.lines,
        settings=dump_document(run.experiment.resolved()),
        world_size=world_size,
        steps=steps,
        plan=plan_name,
        planned_from=planned_from,
        submissions=submissions,
    )
    overtaken = InputError(
        f"Another flow has just changed {run.folder}, or given it a job. See `trainflow status`, and launch again."
    )
    if run.is_outdated() or run.jobs.last("submission") != submissions:
        raise overtaken
    run.write_config()  # First, so that a launch of the folder finds the changes again if this is killed.
    if not add_change(run.folder, change):
        raise overtaken
    run.changes.append(change)
    run.install_plan()


def _is_longer(old: Experiment, new: Experiment) -> bool:
    return bool(old.data and new.data and new.data.checkpoints > old.data.checkpoints)


def _require_none_left_behind(run: Run, old: Experiment) -> None:
    place = _checkpoint_place(old)
    before = Scanner(run.folder / place, old.checkpoints.layout_spec).complete(ended=True)
    if before and before[-1].step > max((one.step for one in run.scanner().complete(ended=True)), default=-1):
        raise InputError(
            f"checkpoints.dir: the run's newest checkpoint, {before[-1].name}, is in {run.folder / place}. "
            f"Move what is there to {run.experiment.checkpoint_dir} first, or start anew with {option('--fresh')}."
        )


def _checkpoint_place(experiment: Experiment) -> Path:
    folder = experiment.checkpoint_dir
    return folder.relative_to(experiment.run_dir) if folder.is_relative_to(experiment.run_dir) else folder.resolve()
