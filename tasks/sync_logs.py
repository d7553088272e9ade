"""Keep a run's logs in the store, while it trains and once more at the end."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination
from tasks.policy import retrying
from trainflow.checkpoints import Scanner
from trainflow.errors import TrainflowError
from trainflow.store.errors import Overtaken, SourceChanged
from trainflow.store.sync import pause_after, run_files, sync
from trainflow.store.workers import Progress

log = logging.getLogger("trainflow.publish")

Layout = str | Mapping[str, Any]


def _sync(
    destination: Destination, folder: Path, checkpoint_dir: Path, layout: Layout, ended: bool, progress: Progress | None
) -> list[str]:
    store, settings = destination.open(), destination.store.logs
    store.claim(destination.owner)
    files = run_files(store, folder, Scanner(checkpoint_dir, layout), settings.include, settings.exclude, ended=ended)
    return sync(store, files, progress)


@task(name="sync_logs", task_run_name="sync logs of {destination.name}", cache_policy=NO_CACHE, persist_result=False)
def _sync_logs(destination: Destination, folder: Path, checkpoint_dir: Path, layout: Layout, ended: bool) -> list[str]:
    if sent := _sync(destination, folder, checkpoint_dir, layout, ended, None):
        log.info("Synced %d log file%s to %s", len(sent), "s" * (len(sent) > 1), destination.url)
    return sent


def sync_logs(
    destination: Destination, folder: Path, checkpoint_dir: Path, layout: Layout, *, ended: bool, retry: bool = True
) -> list[str]:
    """Sync once, and return the names that were sent. `ended` means that no trainer is running."""
    retries = destination.store.retries if retry else 0
    return retrying(_sync_logs, retries)(destination, folder, checkpoint_dir, layout, ended)


@contextmanager
def syncing_logs(
    destination: Destination, folder: Path, checkpoint_dir: Path, layout: Layout, *, ended: Callable[[], bool]
) -> Iterator[None]:
    """Sync at the interval while the block runs, and once more however it ends.

    Only the last sync is a task run. Its failure is raised unless the block has an exception of its own.
    """
    stop = threading.Event()

    def unless_stopped(_done: int, _total: int) -> None:
        if stop.is_set():
            raise TrainflowError("The last sync takes over.")

    def keep_syncing() -> None:
        failures, interval = 0, destination.store.logs.interval
        while not stop.wait(pause_after(failures, interval)):
            try:
                _sync(destination, folder, checkpoint_dir, layout, False, unless_stopped)
                failures = 0
            except (SourceChanged, Overtaken):
                failures = 0  # The store is well, and the next round takes that file.
            except (TrainflowError, OSError) as error:
                failures += 1
                if not stop.is_set():
                    log.warning("Logs were not synced. Next try in %.0f s. %s", pause_after(failures, interval), error)

    thread = threading.Thread(target=copy_context().run, args=[keep_syncing], name="sync-logs", daemon=True)
    thread.start()

    def finish(*, retry: bool) -> None:
        stop.set()
        thread.join()
        sync_logs(destination, folder, checkpoint_dir, layout, ended=ended(), retry=retry)

    try:
        yield
    except BaseException as failure:
        try:
            finish(retry=isinstance(failure, Exception))  # Someone who pressed Ctrl-C is waiting.
        except Exception as error:
            log.warning("Logs were not synced. %s", error)
        raise
    finish(retry=True)
