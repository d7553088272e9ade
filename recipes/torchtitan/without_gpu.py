"""Starts `torchtitan.train` where there is no GPU. With GPUs, run `python -m torchtitan.train` in its place."""

import os
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_mask

# It needs Triton, which comes only with a GPU's torch, and serves only mixtures of experts.
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()
if not hasattr(torch.distributed, "set_timeout"):  # It came after torch 2.13.
    torch.distributed.set_timeout = lambda *_: None

from torchtitan.tools import utils  # noqa: E402

utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = MagicMock()
utils.device_module.current_device.return_value = 0
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties.return_value = SimpleNamespace(total_memory=2**30)
utils.device_module.memory_stats.return_value = {}

from torchtitan.models.common.attention import FlexAttention  # noqa: E402


def dense_attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    """FlexAttention has no backward pass on a CPU."""
    mask = create_mask(block_mask.mask_mod, len(query), 1, query.size(2), key.size(2), "cpu")
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=scale, enable_gqa=enable_gqa), None


def divide_after_summing(module, factor):
    """Gloo cannot scale the gradients as it adds them."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FlexAttention.compiled_flex_attn = staticmethod(dense_attention)
set_factor, FSDPModule.set_gradient_divide_factor = FSDPModule.set_gradient_divide_factor, divide_after_summing

if __name__ == "__main__":
    runpy.run_module("torchtitan.train", run_name="__main__")
