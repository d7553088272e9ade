"""Drop-in replacements for the planning functions of `open_lm.file_utils`.

They take open_lm's arguments, give its results and raise its exception types, but parse a manifest again only when it
has changed.
"""

import logging
import re
import shlex
from collections.abc import Sequence
from functools import lru_cache

import fsspec

from trainflow.shards.lock_step import Reader, needs_per_source, pass_order
from trainflow.shards.manifest import ShardManifest, explaining_failures, read_manifest
from trainflow.shards.segments import Draw

__all__ = ["get_shards_for_chunk", "get_string_for_epoch"]

log = logging.getLogger(__name__)

_reader = lru_cache(maxsize=1)(Reader)


def get_string_for_epoch(
    num_samples: int,
    starting_points: Sequence[int],
    paths: Sequence[str],
    weights: Sequence[float] | None,
    num_workers_per_gpu: int,
    world_size: int,
    multi_epoch: bool = False,
    shard_shuffle_seed: int | None = None,
) -> tuple[list[str], list[int], list[int]]:
    """Return each source's shard string, samples and next shard, for the checkpoint that starts at `starting_points`.

    Raises IndexError when the shards run out, ValueError when `multi_epoch` finds no pass that is large enough, and
    AssertionError for a wrong number of weights or for starting points in different passes.
    """
    if weights is not None and len(weights) != len(paths):
        raise AssertionError("One weight is needed per source.")
    if not paths or len(starting_points) != len(paths) or min(starting_points) < 0:
        raise ValueError(f"Each source needs one starting point of 0 or more, not {list(starting_points)}.")
    if min(num_workers_per_gpu, world_size) < 1:
        raise ValueError("num_workers_per_gpu and world_size must be at least 1.")
    reader = _reader(tuple(map(_manifest, paths)), num_workers_per_gpu * world_size, shard_shuffle_seed, multi_epoch)
    draws = reader.take(needs_per_source(num_samples, weights, len(paths)), starting_points)
    return [_shard_string(draw) for draw in draws], [draw.samples for draw in draws], [draw.next for draw in draws]


def get_shards_for_chunk(
    num_samples: int, chunk: int, path: str, shard_shuffle_seed: int | None
) -> tuple[list[str], int]:
    """Cut a source into chunks of at least `num_samples`, and return one chunk's shard names and samples.

    The last chunk holds what is left, and `chunk` wraps round.
    """
    manifest = _manifest(path)
    rows, totals = pass_order(manifest, shard_shuffle_seed)
    starts = [0]
    while (start := starts[-1]) < len(rows):
        end = int(totals.searchsorted(totals[start] + num_samples))
        starts.append(min(max(end, start + 1), len(rows)))
    index = chunk % (len(starts) - 1)
    start, end = starts[index : index + 2]
    return [manifest.names[row].removesuffix(".tar") for row in rows[start:end]], int(totals[end] - totals[start])


def _manifest(path: str) -> ShardManifest:
    location = str(path)
    with explaining_failures(location):
        file_system, inner = fsspec.url_to_fs(location)
        file_system.invalidate_cache(inner)
        version = file_system.ukey(inner)
    return _read_version(location, version)


@lru_cache(maxsize=32)
def _read_version(location: str, version: str) -> ShardManifest:
    manifest = read_manifest(location)
    if manifest.doubt:  # open_lm refuses no name.
        log.warning("%s", manifest.doubt)
    return manifest


def _shard_string(draw: Draw) -> str:
    """`ROOT/{a,b}.tar`. WebDataset splits it at `::`, expands the braces, and hands a `pipe:` to a shell."""
    root, urls = draw.manifest.root, draw.manifest.urls(draw.rows)
    # Between braces, a backslash cannot be escaped.
    fits = re.compile(re.escape(root) + r"(?!.*://)[^\\]*\.tar")
    if not all(map(fits.fullmatch, urls)):
        return "::".join(_piped(_literal(url, on_s3 := url.startswith("s3://")), on_s3) for url in urls)
    on_s3 = root.startswith("s3://")
    stems = ",".join(_literal(url[len(root) : -len(".tar")], on_s3) for url in urls)
    return _piped(_literal(root, on_s3) + (f"{{{stems}}}" if len(urls) > 1 else stems) + ".tar", on_s3)


def _literal(text: str, for_shell: bool) -> str:
    return re.sub(r"[\\{},]|(?<=:):", r"\\\g<0>", shlex.quote(text) if for_shell else text)


def _piped(pattern: str, on_s3: bool) -> str:
    return f"pipe:aws s3 cp {pattern} -" if on_s3 else pattern
