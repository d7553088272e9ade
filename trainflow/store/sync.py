"""Keep logs and other small, changing files in step with the store."""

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
from trainflow.store.content import LocalFile
from trainflow.store.errors import Overtaken, SourceChanged
from trainflow.store.growing import SMALL, may_go_in_pieces
from trainflow.store.manifest import DamagedRecord, StoredFile, encode, escape
from trainflow.store.owner import history_key
from trainflow.store.pieces import StoredLog, pieces_among, tail_folder
from trainflow.store.run_store import RESERVED, SYNCED, RunStore
from trainflow.store.synced_file import PARSED, SyncedFile, fold
from trainflow.store.workers import Progress

DEFAULT_PATTERNS = (
    *("/logs", "/tb_run_*", "/config.yaml", "/plan.json", "/reports"),
    *("/evaluations/**/metrics.json", "/evaluations/**/results*.json"),
)
LONGEST_PAUSE = 3600

_IN_THE_RECORDS = {"config.yaml", "plan.json"}
_OF_AN_ATTEMPT = re.compile(r"logs/attempt-([0-9]+)/")
_STILL_SECONDS = 24 * 3600
"""Nothing may ever say that a folder's trainer has ended."""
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


def sync(
    store: RunStore,
    files: Mapping[str, Path],
    progress: Progress | None = None,
    owner: int = 1,
    *,
    growing: bool = False,
) -> list[str]:
    """Send the files that the store lacks or has in another version, and return their names. No file is deleted.

    While they are `growing`, only a log's new bytes go, as a piece beside it. Otherwise each ends up as one object.
    A file that is cut or replaced on the way does not hold up the others: its error is raised after them.
    What an `owner` of a lower number has sent, or a log that has shrunk, is first copied into the run's history.
    """
    backend = store.backend
    record = SYNCED if owner == 1 else history_key(owner, SYNCED)
    known = _known(store, record)
    entries = _entries(store, files)
    keys = set(map(escape, files))
    pieces = pieces_among({key: entry for key, entry in entries.items() if key not in keys})
    sources = {}
    for name, path in files.items():
        with suppress(SourceChanged):
            if disk.allows(path, os.R_OK):
                sources[name] = LocalFile.at(path, growing=True)
    still_growing = _still_growing(sources) if growing else set()
    settled_before = time.time_ns() - _SETTLED_NS
    current, sent, unsettled = dict(known), list[str](), list[Exception]()

    def stored_log(key: str) -> StoredLog:
        return StoredLog.of(key, entries.get(key), pieces.get(key, []))

    def send(name: str) -> None:
        is_inherited = owner > 1 and name not in known and name not in _IN_THE_RECORDS
        one = SyncedFile(backend, workers, name, stored_log(escape(name)), owner=owner, is_inherited=is_inherited)
        try:
            if stored := one.update(sources[name], known.get(name), is_growing=name in still_growing):
                is_settled = sources[name].stat.st_ctime_ns < settled_before
                current[name] = stored if is_settled else replace(stored, ctime_ns=0)
            if one.was_sent:
                sent.append(name)
            one.drop_needless()
        except (SourceChanged, Overtaken) as error:
            unsettled.append(error)

    try:
        with backend.workers(sum(source.size for source in sources.values()), progress) as workers:
            workers.files(send, sources)
            if not growing:  # Those of an earlier owner, or that were deleted here.
                workers.files(lambda key: fold(backend, workers, key, stored_log(key)), pieces.keys() - keys)
    finally:
        if current != known:
            backend.write(record, encode({"files": {name: file.to_json() for name, file in sorted(current.items())}}))
    if unsettled:
        raise unsettled[0]
    return sorted(sent)


def pause_after(failures: int, interval: float) -> float:
    """Seconds until the next sync, after this many in a row have failed."""
    return min(interval * 2.0 ** min(failures, 20), max(interval, LONGEST_PAUSE))


def _still_growing(sources: Mapping[str, LocalFile]) -> set[str]:
    """The logs that are worth sending in pieces: not small ones, an earlier attempt's, or those that lie still."""
    attempts = {name: int(match[1]) for name in sources if (match := _OF_AN_ATTEMPT.match(name))}
    last, still_since = max(attempts.values(), default=0), time.time() - _STILL_SECONDS
    return {
        name
        for name, source in sources.items()
        if may_go_in_pieces(name) and not PARSED.fullmatch(name) and attempts.get(name, last) == last
        if source.size > SMALL and source.stat.st_mtime > still_since
    }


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
            continue
        if entry := store.backend.stat(top):
            entries[top] = entry
        if may_go_in_pieces(top):
            entries |= store.backend.entries(tail_folder(top))
    return entries
