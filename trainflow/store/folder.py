"""A store that is a folder on a mounted file system."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainflow import disk
from trainflow.store.backend import Access, Backend, Entry, Write
from trainflow.store.content import buffer
from trainflow.store.errors import Hiccup, NotFound, StoreError, os_errors
from trainflow.store.staging import StagingBackend, is_staged
from trainflow.store.workers import under_way


class Folder(StagingBackend):
    def __init__(self, path: str, access: Access | None = None) -> None:
        self.root = Path(path).expanduser().absolute()
        super().__init__(str(self.root), access)

    def at(self, url: str) -> Backend:
        return Folder(url or "/", self.access)

    def entries(self, folder: str) -> dict[str, Entry]:
        found = {key: self.stat(key) for key in self._walk(folder) if not is_staged(key)}
        return {key: entry for key, entry in found.items() if entry}

    def folders(self, start: str = "") -> list[str]:
        with os_errors(self.root):
            return [entry.name for entry in disk.entries(self.root) if entry.name.startswith(start) and entry.is_dir()]

    def restrict(self, folder: str, mode: int) -> None:
        with os_errors(path := self.root / folder):
            disk.make_folder(path)
            if (present := stat.S_IMODE(path.stat().st_mode)) & 0o077 & ~mode:
                path.chmod(present & (mode | ~0o077))

    def stat(self, key: str) -> Entry | None:
        path = self.root / key
        try:
            with os_errors(path):
                status = disk.afresh(Path.stat, path)
        except NotFound:
            return None
        return Entry(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None

    def read(self, key: str) -> bytes:
        with os_errors(self.root / key):
            return disk.afresh(Path.read_bytes, self.root / key)

    def chunks(self, key: str, start: int, size: int) -> Iterator[memoryview]:
        with os_errors(self.root / key), (self.root / key).open("rb", buffering=0) as file:
            file.seek(start)
            while size and (count := file.readinto(view := buffer()[:size])):
                size -= count
                under_way(self.link, count)
                yield view[:count]

    def reader(self, key: str) -> BinaryIO:
        with os_errors(self.root / key):
            return (self.root / key).open("rb")

    def delete(self, key: str) -> None:
        with suppress(NotFound), os_errors(self.root / key):
            (self.root / key).unlink()

    def clean(self, folder: str, older_than: float = 0) -> None:
        for key in filter(is_staged, self._walk(folder)):
            with suppress(FileNotFoundError):
                written = disk.current_stat(self.root / key).st_mtime - disk.lead(self.root) if older_than else 0
                if time.time() - written > older_than:
                    self.delete(key)

    def _walk(self, folder: str) -> Iterator[str]:
        with os_errors(self.root / folder):  # A folder that cannot be read must not pass for an empty one.
            for entry in disk.entries(self.root / folder):
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(str(Path(folder, entry.name)))
                else:
                    yield str(Path(folder, entry.name))

    @contextmanager
    def _create(self, key: str) -> Iterator[Write]:
        path = self.root / key
        try:
            disk.make_folder(path.parent)
        except OSError as error:
            kind = Hiccup if disk.is_passing(error) else StoreError
            raise kind(f"{path.parent}: cannot make this folder: {error.strerror}.") from error
        with os_errors(path), path.open("xb") as file:
            yield file.write
            file.flush()
            os.fsync(file.fileno())
            # So that reading back asks the disk or the file server, and not this machine's memory.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _rename(self, staged: str, key: str, *, exclusive: bool = False) -> None:
        source, target = self.root / staged, self.root / key
        with os_errors(source):
            if not exclusive or not _link(source, target):
                source.replace(target)
            disk.sync_folder(target.parent)


def _link(source: Path, target: Path) -> bool:
    """Give the file a second name unless that is taken. False where the name is free, but there are no hard links."""
    try:
        os.link(source, target)
    except OSError:
        return disk.exists(target)
    return True
