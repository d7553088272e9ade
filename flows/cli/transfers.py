"""What the commands that read a store share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from flows.cli.output import progress
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.config.connection import Connection
    from trainflow.config.store import Store
    from trainflow.store.backend import Access
    from trainflow.store.workers import Progress
    from trainflow.stored.stored_run import StoredRun

CredentialsFlag = Annotated[
    str | None,
    Parameter(help="An AWS Credentials or MinIO Credentials block. The default is the usual AWS environment."),
]
StoreOverrides = Annotated[
    tuple[str, ...],
    Parameter(
        name="--set",
        consume_multiple=False,
        help="How a URL is reached, as in store.requester_pays=true or store.max_bandwidth=200M/s. May be repeated.",
    ),
]


def asked_for(block: str | None, overrides: Sequence[str], *, as_a_job: bool = False) -> "Store":
    """What `--credentials` and `--set` say. `store.resources` is only for a command that can run `as_a_job`."""
    from trainflow.config.store import Store
    from trainflow.config.store_overrides import TO_REACH, TO_TRANSFER, store_with

    try:
        named = Store(credentials=block)
    except ValueError:
        raise InputError(f"--credentials: {block!r} is no block's name, which has only a-z, 0-9 and dashes.") from None
    return store_with(overrides, named, TO_TRANSFER if as_a_job else TO_REACH)


def refuse_without_url(block: str | None, overrides: Sequence[str]) -> None:
    if block or overrides:
        flag = "--credentials" if block else "--set"
        raise InputError(f"{flag} is for a URL. A run that is here is read with its own store.credentials.")


@contextmanager
def access(settings: "Connection") -> Iterator["Access"]:
    """Only a block needs Prefect, whose import takes longer than most of these commands."""
    from trainflow.store.backend import Access

    if settings.credentials is None:
        yield Access(settings.connection)
        return
    from flows.base import connected
    from tasks.credentials import access_to

    with connected():
        yield access_to(settings)


@contextmanager
def stored_run(text: str | None, block: str | None, overrides: Sequence[str]) -> Iterator["StoredRun | None"]:
    """The run that an argument names by its place in a store, or None where it names one otherwise."""
    from trainflow.config.paths import existing_location, naming
    from trainflow.stored.stored_run import StoredRun, stored_url

    if not text or not (url := stored_url(text)):
        refuse_without_url(block, overrides)
        yield None
        return
    with naming("RUN"):
        url = existing_location(url)
    with access(asked_for(block, overrides)) as keys:
        yield StoredRun.at(url, keys)


@contextmanager
def bar(description: str) -> Iterator["Progress"]:
    with progress() as bars:
        task = bars.add_task(description, total=None, in_bytes=True)
        yield lambda done, total: bars.update(task, completed=done, total=total)
