"""What `verify`, `restore` and `prune` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from flows.cli.output import progress

if TYPE_CHECKING:
    from trainflow.store.backend import Credentials
    from trainflow.store.workers import Progress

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
def bar(description: str) -> Iterator["Progress"]:
    with progress() as bars:
        task = bars.add_task(description, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)
