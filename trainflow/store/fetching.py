"""The bytes of one restore, gathered in a folder by a team of nodes, or of one."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from awscrt.checksums import crc64nvme

from trainflow import disk
from trainflow.errors import TrainflowError, TransientError
from trainflow.store.content import LocalFile, Part, crc_of
from trainflow.store.damage import check_upload
from trainflow.store.errors import BadFile, DamagedUpload, Hiccup, NotFound, StoreError, os_errors, patiently
from trainflow.store.manifest import Manifest
from trainflow.store.run_store import RunStore
from trainflow.store.shares import FilePiece
from trainflow.store.team import Team, TeamNode
from trainflow.store.workers import Progress

_LARGEST_PAGE = 2**16


class Fetching(TypedDict):
    """One file of a restore."""

    key: str
    path: str
    size: int
    part_size: int
    crcs: list[int]
    had: int | None
    """The size that an earlier restore left it with, where the first node has made it for several to write."""
    mtime_ns: int


def fetch_files(
    store: RunStore, manifest: Manifest, folder: Path, progress: Progress | None = None, team: Team | None = None
) -> None:
    """Leave just the upload's files in the folder, each checked. What is there and right is not fetched again."""
    team = team or Team()
    _drop_strays(folder, manifest)
    for parent in {(folder / name).parent for name in manifest.files}:
        with os_errors(parent):
            disk.make_folder(parent)

    def prepare(name: str) -> Fetching:
        file, path, had = manifest.files[name], folder / name, None
        if team.nodes > 1 and len(file.digest.part_crcs) > 1:
            with _opened(path, os.O_CREAT) as descriptor, os_errors(path):
                had = os.fstat(descriptor).st_size
                # A node that made it longer might fill the gap with zeros, over another's bytes.
                os.ftruncate(descriptor, file.digest.size)
        return Fetching(
            key=manifest.key(name),
            path=str(path),
            size=file.digest.size,
            part_size=file.digest.part_size,
            crcs=list(file.digest.part_crcs),
            had=had,
            mtime_ns=file.mtime_ns,
        )

    try:
        with store.backend.workers(manifest.size, progress) as workers:
            files = {name: prepare(name) for name in manifest.files}
            pieces = [_piece(name, file) for name, file in files.items()]
            fetched = team.share(fetch, store, workers, pieces, files)
    except BadFile as error:
        with suppress(TrainflowError):  # The caller goes on to another step by the first error.
            check_upload(store, manifest, suspects=[error.file])
        url = store.backend.url_of(manifest.key(error.file))
        raise DamagedUpload(f"{url} {error.problem}. Restore another step.") from None
    for name in {piece.file for piece, _ in fetched if piece.size < files[piece.file]["size"]}:
        with _opened(folder / name) as descriptor:
            _finish(descriptor, files[name])


def contents_tag(manifest: Manifest) -> str:
    """The same for two manifests that give the same folder."""
    rows = sorted((name, file.digest.size, file.digest.crc, file.mtime_ns) for name, file in manifest.files.items())
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def is_fetched(manifest: Manifest, folder: Path) -> bool:
    """Without reading a byte: a file gets its old time only once it is whole. Lustre rounds that down."""
    for name, file in manifest.files.items():
        try:
            found = disk.current_stat(folder / name)
        except FileNotFoundError:
            return False
        if found.st_size != file.digest.size or not 0 <= file.mtime_ns - found.st_mtime_ns < 10**9:
            return False
    return True


def fetch(node: TeamNode, piece: FilePiece, file: Fetching) -> None:
    backend, key, path = node.store.backend, file["key"], Path(file["path"])
    wrong: set[tuple[Part, int]] = set()

    def download(part: Part, expected: int) -> None:
        crc, offset = 0, part.start
        for chunk in backend.chunks(key, part.start, part.size):
            crc = crc64nvme(chunk, crc)
            with os_errors(path):
                while chunk:
                    count = os.pwrite(descriptor, chunk, offset)
                    chunk, offset = chunk[count:], offset + count
        if (crc, offset) == (expected, part.start + part.size):
            return
        if (part, crc) in wrong:  # The same wrong bytes twice are not the network's doing.
            raise BadFile(piece.file, "has other bytes than were uploaded")
        wrong.add((part, crc))
        raise Hiccup(f"{backend.url_of(key)} arrived damaged.")

    def download_patiently(part: Part, crc: int) -> None:
        """Errors are judged here, since `Workers` raises the first that a part met."""
        try:
            patiently(lambda: download(part, crc))
        except StoreError:
            if not (entry := backend.stat(key)):
                raise BadFile(piece.file, "is missing though its manifest lists it, so the upload is damaged") from None
            if entry.size < file["size"]:  # S3 refuses a range that begins after the object's end.
                raise BadFile(piece.file, f"has {entry.size} bytes, not {file['size']}") from None
            raise

    def fetch_part(part: Part) -> None:
        crc = file["crcs"][part.number - 1]
        if had < part.start + part.size or crc_of(earlier.chunks(part.start, part.size)) != crc:
            download_patiently(part, crc)
        node.workers.advance(part.size)

    with _opened(path, os.O_CREAT if file["had"] is None else 0) as descriptor:
        earlier = LocalFile(path, os.fstat(descriptor))
        had = earlier.size if file["had"] is None else file["had"]
        node.workers.parts(fetch_part, piece._replace(part_size=file["part_size"]).parts())
        if piece.size == file["size"]:
            _finish(descriptor, file)
        else:
            with os_errors(path):  # The first node must not date the file while bytes of it are still here.
                os.fsync(descriptor)


def _piece(name: str, file: Fetching) -> FilePiece:
    """NFS writes whole pages, so two nodes must never have bytes of the same one."""
    if file["part_size"] % _LARGEST_PAGE:
        return FilePiece.whole(name, file["size"])
    return FilePiece(name, 0, file["size"], file["part_size"])


def _finish(descriptor: int, file: Fetching) -> None:
    with os_errors(file["path"]):
        os.ftruncate(descriptor, file["size"])
        # With its old times, a restored checkpoint has its old fingerprint, and is known to be published.
        os.utime(descriptor, ns=(file["mtime_ns"], file["mtime_ns"]))


@contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    try:
        with os_errors(path):
            descriptor = disk.afresh(lambda path: os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o666), path)
    except NotFound:
        raise TransientError(f"{path} was deleted while it was restored, or this node does not see it.") from None
    try:
        yield descriptor
    finally:
        with os_errors(path):  # A network file system reports a full disk here.
            os.close(descriptor)


def _drop_strays(folder: Path, manifest: Manifest) -> None:
    """What an earlier restore of something else left here. No link survives, so no write can leave the folder."""
    for path in sorted(disk.glob(folder, "**/*"), reverse=True):
        if disk.is_dir(path) and not disk.is_symlink(path):
            with suppress(OSError):
                path.rmdir()
        elif disk.is_symlink(path) or str(path.relative_to(folder)) not in manifest.files:
            path.unlink()
