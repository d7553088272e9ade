"""The threads of one transfer: as many as its link has room for, over files and their parts."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any, Self, TypeVar

from trainflow.errors import TrainflowError
from trainflow.store.link import STEADY, Link

T = TypeVar("T")
R = TypeVar("R")

REPORT_SECONDS = 0.5

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all, from any thread. An exception from it ends the transfer."""

_transfer: ContextVar["Workers | None"] = ContextVar("transfer", default=None)


class _Abandoned(TrainflowError):
    """Ends a request of a transfer that has failed elsewhere."""


def under_way(link: Link, size: int) -> None:
    """This thread has sent or received some bytes of a part."""
    link.moved(size)
    if workers := _transfer.get():
        workers.advance_within(size)


class Workers:
    """The first failure stops all of them, and is the one that is raised."""

    def __init__(self, total: int = 0, progress: Progress | None = None, link: Link | None = None) -> None:
        self._total, self._progress, self._link = total, progress, link or Link(STEADY)
        self._done, self._reported, self._reported_at = 0, 0, time.monotonic()
        self._unfinished: dict[int, int] = {}
        self._lock = threading.Lock()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._token = _transfer.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _transfer.reset(self._token)

    def files(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The result for each item, in their order. The work may call this again."""
        waiting = deque(enumerate(items))
        if len(waiting) == 1:
            return [work(waiting[0][1])]
        if self._total and len(waiting) > self._link.limit:
            self._link.expect(self._total // len(waiting))
        results: dict[int, R] = {}

        def work_on_one() -> bool:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return False
            try:
                results[index] = work(item)
            except BaseException as error:
                self._failure = self._failure or error
            return not self._failure

        self._run(work_on_one, has_more=lambda: bool(waiting))
        return [results[index] for index in range(len(results))]

    parts = files

    def together(self, *calls: Callable[[], Any]) -> list[Any]:
        """For requests that do not depend on each other, and so need only one round trip."""
        return self.files(lambda call: call(), calls)

    def advance(self, size: int) -> None:
        """This thread has finished a part."""
        if self._progress:
            with self._lock:
                self._unfinished.pop(threading.get_ident(), None)
                self._done = min(self._done + size, self._total)
                self._report(self._progress)

    def advance_within(self, size: int) -> None:
        """On a slow link a part takes minutes, which neither the bar nor an interruption is to wait for."""
        if self._failure:
            raise _Abandoned
        if self._progress:
            with self._lock:
                thread = threading.get_ident()
                self._unfinished[thread] = self._unfinished.get(thread, 0) + size
                if time.monotonic() - self._reported_at >= REPORT_SECONDS:
                    self._report(self._progress)

    def _report(self, progress: Progress) -> None:
        # Bytes that are sent twice count twice until their part is through, so they must not reach the total.
        seen = min(self._done + sum(self._unfinished.values()), self._total - 1)
        self._reported, self._reported_at = max(self._reported, self._done, seen), time.monotonic()
        progress(self._reported, self._total)

    def _run(self, work_on_one: Callable[[], bool], has_more: Callable[[], bool]) -> None:
        """The first thread stands in for the caller, so no transfer waits for another's. The others need room."""
        link, threads = self._link, list[threading.Thread]()

        def first() -> None:
            while work_on_one():
                pass

        def further() -> None:
            try:
                while work_on_one() and not link.has_too_many_threads():
                    pass
            finally:
                link.remove_thread()

        def start(target: Callable[[], None]) -> bool:
            thread = threading.Thread(target=copy_context().run, args=[target], name="store")  # For the flow's log.
            try:
                thread.start()
            except RuntimeError:  # Login nodes limit a user's threads.
                return False
            threads[:] = [*filter(threading.Thread.is_alive, threads), thread]
            return True

        try:
            if has_more() and not self._failure and not start(first):
                first()
            while has_more() and not self._failure:
                if link.add_thread() and not start(further):
                    link.remove_thread()
                    break
            for thread in threads:
                thread.join()
        except BaseException as interruption:
            self._failure = interruption
            for thread in threads:  # They may be using a file that the caller is about to close.
                thread.join()
        if self._failure:
            raise self._failure
