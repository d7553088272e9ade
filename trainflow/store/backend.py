"""What every kind of store offers: objects under one URL, each replaced whole or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

from trainflow.config.connection import Connection
from trainflow.errors import TransientError
from trainflow.store.content import Digest, LocalFile, Part, crc_of
from trainflow.store.errors import ATTEMPTS, patiently
from trainflow.store.link import Link, link_to
from trainflow.store.parts import SharedParts, Ticket
from trainflow.store.workers import Progress, Workers

Credentials = Callable[[], Mapping[str, Any]]
"""Gives the keyword arguments of a boto3 client, and is called again when its keys have expired.

In place of keys it may give `credentials`: botocore's object, which can renew itself.
"""

Write = Callable[[bytes | memoryview], object]


@dataclass(frozen=True)
class Access:
    """How a store is reached."""

    settings: Connection = field(default_factory=Connection)
    keys: Credentials | None = None
    """None for the usual AWS environment."""


class Level(StrEnum):
    """How the bytes of an upload were checked, from the cheapest way to the dearest."""

    CRC64NVME = "crc64nvme"
    CRC32 = "crc32"
    MD5 = "md5"
    READ_BACK = "read-back"


class Entry(NamedTuple):
    """One object, as a listing shows it."""

    size: int
    tag: str
    """Differs once the object is written with other bytes. Empty where the store has nothing of the kind."""
    is_archived: bool = False
    """It cannot be read until someone asks for it back. A listing may only suspect that, and `stat` knows."""


class Backend(ABC):
    """Keys are relative to `url`, and literal. Methods repeat their requests through hiccups, except `chunks`."""

    def __init__(self, url: str, access: Access | None = None) -> None:
        self.url, self.access = url.rstrip("/"), access or Access()

    def workers(self, total: int = 0, progress: Progress | None = None) -> Workers:
        """The threads for one transfer of `total` bytes, to or from this store."""
        return Workers(total, progress, self.link)

    @cached_property
    def link(self) -> Link:
        return link_to(type(self).__name__, self.access.settings, is_measured=False)

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}"

    @abstractmethod
    def at(self, url: str) -> "Backend":
        """Another place in the same store."""

    def within(self, folder: str) -> "Backend":
        return self.at(self.url_of(folder))

    def above(self) -> "Backend":
        return self.at(self.url.rpartition("/")[0])

    @property
    def level(self) -> Level:
        return Level.READ_BACK

    @abstractmethod
    def entries(self, folder: str) -> dict[str, Entry]:
        """Every object under a folder, at any depth."""

    @abstractmethod
    def folders(self, start: str = "") -> list[str]:
        """The names of the folders directly under `url` that start so."""

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def read(self, key: str) -> bytes:
        """A small object. Raises `NotFound`."""

    @abstractmethod
    def chunks(self, key: str, start: int, size: int) -> Iterator[memoryview]:
        """A range of an object, or less where it ends early. Each chunk is valid until the next is asked for."""

    @abstractmethod
    def reader(self, key: str) -> BinaryIO:
        """The object as a seekable file."""

    @abstractmethod
    def write(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        """Store a small object. An exclusive write leaves an existing one as it is: read to see whose stands."""

    @abstractmethod
    def put(self, key: str, source: LocalFile, workers: Workers, replacing: Entry | None) -> tuple[Digest, Entry]:
        """Upload a file and check it. Raises `Overtaken` where the key no longer holds `replacing`."""

    @abstractmethod
    def writer(self, key: str, size: int = 0) -> AbstractContextManager[Write]:
        """Stream an object of about this size. It takes the key only if the block ends well and its bytes check out."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def clean(self, folder: str, older_than: float = 0) -> None:
        """Drop the unfinished uploads under a folder that are this many seconds old."""

    @property
    def takes_parts(self) -> bool:
        """Whether several machines can each send parts of one object."""
        return False

    def shared_parts(self, key: str, replacing: Entry | None, ticket: Ticket | None = None) -> SharedParts:
        """Where it `takes_parts`: the upload that a ticket names, or else the key's unfinished one, or a new one."""
        raise NotImplementedError

    def restrict(self, folder: str, mode: int) -> None:  # noqa: B027
        """Let no one into a new folder whom this mode keeps out. A bucket goes by its own policy."""

    def known_crc(self, key: str) -> int | None:
        """The object's CRC64NVME, where the store checked and kept it."""
        return None

    def holds(self, key: str, digest: Digest, workers: Workers) -> bool:
        """Read an object of the right size, and tell whether it has these bytes."""

        def matches(expected: tuple[Part, int]) -> bool:
            part, crc = expected
            # A wrong value may be the network's doing. The same wrong value twice is the object's.
            seen = set()
            for _ in range(ATTEMPTS):
                found = patiently(lambda: crc_of(self.chunks(key, part.start, part.size)))
                if found == crc or found in seen:
                    workers.advance(part.size)
                    return found == crc
                seen.add(found)
            raise TransientError(f"{self.url_of(key)} reads differently each time.")

        return all(workers.parts(matches, digest.parts()))
