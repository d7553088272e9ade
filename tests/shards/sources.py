"""Manifests and settings for the planning tests."""

import json

from trainflow.config.data import Data
from trainflow.shards import make_plan


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_sizes(folder, sizes):
    rows = ({"shard": f"{row:08}", "num_sequences": size} for row, size in enumerate(sizes))
    return write_rows(folder / "manifest.jsonl", rows)


def settings(folder, *sizes, weights=None, **overrides):
    """One source for each list of shard sizes."""
    sources = [
        {"manifest": write_sizes(folder / f"source{index}", shards), "weight": weight}
        for index, (shards, weight) in enumerate(zip(sizes, weights or [1] * len(sizes), strict=True))
    ]
    defaults = {"samples_per_checkpoint": 400, "checkpoints": 3, "global_batch_size": 10, "seq_len": 8}
    return Data(sources=sources, **(defaults | overrides))


def plan(folder, *sizes, world_size=1, **overrides):
    return make_plan(settings(folder, *sizes, **overrides), world_size).to_json()


def column(document, key):
    """One list for each segment, of one value for each source."""
    return [[source[key] for source in segment["sources"]] for segment in document["segments"]]


def steps(document):
    return [segment["step"] for segment in document["segments"]]


def warning(document, words):
    """The only warning that holds these words."""
    (found,) = (text for text in document["warnings"] if words in text)
    return found
