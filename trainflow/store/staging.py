"""Stores that check nothing themselves: write beside the key, read back, then rename."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from posixpath import dirname, join

from awscrt.checksums import crc64nvme

from trainflow.errors import TrainflowError
from trainflow.store.backend import Backend, Entry, Write
from trainflow.store.content import Digest, LocalFile
from trainflow.store.errors import Hiccup, NotFound, Overtaken, patiently
from trainflow.store.workers import Workers, under_way

STAGED = ".trainflow-partial-"


def is_staged(key: str) -> bool:
    """Whether the key is that of a write which has not taken its place yet."""
    return key.rpartition("/")[2].startswith(STAGED)


class StagingBackend(Backend):
    """A store that writes under another name, reads that back, and renames it."""

    @abstractmethod
    def _create(self, key: str) -> AbstractContextManager[Write]:
        """Write a new object, durably."""

    @abstractmethod
    def _rename(self, staged: str, key: str, *, exclusive: bool = False) -> None: ...

    def write(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        def once() -> None:
            with self._staged(key) as staged:
                with self._create(staged) as write:
                    write(content)
                if self.read(staged) != content:
                    raise self._damaged(key)
                self._rename(staged, key, exclusive=exclusive)

        patiently(once)

    def put(self, key: str, source: LocalFile, workers: Workers, replacing: Entry | None) -> tuple[Digest, Entry]:
        def once() -> tuple[Digest, Entry]:
            with self._staged(key) as staged:
                crcs = []
                with self._create(staged) as write:
                    for part in source.parts():
                        crc = 0
                        for chunk in source.chunks(part.start, part.size):
                            crc = crc64nvme(chunk, crc)
                            under_way(self.link, len(chunk))
                            write(chunk)
                        crcs.append(crc)
                        workers.advance(part.size)
                digest = Digest(source.size, source.part_size, crcs)
                source.require_unchanged()
                self._check(staged, key, digest)
                if self.stat(key) != replacing:
                    raise Overtaken(f"{self.url_of(key)} was written by another process meanwhile.")
                self._rename(staged, key)
            if (entry := self.stat(key)) is None or entry.size != source.size:
                raise Overtaken(f"{self.url_of(key)} changed as soon as it was written.")
            return digest, entry

        return patiently(once)

    @contextmanager
    def writer(self, key: str, size: int = 0) -> Iterator[Write]:
        size = crc = 0
        with self._staged(key) as staged:
            with self._create(staged) as write:

                def counted(chunk: bytes | memoryview) -> None:
                    nonlocal size, crc
                    size, crc = size + len(chunk), crc64nvme(chunk, crc)
                    under_way(self.link, len(chunk))
                    write(chunk)

                yield counted
            self._check(staged, key, Digest(size, size or 1, [crc]))
            self._rename(staged, key)

    def _check(self, staged: str, key: str, digest: Digest) -> None:
        with self.workers() as readers:
            entry = self.stat(staged)
            if not entry or entry.size != digest.size or not self.holds(staged, digest, readers):
                raise self._damaged(key)

    def _damaged(self, key: str) -> Hiccup:
        return Hiccup(f"{self.url_of(key)} did not read back as it was written.")

    @contextmanager
    def _staged(self, key: str) -> Iterator[str]:
        staged = join(dirname(key), STAGED + secrets.token_hex(8))
        try:
            yield staged
        except NotFound as error:
            if STAGED not in str(error):
                raise
            # Whoever commits a checkpoint first cleans its folder, and takes the other's files for abandoned.
            raise Overtaken(f"{self.url_of(key)} was cleaned up by another process meanwhile.") from error
        finally:
            with suppress(TrainflowError):
                self.delete(staged)
