"""Local files, the parts that they are cut into, and their checksums."""

import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple, Self

from awscrt.checksums import combine_crc64nvme, crc64nvme

from trainflow import disk
from trainflow.store.errors import NotFound, SourceChanged, os_errors, patiently
from trainflow.store.workers import Workers

MIB = 2**20
PART_SIZE = 16 * MIB
MAX_PARTS = 10_000
SMALLEST_PART = 5 * MIB
_PARTS_TO_FILL_A_LINK = 128
BUFFER_SIZE = MIB // 4

_thread = threading.local()


def buffer() -> memoryview:
    """This thread's buffer. Reusing one halves the CPU time of a transfer, and keeps its memory flat."""
    if not hasattr(_thread, "buffer"):
        _thread.buffer = memoryview(mmap.mmap(-1, BUFFER_SIZE, mmap.MAP_PRIVATE))  # It costs only the pages in use.
    view: memoryview = _thread.buffer
    return view


class Part(NamedTuple):
    """A range of a file that is sent, or checked, by itself."""

    number: int
    """From 1, as in S3."""
    start: int
    size: int


def part_size_for(size: int, total: int | None = None) -> int:
    """Larger for a file that would have more parts than S3 allows, and smaller in an upload of a small `total`."""
    wanted = PART_SIZE if total is None else total // (_PARTS_TO_FILL_A_LINK * MIB) * MIB
    return max(min(max(wanted, SMALLEST_PART), PART_SIZE), -(-size // (MAX_PARTS * MIB)) * MIB)


def cut(size: int, part_size: int) -> list[Part]:
    """An empty file is one empty part."""
    starts = range(0, size or 1, part_size)
    return [Part(number, start, min(part_size, size - start)) for number, start in enumerate(starts, 1)]


def crc_of(chunks: Iterable[bytes | memoryview]) -> int:
    """The CRC64NVME of the chunks, one after another."""
    return reduce(lambda crc, chunk: crc64nvme(chunk, crc), chunks, 0)


@dataclass(frozen=True)
class Digest:
    """The CRC64NVME of each part of a file, so that a reader can check and repeat one part at a time."""

    size: int
    part_size: int
    part_crcs: Sequence[int]

    def parts(self) -> list[tuple[Part, int]]:
        return list(zip(cut(self.size, self.part_size), self.part_crcs, strict=True))

    @property
    def crc(self) -> int:
        """The CRC64NVME of the whole file."""
        if len(self.part_crcs) == 1:
            return self.part_crcs[0]
        whole = 0
        for part, crc in self.parts():
            whole = combine_crc64nvme(whole, crc, part.size)
        return whole

    def same_bytes(self, other: "Digest") -> bool:
        return (self.size, self.crc) == (other.size, other.crc)


@dataclass(frozen=True)
class LocalFile:
    """A local file, as it was at one moment."""

    path: Path
    stat: os.stat_result
    growing: bool = False
    """A log, of which we take the bytes that it had at that moment."""
    cut_into: int | None = field(default=None, kw_only=True)
    """Its part size, where that was chosen for a whole upload."""

    @classmethod
    def at(cls, path: Path, *, growing: bool = False) -> Self:
        try:
            with os_errors(path):
                return cls(path, disk.current_stat(path), growing)  # NFS may remember a size from while it grew.
        except NotFound:
            raise SourceChanged(f"{path} was deleted while it was read.") from None

    @property
    def size(self) -> int:
        return self.stat.st_size

    @property
    def part_size(self) -> int:
        return self.cut_into or part_size_for(self.size)

    def parts(self) -> list[Part]:
        return cut(self.size, self.part_size)

    def chunks(self, start: int, size: int) -> Iterator[memoryview]:
        """Each chunk is valid until the next is asked for."""
        end = start + size
        try:
            with os_errors(self.path), self.path.open("rb", buffering=0) as file:
                file.seek(start)
                while start < end:
                    view = buffer()[: end - start]
                    if not (count := file.readinto(view)):
                        raise SourceChanged(f"{self.path} shrank while it was read.")
                    start += count
                    yield view[:count]
        except NotFound:
            raise SourceChanged(f"{self.path} was deleted while it was read.") from None

    def digest(self, workers: Workers) -> Digest:
        crcs = workers.parts(lambda part: patiently(lambda: crc_of(self.chunks(part.start, part.size))), self.parts())
        self.require_unchanged()
        return Digest(self.size, self.part_size, crcs)

    def require_unchanged(self) -> None:
        then, now = self.stat, LocalFile.at(self.path).stat
        if self.growing:
            unchanged = now.st_ino == then.st_ino and now.st_size >= then.st_size
        else:
            # The change time also tells of a rewrite whose author put the modification time back.
            # A new hard link changes it too, as when another run begins with this checkpoint.
            fields = ["st_ino", "st_size", "st_mtime_ns"] + ["st_ctime_ns"] * (now.st_nlink == then.st_nlink)
            unchanged = all(getattr(now, name) == getattr(then, name) for name in fields)
        if not unchanged:
            raise SourceChanged(f"{self.path} changed while it was read.")


def cut_together(sources: Mapping[str, LocalFile]) -> dict[str, LocalFile]:
    """One connection carries one part, so the files of a small upload are cut smaller."""
    total = sum(source.size for source in sources.values())
    return {name: replace(source, cut_into=part_size_for(source.size, total)) for name, source in sources.items()}
