"""Telling a user who waits: progress bars, as log records that only a terminal draws, and what a wait is for."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

SILENT_SECONDS = 3.0
"""How long a wait may go unexplained."""
_REPEAT_SECONDS = 86400
"""After this long, the same words are taken for another occasion."""

waits = logging.getLogger("trainflow.waits")


def show_progress(doing: str, done: float, total: float, *, in_bytes: bool = False) -> None:
    """Move a bar in the terminal. It goes away when `done` reaches `total`. One `in_bytes` shows their rate."""
    logging.getLogger("trainflow.progress").debug(doing, extra={"progress": (done, total, in_bytes)})


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """If the block takes more than a few seconds, say what it waits for."""
    timer = threading.Timer(SILENT_SECONDS, copy_context().run, [waits.info, "Waiting for %s", what])
    timer.daemon = True
    try:
        timer.start()
        yield
    finally:
        timer.cancel()


class Once(logging.Filter):
    """For a handler: passes each warning, error and wait only once. `scope` tells the readers apart."""

    def __init__(self, scope: Callable[[], Hashable] = lambda: None) -> None:
        super().__init__()
        self._scope, self._lock = scope, threading.Lock()
        self._given: dict[Hashable, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING and record.name != waits.name:
            return True
        key, now = (self._scope(), record.getMessage()), time.monotonic()
        with self._lock:
            while self._given and now - self._given[oldest := next(iter(self._given))] > _REPEAT_SECONDS:
                del self._given[oldest]
            is_new = key not in self._given
            self._given.setdefault(key, now)
        return is_new
