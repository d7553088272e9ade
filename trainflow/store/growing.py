"""Which bytes of a growing log are new since its last sync, and how far they can be sent."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from awscrt.checksums import crc32c

from trainflow.store.content import MIB, LocalFile, crc_of
from trainflow.store.errors import patiently
from trainflow.store.masking import masked, secret_forms, settled_size
from trainflow.store.pieces import is_event_file

SMALL = 16 * 2**10
"""Up to this size, a piece would save less than its request costs."""
_ALWAYS_READ = MIB
_WINDOW = 64 * 2**10
_READ_AGAIN_AT = 1.25
"""A log is compared in full each time that it has grown by this factor, which reads it five times in all."""
# Any other file may well be written in the middle, as a database is.
_APPENDED_TO = re.compile(r"\.(log|out|err|txt|jsonl|csv|tsv)$|^logs/(.*/)?[^/.]+$")
_RECORD_HEAD = struct.Struct("<QI")


@dataclass(frozen=True)
class FileRange(LocalFile):
    """Some of a file's bytes, as a file of their own."""

    whole: LocalFile | None = field(default=None, repr=False)
    start: int = 0
    end: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start

    def chunks(self, start: int, size: int) -> Iterator[memoryview]:
        assert self.whole
        return self.whole.chunks(self.start + start, size)


@dataclass(frozen=True)
class Sighting:
    """What a process knows of a log that it has synced, and that spares it reading all of that again.

    It is not stored, since even a digest of the secrets would help to guess them.
    """

    size: int
    crc: int
    """Of what the store was given."""
    inode: int
    local_size: int
    ends_crc: int
    compared: int
    """The size at which it was last read in full."""
    secrets: frozenset[bytes] = field(repr=False)

    @classmethod
    def of(cls, source: LocalFile, size: int, crc: int, compared: int, secrets: frozenset[bytes]) -> "Sighting":
        return cls(size, crc, source.stat.st_ino, source.size, _ends_crc(source, size), compared, secrets)

    def grown(self, file: LocalFile) -> LocalFile | None:
        """The file as it is to be stored, where all looks as if it had only been added to."""
        is_due = self.size <= _ALWAYS_READ or self.size >= self.compared * _READ_AGAIN_AT
        if is_due or file.stat.st_ino != self.inode or file.size <= self.local_size or secret_forms() != self.secrets:
            return None
        source = masked(file, clean_before=self.size)
        return source if source and _ends_crc(source, self.size) == self.ends_crc else None


def may_go_in_pieces(name: str) -> bool:
    """An event file at the top of the run's place does not, since only a listing of all there would find its pieces."""
    return "/" in name if is_event_file(name) else bool(_APPENDED_TO.search(name))


def range_of(source: LocalFile, start: int, end: int) -> LocalFile:
    if (start, end) == (0, source.size):
        return source
    return FileRange(source.path, source.stat, source.growing, source, start, end)


def crc_up_to(source: LocalFile, size: int) -> int:
    return patiently(lambda: crc_of(source.chunks(0, size)))


def sendable_size(name: str, source: LocalFile, sent: int) -> int | None:
    """How much of it no later byte can change the meaning of. None where no piece can follow the bytes `sent`."""
    return patiently(lambda: _end_of_records(source, sent) if is_event_file(name) else max(sent, settled_size(source)))


def _ends_crc(source: LocalFile, size: int) -> int:
    window = min(size, _WINDOW)

    def chunks() -> Iterator[memoryview]:
        yield from source.chunks(0, window)
        yield from source.chunks(size - window, window)

    return patiently(lambda: crc_of(chunks()))


def _end_of_records(source: LocalFile, start: int) -> int | None:
    """Of the last whole TFRecord, so that each piece is an event file. None where something else begins at `start`."""
    block, block_start = b"", start
    while start + _RECORD_HEAD.size <= source.size:
        if start + _RECORD_HEAD.size > block_start + len(block):
            block, block_start = b"".join(map(bytes, source.chunks(start, min(_WINDOW, source.size - start)))), start
        at = start - block_start
        length, check = _RECORD_HEAD.unpack_from(block, at)
        crc = crc32c(block[at : at + 8])
        if check != ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF:
            return None
        if (end := start + _RECORD_HEAD.size + length + 4) > source.size:
            break
        start = end
    return start
