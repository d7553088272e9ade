"""An S3 object as a file to read, and as a stream of unknown length to write."""

import io
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from trainflow.store.backend import Backend
from trainflow.store.content import MIB
from trainflow.store.errors import Overtaken, patiently
from trainflow.store.s3.multipart import Multipart, SentPart

STREAM_PART_SIZE = 16 * MIB
_PARTS_IN_FLIGHT = 3
_PARTS_PER_SIZE = 2000


class RangeReader(io.RawIOBase):
    def __init__(self, backend: Backend, key: str, size: int) -> None:
        self._backend, self._key, self._size, self._position = backend, key, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        view = memoryview(target).cast("B")[: max(self._size - self._position, 0)]

        def once() -> int:
            count = 0
            for chunk in self._backend.chunks(self._key, self._position, len(view)):
                view[count : count + len(chunk)] = chunk
                count += len(chunk)
            return count

        if (count := patiently(once)) < len(view):
            raise Overtaken(f"{self._backend.url_of(self._key)} was replaced while it was read.")
        self._position += count
        return count


class PartWriter:
    """Cuts a stream into parts, and sends a few of them while the next fills."""

    def __init__(self, upload: Multipart, pool: ThreadPoolExecutor) -> None:
        self._upload, self._pool = upload, pool
        self._filling = bytearray()
        self._flying: deque[Future[SentPart]] = deque()
        self._sent: list[SentPart] = []

    def write(self, chunk: bytes | memoryview) -> None:
        rest = memoryview(chunk)
        while rest:
            # Parts grow, so that S3's 10,000 are enough for nearly a terabyte.
            room = (STREAM_PART_SIZE << (self._count // _PARTS_PER_SIZE)) - len(self._filling)
            self._filling += rest[:room]
            if len(rest) >= room:
                self._send()
            rest = rest[room:]

    def finish(self) -> list[SentPart]:
        if self._filling or not self._count:
            self._send()
        return self._sent + [future.result() for future in self._flying]

    @property
    def _count(self) -> int:
        return len(self._sent) + len(self._flying)

    def _send(self) -> None:
        if len(self._flying) >= _PARTS_IN_FLIGHT:
            self._sent.append(self._flying[0].result())
            self._flying.popleft()
        part, self._filling = memoryview(self._filling), bytearray()
        self._flying.append(self._pool.submit(self._upload.send, self._count + 1, lambda: [part]))
