"""A growing log in the store: the object at its own key has its beginning, and pieces beside it have the rest.

Each piece is named by the offset at which it begins. A reader takes the piece that is named by the bytes it has so far,
for as long as there is one. So a piece that a longer object has made needless is never read, and can be deleted later.
"""

import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Self

from trainflow.store.backend import Backend, Entry
from trainflow.store.content import MIB
from trainflow.store.errors import ATTEMPTS, NotFound, Overtaken, StoreError, patiently

FAN = 100
"""Objects are joined once that gives one this many times as large as any of them."""
_PIECE = re.compile(r"(?s)(.*tfevents[^/]*)\.from-([0-9]{15})|(.+)\.tail/([0-9]{15})")


class LogPiece(NamedTuple):
    """One object of a log. The first is the one at the log's own key."""

    key: str
    start: int
    entry: Entry

    @property
    def end(self) -> int:
        return self.start + self.entry.size


def is_event_file(key: str) -> bool:
    """By TensorBoard's own rule."""
    return "tfevents" in key.rpartition("/")[2]


def tail_folder(key: str) -> str:
    return f"{key}.tail"


def piece_key(key: str, start: int) -> str:
    """TensorBoard reads the event files of one folder in the order of their names, so theirs lie side by side."""
    if not start:
        return key
    return f"{key}.from-{start:015}" if is_event_file(key) else f"{tail_folder(key)}/{start:015}"


def pieces_among(entries: Mapping[str, Entry]) -> dict[str, list[LogPiece]]:
    """By their log's key. An empty object is what is left of one that could not be deleted."""
    found: dict[str, list[LogPiece]] = {}
    for key, entry in entries.items():
        if entry.size and (match := _PIECE.fullmatch(key)):
            found.setdefault(match[1] or match[3], []).append(LogPiece(key, int(match[2] or match[4]), entry))
    return found


@dataclass(frozen=True)
class StoredLog:
    """What the store has under one file's key."""

    chain: Sequence[LogPiece]
    """What a reader takes, in order. It is empty where the store lacks the file."""
    needless: Sequence[LogPiece] = ()

    @classmethod
    def of(cls, key: str, head: Entry | None, pieces: Sequence[LogPiece]) -> Self:
        by_start, chain = {piece.start: piece for piece in pieces}, [LogPiece(key, 0, head)] if head else []
        while chain and chain[-1].end and chain[-1].end in by_start:
            chain.append(by_start.pop(chain[-1].end))
        return cls(chain, list(by_start.values()))

    @classmethod
    def read(cls, backend: Backend, key: str) -> Self:
        """Of any file but TensorBoard's, which trainflow never reads back."""
        # The pieces first: where they are folded in between, the first object then has all that they had.
        pieces = pieces_among(backend.entries(tail_folder(key))).get(key, [])
        return cls.of(key, backend.stat(key), pieces)

    @property
    def size(self) -> int:
        return self.chain[-1].end if self.chain else 0

    @property
    def entry(self) -> Entry | None:
        """As if it were one object."""
        if len(self.chain) < 2:
            return Entry(self.size, self.chain[0].entry.tag) if self.chain else None
        entries = repr([(piece.entry.size, piece.entry.tag) for piece in self.chain])
        return Entry(self.size, f"pieces-{hashlib.sha256(entries.encode()).hexdigest()[:16]}")

    def at(self, start: int) -> LogPiece | None:
        """The object that begins there, whether a reader takes it or not."""
        return next((piece for piece in (*self.chain, *self.needless) if piece.start == start), None)


def kept_apart(sizes: Sequence[int]) -> int:
    """How many of a log's objects stay as they are. The others are sent as one, and the last size is that of the news.

    A byte is sent again only when its object grows `FAN`-fold, so twice in 10,000 syncs of equal size.
    """
    total = largest = 0
    kept = len(sizes) - 1
    for index in reversed(range(len(sizes))):
        total, largest = total + sizes[index], max(largest, sizes[index])
        if total >= FAN * largest:
            kept = index
    return kept


def open_log(backend: Backend, key: str, log: StoredLog | None = None) -> BinaryIO:
    """A synced file as one seekable file, in however many objects it is. Raises `NotFound`."""
    if not (log := log or StoredLog.read(backend, key)).chain:
        raise NotFound(f"{backend.url_of(key)} does not exist.")
    return io.BufferedReader(_LogReader(backend, key, log), MIB)


class _LogReader(io.RawIOBase):
    """It ends where the log did when it was opened, and goes on through a sync that joins its pieces."""

    def __init__(self, backend: Backend, key: str, log: StoredLog) -> None:
        self._backend, self._key, self._log = backend, key, log
        self._size, self._position = log.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        if (wanted := min(len(view), self._size - self._position)) <= 0:
            return 0
        for _ in range(ATTEMPTS):
            try:
                content = patiently(lambda: self._fetch(wanted))
            except StoreError:
                if not self._has_changed():
                    raise
                continue
            if content:
                view[: len(content)] = content
                self._position += len(content)
                return len(content)
            if not self._has_changed():
                break
        raise Overtaken(f"{self._backend.url_of(self._key)} was replaced while it was read. Read it again.")

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(MIB), b""))

    def _fetch(self, wanted: int) -> bytes:
        if not (piece := next((one for one in self._log.chain if self._position < one.end), None)):
            return b""
        size = min(wanted, piece.end - self._position)
        return b"".join(map(bytes, self._backend.chunks(piece.key, self._position - piece.start, size)))

    def _has_changed(self) -> bool:
        before, self._log = self._log, StoredLog.read(self._backend, self._key)
        return self._log.chain != before.chain
