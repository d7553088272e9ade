"""JSON files that appear whole or not at all, on a shared file system too."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainflow.errors import TrainflowError

FORMAT = 1


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    with _staged(path, content, mode) as staged:
        staged.replace(path)


def write_record(path: Path, fields: Mapping[str, Any], *, make_folder: bool = True) -> None:
    """Write a record, over any that is there. Without `make_folder`, a missing folder is a FileNotFoundError."""
    with _staged(path, _encode(fields), make_folder=make_folder) as staged:
        staged.replace(path)


def create_record(path: Path, fields: Mapping[str, Any], *, make_folder: bool = True) -> bool:
    """Write a record unless it exists. Of any number of processes that try at once, exactly one gets True."""
    with _staged(path, _encode(fields), make_folder=make_folder) as staged:
        try:
            os.link(staged, path)
        except FileExistsError:
            # NFS may repeat a link whose reply was lost, and then reports our own link as someone else's.
            return staged.stat().st_nlink == 2
        return True


def read_record(path: Path) -> dict[str, Any]:
    """Return a record's fields, less `format`. Raises FileNotFoundError where there is none."""
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise TrainflowError(f"{path} is damaged: {error}") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise TrainflowError(f"{path} was not written by trainflow.")
    if (found := fields.pop("format")) != FORMAT:
        raise TrainflowError(f"{path} has format {found}, and this trainflow reads {FORMAT}. Upgrade trainflow.")
    return fields


def _encode(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, indent=1).encode() + b"\n"


@contextmanager
def _staged(path: Path, content: bytes, mode: int = 0o666, *, make_folder: bool = True) -> Iterator[Path]:
    if make_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)
