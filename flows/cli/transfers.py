"""What the commands that read a store share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from flows.cli.output import progress
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.store.backend import Credentials
    from trainflow.store.workers import Progress
    from trainflow.stored.stored_run import StoredRun

CredentialsFlag = Annotated[
    str | None,
    Parameter(help="An AWS Credentials or MinIO Credentials block. The default is the usual AWS environment."),
]


@contextmanager
def access(block: str | None) -> Iterator["Credentials | None"]:
    """Only a block needs Prefect, whose import takes longer than most of these commands."""
    if block is None:
        yield None
        return
    from flows.base import connected
    from tasks.credentials import credentials

    with connected():
        yield credentials(block)


@contextmanager
def stored_run(text: str | None, block: str | None) -> Iterator["StoredRun | None"]:
    """The run that an argument names by its place in a store, or None where it names one otherwise."""
    from trainflow.config.paths import existing_location, naming
    from trainflow.stored.stored_run import StoredRun, stored_url

    if not text or not (url := stored_url(text)):
        if block:
            raise InputError("--credentials is for a URL. A run that is here is read with its own store.credentials.")
        yield None
        return
    with naming("RUN"):
        url = existing_location(url)
    with access(block) as keys:
        yield StoredRun.at(url, keys)


@contextmanager
def bar(description: str) -> Iterator["Progress"]:
    with progress() as bars:
        task = bars.add_task(description, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)
