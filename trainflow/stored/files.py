"""The larger objects of a run's history, to and from files."""

import shutil
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.store.content import MIB, LocalFile
from trainflow.store.errors import Overtaken
from trainflow.store.run_store import RunStore


def send_once(store: RunStore, key: str, source: LocalFile) -> None:
    """For a key that always stands for the same content."""
    if not store.backend.stat(key):
        with suppress(Overtaken), store.backend.workers() as workers:  # Another flow has sent it.
            store.backend.put(key, source, workers, replacing=None)


def fetch(store: RunStore, key: str, dest: Path) -> None:
    """Raises `NotFound`."""
    with store.backend.reader(key) as source:
        disk.make_folder(dest.parent)
        with dest.open("wb") as file:
            shutil.copyfileobj(source, file, 8 * MIB)
