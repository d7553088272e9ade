"""The threads of one transfer: several files at once, whose parts share one pool."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 12

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread. An exception from it ends the transfer."""


class Workers:
    """The first failure stops all of them, and is the one that is raised."""

    def __init__(self, total: int = 0, progress: Progress | None = None) -> None:
        self._total, self._done, self._progress = total, 0, progress
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._files = ThreadPoolExecutor(THREADS, "store-file")
        self._parts = ThreadPoolExecutor(THREADS, "store-part")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.shutdown()
        self._parts.shutdown()

    def files(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self._map(self._files, work, list(items))

    def parts(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self._map(self._parts, work, list(items))

    def advance(self, size: int) -> None:
        if self._progress:
            with self._lock:
                self._done = min(self._done + size, self._total)
                self._progress(self._done, self._total)

    def _map(self, pool: ThreadPoolExecutor, work: Callable[[T], R], items: list[T]) -> list[R]:
        if len(items) == 1:
            return [work(items[0])]
        results: dict[int, R] = {}

        def run(index: int) -> None:
            try:
                if not self._failure:
                    results[index] = work(items[index])
            except BaseException as error:
                self._failure = self._failure or error

        # Only a few items wait in the pool, so that memory does not follow the number of parts.
        running: set[Future[None]] = set()
        try:
            for index in range(len(items)):
                if len(running) > THREADS:
                    running = wait(running, return_when=FIRST_COMPLETED).not_done
                if self._failure:
                    break
                running.add(pool.submit(copy_context().run, run, index))  # So that its logs reach the right flow.
            wait(running)
        except BaseException as interruption:
            self._failure = interruption
        if self._failure:
            wait(running)  # They may be using a file that the caller is about to close.
            raise self._failure
        return [results[index] for index in range(len(items))]
