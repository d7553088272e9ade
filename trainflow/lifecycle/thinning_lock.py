"""One process at a time thins a run. Only the folder that owns the run may, so a lock in that folder does it."""

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainflow import disk
from trainflow.runs.run import Run
from trainflow.store.errors import os_errors

log = logging.getLogger(__name__)

Pause = Callable[[float], None]
"""Waits for this many seconds. An exception from it ends the work."""


@contextmanager
def thinning_lock(run: Run, pause: Pause = time.sleep) -> Iterator[None]:
    """It ends with its process, however that ends."""
    with os_errors(path := run.folder / "publishing" / "thinning.lock"):
        disk.make_folder(path.parent, parents=False)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not _take(descriptor):
            log.info("%s: waiting for a thinning of its store that is under way", run.name)
            while not _take(descriptor):
                pause(0.2)
        yield
    finally:
        os.close(descriptor)


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # A file system without locks.
    return True
