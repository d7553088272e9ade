"""How work that goes on beside the flow is told to stop."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from datetime import timedelta

from prefect.exceptions import TerminationSignal

from trainflow.errors import TrainflowError
from trainflow.progress import show_progress
from trainflow.store.workers import Progress

log = logging.getLogger("trainflow")

REPORT_SECONDS = 60
LAST_ROUND_SECONDS = 10
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class Stopped(TrainflowError):
    """The flow is ending. The next one takes the work up where it was left."""


@contextmanager
def signals_unmasked() -> Iterator[None]:
    """Raise Ctrl-C or SIGTERM itself, in place of an error that came of cleaning up after it.

    Prefect answers one that comes while it sets up a task with "Task run is not set", which would count as a failure.
    """
    callers_own = sys.exception()
    try:
        yield
    except Exception as error:
        earlier = error.__context__
        while earlier is not None and earlier is not callers_own:
            if isinstance(earlier, KeyboardInterrupt | TerminationSignal):
                raise earlier from None
            earlier = earlier.__context__
        raise


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """An exception in this block stops the transfers and conversions that were submitted in it. So does the event.

    Prefect waits for submitted tasks before a flow ends, so without this, Ctrl-C would wait for a terabyte.
    """
    stop = _stop.get() or threading.Event()
    token = _stop.set(stop)
    try:
        yield stop
    except BaseException:
        stop.set()
        raise
    finally:
        _stop.reset(token)


def is_stopping() -> bool:
    """Whether `pause` would raise."""
    return bool((stop := _stop.get()) and stop.is_set())


def pause(seconds: float = 0) -> None:
    """Wait, or raise `Stopped`."""
    if (_stop.get() or threading.Event()).wait(seconds):
        raise Stopped("The flow was interrupted.")


def transfer_progress(doing: str) -> Progress:
    """Logs a transfer's progress once a minute, and is where it learns that it should stop."""
    started = reported = time.monotonic()
    context = copy_context()  # The transfer's own threads know of no flow.

    def report(done: int, total: int) -> None:
        nonlocal reported
        context.copy().run(pause)
        show_progress(doing, done, total, in_bytes=True)
        if (now := time.monotonic()) - reported >= REPORT_SECONDS:
            reported, speed = now, done / 2**20 / (now - started)
            left = f", {timedelta(seconds=round((total - done) / 2**20 / speed))} left" if speed else ""
            context.copy().run(log.info, "%s: %d%%, %.0f MiB/s%s", doing, 100 * done // max(total, 1), speed, left)

    return report


class _Repeater(threading.Thread):
    def __init__(self, work: Callable[[], float], first_delay: float) -> None:
        super().__init__(target=copy_context().run, args=[self._repeat, work, first_delay], name="repeating")
        self.daemon, self.stop = True, threading.Event()

    def _repeat(self, work: Callable[[], float], seconds: float) -> None:
        while not self.stop.wait(seconds):
            try:
                seconds = work()
            except Exception as error:
                seconds = 10
                log.debug("%s failed, and is tried again: %r", work, error)


@contextmanager
def repeating(work: Callable[[], float], first_delay: float = 0) -> Iterator[None]:
    """While the block runs, do `work` again and again in a thread. It returns the seconds until the next time.

    It is for talking to the Prefect server, which may take minutes to answer while the job needs looking after.
    So the block's end does not wait for a round that is under way.
    """
    repeater = _Repeater(work, first_delay)
    try:
        repeater.start()
        yield
    finally:
        repeater.stop.set()


def at_most(seconds: float, work: Callable[[], None]) -> None:
    """Do work that a server may hold up for minutes, and wait no longer than this. It is then among `last_rounds`."""

    def once() -> float:
        repeater.stop.set()
        work()
        return 0

    repeater = _Repeater(once, 0)
    repeater.start()
    repeater.join(seconds)


def last_rounds() -> list[threading.Thread]:
    """The threads of `repeating` that have outlived their blocks."""
    # `is_alive` will not do: it is False once Ctrl-C has interrupted a `join`.
    return [thread for thread in threading.enumerate() if isinstance(thread, _Repeater) and thread.stop.is_set()]


@contextmanager
def last_rounds_awaited() -> Iterator[None]:
    """After the block, wait up to `LAST_ROUND_SECONDS` in all for `last_rounds`, except after a second Ctrl-C.

    One that went on into Python's shutdown would restart Prefect's senders, which fails with a traceback.
    """
    patience = LAST_ROUND_SECONDS
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt.__context__, KeyboardInterrupt):
            patience = 0
        raise
    finally:
        deadline = time.monotonic() + patience
        for thread in filter(threading.Thread.is_alive, last_rounds()):
            thread.join(max(0, deadline - time.monotonic()))
