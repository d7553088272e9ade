"""A run is its folder.

run.json       who it is, with the settings of its first launch: created once, by one process
config.yaml    the resolved settings of the last launch
secrets.json   the values of the markers in those settings, for its owner alone
plan.json      the shard plan, frozen until a change makes another
changes/       each change of its settings since
sweep.json     the keys that its sweep varies, with its own values
init.json      what `init_from` means; init/ holds that checkpoint
code/N/        a frozen copy of the code; code/N.json and code/N.diff say where it came from
checkpoints/  exports/  evaluations/  reports/  logs/  jobs/  results/
"""

import hashlib
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self

from trainflow import disk
from trainflow.checkpoints import Scanner
from trainflow.config.document import Value, apply_override, dump_document, parse_document, read_document
from trainflow.config.experiment import Experiment
from trainflow.config.loading import moved_to
from trainflow.config.markers import filled
from trainflow.config.secret_file import SECRETS, SecretFile, read_secret_file
from trainflow.config.signature import signature
from trainflow.config.validation import texts_in, validate
from trainflow.errors import InputError
from trainflow.jobs.folder import OWN_FOLDERS as OWN_FOLDERS
from trainflow.jobs.folder import JobFolder
from trainflow.records import (
    TornRecord,
    create_record,
    ensure_record,
    read_if_there,
    read_record,
    warn_once,
    write_atomically,
)
from trainflow.runs.history import Change, install_plan, read_changes
from trainflow.runs.moves import read_moves
from trainflow.runs.secret_files import keep_secrets
from trainflow.secret_values import markers_in, remember

RECORD, CONFIG, PLAN = "run.json", "config.yaml", "plan.json"
SUCCESSOR = re.compile(r"(.+?)-(\d{8}-\d{6}(?:-\d+)?)")
"""The name of a folder that `--fresh` or `--from` made: its base, and its suffix."""


@dataclass(frozen=True)
class Origin:
    """The checkpoint of another run that this one starts from."""

    folder: str
    step: int


@dataclass(frozen=True)
class Identity:
    """What is fixed at a run's first launch."""

    owner: str
    """How the store knows the run. It follows from the config, so a run whose folder was purged is known again."""
    name: str
    """Its name in the store."""
    signature: str
    created: float
    base: str
    """The folder that the config names. A run that `--fresh` or `--from` made has another."""
    settings: str
    world_size: int
    steps: list[int] = field(default_factory=list)
    """The step that ends each segment of the plan."""
    origin: Origin | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "origin": fields["origin"] and Origin(**fields["origin"])})

    @classmethod
    def of(cls, experiment: Experiment, base: Path | None = None, origin: Origin | None = None) -> Self:
        folder, signed = experiment.run_dir, signature(experiment)
        settings, world_size = dump_document(experiment.resolved()), experiment.resources.world_size
        return cls(
            f"{folder}@{signed}",
            folder.name,
            signed,
            time.time(),
            str(base or folder),
            settings,
            world_size,
            [],
            origin,
        )


class Run:
    """One training run: its settings, its identity and its paths.

    Not a dataclass, because Prefect would walk through every field of one at each task call.
    """

    def __init__(self, experiment: Experiment, identity: Identity) -> None:
        self.experiment, self.identity = experiment, identity
        self.folder, self.name = experiment.run_dir, identity.name
        self.jobs = JobFolder(self.folder)
        self.plan_file, self.reports = self.folder / PLAN, self.folder / "reports"
        self.changes = read_changes(self.folder)
        self.launched_from: Path | None = None
        """The experiment file, for the flow that has launched it."""
        remember([*experiment.secrets(), *read_secret_file(self.folder).seen])

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @classmethod
    def open(cls, folder: Path, overrides: Sequence[str] = ()) -> Self:
        """The run with the settings of its last launch. It may have been moved since."""
        if not (identity := read_identity(folder)):
            raise InputError(f"{folder} is not the folder of a run. Launch one with `trainflow pretrain CONFIG`.")
        document = _last_settings(folder) or _accepted_settings(folder, identity, read_changes(folder))
        experiment = stored_experiment(document, overrides, folder)
        if experiment.run_dir.resolve() != folder.resolve():
            experiment = moved_to(experiment, folder.absolute())
        return cls(experiment, identity)

    @property
    def first_experiment(self) -> Experiment:
        document = _accepted_settings(self.folder, self.identity, [])
        return validate(Experiment, _filled(self.folder, document), self.folder, lambda path: True)

    @property
    def accepted_experiment(self) -> Experiment:
        """The settings of its last change, or else of its first launch."""
        document = _accepted_settings(self.folder, self.identity, self.changes)
        return validate(Experiment, _filled(self.folder, document), self.folder, lambda path: True)

    @property
    def steps(self) -> list[int]:
        """The step that ends each segment of its plan."""
        return (self.changes[-1] if self.changes else self.identity).steps

    @property
    def world_size(self) -> int:
        """The ranks that its plan is made for."""
        return (self.changes[-1] if self.changes else self.identity).world_size

    @property
    def planned_from(self) -> int:
        """Before this step, its plan may be for other ranks or other data."""
        return self.changes[-1].planned_from if self.changes else 0

    @property
    def final_step(self) -> int | None:
        return self.steps[-1] if self.steps else None

    @property
    def store_url(self) -> str:
        return self.experiment.store.url_of(self.name)

    @property
    def values(self) -> dict[str, str]:
        """The placeholders that every command of this run has."""
        return {
            "run_dir": str(self.folder),
            "checkpoint_dir": str(self.experiment.checkpoint_dir),
            "config_dir": str(self.experiment.config_dir),
            "plan": str(self.plan_file) if self.steps else "",
        }

    @property
    def id(self) -> str:
        """The same in every attempt and at every site, and another for a run that is made anew."""
        return hashlib.sha256(f"{self.name} {self.identity.created}".encode()).hexdigest()[:16]

    def scanner(self) -> Scanner:
        return Scanner(self.experiment.checkpoint_dir, self.experiment.checkpoints.layout_spec)

    def create(self) -> bool:
        """Returns False where another launch was first."""
        return create_record(self.folder / RECORD, asdict(self.identity))

    def mend_record(self) -> None:
        ensure_record(self.folder / RECORD, asdict(self.identity))

    def freeze_plan(self, plan: Mapping[str, Any]) -> None:
        ensure_record(self.plan_file, plan)

    def install_plan(self) -> None:
        """That of its last change, if one has made a plan."""
        if self.changes and (name := self.changes[-1].plan):
            disk.patiently(install_plan, self.folder, name, self.plan_file)

    def is_still_here(self) -> bool:
        """Otherwise its folder is gone, or has been made anew by another launch."""
        return is_folder_of(self.identity.owner, self.folder)

    def is_outdated(self) -> bool:
        """Whether another launch has changed its settings since it was opened."""
        return read_changes(self.folder) != self.changes

    def hide_secrets(self) -> None:
        """For a run of an earlier release, whose config.yaml has their values."""
        if self.experiment.secrets() and not disk.exists(self.folder / SECRETS):
            self.write_config()

    def write_config(self) -> None:
        text, path = dump_document(self.experiment.resolved()), self.folder / CONFIG
        last = disk.afresh(Path.read_bytes, path).decode(errors="replace") if disk.exists(path) else ""
        earlier = {last, self.identity.settings, *(change.settings for change in self.changes)} - {text, ""}
        keep_secrets(self.experiment, sorted(earlier))  # First, so that no marker is ever without its value.
        if last != text:
            write_atomically(path, text.encode())


def name_of(runs: Sequence[Run]) -> str:
    """One run's name, or how many there are."""
    return runs[0].name if len(runs) == 1 else f"{len(runs)} runs"


def is_folder_of(owner: str, folder: Path) -> bool:
    """Whether it holds the run that the store knows by this owner."""
    return bool((identity := read_identity(folder)) and identity.owner == owner)


def read_identity(folder: Path) -> Identity | None:
    """None for a folder that no run was launched into."""
    try:
        fields = read_record(folder / RECORD)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except TornRecord as error:
        if not (settings := _last_settings(folder)):
            raise
        warn_once(f"{error} Going by {CONFIG}.")
        return _rebuilt_identity(folder, stored_experiment(settings, folder=folder))
    return Identity.from_json(fields)


def successors_folder(base: Path) -> Path:
    return base.parent / ".trainflow" / base.name


def is_run_folder(folder: Path) -> bool:
    """Other tools write a run.json too."""
    return disk.is_file(folder / RECORD) and disk.is_file(folder / CONFIG) and disk.is_dir(folder / "code")


def pair_folders(run_dir: Path, only: Collection[str] | None = None) -> list[JobFolder]:
    """The job folders of every evaluation that the run has had, for each checkpoint or `only` for these."""
    return [folder for form in disk.glob(run_dir, "evaluations/*/*/") for folder in pair_folders_in(form, only)]


def pair_folders_of_others(run_dir: Path) -> list[Path]:
    """Those in which `evaluate` has scored a checkpoint that is not the run's."""
    folders = map(JobFolder, disk.glob(run_dir, f"evaluations/*/*/*-{'[0-9a-f]' * 8}/"))
    return [one.path for one in folders if (last := one.current_submission()) and last.spec.values.get("origin")]


def pair_folders_in(definition: Path, only: Collection[str] | None = None) -> list[JobFolder]:
    """As `pair_folders`, of one evaluation in one form."""
    paths = disk.glob(definition, "*/") if only is None else (definition / name for name in only)
    return [folder for folder in map(JobFolder, paths) if disk.is_dir(folder.records)]


def _accepted_settings(folder: Path, identity: Identity, changes: Sequence[Change]) -> Value:
    return parse_document((changes[-1] if changes else identity).settings, str(folder / RECORD))


def _last_settings(folder: Path) -> Value | None:
    if not disk.exists(config := folder / CONFIG):
        return None
    if not disk.afresh(Path.read_bytes, config).strip(b"\0"):
        warn_once(f"{config} is damaged: it is empty. Going by the first launch, until the next from a config file.")
        return None
    return read_document(config)


def stored_experiment(document: Value, overrides: Sequence[str] = (), folder: Path | None = None) -> Experiment:
    """From settings that were resolved before. The run's `folder`, if that is here, has the values of its secrets."""
    stored = set(texts_in(document.plain()))
    return validate(Experiment, _filled(folder, reduce(apply_override, overrides, document)), None, stored.__contains__)


def _filled(folder: Path | None, document: Value) -> Value:
    if not markers_in(document.plain()):
        return document
    return filled(document, read_secret_file(folder) if folder else SecretFile())


def _rebuilt_identity(folder: Path, experiment: Experiment) -> Identity:
    jobs = JobFolder(folder)
    if jobs.last("submission") and (first_folder := jobs.submission(1).spec.values.get("run_dir")):
        experiment = moved_to(experiment, Path(first_folder))  # That gave it its name.
    base, origin = experiment.run_dir, None
    if named := SUCCESSOR.fullmatch(base.name):
        records = map(read_if_there, disk.glob(successors_folder(base.with_name(named[1])), "*.json"))
        if own := next((record for record in records if record and record["suffix"] == named[2]), None):
            base, origin = base.with_name(named[1]), own["origin"] and Origin(**own["origin"])
    plan = read_if_there(folder / PLAN) or {"segments": []}
    steps, created = [segment["step"] for segment in plan["segments"]], disk.current_stat(folder / RECORD).st_mtime
    moved: dict[str, Any] = moves[-1].identity if (moves := read_moves(folder)) else {}
    return replace(Identity.of(experiment, base, origin), steps=steps, created=created, **moved)
