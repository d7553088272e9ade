"""One object of a run's history, as a file."""

import shutil
from pathlib import Path

from trainflow import disk
from trainflow.store.content import MIB
from trainflow.store.run_store import RunStore


def fetch(store: RunStore, key: str, dest: Path) -> None:
    """Raises `NotFound`."""
    with store.backend.reader(key) as source:
        disk.make_folder(dest.parent)
        with dest.open("wb") as file:
            shutil.copyfileobj(source, file, 8 * MIB)
