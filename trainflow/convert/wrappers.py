"""What wraps a model while it trains, and shows in the names of its weights."""

import re
from collections.abc import Mapping
from pathlib import Path

from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Tensor

# `torch.compile`, activation checkpointing, FSDP and Lightning. No model has a part of such a name.
_ANYWHERE = re.compile(
    r"(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|fpw_module|orig_module|forward_module)\."
)
# Each wrapper's attribute for the model, and the counters beside it: DDP, torch's AveragedModel, and ema-pytorch.
_AROUND = (("module.", ()), ("module.", ("n_averaged",)), ("ema_model.", ("initted", "step")))
_FLATTENED = re.compile(r"(^|\.)_?flat_param(_\d+)?$")


def unwrap(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Take off what is certain to be a wrapper. An attribute such as Lightning's `model` takes a config to tell."""
    if flat := next(filter(_FLATTENED.search, tensors), None):
        raise Unconvertible(f"{path}: {flat} is FSDP's flat form of many weights. Save a full or sharded state dict.")
    bare = {_ANYWHERE.sub("", name): tensor for name, tensor in tensors.items()}
    if len(bare) < len(tensors):
        raise Unconvertible(f"{path} holds two tensors whose names differ only by a wrapper's prefix.")
    while (inner := _without_outermost(bare)) is not None:
        bare = inner
    return bare


def _without_outermost(tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Unless all other names have it, `module` is a part of the model. A wrapper with counters may be at any depth."""
    for attribute, counters in _AROUND:
        inner = {name.rpartition(".")[0] + "." for name in tensors if name.rpartition(".")[2] in counters}
        for place in ["", *sorted(inner)]:
            inside = {name.removeprefix(place) for name in tensors if name.startswith(place)}
            model = {name for name in inside if name.startswith(attribute)}
            if model and inside - model == set(counters):
                others = {name: tensor for name, tensor in tensors.items() if not name.startswith(place)}
                return others | {place + name.removeprefix(attribute): tensors[place + name] for name in sorted(model)}
    return None
