"""Copy a run's logs and records to the store."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination
from tasks.policy.retries import with_backoff
from trainflow.checkpoints import Scanner
from trainflow.disk import patiently
from trainflow.errors import TrainflowError, TransientError
from trainflow.runs.run import Run, is_run_folder
from trainflow.runs.synced_files import run_files
from trainflow.store.owner import Owner
from trainflow.store.sync import sync
from trainflow.store.workers import Progress
from trainflow.stored.saving import save_run
from trainflow.stored.summary import write_folder_summary

log = logging.getLogger("trainflow")


def _retries(arguments: Mapping[str, Any]) -> int:
    return arguments["destination"].store.retries if arguments["retry"] else 0


# Never cached: logs grow, and the store's own record says which have.
@task(
    name="sync_logs",
    task_run_name="sync logs of {destination.name}",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(_retries),
)
def sync_logs(
    destination: Destination, folder: Path, scanner: Scanner, *, ended: bool, retry: bool = True
) -> list[str]:
    """Sync once, and return the names that were sent. `ended` means that no trainer is running."""
    with records_after(destination, folder, is_attended=False):
        sent = send_logs(destination, folder, scanner, ended)
    if sent:
        log.info("Synced %d log %s to %s", len(sent), "files" if sent[1:] else "file", destination.url)
    return sent


def send_logs(
    destination: Destination, folder: Path, scanner: Scanner, ended: bool, progress: Progress | None = None
) -> list[str]:
    """The work of a sync, which while a run trains is done too often for each time to be a task run."""
    store, settings = destination.open(), destination.store.logs
    owner = store.claim(destination.owner)
    if run := _run_in(folder, owner):
        patiently(run.hide_secrets)
    files = patiently(run_files, store, folder, scanner, settings.include, settings.exclude, ended=ended)
    return patiently(sync, store, files, progress, owner.number, growing=not ended)


def send_records(destination: Destination, folder: Path, *, is_attended: bool) -> None:
    """The small part of a sync, which follows each change of the run's state."""
    store = destination.open()
    owner = store.claim(destination.owner)
    if run := _run_in(folder, owner):
        patiently(save_run, store, owner, run, is_attended=is_attended)
    else:
        write_folder_summary(store, owner)


@contextmanager
def records_after(destination: Destination, folder: Path, *, is_attended: bool) -> Iterator[None]:
    """Whoever reads that the run is over then finds its logs. A log that can never be sent does not hold that up."""
    try:
        yield
    except (TrainflowError, OSError) as error:
        if not isinstance(error, TransientError):
            send_records(destination, folder, is_attended=is_attended)
        raise
    send_records(destination, folder, is_attended=is_attended)


def _run_in(folder: Path, owner: Owner) -> Run | None:
    run = patiently(Run.open, folder) if is_run_folder(folder) else None
    return run if run and run.identity.owner == owner.owner else None
