"""Keep logs and other small, changing files in step with the store."""

import hashlib
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from trainflow import disk
from trainflow.config.secret_file import SECRETS
from trainflow.store.backend import Entry
from trainflow.store.content import MIB, LocalFile
from trainflow.store.errors import Overtaken, SourceChanged
from trainflow.store.manifest import DamagedRecord, StoredFile, encode, escape
from trainflow.store.masking import masked
from trainflow.store.owner import history_key
from trainflow.store.run_store import RESERVED, SYNCED, RunStore
from trainflow.store.workers import Progress

DEFAULT_PATTERNS = (
    *("/logs", "/tb_run_*", "/config.yaml", "/plan.json", "/reports"),
    *("/evaluations/**/metrics.json", "/evaluations/**/results*.json"),
)
LONGEST_PAUSE = 3600

_IN_THE_RECORDS = {"config.yaml", "plan.json"}
# Stars in a path or a number would change what these say.
_PARSED = re.compile(r"config\.yaml|plan\.json|(reports|evaluations)/.*")
_ROLLING = re.compile(r"(^|/)[^/]*(latest|last)[^/]*\.(pt|pth|ckpt|bin|safetensors)$")
# A file system's clock ticks slowly, so a file this young can change again and keep its times.
_SETTLED_NS = 2 * 10**9


def select(
    folder: Path, include: Sequence[str], exclude: Sequence[str], *, ended: bool, skip: Collection[Path] = ()
) -> dict[str, Path]:
    """The files to sync, by their names in the folder. Files that a trainer overwrites in place wait for `ended`."""
    wanted, unwanted = GitIgnoreSpec.from_lines([*DEFAULT_PATTERNS, *include]), GitIgnoreSpec.from_lines(exclude)
    skipped = {os.path.realpath(path) for path in skip}

    def is_due(name: str) -> bool:
        return wanted.match_file(name) and not unwanted.match_file(name) and (ended or not _ROLLING.search(name))

    def walk(parent: str, prefix: str) -> Iterator[tuple[str, Path]]:
        try:
            with os.scandir(parent) as listing:
                entries = list(listing)
        except (FileNotFoundError, PermissionError):
            return
        for entry in entries:
            name = prefix + entry.name
            if name in {*RESERVED, SECRETS} or entry.name.startswith((".trainflow", ".nfs")):
                continue
            if entry.is_dir(follow_symlinks=not prefix):  # `logs` itself is often a link to another disk.
                worth_a_look = prefix or include or name == "evaluations" or wanted.match_file(f"{name}/")
                if worth_a_look and os.path.realpath(entry) not in skipped:
                    yield from walk(entry.path, f"{name}/")
            elif entry.is_file() and is_due(name) and os.path.realpath(entry) not in skipped:
                yield name, Path(entry.path)

    return dict(walk(str(folder), ""))


def sync(store: RunStore, files: Mapping[str, Path], progress: Progress | None = None, owner: int = 1) -> list[str]:
    """Send the files that the store lacks or has in another version, and return their names. Nothing is deleted.

    A file that is cut or replaced on the way does not hold up the others: its error is raised after them.
    What an `owner` of a lower number has sent, or a log that has shrunk, is first copied into the run's history.
    """
    backend = store.backend
    record = SYNCED if owner == 1 else history_key(owner, SYNCED)
    known = _known(store, record)
    entries = _entries(store, files)
    sources = {}
    for name, path in files.items():
        with suppress(SourceChanged):
            if disk.allows(path, os.R_OK):
                sources[name] = LocalFile.at(path, growing=True)
    settled_before = time.time_ns() - _SETTLED_NS
    current, sent, unsettled = dict(known), list[str](), list[Exception]()

    def send(name: str) -> None:
        entry, last = entries.get(escape(name)), known.get(name)
        if last and entry != Entry(last.digest.size, last.tag):
            last = None
        if last and last.came_from(sources[name]):
            return
        try:
            if not (source := masked(sources[name], weak=not _PARSED.fullmatch(name))):
                return
            is_inherited = owner > 1 and name not in known and name not in _IN_THE_RECORDS
            if last and last.digest.size == source.size and last.digest.same_bytes(source.digest(workers)):
                stored = StoredFile.of(source, last.digest, last.tag)
            else:
                if entry and (is_inherited or (name.startswith("logs/") and source.size < entry.size)):
                    _keep(store, escape(name), entry, owner)
                digest, entry = backend.put(escape(name), source, workers, replacing=entry)
                stored = StoredFile.of(source, digest, entry.tag)
                sent.append(name)
        except (SourceChanged, Overtaken) as error:
            unsettled.append(error)
            return
        current[name] = stored if source.stat.st_ctime_ns < settled_before else replace(stored, ctime_ns=0)

    try:
        with backend.workers(sum(source.size for source in sources.values()), progress) as workers:
            workers.files(send, sources)
    finally:
        if current != known:
            backend.write(record, encode({"files": {name: file.to_json() for name, file in sorted(current.items())}}))
    if unsettled:
        raise unsettled[0]
    return sorted(sent)


def pause_after(failures: int, interval: float) -> float:
    """Seconds until the next sync, after this many in a row have failed."""
    return min(interval * 2.0 ** min(failures, 20), max(interval, LONGEST_PAUSE))


def _keep(store: RunStore, key: str, entry: Entry, owner: int) -> None:
    version = hashlib.sha256(repr(tuple(entry)).encode()).hexdigest()[:8]
    if not store.backend.stat(copy := history_key(owner, f"replaced/{version}/{key}")):
        with store.backend.reader(key) as old, store.backend.writer(copy) as write:
            while chunk := old.read(8 * MIB):
                write(chunk)


def _known(store: RunStore, key: str) -> dict[str, StoredFile]:
    """What earlier syncs sent. Losing this only costs sending it again."""
    try:
        record = store.record(key) or {"files": {}}
        return {name: StoredFile.from_json(fields) for name, fields in record["files"].items()}
    except (DamagedRecord, ValueError, TypeError, KeyError, AttributeError):
        return {}


def _entries(store: RunStore, files: Mapping[str, Path]) -> dict[str, Entry]:
    """Only these files' folders are listed, since the checkpoints beside them hold far more objects."""
    entries: dict[str, Entry] = {}
    for top, nested in {escape(name).partition("/")[:2] for name in files}:
        if nested:
            entries |= store.backend.entries(top)
        elif entry := store.backend.stat(top):
            entries[top] = entry
    return entries
