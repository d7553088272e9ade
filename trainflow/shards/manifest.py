"""Read the list of a source's shards: open_lm's JSON lines, or WebDataset's wids index."""

import gzip
import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from itertools import islice
from typing import Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray
from pydantic_core import from_json

from trainflow.errors import InputError, TransientError

Integers = NDArray[np.int64]

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_ONE_A_LINE = 'Write one line for each shard, such as {"shard": "00000000", "num_sequences": 8192}.'
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_SAMPLES = 2**40  # keeps every sum far inside 64 bits
_LARGEST = 256 * 2**20
_MOST_VALUES = 10_000_000  # of one JSON text, each of which takes a hundred bytes or more once it is parsed
_LONGEST_NAME = 10_000
_DEEPEST = 200  # the limit of pydantic's parser
_LINE = re.compile(r"\S[^\r\n]*")
_SHARD_LIST = re.compile(r'"shardlist"\s*:\s*(?:\[\s*)?')
# What a shell or WebDataset would expand, and a name that was typed with a space at its end.
_NOT_ONE_FILE = re.compile(r"\{(?=[^{}]*(?:\.\.|,))[^{}]*\}|\*|\.tar::|^[~\s]|\$[{A-Za-z_]|\s(?:\.tar)?$")
_MARK = re.compile(r"[{*:~$\s]")  # Each of those has one.
# WebDataset runs a name that starts with `pipe:` in a shell.
_NOT_A_NAME = re.compile(r"(?:^|/)pipe:|[\x00-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class ShardManifest:
    """A source's shards, in the file's order. A shard's place in that order is its row."""

    location: str
    root: str
    """What goes before a relative name: empty, or a folder with its final slash."""
    names: list[str]
    sizes: Integers
    """Samples in each shard."""
    doubt: str = ""
    """Tells of the first name that is not one file's as it stands, such as a brace range."""

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def samples(self) -> int:
        return int(self.sizes.sum())

    def url(self, row: int) -> str:
        return _join(self.root, self.names[row])

    def urls(self, rows: Integers) -> list[str]:
        return [_join(self.root, self.names[row]) for row in rows.tolist()]


class _BadRow(Exception):
    pass


def read_manifest(location: str) -> ShardManifest:
    """Read a manifest from a path or an fsspec URL. It may be gzipped."""
    with explaining_failures(location):
        content = _fetch(location)
    if content is None:
        raise InputError(
            f"{_shown(location)} holds over {_LARGEST // 2**20} MiB, which is too much for a manifest. "
            "If it is one, split it into several sources."
        )
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{_shown(location)}:{line}: this is not UTF-8 text. Is the file a manifest?") from None
    parse = _parse_wids if _SHARD_LIST.search(text) else _parse_lines
    manifest = parse(_shown(location), text)
    if not manifest.names:
        raise InputError(f"{manifest.location} lists no shards. Build it with `trainflow manifest DIR`.")
    return manifest


def _fetch(location: str) -> bytes | None:
    """The unpacked content, or None where there is too much of it."""
    # A cached file system would keep the credentials and the endpoint that it was first made with.
    file_system, path = fsspec.url_to_fs(location, skip_instance_cache=True)
    with suppress(FileNotFoundError):  # Over HTTP it stands for any failure, and the request below tells which.
        if (file_system.size(path) or 0) > _LARGEST:
            return None
    # A device has no size. A server may refuse a range.
    content: bytes = file_system.cat_file(path, end=_LARGEST + 1 if isinstance(file_system, LocalFileSystem) else None)
    if content.startswith(_GZIP_MAGIC):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_LARGEST + 1)
    return content if len(content) <= _LARGEST else None


@contextmanager
def explaining_failures(location: str) -> Iterator[None]:
    """Turn what a file system raises into our errors. Each fsspec backend has exceptions of its own."""
    shown = _shown(location)
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{shown} does not exist. Fix the path, or build it with `trainflow manifest DIR`.") from None
    except IsADirectoryError:
        raise InputError(f"{shown} is a folder. Name the manifest in it, such as manifest.jsonl.") from None
    except Exception as error:
        remote = "://" in location and not location.startswith("file://")
        kind = TransientError if remote and _can_pass(error) else InputError
        cause = re.sub(r"\?\S+", "", str(error)) or type(error).__name__
        raise kind(f"Cannot read {shown}: {cause}") from None


def _can_pass(error: Exception) -> bool:
    if isinstance(status := getattr(error, "status", None), int):
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
    return (
        not isinstance(error, PermissionError | ImportError | ValueError) and "Credential" not in type(error).__name__
    )


def _parse_lines(location: str, text: str) -> ShardManifest:
    def line_of(row: int) -> int:
        return _line_at(text, next(islice(_LINE.finditer(text), row, None)).start())

    return _collect(location, _folder(location), (_line_row(line[0]) for line in _LINE.finditer(text)), line_of)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + text.count("\r", 0, position) - text.count("\r\n", 0, position) + 1


def _from_json(text: str) -> Any:
    """Several times faster than json.loads on short lines. Raises ValueError."""
    if len(text) > _MOST_VALUES and sum(map(text.count, ",[{")) > _MOST_VALUES:
        raise _BadRow(f"this JSON text has over {_MOST_VALUES:,} values. Split it into several sources.")
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _BadRow(f"this JSON text is nested over {_DEEPEST} deep. Keep only the shards in it.") from None
        raise


def _line_row(line: str) -> tuple[str, int]:
    try:
        row = _from_json(line)
    except ValueError as error:
        cause = re.sub(r"line \d+ ", "", str(error))
        raise _BadRow(f"this line is not a JSON object: {cause}. {_ONE_A_LINE}") from None
    if not isinstance(row, dict):
        raise _BadRow(f"this line is not a JSON object. {_ONE_A_LINE}")
    name = _name(row, "shard")
    size = _size(row, "num_chunks" if "num_sequences" not in row and "num_chunks" in row else "num_sequences")
    return (name if name.endswith(TAR_SUFFIXES) else name + ".tar"), size


def _parse_wids(location: str, text: str) -> ShardManifest:
    try:
        index = _from_json(text)
    except _BadRow as error:
        raise InputError(f"{location}: {error}") from None
    except ValueError as error:
        cause, _, place = str(error).partition(" at line ")
        raise InputError(f"{location}:{place.partition(' ')[0]}: this wids index is not valid JSON: {cause}.") from None
    start, *others = islice(_SHARD_LIST.finditer(text), 2)
    if others or not isinstance(index, dict) or not isinstance(index.get("shardlist"), list) or index.get("datasets"):
        raise InputError(f"{location}: a wids index needs one `shardlist` at its top. Give each data set as a source.")
    root = _folder(location)
    if index.get("base"):
        try:
            root = _join(root, _name(index, "base")).removesuffix("/") + "/"
        except _BadRow as error:
            raise InputError(f"{location}: {error}") from None

    def line_of(row: int) -> int:
        # The JSON parser keeps no positions, so walk the list again. This runs only to word an error.
        position, decoder, entry = start.end(), json.JSONDecoder(), re.compile(r"[^\s,]")
        with suppress(ValueError, StopIteration):  # The list's key may be spelt with escapes, and this be another.
            for _ in range(row):
                position = next(entry.finditer(text, decoder.raw_decode(text, position)[1])).start()
        return _line_at(text, position)

    return _collect(location, root, map(_wids_row, index["shardlist"]), line_of)


def _wids_row(row: Any) -> tuple[str, int]:
    if not isinstance(row, dict):
        raise _BadRow('this entry is not an object. Write one such as {"url": "00000000.tar", "nsamples": 8192}.')
    return _name(row, "url"), _size(row, "nsamples")


def _collect(location: str, root: str, rows: Iterable[tuple[str, int]], line_of: Callable[[int], int]) -> ShardManifest:
    sizes: dict[str, int] = {}
    try:
        for name, size in rows:
            if "/" in name:
                name = _one_spelling(root, name)
            if name in sizes:
                raise _BadRow(f"shard {name} is already on line {line_of(list(sizes).index(name))}. Remove one.")
            sizes[name] = size
    except _BadRow as error:
        raise InputError(f"{location}:{line_of(len(sizes))}: {error}") from None
    names = list(sizes)
    doubt = _doubt(location, root, names, line_of)
    return ShardManifest(location, root, names, np.fromiter(sizes.values(), np.int64, len(sizes)), doubt)


def _doubt(location: str, root: str, names: list[str], line_of: Callable[[int], int]) -> str:
    suspects = names if _MARK.search("".join(names)) else []  # Several times faster than a search of each name.
    for name in filter(_NOT_ONE_FILE.search, suspects):
        if not _is_there(root, name):
            return (
                f"{location}:{line_of(names.index(name))}: {json.dumps(name[:200])} is not the name of one shard, and "
                "nothing in a name is expanded. Give each shard a row with its own name and count, as `trainflow "
                "manifest DIR` does."
            )
    base = root.removeprefix(_folder(location))
    if _NOT_ONE_FILE.search(base) and not _is_there("", root):
        return f"{location}: `base` is {json.dumps(base[:200])}, and nothing in it is expanded. Write one folder out."
    return ""


def _is_there(root: str, name: str) -> bool:
    return os.path.lexists(_join(root, name).removeprefix("file://"))


def _name(row: dict[str, Any], key: str) -> str:
    name = row.get(key)
    if not isinstance(name, str) or not name or name.isspace():
        raise _BadRow(f"{_found(row, key)} Give the shard's name there, as text in quotes.")
    if len(name) > _LONGEST_NAME:
        raise _BadRow(f"`{key}` has over {_LONGEST_NAME:,} characters. Give one file's name there.")
    if _NOT_A_NAME.search(name):
        raise _BadRow(f"{_found(row, key)} Give a file's name, with no command or control character.")
    return name


def _size(row: dict[str, Any], key: str) -> int:
    size = row.get(key)
    # Data frames write whole numbers as 8192.0.
    if not isinstance(size, (int, float)) or isinstance(size, bool) or not 0 <= size <= _MAX_SAMPLES or size % 1:
        raise _BadRow(f"{_found(row, key)} Give the number of samples there, as a whole number of 0 or more.")
    return int(size)


def _found(row: dict[str, Any], key: str) -> str:
    return f"`{key}` is {json.dumps(row[key])[:80]}." if key in row else f"`{key}` is missing."


def _shown(location: str) -> str:
    """Without the query of a web address, which may hold a signature."""
    return location.partition("?")[0] if location.startswith(("http://", "https://")) else location


def _folder(location: str) -> str:
    return "".join(location.removeprefix("file://").rpartition("/")[:2])


def _one_spelling(root: str, name: str) -> str:
    """`./a.tar` and `ROOT/a.tar` are both `a.tar`, so that a duplicate shows."""
    name = name if "://" in name else posixpath.normpath(name)
    return name.removeprefix(root) if _is_absolute(name) else name


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or "://" in name


def _join(root: str, name: str) -> str:
    return name if _is_absolute(name) else root + name
