"""Keep a run's logs in the store, while it trains and once more at the end."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.background import log, meanwhile
from tasks.credentials import Destination
from tasks.jobs import watcher
from tasks.policy import retrying
from trainflow.checkpoints import Scanner
from trainflow.errors import TrainflowError
from trainflow.runs.run import Run
from trainflow.store.errors import Overtaken, SourceChanged
from trainflow.store.sync import pause_after, run_files, sync
from trainflow.store.workers import Progress


def _sync(
    destination: Destination, folder: Path, scanner: Scanner, ended: bool, progress: Progress | None = None
) -> list[str]:
    store, settings = destination.open(), destination.store.logs
    store.claim(destination.owner)
    return sync(store, run_files(store, folder, scanner, settings.include, settings.exclude, ended=ended), progress)


@task(name="sync_logs", task_run_name="sync logs of {destination.name}", cache_policy=NO_CACHE, persist_result=False)
def _sync_logs(destination: Destination, folder: Path, scanner: Scanner, ended: bool) -> list[str]:
    if sent := _sync(destination, folder, scanner, ended):
        log.info("Synced %d log file%s to %s", len(sent), "s" * (len(sent) > 1), destination.url)
    return sent


def sync_logs(
    destination: Destination, folder: Path, scanner: Scanner, *, ended: bool, retry: bool = True
) -> list[str]:
    """Sync once, and return the names that were sent. `ended` means that no trainer is running."""
    return retrying(_sync_logs, destination.store.retries if retry else 0)(destination, folder, scanner, ended)


@contextmanager
def syncing_logs(runs: Sequence[Run]) -> Iterator[list[str]]:
    """Sync each run at its interval while the block runs, and once more however it ends.

    Only the last sync is a task run. Its failures are added to the list that this gives.
    """
    ending, syncing, problems = threading.Event(), threading.Lock(), list[str]()
    failures = dict.fromkeys(runs, 0)
    due = {run: time.monotonic() + run.experiment.store.logs.interval for run in runs}

    def unless_ending(*_: int) -> None:
        if ending.is_set():
            raise SourceChanged("The last sync takes over.")

    def sync_the_next() -> float:
        run = min(due, key=due.__getitem__)
        if (seconds := due[run] - time.monotonic()) > 0:
            return seconds
        try:
            with syncing:
                unless_ending()
                if run.folder.exists():
                    _sync(Destination.of(run), run.folder, run.scanner(), False, unless_ending)
            failures[run] = 0
        except (SourceChanged, Overtaken):
            failures[run] = 0  # The store is well, and the next round takes that file.
        except (TrainflowError, OSError) as error:
            failures[run] += 1
            log.warning("%s: the logs were not synced, and will be later. %s", run.name, error)
        due[run] = time.monotonic() + pause_after(failures[run], run.experiment.store.logs.interval)
        return 0

    patient = False
    try:
        with meanwhile(sync_the_next):
            yield problems
        patient = True
    finally:
        ending.set()
        with syncing:
            for run, status in zip(runs, watcher.poll([run.jobs for run in runs]), strict=True):
                try:
                    if run.folder.exists():
                        ended, retry = status.phase.is_over, patient and not problems
                        sync_logs(Destination.of(run), run.folder, run.scanner(), ended=ended, retry=retry)
                except (TrainflowError, OSError) as error:
                    problems.append(f"{run.name}: the logs were not synced. {error}")
                    log.warning("%s", problems[-1])
                    if not patient:
                        break  # Someone who pressed Ctrl-C is waiting.
