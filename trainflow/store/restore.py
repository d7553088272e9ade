"""Fetch an upload. It is gathered in a hidden folder, which takes its name only once every part has its checksum."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from awscrt.checksums import crc64nvme

from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.store.content import LocalFile, Part, crc_of
from trainflow.store.damage import check_upload
from trainflow.store.errors import DamagedUpload, Hiccup, StoreError, os_errors, patiently
from trainflow.store.manifest import Manifest
from trainflow.store.run_store import RunStore
from trainflow.store.verify import differing
from trainflow.store.workers import Progress, Workers


class _BadFile(Exception):
    def __init__(self, file: str, problem: str) -> None:
        super().__init__(problem)
        self.file = file


def restore(store: RunStore, manifest: Manifest, dest: Path, progress: Progress | None = None) -> bool:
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
    with _fetched(store, manifest, dest, progress) as folder, os_errors(dest):
        folder.rename(dest)
    return True


def restore_into(store: RunStore, manifest: Manifest, scanner: Scanner, progress: Progress | None = None) -> Checkpoint:
    """Put a checkpoint back where its trainer wrote it, with the pointer that the trainer resumes by."""
    with _fetched(store, manifest, scanner.directory / manifest.name, progress) as folder:
        return scanner.install(folder, manifest.name)


def _inside(dest: Path, manifest: Manifest) -> Path:
    return (dest if disk.is_dir(dest) else dest.parent) / Path(manifest.name).name


def _is_copy(folder: Path, manifest: Manifest) -> bool:
    found = {str(path.relative_to(folder)): path for path in disk.glob(folder, "**/*") if not disk.is_dir(path)}
    if found.keys() != manifest.files.keys():
        return False
    return not differing(manifest, {name: LocalFile.at(path) for name, path in found.items()})


@contextmanager
def _fetched(store: RunStore, manifest: Manifest, dest: Path, progress: Progress | None) -> Iterator[Path]:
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
        _drop_strays(folder, manifest)
        _fetch_files(store, manifest, folder, progress)
        yield folder
    finally:
        os.close(lock)


def _drop_strays(folder: Path, manifest: Manifest) -> None:
    """What an earlier restore of something else left here. No link survives, so no write can leave the folder."""
    for path in sorted(disk.glob(folder, "**/*"), reverse=True):
        if disk.is_dir(path) and not disk.is_symlink(path):
            with suppress(OSError):
                path.rmdir()
        elif disk.is_symlink(path) or str(path.relative_to(folder)) not in manifest.files:
            path.unlink()


def _fetch_files(store: RunStore, manifest: Manifest, folder: Path, progress: Progress | None) -> None:
    try:
        with store.backend.workers(manifest.size, progress) as workers:
            workers.files(lambda name: _fetch_file(store, manifest, name, folder / name, workers), manifest.files)
    except _BadFile as error:
        with suppress(TrainflowError):  # The caller goes on to another step by the first error.
            check_upload(store, manifest, suspects=[error.file])
        raise DamagedUpload(
            f"{store.backend.url_of(manifest.key(error.file))} {error}. Restore another step."
        ) from None


def _fetch_file(store: RunStore, manifest: Manifest, name: str, path: Path, workers: Workers) -> None:
    file, key = manifest.files[name], manifest.key(name)
    with os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    earlier = LocalFile(path, os.fstat(descriptor))
    wrong: set[tuple[Part, int]] = set()

    def download(part: Part, expected: int) -> None:
        crc, offset = 0, part.start
        for chunk in store.backend.chunks(key, part.start, part.size):
            crc = crc64nvme(chunk, crc)
            with os_errors(path):
                while chunk:
                    count = os.pwrite(descriptor, chunk, offset)
                    chunk, offset = chunk[count:], offset + count
        if (crc, offset) == (expected, part.start + part.size):
            return
        if (part, crc) in wrong:  # The same wrong bytes twice are not the network's doing.
            raise _BadFile(name, "has other bytes than were uploaded")
        wrong.add((part, crc))
        raise Hiccup(f"{store.backend.url_of(key)} arrived damaged.")

    def download_patiently(part: Part, crc: int) -> None:
        """Errors are judged here, since `Workers` raises the first that a part met."""
        try:
            patiently(lambda: download(part, crc))
        except StoreError:
            if not (entry := store.backend.stat(key)):
                raise _BadFile(name, "is missing though its manifest lists it, so the upload is damaged") from None
            if entry.size < file.digest.size:  # S3 refuses a range that begins after the object's end.
                raise _BadFile(name, f"has {entry.size} bytes, not {file.digest.size}") from None
            raise

    def fetch(expected: tuple[Part, int]) -> None:
        part, crc = expected
        if earlier.size < part.start + part.size or crc_of(earlier.chunks(part.start, part.size)) != crc:
            download_patiently(part, crc)
        workers.advance(part.size)

    try:
        workers.parts(fetch, file.digest.parts())
        with os_errors(path):
            os.ftruncate(descriptor, file.digest.size)
            # With its old times, a restored checkpoint has its old fingerprint, and is known to be published.
            os.utime(descriptor, ns=(file.mtime_ns, file.mtime_ns))
    finally:
        with os_errors(path):  # A network file system reports a full disk here.
            os.close(descriptor)
