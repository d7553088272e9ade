"""An S3 object as a file to read, and as a stream of unknown length to write."""

import io
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from trainflow.store.backend import Backend
from trainflow.store.content import BUFFER_SIZE, MAX_PARTS, MIB, part_size_for
from trainflow.store.errors import Overtaken, StoreError, patiently
from trainflow.store.s3.multipart import Multipart, SentPart

_MOST_IN_FLIGHT = 96 * MIB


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
    """Cuts a stream into parts of one size, as R2 demands, and sends a few of them while the next fills."""

    def __init__(self, upload: Multipart, pool: ThreadPoolExecutor, expected: int) -> None:
        self._upload, self._pool = upload, pool
        self._part_size = part_size_for(expected + expected // 8)
        self._filling = bytearray()
        self._flying: deque[Future[SentPart]] = deque()
        self._sent: list[SentPart] = []

    def write(self, chunk: bytes | memoryview) -> None:
        rest = memoryview(chunk)
        while rest:
            room = self._part_size - len(self._filling)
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
        if self._count == MAX_PARTS:
            raise StoreError("The object is far larger than it seemed, and has used up the parts that S3 allows.")
        if len(self._flying) >= max(_MOST_IN_FLIGHT // self._part_size, 1):
            self._sent.append(self._flying[0].result())
            self._flying.popleft()
        part, self._filling = memoryview(self._filling), bytearray()
        chunks = [part[start : start + BUFFER_SIZE] for start in range(0, len(part), BUFFER_SIZE)]
        self._flying.append(self._pool.submit(self._upload.send, self._count + 1, lambda: chunks))
