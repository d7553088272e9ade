"""Build the manifest of tar shards that already exist."""

import json
import logging
import multiprocessing
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trainflow.errors import InputError
from trainflow.records import write_atomically
from trainflow.shards.manifest import TAR_SUFFIXES
from trainflow.shards.tars import TarContents, read_tar

log = logging.getLogger(__name__)

MANIFEST_NAME = "manifest.jsonl"

_ANY_TAR = re.compile(r"[^.].*\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_BYTES_PER_PROCESS = 32 * 2**20  # less is read in the time that a process takes to start
_MAX_PROCESSES = 8  # this runs on login nodes


def find_shards(directory: Path) -> list[Path]:
    try:
        paths = sorted(p for p in directory.iterdir() if p.name.endswith(TAR_SUFFIXES) and not p.name.startswith("."))
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}. Give a local folder that holds tar shards.") from None
    _warn_of_other_tars(directory, paths)
    if not paths:
        raise InputError(f"{directory} holds no .tar files. Give the folder that the shards are directly in.")
    if broken := [path for path in paths if not path.is_file()]:
        raise InputError(f"{broken[0]} is not a file. Remove it, or repair the link.")
    return paths


def _warn_of_other_tars(directory: Path, shards: Sequence[Path]) -> None:
    named_like_tars = (path for depth in ("*", "*/*") for path in directory.glob(depth) if _ANY_TAR.match(path.name))
    if others := sorted(set(named_like_tars) - set(shards)):
        log.warning(
            "Left out: %s. A shard is directly in the folder, and ends in %s.", _some(others), ", ".join(TAR_SUFFIXES)
        )


def count_samples(paths: Sequence[Path]) -> Iterator[int]:
    """Yield each shard's count, in order. Raises InputError at the end if any has a sample in pieces."""
    in_pieces: dict[Path, str] = {}
    for path, contents in zip(paths, _read_all(paths), strict=True):
        for warning in contents.warnings:
            log.warning("%s: %s", path, warning)
        if contents.in_pieces:
            in_pieces[path] = contents.in_pieces
        yield contents.samples
    if in_pieces:
        key = next(iter(in_pieces.values()))
        raise InputError(
            f"{_some(list(in_pieces))}: the files of a sample, such as {key!r}, are not side by side, so WebDataset "
            "would give each part as a sample. Pack them again with `tar --sort=name`."
        )


def _read_all(paths: Sequence[Path]) -> Iterator[TarContents]:
    size = sum(path.stat().st_size for path in paths)
    processes = min(size // _BYTES_PER_PROCESS, len(paths), os.cpu_count() or 1, _MAX_PROCESSES)
    if processes < 2:
        yield from map(read_tar, paths)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(read_tar, paths)


def _some(paths: Sequence[Path], most: int = 10) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + more


def write_manifest(directory: Path, counts: Mapping[str, int], *, replace: bool = False) -> Path:
    """Write open_lm's format, from file names and their samples."""
    path = directory / MANIFEST_NAME
    rows = ({"shard": _shard_name(name), "num_sequences": samples} for name, samples in counts.items())
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    try:
        if not replace and path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists, and differs from what the shards hold. Add --force to replace it.")
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _shard_name(file_name: str) -> str:
    """open_lm always appends `.tar`, so leave that off wherever a reader will put it back."""
    stem = file_name.removesuffix(".tar")
    return file_name if stem.endswith(TAR_SUFFIXES) else stem
