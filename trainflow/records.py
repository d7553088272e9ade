"""JSON files that appear whole or not at all, on a shared file system too, and are on the disk before they count."""

import json
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.errors import TrainflowError

log = logging.getLogger(__name__)

FORMAT = 1


class TornRecord(TrainflowError):
    """A record is empty or cut short, as after a power cut on a disk that had only claimed to have it."""


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    disk.patiently(_replace, path, content, mode, make_folder=True)


def write_record(path: Path, fields: Mapping[str, Any], *, make_folder: bool = True, mode: int = 0o666) -> None:
    """Write a record, over any that is there. Without `make_folder`, a missing folder is a FileNotFoundError."""
    disk.patiently(_replace, path, _encode(fields), mode, make_folder=make_folder)


def create_record(path: Path, fields: Mapping[str, Any], *, make_folder: bool = True, mode: int = 0o666) -> bool:
    """Write a record unless it exists. Of any number of processes that try at once, exactly one gets True."""
    with _staged(path, _encode(fields), mode, make_folder) as staged:
        try:
            disk.patiently(os.link, staged, path)
        except FileExistsError:
            # A link whose reply was lost is repeated, by NFS or by us, and then reported as someone else's.
            if disk.current_stat(staged).st_nlink != 2:
                return False
    disk.sync_folder(path.parent)
    return True


def ensure_record(path: Path, fields: Mapping[str, Any], *, make_folder: bool = True, mode: int = 0o666) -> None:
    """Write a record unless a whole one is there."""
    try:
        read_record(path)
    except FileNotFoundError:
        create_record(path, fields, make_folder=make_folder, mode=mode)
    except TornRecord:
        write_record(path, fields, make_folder=make_folder, mode=mode)


def read_record(path: Path) -> dict[str, Any]:
    """Return a record's fields, less `format`. Raises FileNotFoundError where there is none, or TornRecord."""
    try:
        fields = json.loads(content := disk.afresh(Path.read_bytes, path))
    except ValueError as error:
        raise TornRecord(f"{path} is damaged: {error if content else 'it is empty'}.") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise TrainflowError(f"{path} was not written by trainflow.")
    if (found := fields.pop("format")) != FORMAT:
        raise TrainflowError(f"{path} has format {found}, and this trainflow reads {FORMAT}. Upgrade trainflow.")
    return fields


def is_on_record(path: Path) -> bool:
    """Whether a record is there and has its end, without the cost of reading a large one."""

    def has_end(path: Path) -> bool:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
            return file.read().rstrip().endswith(b"}")

    return disk.exists(path) and disk.afresh(has_end, path)


def read_if_there(path: Path) -> dict[str, Any] | None:
    """For a record that can be done without. A torn one counts as missing, with a warning."""
    try:
        return read_record(path)
    except FileNotFoundError:
        return None
    except TornRecord as error:
        warn_once(f"{error} Going on without it.")
        return None


@cache
def warn_once(text: str) -> None:
    """Records are read again and again."""
    log.warning("%s", text)


def _encode(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, indent=1).encode() + b"\n"


def _replace(path: Path, content: bytes, mode: int, *, make_folder: bool) -> None:
    with _staged(path, content, mode, make_folder) as staged:
        staged.replace(path)
    disk.sync_folder(path.parent)


@contextmanager
def _staged(path: Path, content: bytes, mode: int, make_folder: bool) -> Iterator[Path]:
    if make_folder:
        disk.make_folder(path.parent)
    staged = path.with_name(f".{secrets.token_hex(8)}.tmp")

    def write(staged: Path) -> None:
        with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Also where NFS tells of a full disk.

    try:
        disk.afresh(write, staged)
        yield staged
    finally:
        with suppress(OSError):
            staged.unlink()
