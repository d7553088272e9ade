"""Real checkpoints for `benchmarks.convert`: one of two ranks, run as `convert_inputs.py zero|dcp SIZE FOLDER`."""

import sys

import torch
from torch import nn

# Vocabulary, width and layers: 31M and 310M parameters.
SIZES = {"small": (16000, 512, 7), "full": (32000, 1024, 22)}
TOKENS = torch.arange(4).view(1, 4)


def model_of(size):
    """A transformer's tensors. What it computes does not matter here."""
    vocabulary, width, layers = SIZES[size]
    blocks = [
        nn.Sequential(
            nn.LayerNorm(width),
            *(nn.Linear(width, width) for _ in range(4)),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )
        for _ in range(layers)
    ]
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks)


def zero(model, folder):
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile an extension that gloo does without.
    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7, "stage3_prefetch_bucket_size": 0},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(TOKENS).float().square().mean())
    engine.step()
    engine.save_checkpoint(folder)


def dcp(model, folder):
    from torch.distributed.checkpoint import save
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    optimizer = torch.optim.AdamW(fully_shard(model, mesh=init_device_mesh("cpu", (2,))).parameters())
    model(TOKENS).square().mean().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    save({"model": weights, "optimizer": moments}, checkpoint_id=folder)


if __name__ == "__main__":
    kind, size, folder = sys.argv[1:]
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo")
    {"zero": zero, "dcp": dcp}[kind](model_of(size), folder)
    torch.distributed.destroy_process_group()
