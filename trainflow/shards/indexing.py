"""Build the manifest of tar shards that already exist."""

import json
import multiprocessing
import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

from trainflow.errors import InputError
from trainflow.records import write_atomically
from trainflow.shards.manifest import TAR_SUFFIXES

MANIFEST_NAME = "manifest.jsonl"

# A member's key is its name up to the first dot of the last part. Members with no extension, hidden ones and
# WebDataset's `__meta__` entries belong to no sample.
_KEY = re.compile(r"(?!__[^/]*__/)((?:.*/)?[^./]+)\.[^/]*")
_BYTES_PER_PROCESS = 32 * 2**20  # less is read in the time that a process takes to start
_MAX_PROCESSES = 8  # this runs on login nodes


def find_shards(directory: Path) -> list[Path]:
    try:
        paths = sorted(p for p in directory.iterdir() if p.name.endswith(TAR_SUFFIXES) and not p.name.startswith("."))
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}. Give a local folder that holds tar shards.") from None
    if not paths:
        raise InputError(f"{directory} holds no .tar files. Give the folder that the shards are directly in.")
    if broken := [path for path in paths if not path.is_file()]:
        raise InputError(f"{broken[0]} is not a file. Remove it, or repair the link.")
    return paths


def count_samples(paths: Sequence[Path]) -> Iterator[int]:
    """Yield each shard's count, in order."""
    size = sum(path.stat().st_size for path in paths)
    processes = min(size // _BYTES_PER_PROCESS, len(paths), os.cpu_count() or 1, _MAX_PROCESSES)
    if processes < 2:
        yield from map(_count, paths)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(_count, paths)


def _count(path: Path) -> int:
    try:
        with tarfile.open(path) as tar:
            matches = (_KEY.fullmatch(member.name) for member in tar if member.isfile())
            samples = sum(1 for _ in groupby(match[1] for match in matches if match))
            # tarfile takes a damaged header, or a file cut between two members, for the end of the archive.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).partition(":\n")[0]
        raise InputError(f"{path} is not a whole tar file: {cause}. Replace it, or move it away.") from None
    return samples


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
