"""Fetch an upload. It is gathered in a hidden folder, which takes its name only once every part has its checksum."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.errors import InputError, TransientError
from trainflow.store.content import LocalFile
from trainflow.store.errors import os_errors
from trainflow.store.fetching import fetch_files
from trainflow.store.manifest import Manifest
from trainflow.store.run_store import RunStore
from trainflow.store.verify import differing
from trainflow.store.workers import Progress

Fetcher = Callable[[RunStore, Manifest, Path], Path]
"""Has other machines gather the files. It gets the hidden folder, and returns a full one, named `FOLDER-...`."""


def restore(
    store: RunStore, manifest: Manifest, dest: Path, progress: Progress | None = None, *, by: Fetcher | None = None
) -> bool:
    """Make `dest` a folder of the upload's files. Returns False where it is that already."""
    dest = dest.resolve()
    if disk.exists(dest) and (not disk.is_dir(dest) or any(dest.iterdir())):
        if _is_copy(dest, manifest):
            return False
        raise InputError(
            f"{dest} exists and holds something else. Name a new folder, such as {_inside(dest, manifest)}."
        )
    if dest.is_mount() or dest == Path.cwd():
        raise InputError(f"{dest} is in use, so it cannot appear whole. Name a new folder: {_inside(dest, manifest)}.")
    with _fetched(store, manifest, dest, progress, by) as folder, os_errors(dest):
        folder.rename(dest)
    return True


def restore_into(
    store: RunStore,
    manifest: Manifest,
    scanner: Scanner,
    progress: Progress | None = None,
    *,
    by: Fetcher | None = None,
) -> Checkpoint:
    """Put a checkpoint back where its trainer wrote it, with the pointer that the trainer resumes by."""
    with _fetched(store, manifest, scanner.directory / manifest.name, progress, by) as folder:
        return scanner.install(folder, manifest.name)


def _inside(dest: Path, manifest: Manifest) -> Path:
    return (dest if disk.is_dir(dest) else dest.parent) / Path(manifest.name).name


def _is_copy(folder: Path, manifest: Manifest) -> bool:
    found = {str(path.relative_to(folder)): path for path in disk.glob(folder, "**/*") if not disk.is_dir(path)}
    if found.keys() != manifest.files.keys():
        return False
    return not differing(manifest, {name: LocalFile.at(path) for name, path in found.items()})


@contextmanager
def _fetched(
    store: RunStore, manifest: Manifest, dest: Path, progress: Progress | None, by: Fetcher | None
) -> Iterator[Path]:
    """The hidden folder is named after `dest`, so that a restore that was killed is found and resumed."""
    folder = dest.with_name(f".trainflow-restoring-{hashlib.sha256(os.fsencode(dest.name)).hexdigest()[:12]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        raise InputError(f"Cannot restore into {dest.parent}: {error.strerror}. Choose another folder.") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TransientError(f"Another process is restoring {dest}. Wait for it.") from None
        except OSError:
            pass  # A file system without locks.
        if not by:
            fetch_files(store, manifest, folder, progress)
        yield by(store, manifest, folder) if by else folder
        with suppress(OSError):  # What restores have left that were made in another way, or of something else.
            for left in [*disk.glob(dest.parent, f"{folder.name}-*"), *([folder] if by else [])]:
                shutil.rmtree(left, ignore_errors=True)
    finally:
        os.close(lock)
