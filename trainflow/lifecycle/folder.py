"""A folder of checkpoints and what is to become of them, whether trainflow launched its run or not."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from trainflow import disk
from trainflow.advice import FIELDS, option
from trainflow.checkpoints import Scanner
from trainflow.checkpoints.unknown import UnknownWeights, unknown_weights
from trainflow.config.checkpoints import Convert, CustomLayout, RollingLayout
from trainflow.config.fields import RESOLVED, Name
from trainflow.config.paths import existing_path, local_path, location, naming
from trainflow.config.store import LogSync, Store
from trainflow.config.store_overrides import TO_TRANSFER, store_with
from trainflow.errors import InputError
from trainflow.jobs.interpreter import recorded_python
from trainflow.runs.ownership import require_original, require_own_checkpoint_dir
from trainflow.runs.preparing import code_in_use
from trainflow.runs.run import OWN_FOLDERS, Run, is_run_folder
from trainflow.runs.stages import read_init
from trainflow.store.urls import open_backend


@dataclass(frozen=True)
class CheckpointFolder:
    """Where checkpoints are, how they are converted, and where they go."""

    path: Path
    """The run's folder, or the checkpoints' own. Its logs are synced."""
    checkpoint_dir: Path
    layout: str | Mapping[str, Any]
    work_dir: Path
    """Gets `results/` and `exports/`. Flows that share it share their work."""
    name: str
    """Its name in the store."""
    owner: str
    store: Store = field(default_factory=Store)
    convert: Convert | Literal[False] = field(default_factory=Convert)
    run: Run | None = None
    code: Path | None = None
    """Where a user's converter runs, if not in the code that the run's job started in."""

    @classmethod
    def of(cls, run: Run) -> Self:
        """A run's checkpoints, with its own settings."""
        experiment = run.experiment
        return cls(
            path=run.folder,
            checkpoint_dir=experiment.checkpoint_dir,
            layout=experiment.checkpoints.layout_spec,
            work_dir=run.folder,
            name=run.name,
            owner=run.identity.owner,
            store=experiment.store,
            convert=experiment.checkpoints.convert,
            run=run,
        )

    @property
    def url(self) -> str:
        """Its place in the store."""
        return self.store.url_of(self.name)

    def scanner(self) -> Scanner:
        """A scanner that has seen nothing yet."""
        return Scanner(self.checkpoint_dir, self.layout)

    def unknown_weights(self, scanner: Scanner, ended: bool = False) -> UnknownWeights | None:
        """What its scanner passes over, other than what trainflow itself has put there."""
        return unknown_weights(scanner, self.not_the_trainers(), ended)

    def not_the_trainers(self) -> set[Path]:
        """The places that hold weights which are no checkpoints."""
        ours = [self.work_dir / name for name in (*OWN_FOLDERS, "evaluations")]
        store = Path((self.store.url or "").removeprefix("file://"))
        assets = [self.convert.assets] if self.convert and self.convert.assets else []
        given = [Path(init.path)] if self.run and (init := read_init(self.run)) and init.path else []
        return {*ours, *assets, *given, store, store / self.name}

    def converter_options(self) -> dict[str, Any]:
        """Where a user's converter runs, the placeholders that it has, and the Python that an export is checked in."""
        if not self.run:
            return {}
        configured = self.run.experiment.resources.python
        python = recorded_python(self.run.jobs) or (configured and [configured])
        return {"cwd": self.code or code_in_use(self.run), "placeholders": self.run.values, "python": python}


def folder_to_publish(
    directory: Path,
    to: str | None = None,
    name: str | None = None,
    layout: str | CustomLayout | RollingLayout | None = None,
    convert: Convert | bool | None = None,
    credentials: str | None = None,
    logs: LogSync | None = None,
    work_dir: Path | None = None,
    overrides: Sequence[str] = (),
) -> CheckpointFolder:
    """Check what `publish` was given, and fill in what that leaves out. Nothing is written."""
    with naming("directory"):
        directory = existing_path(directory)
    if not disk.is_dir(directory):
        raise InputError(f"{directory} is not a folder. Name the one that holds the checkpoints.")
    known = _launched(directory) or CheckpointFolder(
        path=directory,
        checkpoint_dir=directory,
        layout="auto",
        work_dir=directory / ".trainflow",
        name=directory.name,
        owner=str(directory.resolve()),
    )
    with naming(option("--to")):
        url = None if to is None else location(to)
    given = {"url": url, "credentials": credentials, "logs": logs}
    store = checked(Store, {**known.store.model_dump(), **{key: one for key, one in given.items() if one is not None}})
    store = store_with(overrides, store, TO_TRANSFER)
    if not store.url:
        ways = f"{option('--to', 's3://bucket/prefix')}, or {option('--to', 'FOLDER')}"
        raise InputError(f"Say where to publish {directory}: {ways}.")
    changes: dict[str, Any] = {"store": store, "name": checked(Name, known.name if name is None else name, "--name")}
    if layout is not None:
        changes["layout"] = layout if isinstance(layout, str) else layout.model_dump()
    if convert is not None:
        changes["convert"] = (known.convert or Convert()) if convert is True else convert
    if work_dir:
        with naming(option("--work-dir")):
            changes["work_dir"] = local_path(work_dir)
    folder = replace(known, **changes)
    _require_sound(folder)
    return folder


def checked(kind: Any, value: object, flag: str = "") -> Any:
    """Validate a value whose paths are resolved, with an error that names its flag."""
    try:
        return TypeAdapter(kind).validate_python(value, context=RESOLVED)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = flag or "--" + str(problem["loc"][0]).replace("url", "to")
        place = option(flag) if flag in FIELDS else flag
        raise InputError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None


def _launched(directory: Path) -> CheckpointFolder | None:
    """A run of ours shares its results, its exports and its place in the store with `pretrain`."""
    if not (run_dir := next(filter(is_run_folder, (directory, directory.parent)), None)):
        return None
    run = Run.open(run_dir)
    if directory != run_dir and directory.resolve() != run.experiment.checkpoint_dir.resolve():
        return None
    require_original(run)
    require_own_checkpoint_dir(run)
    return CheckpointFolder.of(run)


def _require_sound(folder: CheckpointFolder) -> None:
    folder.scanner()
    if Path(open_backend(folder.url).url).resolve() in {folder.path.resolve(), folder.checkpoint_dir.resolve()}:
        way = f"Choose another {option('--to')} or {option('--name')}."
        raise InputError(f"{folder.url} is the folder itself, and no second copy. {way}")
    existing = next(path for path in (folder.work_dir, *folder.work_dir.parents) if disk.exists(path))
    if not disk.is_dir(existing) or not disk.allows(existing, os.W_OK):
        way = f"Name a folder with {option('--work-dir')}."
        raise InputError(f"Exports and results cannot be written to {folder.work_dir}. {way}")
