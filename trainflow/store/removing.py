"""Taking objects away from a store, which may allow no deleting."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from trainflow.store.backend import Backend
from trainflow.store.errors import StoreError
from trainflow.store.folder import Folder


def delete_or_empty(backend: Backend, key: str) -> None:
    """For a key whose readers take an empty object for none."""
    try:
        backend.delete(key)
    except StoreError:
        backend.write(key, b"")


def remove_empty_folders(backend: Backend, keys: Iterable[str]) -> None:
    """Those that these deleted objects were in. Only a store on a disk has any."""
    if not isinstance(backend, Folder):
        return
    folders = {folder for key in keys for folder in PurePosixPath(key).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            (backend.root / folder).rmdir()
