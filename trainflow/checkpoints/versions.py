"""The kept versions of the files that a trainer overwrites: `.trainflow/versions/NAME@STEP/NAME`, beside them.

Each is a copy with its original's time, so it has the original's fingerprint. It appears whole, by a rename.
"""

import os
import re
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints.aside import split_repeat
from trainflow.checkpoints.checkpoint import SLASH, VERSIONS, Checkpoint
from trainflow.checkpoints.layouts import Layout
from trainflow.checkpoints.rolling import Wholeness, has_its_checksums, wholeness
from trainflow.errors import TrainflowError
from trainflow.records import read_if_there, write_record

_STAGED = ".copying-"
_VOUCHED = ".whole.json"
_CHUNK = 2**24


class DamagedVersion(TrainflowError):
    """A file has its end and lies still, and its contents do not have their checksums."""


class Versions:
    """Keep it between polls: it gives the same object for the same version."""

    def __init__(self, directory: Path, layouts: Sequence[Layout]) -> None:
        self.folder, self._layouts = directory / VERSIONS, layouts
        self._known: dict[str, Checkpoint | None] = {}

    def are_kept(self) -> bool:
        """Whether a node runner has looked after this folder's rolling files."""
        return disk.is_dir(self.folder)

    def all(self) -> list[Checkpoint]:
        names = [entry.name for entry in disk.entries(self.folder)] if self.are_kept() else []
        self._known = {name: self._known.get(name) or self._describe(name) for name in names}
        return [version for version in self._known.values() if version]

    def keep(self, live: Checkpoint, found: Wholeness, held_step: int | None) -> Checkpoint | None:
        """Copy a rolling file, as it was found. Returns None if the trainer began to overwrite it meanwhile."""
        staged = self.folder / f"{_STAGED}{secrets.token_hex(4)}"
        disk.make_folder(self.folder.parent, parents=False)  # A run that was just deleted stays so.
        disk.make_folder(self.folder, parents=False)
        disk.make_folder(staged, parents=False)
        try:
            if _copy(live.path, copy := staged / live.path.name) != live.written_ns:
                return None
            # Times alone do not tell: they are coarse, and a file is emptied just before its time changes.
            layout = next(layout for layout in self._layouts if layout.name == live.layout)
            step = layout.recorded_step(copy) if layout.recorded_step else None
            if found is Wholeness.TORN or wholeness(copy) is not found or step != held_step:
                return None
            if not has_its_checksums(copy):
                raise DamagedVersion(f"{live.path} has its end, and its contents do not match their checksums.")
            disk.sync_folder(staged)
            return self.adopt(staged, live.name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def adopt(self, folder: Path, name: str) -> Checkpoint | None:
        """Take in a folder that holds one version, unless there is one of that name."""
        disk.make_folder(self.folder)
        if not disk.exists(self.folder / name):
            disk.patiently(folder.rename, self.folder / name)
            disk.sync_folder(self.folder)
        return self._describe(name)

    def put_back(self, version: Checkpoint, path: Path) -> None:
        """Make this the file that the trainer finds. It is a copy, since the trainer will write into it."""
        disk.make_folder(self.folder)
        staged = self.folder / f"{_STAGED}{secrets.token_hex(4)}"
        try:
            _copy(version.path, staged)
            disk.make_folder(path.parent)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)

    def vouch_for(self, live: Checkpoint) -> None:
        """For a whole one that could not be kept, and whose format does not show that it is whole."""
        write_record(self.folder / _VOUCHED, {"name": live.path.name, "written_ns": live.written_ns})

    def is_vouched_for(self, live: Checkpoint) -> bool:
        return read_if_there(self.folder / _VOUCHED) == {"name": live.path.name, "written_ns": live.written_ns}

    def remove_leftovers(self) -> None:
        """Of copies that were killed. Only for when no other is under way."""
        for path in disk.glob(self.folder, f"{_STAGED}*"):
            if disk.is_dir(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def _describe(self, name: str) -> Checkpoint | None:
        if not (match := re.fullmatch(r"([^.].*)@(\d+)", split_repeat(name)[0])):
            return None
        place = match[1].replace(SLASH, "/")
        layout = next((layout for layout in self._layouts if layout.rolls_as_a_file(place)), None)
        path = self.folder / name / Path(place).name
        return Checkpoint(name, int(match[2]), path, layout.name) if layout and disk.is_file(path) else None


def _copy(source: Path, dest: Path) -> int | None:
    """Returns the time of what was copied, or None if that changed meanwhile. A rename over it is no change."""
    with source.open("rb") as reader, dest.open("wb") as writer:
        before = os.fstat(reader.fileno())
        shutil.copyfileobj(reader, writer, _CHUNK)
        writer.flush()
        os.fsync(writer.fileno())
        # NFS asks its server only when a file is opened.
        after = now if os.path.samestat(now := disk.current_stat(source), before) else os.fstat(reader.fileno())
        is_unchanged = after.st_mtime_ns == before.st_mtime_ns and after.st_size == before.st_size == writer.tell()
    dest.chmod(before.st_mode & 0o777)
    os.utime(dest, ns=(before.st_mtime_ns, before.st_mtime_ns))
    return before.st_mtime_ns if is_unchanged else None
