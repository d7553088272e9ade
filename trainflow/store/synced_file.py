"""Bringing one synced file up to date, so that after a kill at any point a reader gets a true beginning of it."""

import hashlib
import re
from collections.abc import Sequence

from awscrt.checksums import combine_crc64nvme

from trainflow.store.backend import Backend, Entry
from trainflow.store.content import MIB, Digest, LocalFile
from trainflow.store.errors import Overtaken, patiently
from trainflow.store.growing import Sighting, crc_up_to, range_of, sendable_size
from trainflow.store.manifest import StoredFile, escape
from trainflow.store.masking import masked, secret_forms
from trainflow.store.owner import history_key
from trainflow.store.pieces import LogPiece, StoredLog, is_event_file, kept_apart, piece_key
from trainflow.store.removing import delete_or_empty, remove_empty_folders
from trainflow.store.workers import Workers

PARSED = re.compile(r"config\.yaml|plan\.json|(reports|evaluations)/.*")
"""Stars in a path or a number would change what these say."""

_sightings: dict[str, Sighting] = {}
"""Of the logs that this process syncs in pieces, by their URLs."""


class SyncedFile:
    """One file, for one sync. It `is_inherited` where the store's copy may be an earlier owner's."""

    def __init__(
        self, backend: Backend, workers: Workers, name: str, log: StoredLog, *, owner: int, is_inherited: bool
    ) -> None:
        self._backend, self._workers, self._name, self._log = backend, workers, name, log
        self._owner, self._is_inherited = owner, is_inherited
        self._key = escape(name)
        self._url = backend.url_of(self._key)
        self.was_sent = False

    def update(self, file: LocalFile, last: StoredFile | None, *, is_growing: bool) -> StoredFile | None:
        """Returns what the store then has, or None for a file that may not go. `last` is what it returned before."""
        if last and self._log.entry != Entry(last.digest.size, last.tag):
            last = None
        if last and self._is_current(file, last, is_growing):
            return last
        seen, secrets = _sightings.pop(self._url, None), secret_forms()
        if not (last and seen and is_growing and (seen.size, seen.crc) == (last.digest.size, last.digest.crc)):
            seen = None
        grown = seen.grown(file) if seen else None
        if not (source := grown or masked(file, weak=not PARSED.fullmatch(self._name))):
            return None
        if not is_growing:
            return self._make_whole(source, last)
        if last and (grown or _begins_with(source, last.digest)) and (stored := self._add_to(source, last.digest)):
            compared = seen.compared if seen and grown else stored.digest.size
        else:
            stored = self._replace(source, sendable_size(self._name, source, 0) or source.size)
            compared = stored.digest.size
        _sightings[self._url] = Sighting.of(source, stored.digest.size, stored.digest.crc, compared, secrets)
        return stored

    def drop_needless(self) -> None:
        _drop(self._backend, self._workers, self._log.needless)

    def _is_current(self, file: LocalFile, last: StoredFile, is_growing: bool) -> bool:
        seen = _sightings.get(self._url)
        if not is_growing or not seen:
            return last.came_from(file) and (is_growing or len(self._log.chain) == 1)
        # Its last bytes may have been held back, so the store's size says nothing.
        then = seen.local_size, last.mtime_ns, last.ctime_ns, seen.secrets
        return then == (file.size, file.stat.st_mtime_ns, file.stat.st_ctime_ns, secret_forms())

    def _make_whole(self, source: LocalFile, last: StoredFile | None) -> StoredFile:
        is_alike = last and len(self._log.chain) == 1 and last.digest.size == source.size
        if last and is_alike and last.digest.same_bytes(source.digest(self._workers)):
            return StoredFile.of(source, last.digest, last.tag)
        return self._replace(source, source.size)

    def _replace(self, source: LocalFile, end: int) -> StoredFile:
        has_shrunk = self._name.startswith("logs/") and source.size < self._log.size
        if (entry := self._log.entry) and (self._is_inherited or has_shrunk):
            version = hashlib.sha256(repr((entry.size, entry.tag)).encode()).hexdigest()[:8]
            if not self._backend.stat(copy := history_key(self._owner, f"replaced/{version}/{self._key}")):
                _join(self._backend, self._log, copy)
        return self._stored(source, self._put(source, 0, end))

    def _add_to(self, source: LocalFile, sent: Digest) -> StoredFile | None:
        """None where it has to go whole after all."""
        if (end := sendable_size(self._name, source, sent.size)) is None:
            return None
        if end == sent.size:
            return self._stored(source, sent)
        chain = self._log.chain
        # A TensorBoard that is watching would read joined events a second time, or miss them.
        kept = len(chain) if is_event_file(self._key) else kept_apart([*(p.entry.size for p in chain), end - sent.size])
        if kept == len(chain):
            news = self._put(source, sent.size, end).crc
        else:
            news = crc_up_to(range_of(source, sent.size, end), end - sent.size)
            self._put(source, chain[kept].start, end)
        return self._stored(source, Digest(end, end, [combine_crc64nvme(sent.crc, news, end - sent.size)]))

    def _put(self, source: LocalFile, start: int, end: int) -> Digest:
        backend, log, key = self._backend, self._log, piece_key(self._key, start)
        # A reader would go on with this one, which may be of what the file held before.
        if stale := log.at(end) if end else None:
            delete_or_empty(backend, stale.key)
        old = log.at(start)
        replacing = old.entry if old else None
        try:
            digest, entry = backend.put(key, range_of(source, start, end), self._workers, replacing)
        except Overtaken:
            if old or not (emptied := backend.stat(key)) or emptied.size:
                raise
            digest, entry = backend.put(key, range_of(source, start, end), self._workers, emptied)
        chain = [*(piece for piece in log.chain if piece.start < start), LogPiece(key, start, entry)]
        others = [piece for piece in (*log.chain, *log.needless) if piece not in (*chain, old, stale)]
        self._log, self.was_sent = StoredLog(chain, others), True
        return digest

    def _stored(self, source: LocalFile, digest: Digest) -> StoredFile:
        entry = self._log.entry
        assert entry
        return StoredFile.of(source, digest, entry.tag)


def fold(backend: Backend, workers: Workers, key: str, log: StoredLog) -> None:
    """Make one object of a log that only the store has."""
    if len(log.chain) > 1:
        _join(backend, log, key)
    if log.chain:
        _drop(backend, workers, [*log.chain[1:], *log.needless])


def _begins_with(source: LocalFile, sent: Digest) -> bool:
    return 0 < sent.size <= source.size and crc_up_to(source, sent.size) == sent.crc


def _join(backend: Backend, log: StoredLog, key: str) -> None:
    def read(piece: LogPiece, start: int) -> bytes:
        size = min(8 * MIB, piece.entry.size - start)
        if len(content := patiently(lambda: b"".join(map(bytes, backend.chunks(piece.key, start, size))))) < size:
            raise Overtaken(f"{backend.url_of(piece.key)} was written by another process meanwhile.")
        return content

    with backend.writer(key, log.size) as write:
        for piece in log.chain:
            for start in range(0, piece.entry.size, 8 * MIB):
                write(read(piece, start))


def _drop(backend: Backend, workers: Workers, pieces: Sequence[LogPiece]) -> None:
    if keys := [piece.key for piece in pieces]:
        workers.files(lambda key: delete_or_empty(backend, key), keys)
        remove_empty_folders(backend, keys)
