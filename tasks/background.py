"""Work that goes on beside the flow for a long time: it can be stopped, waits its turn, and reports its progress."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context

from tasks.policy import LeaseBusy, lease
from trainflow.errors import TrainflowError
from trainflow.store.workers import Progress

log = logging.getLogger("trainflow")

REPORT_SECONDS = 60
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class Stopped(TrainflowError):
    """The flow is ending. The next one takes the work up where it was left."""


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


def pause(seconds: float = 0) -> None:
    """Wait, or raise `Stopped`."""
    if (_stop.get() or threading.Event()).wait(seconds):
        raise Stopped("The flow was interrupted.")


def reporter(doing: str) -> Progress:
    """Logs a transfer's progress once a minute, and is where it learns that it should stop."""
    started = reported = time.monotonic()
    context = copy_context()  # The transfer's own threads know of no flow.

    def report(done: int, total: int) -> None:
        nonlocal reported
        context.copy().run(pause)
        show_progress(doing, done, total)
        if (now := time.monotonic()) - reported >= REPORT_SECONDS:
            reported, speed = now, done / 2**20 / (now - started)
            context.copy().run(log.info, "%s: %d%%, %.0f MiB/s", doing, 100 * done // max(total, 1), speed)

    return report


def show_progress(doing: str, done: float, total: float) -> None:
    """Move a bar in the terminal. It goes away when `done` reaches `total`."""
    logging.getLogger("trainflow.progress").debug(doing, extra={"progress": (done, total)})


@contextmanager
def meanwhile(work: Callable[[], float]) -> Iterator[None]:
    """Do `work` again and again in a thread. It returns the seconds until its next turn.

    It is for talking to the Prefect server, which may take minutes to answer while the job needs looking after.
    """
    stop = threading.Event()

    def repeat() -> None:
        seconds = 0.0
        while not stop.wait(seconds):
            try:
                seconds = work()
            except Exception as error:
                seconds = 10
                log.debug("%s failed, and is tried again: %r", work, error)

    threading.Thread(target=copy_context().run, args=[repeat], name="meanwhile", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


@contextmanager
def turn(concern: str, subject: str, slots: threading.Semaphore | None, *, wait: bool) -> Iterator[None]:
    """Hold one of this process's slots, and the lease on `subject`. Raises `LeaseBusy`, unless told to wait."""
    while True:
        with ExitStack() as held:
            if slots:
                held.enter_context(slots)
            pause()
            try:
                held.enter_context(lease(concern, subject))
            except LeaseBusy:
                if not wait:
                    raise
            else:
                yield
                return
        pause(2)
