"""One complete checkpoint, and the files that make it."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainflow import disk
from trainflow.checkpoints.aside import Aside, split_repeat
from trainflow.errors import TrainflowError

# A checkpoint's name is one folder's in the store and in the run, wherever the trainer put it.
SLASH = "%2F"
VERSIONS = Path(".trainflow", "versions")
"""Where, in the checkpoint folder, the versions of a rolling file are kept."""
# M4's cron uploader left these inside checkpoints. They say nothing that can be trusted.
_UPLOAD_MARKERS = {"started-upload-checkpoint", "finished-upload-checkpoint"}


class CheckpointGone(TrainflowError):
    """The trainer deleted or replaced a checkpoint. That is its right, so it does not fail the run."""


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a file together with the files beside it."""

    name: str
    """Its folder's or file's name, and its key in the store. A rolling one has `@STEP` added, as in `latest.pt@7`.
    One in a subfolder has `%2F` for each slash. One whose name another has had before it gets `~2`, and so on."""
    step: int
    path: Path
    """The folder or file. For a kept version of a rolling file, that is the copy."""
    layout: str
    marker: str | None = None
    """The file that shows it complete, relative to the folder that `path` is in."""
    companions: tuple[str, ...] = ()
    """The names of the files beside `path` that belong to it."""
    written_ns: int | None = None
    """For a rolling checkpoint, which is overwritten in place: the modification time of this version."""
    file_count: int = field(default=0, compare=False)
    """How many files a folder had when it was found. A trainer's `rmtree` may reach the marker last."""

    @property
    def directory(self) -> Path:
        """The folder that holds the checkpoints."""
        if self.is_kept_version:
            return self.path.parents[3]
        # A restored copy is one folder, with the `%2F` in its own name.
        subfolders = self.name.count(SLASH) - self.path.name.count(SLASH)
        return self.path.parents[max(subfolders, 0)]

    @property
    def is_kept_version(self) -> bool:
        return self.path.parts[-4:-1] == (*VERSIONS.parts, self.name)

    @property
    def is_rolling(self) -> bool:
        """Whether its trainer overwrites it, or what it is a copy of."""
        return self.is_kept_version or self.written_ns is not None

    @property
    def trainers_path(self) -> Path:
        """Where the trainer wrote it, and resumes from."""
        if self.is_kept_version:
            return self.directory / self.name.rpartition("@")[0].replace(SLASH, "/")
        return self.path

    def files(self) -> dict[str, Path]:
        """Each file by its name inside the checkpoint, sorted. Raises CheckpointGone rather than list a remnant."""
        with self._unless_gone():
            if disk.is_dir(self.path):
                files = dict(walk(self.path))
            else:
                files = {name: self.path.parent / name for name in (self.path.name, *self.companions)}
                for file in files.values():
                    disk.afresh(Path.stat, file)
            # Asked last, because the trainer may have been emptying the folder while we listed it.
            written_ns = disk.current_stat(self.path.parent / (self.marker or self.path.name)).st_mtime_ns
        if len(files) < self.file_count:
            raise CheckpointGone(f"{self.path} was deleted in part: {len(files)} of {self.file_count} files are left.")
        if self.written_ns not in (None, written_ns):
            raise CheckpointGone(f"{self.path} was overwritten, and no longer holds step {self.step}.")
        return dict(sorted(files.items()))

    def fingerprint(self) -> str:
        """A digest of the files' names, sizes and modification times."""
        with self._unless_gone():
            stats = {name: disk.current_stat(path) for name, path in self.files().items()}
        rows = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:32]

    def sizes(self) -> list[int]:
        """Of its files."""
        with self._unless_gone():
            return [disk.current_stat(path).st_size for path in self.files().values()]

    def saved_at(self) -> float | None:
        """When it became complete, or None if it is gone."""
        with suppress(OSError):
            return self.sure_saved_at()
        return None

    def sure_saved_at(self) -> float:
        """The same, but it raises what keeps it from knowing."""
        return disk.afresh(Path.stat, self.path.parent / (self.marker or self.path.name)).st_mtime_ns / 1e9

    def require_present(self) -> None:
        """Raise CheckpointGone if the trainer has deleted or overwritten it, or has begun to."""
        self.files()

    def require_in_use(self) -> None:
        """Raise CheckpointGone if it has been set aside since a scan found it. Its path may hold another by now."""
        if Aside(self.directory).has(self.name):
            raise CheckpointGone(f"{self.name} was set aside.")

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "path": str(self.path), "companions": list(self.companions)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "path": Path(fields["path"]), "companions": tuple(fields.get("companions", ()))})

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise CheckpointGone(f"{self.path} was deleted.") from None


def age(checkpoint: Checkpoint) -> tuple[object, ...]:
    """To sort by. Of two of one step, a rolling file is the later: its trainer resumes from that."""
    first, repeat = split_repeat(checkpoint.name)
    return checkpoint.step, checkpoint.is_rolling, checkpoint.written_ns or 0, naturally(Path(first).stem), repeat


def naturally(name: str) -> list[str | int]:
    """To sort names with their numbers as numbers."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def walk(folder: Path, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, Path]]:
    """Follow links, and fail where `os.walk` would skip: a file left out here is missing from the store."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in disk.scandir(folder):
        if entry.name in _UPLOAD_MARKERS or entry.name.startswith(".nfs"):
            continue
        if entry.is_dir():
            yield from walk(Path(entry.path), f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield prefix + entry.name, Path(entry.path)
        elif entry.is_symlink():
            raise TrainflowError(f"{entry.path} is a link to a file that is missing. Restore it, or remove the link.")
