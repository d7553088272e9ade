"""What is known of one checkpoint, and how its files are compared with what the store says of them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.errors import TrainflowError
from trainflow.evaluations.scores import CheckpointId
from trainflow.export_check import Check
from trainflow.store.manifest import DamagedRecord, Manifest, escape, export_name
from trainflow.store.run_store import RunStore
from trainflow.store.thinning import ThinnedUpload
from trainflow.store.upload import written_before

UNREADABLE = "unknown"
"""In place of a fingerprint."""


class InStore(StrEnum):
    """Whether the store has a checkpoint, or an export."""

    NO = "no"
    YES = "yes"
    CHANGED = "changed"
    """It has the name, but the checkpoint here has changed since, or the settings that make the export have."""
    DAMAGED = "damaged"
    """It was uploaded, and has since been found not to be whole."""
    THINNED = "thinned"
    """It was uploaded, and has since been deleted there on purpose."""

    @property
    def is_owed(self) -> bool:
        """Whether it has yet to be sent."""
        return self not in {InStore.YES, InStore.THINNED}


@dataclass(eq=False)
class CheckpointState:
    """All that is known of one checkpoint."""

    id: CheckpointId
    work_dir: Path
    """Gets its export, and its tasks' results."""
    saved: float | None = None
    local: Checkpoint | None = None
    """None once it is no longer on the disk."""
    fingerprint: str = ""
    uploaded: InStore = InStore.NO
    thinned: ThinnedUpload | None = None
    """The record of its thinning, while these very files are on the disk."""
    export: Path | None = None
    """Its export on the disk, where that is known to be made with the present settings."""
    export_uploaded: InStore = InStore.NO
    check: Check | None = None
    """Of its export, once that has been read."""
    must_convert: bool = False
    """An export on the disk is not to be trusted, whatever a result says."""
    own_tasks_done: set[str] = field(default_factory=set)
    """The names of the user's tasks that have had its export."""
    passed_over: bool = False
    """The flow was asked to leave it alone."""
    when_last_local: tuple[InStore, InStore] | None = None
    """`uploaded` and `export_uploaded`. Off the disk they go by its name alone, which will not do if it returns."""

    @property
    def name(self) -> str:
        """Its name on the disk and in the store."""
        return self.id.name


def upload_names(state: CheckpointState) -> tuple[str, str]:
    """Its own and its export's, as the store lists them."""
    return escape(state.name), escape(export_name(state.name))


def current_uploads(state: CheckpointState) -> set[str]:
    standing = zip(upload_names(state), (state.uploaded, state.export_uploaded), strict=True)
    return {name for name, in_store in standing if in_store is InStore.YES}


def step_in(name: str) -> int:
    """For a checkpoint of which nothing else can be read. 0 where the name leaves a doubt."""
    numbers = re.findall(r"\d+", name)
    return int(numbers[0]) if len(numbers) == 1 else 0


def oldest_first(states: Iterable[CheckpointState]) -> list[CheckpointState]:
    return sorted(states, key=lambda state: (state.id.step, state.name))


def fingerprint_of(checkpoint: Checkpoint) -> str:
    with suppress(TrainflowError, OSError):
        return checkpoint.fingerprint()
    return UNREADABLE  # Its tasks meet the same error, and report it as this checkpoint's.


def is_of_earlier_save(export: Manifest, checkpoint: Checkpoint | None) -> bool:
    with suppress(TrainflowError, OSError):
        return checkpoint is not None and written_before(export, checkpoint.files)
    return False  # Its upload meets the same error, and reports it.


def cannot_mend_export(state: CheckpointState, store: RunStore) -> bool:
    """Whether there is an export here that is not the one that was sent, and so may be damaged as well."""
    if not (export := state.export):
        return False
    with suppress(DamagedRecord, CheckpointGone, OSError):
        if manifest := store.manifest(export_name(state.name)):
            here = Checkpoint(state.name, 0, export, "export")
            return here.files().keys() != manifest.files.keys() or not holds(manifest, here)
    return True


def holds(manifest: Manifest, checkpoint: Checkpoint) -> bool:
    try:
        stats = {name: disk.afresh(Path.stat, path) for name, path in checkpoint.files().items()}
    except (CheckpointGone, OSError):
        return True  # It is being deleted here, and the store's copy stands.
    stored = {name: (file.digest.size, file.mtime_ns) for name, file in manifest.files.items()}
    return all(stored.get(name) == (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
