"""Megatron-Core's `dist_checkpointing.save`, on each of two tensor-parallel ranks, in the folder of the case.

The model and the save are Megatron-Core's. What is put beside the model, the folder's name and the tracker file follow
Megatron-LM's training script, which is no part of the package.
"""

import argparse
import random
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file

# The library asks for the GPU even where it has no use for one.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None

from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core.dist_checkpointing import optimizer as sharding  # noqa: E402
from megatron.core.dist_checkpointing.mapping import ShardedObject  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402


def whole(name, parameter):
    """Joined from the ranks' parameters, with no help from the checkpoint's code."""
    if not getattr(parameter, "tensor_model_parallel", False):
        return parameter.detach()
    parts = [torch.empty_like(parameter) for _ in range(2)]
    torch.distributed.all_gather(parts, parameter.detach())
    if "linear_fc1" in name:  # Each rank has its half of the gate, then its half of the up projection.
        parts = [part.chunk(2)[half] for half in range(2) for part in parts]
    return torch.cat(parts, parameter.partition_dim)


def main():
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=8,
        ffn_hidden_size=12,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        gated_linear_unit=True,
        use_cpu_initialization=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=16, max_sequence_length=8)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in 10, 20:
        # The forward pass needs CUDA's random state, so the gradients come from a function of the weights.
        sum((parameter + 1).square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
        weights, moments = model.sharded_state_dict(), optimizer.state_dict()
        moments["state"] = {index: dict(state) for index, state in moments["state"].items()}
        by_index = sharding.get_param_id_to_sharded_param_map(weights, model.parameters())
        sharding.optim_state_to_sharding_state(moments, by_index, exclude_keys=("step",))
        states = [{"random": random.getstate(), "numpy": numpy.random.get_state(), "torch": torch.get_rng_state()}]
        state = {
            "args": argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=1),
            "checkpoint_version": 3.0,
            "iteration": step,
            "model": weights,
            "optimizer": moments,
            "rng_state": ShardedObject("rng_state", states, (1, 2), (0, torch.distributed.get_rank())),
        }
        folder = Path(f"checkpoints/iter_{step:07d}")
        folder.mkdir(parents=True, exist_ok=True)
        torch.distributed.barrier()
        dist_checkpointing.save(state, str(folder))
        torch.distributed.barrier()
        (folder.parent / "latest_checkpointed_iteration.txt").write_text(str(step))

    live = {name: whole(name, parameter) for name, parameter in model.named_parameters()}
    if torch.distributed.get_rank() == 0:
        save_file(live, "live.safetensors")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":  # The library spawns a process that imports this file.
    main()
