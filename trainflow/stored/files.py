"""The larger objects of a run's history, to and from files."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trainflow import disk
from trainflow.store.content import MIB, LocalFile
from trainflow.store.errors import Overtaken
from trainflow.store.pieces import open_log
from trainflow.store.run_store import RunStore


def send_once(store: RunStore, key: str, source: LocalFile) -> None:
    """For a key that always stands for the same content."""
    if not store.backend.stat(key):
        with suppress(Overtaken), store.backend.workers() as workers:  # Another flow has sent it.
            store.backend.put(key, source, workers, replacing=None)


def fetch(store: RunStore, key: str, dest: Path) -> None:
    """Raises `NotFound`."""
    _copy(store.backend.reader(key), dest)


def fetch_log(store: RunStore, key: str, dest: Path) -> None:
    """As `fetch`, for a synced file, which may be in pieces."""
    _copy(open_log(store.backend, key), dest)


def _copy(source: BinaryIO, dest: Path) -> None:
    with source:
        disk.make_folder(dest.parent)
        with dest.open("wb") as file:
            shutil.copyfileobj(source, file, 8 * MIB)
