"""What each node of an upload does with its pieces."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from trainflow.errors import TransientError
from trainflow.store.backend import Entry
from trainflow.store.content import Digest, LocalFile, Part, crc_of
from trainflow.store.errors import Overtaken, SourceChanged, patiently
from trainflow.store.manifest import StoredFile, escape
from trainflow.store.parts import TakenPart, Ticket
from trainflow.store.run_store import RunStore
from trainflow.store.shares import FilePiece
from trainflow.store.team import TeamNode

log = logging.getLogger(__name__)


class SeenFile(TypedDict):
    """A local file, as the first node saw it."""

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int
    part_size: int


class Sending(TypedDict):
    """Where a file goes."""

    name: str
    """The upload's."""
    source: SeenFile
    replacing: Entry | None
    """What is under its key. JSON makes a list of it."""
    unvouched: bool
    """Whether that has other bytes, and may be another process's, which has yet to write its manifest."""
    published: bool
    """Whether there was a manifest to begin with."""
    ticket: Ticket | None
    """None where one node sends it all."""


class Expected(TypedDict):
    """What an object is to hold."""

    key: str
    size: int
    crcs: list[int]


def seen(source: LocalFile) -> SeenFile:
    times = source.stat
    return SeenFile(
        path=str(source.path),
        size=source.size,
        mtime_ns=times.st_mtime_ns,
        ctime_ns=times.st_ctime_ns,
        part_size=source.part_size,
    )


def hash_parts(node: TeamNode, piece: FilePiece, file: SeenFile) -> list[int]:
    source = _here(file)

    def crc(part: Part) -> int:
        node.workers.advance(0)  # Which is where a flow that is interrupted stops it.
        return patiently(lambda: crc_of(source.chunks(part.start, part.size)))

    crcs = node.workers.parts(crc, piece.parts())
    source.require_unchanged()
    return crcs


def read_back(node: TeamNode, piece: FilePiece, expected: Expected) -> bool:
    digest = _DigestOfPiece(expected["size"], piece.part_size, expected["crcs"], piece)
    return node.store.backend.holds(expected["key"], digest, node.workers)


def send(node: TeamNode, piece: FilePiece, sending: Sending) -> Any:
    """Gives a whole file's `StoredFile`, as JSON, or else each `TakenPart`."""
    if ticket := sending["ticket"]:
        return _send_parts(node, piece, sending, ticket)
    file, key = sending["source"], escape(f"{sending['name']}/{piece.file}")
    source = _here(file)
    require_replaceable(node.store, key, sending)
    digest, entry = node.store.backend.put(key, source, node.workers, replacing=entry_replaced(sending))
    stored = StoredFile(digest, entry.tag, file["mtime_ns"], file["ctime_ns"]).to_json()
    node.journal.add({"file": piece.file, "sent": stored})
    return stored


CHORES = hash_parts, read_back, send


def entry_replaced(sending: Sending) -> Entry | None:
    return Entry(*sending["replacing"]) if sending["replacing"] else None


def require_replaceable(store: RunStore, key: str, sending: Sending) -> None:
    """Ask just before the object is written."""
    if not sending["unvouched"]:
        return
    if not sending["published"] and store.backend.stat(store.manifest_key(sending["name"])):
        raise Overtaken(f"{store.url_of(sending['name'])} was published by another process meanwhile.")
    url = store.backend.url_of(key)
    log.warning("%s is there with other bytes, and no manifest vouches for them. Replacing it.", url)


def _send_parts(node: TeamNode, piece: FilePiece, sending: Sending, ticket: Ticket) -> list[TakenPart]:
    source, key = _here(sending["source"]), escape(f"{sending['name']}/{piece.file}")
    upload = node.store.backend.shared_parts(key, entry_replaced(sending), ticket)
    about = {"file": piece.file, "source": sending["source"], "upload": ticket["upload"]}

    def send_part(part: Part) -> TakenPart:
        source.require_unchanged()
        taken = upload.send(source, part)
        node.journal.add({**about, "part": part.number, "taken": taken})
        node.workers.advance(part.size)
        return taken

    try:
        parts = node.workers.parts(send_part, piece.parts())
    except TransientError:
        source.require_unchanged()  # If it changed, that is why the checksums did not match.
        raise
    source.require_unchanged()
    return parts


def _here(file: SeenFile) -> LocalFile:
    """Machines may number devices and inodes differently, so those are compared only where they were taken.

    The first node looks before any node reads and after all have, which also finds a rewrite with the old time.
    """
    source = LocalFile.at(Path(file["path"]))
    if (source.size, source.stat.st_mtime_ns) != (file["size"], file["mtime_ns"]):
        raise SourceChanged(f"{source.path} changed while it was read.")
    return replace(source, cut_into=file["part_size"])


@dataclass(frozen=True)
class _DigestOfPiece(Digest):
    piece: FilePiece

    def parts(self) -> list[tuple[Part, int]]:
        return [(part, self.part_crcs[part.number - 1]) for part in self.piece.parts()]
