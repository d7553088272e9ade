"""What a launch is to do with each run. Deciding changes nothing, so a dry run and the flow share it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from trainflow import disk
from trainflow.advice import option
from trainflow.config import vjepa
from trainflow.config.experiment import Experiment
from trainflow.config.loading import before_relocation, load_members, relocated
from trainflow.config.paths import existing_path, naming
from trainflow.config.signature import renewed_secrets
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.submit import check_resources
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.jobs.watcher import poll_seconds
from trainflow.records import is_on_record
from trainflow.runs.changing import Changes, changes_of, lacks_a_job, listed, refusal
from trainflow.runs.code import Freezer, copy_in_use
from trainflow.runs.command_checks import CommandChecks
from trainflow.runs.commands import Role
from trainflow.runs.dropping import way_back
from trainflow.runs.lineage import Successor, current_folder, last_successor, next_successor
from trainflow.runs.named_paths import path_warnings
from trainflow.runs.ownership import original_of, require_original, require_own_checkpoint_dirs
from trainflow.runs.run import CONFIG, SUCCESSOR, Identity, Origin, Run, name_of, read_identity
from trainflow.runs.stages import Init, find_inits, unused_init_warning
from trainflow.runs.sweeps import Swept, swept_values, values_of_members


class Mode(StrEnum):
    """What to do with a run that already exists."""

    LAUNCH = "launch"
    ATTACH = "attach"
    RETRY = "retry"
    REPLACE = "replace"
    REPLACE_DONE = "replace-done"
    FRESH = "fresh"


class Action(StrEnum):
    SUBMIT = "submit"
    RESUBMIT = "resubmit"
    """As SUBMIT, with the code as it is now."""
    REPLACE = "replace"
    ATTACH = "attach"
    NEW_RUN = "new run"


def action_for(phase: Phase, mode: Mode) -> Action:
    if phase is Phase.DROPPED:
        return Action.ATTACH
    if mode is Mode.FRESH or (mode is Mode.REPLACE_DONE and phase is Phase.FINISHED):
        return Action.NEW_RUN
    if mode is Mode.REPLACE and (phase.is_live or phase.is_between_jobs or phase is Phase.STOPPED):
        return Action.REPLACE
    if mode is Mode.RETRY and not phase.is_live and phase is not Phase.FINISHED:
        return Action.RESUBMIT
    if phase is Phase.WAITING:
        return Action.ATTACH  # The flow submits it once there is room.
    if phase.needs_job or (phase is Phase.STOPPED and mode is not Mode.ATTACH):
        return Action.SUBMIT
    return Action.ATTACH


class Launch:
    """One run, and what is to be done with it."""

    def __init__(self, run: Run, status: Status, action: Action, successor: Successor | None = None) -> None:
        self.run, self.status, self.action, self.successor = run, status, action, successor
        self.is_new = not read_identity(run.folder)
        self.had_folder = disk.exists(run.folder)
        self.has_uploads = False
        self.has_its_number = False
        """Whether its successor is on record, so that a retry does not take that for another launch's."""
        self.wanted: Wanted | None = None
        self.changes: Changes | None = None
        """What its next job is to do otherwise, until that is on record."""
        self.init: Init | None = None
        self.code: Path | None = None
        """The copy that a new job is to start in, once there is one."""
        self.refusal: TrainflowError | None = None
        """Why it got no job, where no retry would change that."""

    @property
    def may_be_lost(self) -> bool:
        """Whether it may look new only because its folder is gone. Its store can tell."""
        return self.is_new and not self.successor and not self.status.phase.is_live

    @property
    def takes_code(self) -> bool:
        if self.action is Action.SUBMIT:
            copy = copy_in_use(self.run.folder, self.status.submission)
            # A run that comes from its store may have left its last copy behind.
            return not copy or not disk.is_dir(copy)
        return self.action is not Action.ATTACH

    @property
    def needs_plan(self) -> bool:
        run = self.run
        if self.changes or (run.changes and run.changes[-1].plan):
            return False  # It follows from the one before.
        return run.experiment.data is not None and not is_on_record(run.plan_file)


@dataclass(frozen=True)
class Request:
    configs: Sequence[Path]
    overrides: Sequence[str] = ()
    mode: Mode = Mode.LAUNCH
    from_step: int | None = None
    use_fname_as_folder: bool = False
    accept_changes: bool = False
    from_store: Sequence[Path] = ()
    """The folders that have just been made from the store, to be trained in. A V-JEPA 2 file does not shun those."""
    resumed: Sequence[Path] = ()
    """The folders of stopped runs that go on even in the mode `attach`."""

    @property
    def paths(self) -> list[Path]:
        with naming("config"):
            return list(map(existing_path, self.configs))


class Decision:
    def __init__(self, request: Request, launches: list[Launch], freezer: Freezer, warnings: list[str]) -> None:
        self.request, self.launches, self.freezer, self.warnings = request, launches, freezer, warnings
        self.unfound: InputError | None = None
        """Why `init_from` means nothing here. That is no refusal of a run whose store knows what it began with."""

    def require_inits(self) -> None:
        """Once it is clear that no folder comes back from the store."""
        if self.unfound:
            raise self.unfound


@dataclass(frozen=True)
class Wanted:
    """A run that a request names."""

    named: Experiment
    """As the config gives it, before any successor moves it."""
    successor: Successor | None
    sweep: Path | None
    is_a_folder: bool = False
    """It was named by its folder, which stands for that very run."""
    swept: Swept = field(default_factory=dict)
    file: Path | None = None
    """Otherwise the file that named it."""

    @property
    def experiment(self) -> Experiment:
        return relocated(self.named, self.successor.suffix) if self.successor else self.named


def decide(request: Request) -> Decision:
    """Raises InputError for whatever can be refused without a store or a scheduler. See also `require_inits`."""
    if request.from_step is not None and request.mode not in {Mode.LAUNCH, Mode.FRESH}:
        raise InputError(
            f"{option('--from')} makes a new run, so it does not go with {request.mode}. Give one of them."
        )
    poll_seconds()
    wanted = wanted_runs(request)
    if request.from_step is not None and len(wanted) > 1:
        raise InputError(f"{option('--from')} takes one run, and these are {len(wanted)}. Name its folder.")
    statuses = observe([JobFolder(one.experiment.run_dir) for one in wanted])
    launches = [_launch(one, status, request) for one, status in zip(wanted, statuses, strict=True)]
    freezer, warnings = Freezer([launch.run.experiment for launch in launches]), list[str]()
    warnings += _of_dropped(launches, request)
    checks = CommandChecks(freezer, request.paths, request.overrides)
    for launch, one in zip(launches, wanted, strict=True):
        launch.wanted, experiment = one, launch.run.experiment
        if launch.takes_code:
            checks.add(launch.run)
            warnings += path_warnings(experiment, freezer.sources(experiment))
            warnings += unused_init_warning(experiment)
        elif request.mode is not Mode.ATTACH:  # A flow that replaces a dead one has no one to correct its file.
            checks.add(launch.run, [Role.EVALUATION], only_new=True)
        if launch.action is not Action.ATTACH:
            checks.add_newly_filled(launch.run)
        if not launch.is_new and experiment.secrets():
            keys = renewed_secrets(launch.run.accepted_experiment, experiment)
            warnings += [f"{key} has another value. It is taken for a secret, so that is no change." for key in keys]
        if request.mode is Mode.REPLACE_DONE and launch.successor:
            warnings.append(
                f"{option('--replace-done')} runs the code as it is now, in {experiment.code.root}. "
                f"For the finished run's own code and settings, use {option('--reproduce')}."
            )
    require_own_checkpoint_dirs([launch.run for launch in launches])
    decision = Decision(request, launches, freezer, list(dict.fromkeys([*checks.warnings(), *warnings])))
    decision.unfound = _give_inits(launches)
    submitted = [launch.run.experiment.resources for launch in launches if launch.action is not Action.ATTACH]
    for resources in {resources.model_dump_json(): resources for resources in submitted}.values():
        check_resources(resources)
    return decision


def require_same_run(run: Run) -> None:
    """Refuse settings under which the trainer would resume from checkpoints that other settings wrote."""
    if changes := changes_of(run):
        raise refusal(run, changes)


def wanted_runs(request: Request) -> list[Wanted]:
    if not (paths := request.paths):
        raise InputError("Name an experiment file: trainflow pretrain CONFIG. For a first run, try --demo.")
    found: dict[Path, Wanted] = {}
    for path in paths:
        members = [_of_folder(Run.open(path, request.overrides))] if disk.is_dir(path) else _of_file(path, request)
        for member in members:
            if vjepa.only_evaluates(member.named):
                raise InputError(
                    f"{path} is a V-JEPA 2 evaluation, and trains nothing. Give it to `trainflow evaluate`."
                )
            if not member.named.has_trainer:
                raise InputError(
                    f"{path}: trainer: is required to train. Add it, or give this to `trainflow evaluate`."
                )
            if found.setdefault(member.experiment.run_dir, member).experiment != member.experiment:
                raise InputError(f"{path}: two runs would share {member.experiment.run_dir}. Give each its own name.")
    return list(found.values())


def _of_dropped(launches: Sequence[Launch], request: Request) -> list[str]:
    """A warning where the request asks of them what they will not do. It is refused if it names no others."""
    dropped = [launch.run for launch in launches if launch.status.phase is Phase.DROPPED]
    is_plain = request.mode in {Mode.LAUNCH, Mode.ATTACH} and request.from_step is None and not request.accept_changes
    if is_plain or not dropped:
        return []
    text = f"Dropped, and so not started again: {name_of(dropped)}. To take that back: {way_back(dropped)}"
    if len(dropped) == len(launches):
        raise InputError(text)
    return [text]


def _give_inits(launches: Sequence[Launch]) -> InputError | None:
    """Returns the error that a store may yet dispel, and raises any other."""
    to_train = [launch.run for launch in launches if launch.action is not Action.ATTACH]
    try:
        inits = find_inits(to_train, beside=[launch.run for launch in launches])
    except InputError as error:
        if any(launch.may_be_lost and launch.run.experiment.init_from for launch in launches):
            return error
        raise
    for launch in launches:
        launch.init = inits.get(launch.run.folder)
    return None


def _of_file(path: Path, request: Request) -> list[Wanted]:
    members = load_members([path], request.overrides, request.use_fname_as_folder)
    sweep = path if len(members) > 1 else None
    return [
        Wanted(member.experiment, last_successor(member.experiment.run_dir), sweep, swept=values, file=path)
        for member, values in zip(members, values_of_members(members), strict=True)
    ]


def _of_folder(run: Run) -> Wanted:
    """A folder stands for that very run. A new run that is made from it becomes the one that its config refers to."""
    base = Path(run.identity.base)
    suffix = run.folder.name.removeprefix(f"{base.name}-")
    is_successor = run.folder == Path(f"{base}-{suffix}") and SUCCESSOR.fullmatch(run.folder.name)
    if not is_successor or original_of(run):
        return Wanted(run.experiment, None, None, is_a_folder=True, swept=swept_values(run))
    successor = Successor(0, suffix, run.identity.origin)
    return Wanted(before_relocation(run.experiment, suffix), successor, None, is_a_folder=True, swept=swept_values(run))


def _launch(wanted: Wanted, status: Status, request: Request) -> Launch:
    experiment, base = wanted.experiment, wanted.named.run_dir
    status.require_readable()
    is_resumed = request.mode is Mode.ATTACH and experiment.run_dir in request.resumed
    action = action_for(status.phase, Mode.LAUNCH if is_resumed else request.mode)
    identity = read_identity(experiment.run_dir)
    if identity and status.phase is Phase.DROPPED:
        require_original(run := Run(experiment, identity))
        # Other settings would take effect with a job, and it gets none.
        return Launch(Run.open(run.folder) if changes_of(run) else run, status, action)
    is_taken = disk.exists(experiment.run_dir) and not status.phase.is_live and not status.phase.is_between_jobs
    starts_afresh = vjepa.starts_afresh(experiment) and experiment.run_dir not in request.from_store
    if request.mode is Mode.LAUNCH and is_taken and starts_afresh:
        action = Action.NEW_RUN
    if action is Action.NEW_RUN or request.from_step is not None:
        return _new_run(wanted, status, request.from_step)
    if identity:
        run = Run(experiment, identity)
        require_original(run)
        return _going_on(run, status, action, request)
    require_usable(experiment.run_dir)
    origin = wanted.successor.origin if wanted.successor else None
    run = Run(experiment, Identity.of(experiment, base, origin))
    require_original(run)
    return Launch(run, status, action)


def _going_on(run: Run, status: Status, action: Action, request: Request) -> Launch:
    """A run that exists. Other settings give it a new job, whatever its last one came to."""
    changes = changes_of(run)
    if status.phase.is_over and lacks_a_job(run, status):
        action = Action.RESUBMIT
    if not changes or (
        action is Action.ATTACH and status.phase is Phase.FINISHED and not changes.need_consent and not changes.extends
    ):
        return Launch(run, status, action)
    if changes.need_consent and not request.accept_changes:
        raise refusal(run, changes)
    if status.phase.is_live and action is not Action.REPLACE:
        raise InputError(
            f"{run.name} is {status}, with other settings:{listed(changes)}\n"
            f"To have that job save and stop, and go on with these, add {option('--replace')}."
        )
    if action not in {Action.REPLACE, Action.RESUBMIT}:
        action = Action.RESUBMIT if changes.need_consent else Action.SUBMIT
    launch = Launch(run, status, action)
    launch.changes = replace(changes, are_accepted=request.accept_changes)
    return launch


def _new_run(wanted: Wanted, status: Status, from_step: int | None) -> Launch:
    old, base = wanted.experiment.run_dir, wanted.named.run_dir
    for other in status, *(observe([JobFolder(latest)]) if (latest := current_folder(base)) != old else ()):
        if (other.phase.is_live or other.phase.is_between_jobs) and not _is_copy(other.folder.path):
            raise InputError(
                f"{other.folder.path} is {other}, and would train on beside the new run. "
                f"End it first: trainflow stop {shlex.quote(str(other.folder.path))}"
            )
    if from_step is not None and not read_identity(old):
        raise InputError(
            f"{option('--from')}: there is no run in {old} to start from. "
            f"If its store has it, add {option('--take-over')}."
        )
    origin = None if from_step is None else Origin(str(old), from_step)
    successor = next_successor(base, origin)
    experiment = relocated(wanted.named, successor.suffix)
    require_usable(experiment.run_dir)
    run = Run(experiment, Identity.of(experiment, base, origin))
    return Launch(run, Status(run.jobs, Phase.NEW, 0), Action.SUBMIT, successor)


def _is_copy(folder: Path) -> bool:
    """Its job is then the original's, which a new run does not replace."""
    return bool(read_identity(folder) and original_of(Run.open(folder)))


def require_usable(folder: Path) -> None:
    if disk.exists(folder / CONFIG) and not read_identity(folder):
        raise InputError(f"run_dir: {folder} has a {CONFIG} that trainflow would overwrite. Choose another folder.")
    nearest = next(path for path in (folder, *folder.parents) if disk.exists(path, follow_links=False))
    if not disk.is_dir(nearest) or not disk.allows(nearest, os.W_OK):
        raise InputError(f"run_dir: {nearest} is not a folder that you can write to. Choose another.")
