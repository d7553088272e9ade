"""The ranks' logs, as the store has them."""

from typing import BinaryIO

from trainflow.runs.rank_logs import ranks_among
from trainflow.store.errors import NotFound
from trainflow.store.pieces import open_log
from trainflow.store.run_store import RunStore


class StoredLogs:
    """A `LogSource`."""

    def __init__(self, store: RunStore) -> None:
        self._backend = store.backend

    def ranks(self, attempt: int) -> list[int]:
        return ranks_among(key.rpartition("/")[2] for key in self._backend.entries(f"logs/attempt-{attempt}"))

    def open(self, attempt: int, rank: int) -> BinaryIO | None:
        try:
            return open_log(self._backend, f"logs/attempt-{attempt}/rank-{rank}.log")
        except NotFound:
            return None
