"""A store that is a folder on a mounted file system."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainflow.store.backend import Entry, Write
from trainflow.store.content import buffer
from trainflow.store.errors import NotFound, StoreError, os_errors
from trainflow.store.staging import StagingBackend, is_staged


class Folder(StagingBackend):
    def __init__(self, path: str) -> None:
        self.root = Path(path).expanduser().absolute()
        super().__init__(str(self.root))

    def entries(self, folder: str) -> dict[str, Entry]:
        found = {key: self.stat(key) for key in self._walk(folder) if not is_staged(key)}
        return {key: entry for key, entry in found.items() if entry}

    def stat(self, key: str) -> Entry | None:
        path = self.root / key
        try:
            with os_errors(path):
                status = path.stat()
        except NotFound:
            return None
        return Entry(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None

    def read(self, key: str) -> bytes:
        with os_errors(self.root / key):
            return (self.root / key).read_bytes()

    def chunks(self, key: str, start: int, size: int) -> Iterator[memoryview]:
        with os_errors(self.root / key), (self.root / key).open("rb", buffering=0) as file:
            file.seek(start)
            while size and (count := file.readinto(view := buffer()[:size])):
                size -= count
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
                if not older_than or time.time() - (self.root / key).stat().st_mtime > older_than:
                    self.delete(key)

    def _walk(self, folder: str) -> Iterator[str]:
        def refuse(error: OSError) -> None:
            # A folder that cannot be read must not pass for an empty one.
            with suppress(NotFound), os_errors(error.filename):
                raise error

        for parent, _, names in os.walk(self.root / folder, onerror=refuse):
            inside = Path(parent).relative_to(self.root)
            yield from (str(inside / name) for name in names)

    @contextmanager
    def _create(self, key: str) -> Iterator[Write]:
        path = self.root / key
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"{path.parent}: cannot make this folder: {error.strerror}.") from error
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
            sync_folder(target.parent)


def _link(source: Path, target: Path) -> bool:
    """Give the file a second name unless that is taken. False where the name is free, but there are no hard links."""
    try:
        os.link(source, target)
    except OSError:
        return target.exists()
    return True


def sync_folder(path: Path) -> None:
    """Make a rename outlast a crash, where the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
