"""Read the shards that the plan names. The samples of a step follow from the plan and the step alone."""

import tarfile
from collections.abc import Iterator

import numpy as np
import torch


def read_shard(path: str) -> np.ndarray:
    """One row of bytes for each sample."""
    with tarfile.open(path) as tar:
        return np.stack([np.frombuffer(tar.extractfile(member).read(), np.uint8) for member in tar])


def batches(plan: dict, rank: int, world_size: int, after_step: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each remaining step with this rank's batch for it."""
    batch_size, length = plan["global_batch_size"] // world_size, plan["seq_len"] + 1
    start = 0
    for segment in plan["segments"]:
        end = segment["step"]
        if end > after_step:
            paths = [path for source in segment["sources"] for path in source["shards"][rank::world_size]]
            samples = np.concatenate([read_shard(path) for path in paths])
            if samples.shape[1] < length or len(samples) < (end - start) * batch_size:
                raise SystemExit(f"The plan asks for more than these shards hold: {samples.shape} (samples, bytes).")
            order = np.random.default_rng([plan["seed"] or 0, start, rank]).permutation(len(samples))
            for step in range(max(start, after_step), end):
                rows = order[(step - start) * batch_size :][:batch_size]
                yield step + 1, torch.from_numpy(samples[rows, :length]).long()
        start = end
