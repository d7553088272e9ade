"""How a transfer fails, and how often one request is repeated before the failure is the task's."""

import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from trainflow.errors import TrainflowError, TransientError

T = TypeVar("T")

log = logging.getLogger(__name__)

ATTEMPTS = 6
FIRST_DELAY = 0.2
_PASSING = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EMFILE, errno.EHOSTUNREACH, errno.ENETUNREACH}


class StoreError(TrainflowError):
    """The store refused, and would refuse again."""


class Refused(StoreError):
    """With the server's own code for why."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class NotFound(StoreError, FileNotFoundError):
    """There is no such object."""


class DamagedUpload(StoreError):
    """The store does not have what a manifest lists."""


class BadFile(TrainflowError):
    """One file of a restore is not in the store as its manifest lists it."""

    def __init__(self, file: str, problem: str) -> None:
        super().__init__(file, problem)
        self.file, self.problem = file, problem

    def __str__(self) -> str:
        return f"{self.file} {self.problem}."


class Archived(StoreError):
    """The object is there, and cannot be read until someone asks for it back."""

    @classmethod
    def at(cls, place: str) -> Self:
        return cls(f"{place} is archived. To read it, ask for it back first, as with `aws s3api restore-object`.")


class Conflict(StoreError):
    """The name is taken by other content, or by another run."""


class Hiccup(TransientError):
    """One request failed, and the same request may work."""


class Overtaken(TransientError):
    """Another process wrote the same object meanwhile. The next try starts from what it left."""


class SourceChanged(TransientError):
    """A local file changed while it was read."""


def patiently(request: Callable[[], T]) -> T:
    """Repeat one request through hiccups, for a few seconds. Longer outages are left to the task's retries."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return request()
        except Hiccup as error:
            log.debug("Trying again: %s", error)
            time.sleep(FIRST_DELAY * 2**attempt * random.uniform(0.5, 1.5))
    try:
        return request()
    except Hiccup as error:
        raise TransientError(f"{error} (tried {ATTEMPTS} times)") from error


@contextmanager
def os_errors(place: object) -> Iterator[None]:
    """Turn the operating system's errors into ours, naming the place."""
    try:
        yield
    except TrainflowError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise NotFound(f"{place}: {error.strerror or 'No such file'}.") from error
    except OSError as error:
        passing = isinstance(error, ConnectionError | TimeoutError) or error.errno in _PASSING
        raise (Hiccup if passing else StoreError)(f"{place}: {error.strerror or error}.") from error
