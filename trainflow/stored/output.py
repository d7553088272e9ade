"""A rank's output, as the store has it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from trainflow.store.content import MIB
from trainflow.store.errors import NotFound
from trainflow.store.run_store import RunStore


class StoredFollower:
    def __init__(self, store: RunStore, rank: int) -> None:
        self._store, self._rank, self._offsets = store, rank, defaultdict[int, int](int)

    def read(self, attempts: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        """What is new in the logs of these attempts, with its attempt."""
        for attempt in attempts:
            try:
                log = self._store.backend.reader(f"logs/attempt-{attempt}/rank-{self._rank}.log")
            except NotFound:
                continue
            with log:
                log.seek(self._offsets[attempt])
                while chunk := log.read(8 * MIB):
                    self._offsets[attempt] += len(chunk)
                    yield attempt, chunk
