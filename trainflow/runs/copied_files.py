"""What is in a frozen copy of the code: the files that were copied, and those among them that hold a secret."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.records import read_if_there
from trainflow.secret_rules import Secret, is_weak
from trainflow.secret_values import hidden_in_file

LARGEST_TEXT = 2**24
"""A larger file is not read into memory."""

_NOT_CODE = re.compile(r"\.(ya?ml|toml|ini|cfg|conf|sh|bash|sbatch|slurm|txt|md|diff)$|^[^.]*$")


def copied_names(copy: Path) -> list[str]:
    """Those that are still there, and not what the trainer has written beside them."""
    record = read_if_there(copy.with_suffix(".json")) or {}
    if "files" in record:
        return [name for name in record["files"] if _is_inside(name) and os.path.lexists(copy / name)]
    return sorted(_older_than_the_record(copy, record))


def is_code(name: str) -> bool:
    """Whether a word without quotes is a name there, and not a value."""
    return not _NOT_CODE.search(Path(name).name)


def text_of(path: Path) -> str | None:
    """None for a file that is binary or large. `os.fsencode` gives the bytes back."""
    if path.stat().st_size > LARGEST_TEXT or b"\0" in (content := disk.afresh(Path.read_bytes, path)):
        return None
    return os.fsdecode(content)


def holds_one_of(path: Path, secrets: Collection[Secret]) -> bool:
    if not secrets:
        return False
    if (text := text_of(path)) is not None:
        return hidden_in_file(text, secrets, is_code=is_code(path.name)) != text
    values = [os.fsencode(value) for _, value in secrets if not is_weak(value)]
    margin, window = max(map(len, values), default=0), b""
    with path.open("rb") as file:
        while values and (chunk := file.read(2**20)):
            window = window[-margin:] + chunk
            if any(value in window for value in values):
                return True
    return False


def _is_inside(name: str) -> bool:
    """A record may have come from a store."""
    return not name.startswith("/") and ".." not in name.split("/")


def _older_than_the_record(copy: Path, record: Mapping[str, Any]) -> Iterator[str]:
    """A copied file keeps its source's time, and the record is written after it. Without one, no job has been there."""
    path = copy.with_suffix(".json")
    written = disk.current_stat(path).st_mtime_ns if disk.exists(path) else float("inf")
    for name in _names(copy, ""):
        file = (copy / name).lstat()
        if stat.S_ISLNK(file.st_mode):
            is_older = file.st_mtime_ns <= written  # It was made just then.
        else:
            is_older = stat.S_ISREG(file.st_mode) and (file.st_mtime_ns < written or _is_as_source(record, name, file))
        if is_older:
            yield name


def _is_as_source(record: Mapping[str, Any], name: str, file: os.stat_result) -> bool:
    """The source's clock may be ahead of this disk's."""
    with suppress(OSError, KeyError):
        source = Path(record["root"], name).lstat()
        return (source.st_size, source.st_mtime_ns) == (file.st_size, file.st_mtime_ns)
    return False


def _names(folder: Path, prefix: str) -> Iterator[str]:
    for entry in disk.entries(folder):
        if not entry.is_dir(follow_symlinks=False):
            yield prefix + entry.name
        elif entry.name != "__pycache__":
            yield from _names(Path(entry), f"{prefix}{entry.name}/")
