"""`trainflow manifest`"""

from pathlib import Path

from flows.cli.output import JsonFlag, emit, out, progress


def manifest(directory: Path, /, *, force: bool = False, as_json: JsonFlag = False) -> None:
    """Count the samples in a folder's tar shards, and write manifest.jsonl beside them.

    Parameters
    ----------
    directory
        The folder that the shards are in.
    force
        Replace a manifest that says something else.
    """
    from trainflow.config.paths import existing_path, naming
    from trainflow.shards.indexing import count_samples, find_shards, write_manifest
    from trainflow.shards.segments import counted

    with naming("DIRECTORY"):
        directory = existing_path(directory)
    shards = find_shards(directory)
    with progress() as bars:
        samples = list(bars.track(count_samples(shards), total=len(shards), description="Counting samples"))
    path = write_manifest(directory, {s.name: n for s, n in zip(shards, samples, strict=True)}, replace=force)
    if as_json:
        emit({"manifest": path, "shards": len(shards), "samples": sum(samples)})
    else:
        out.print(f"{path}: {counted(len(shards), 'shard')}, {counted(sum(samples), 'sample')}", soft_wrap=True)
