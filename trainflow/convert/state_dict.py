"""Find the model's weights among everything else that a trainer saved."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Tensor, View
from trainflow.convert.unpickle import Skipped

log = logging.getLogger(__name__)

# `target_encoder` is the one of V-JEPA's three networks that its evaluations load.
_MODEL_KEYS = ("state_dict", "model", "module", "model_state_dict", "model_state", "target_encoder")
_OUTER_KEYS = ("app", "state")
# torchtitan saves the weights at the top level, among these.
_TRAINING_KEYS = {"optimizer", "optimizers", "optim", "lr_scheduler", "dataloader", "train_state", "rng", "rng_state"}
_FLAT_OPTIMIZER = re.compile(r"(chained_\d+\.)?optim(izer)?\.(state|param_groups|distributed)\b")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")


def select_weights(saved: Any, key: str | None, path: Path) -> dict[str, Tensor]:
    """The tensors under `key`, or under the usual keys, with the names that the bare model gives them."""
    if key:
        leaves = {name[len(key) + 1 :]: leaf for name, leaf in _leaves(saved) if name.startswith(f"{key}.")}
    else:
        leaves = dict(_leaves(_usual_place(saved)))
    tensors = {name: _as_tensor(leaf) for name, leaf in leaves.items() if isinstance(leaf, View | Tensor)}
    if not tensors:
        places = sorted({name.partition(".")[0] for name, leaf in _leaves(saved) if isinstance(leaf, View | Tensor)})
        if not places:
            raise Unconvertible(f"{path} holds no state dict.")
        raise Unconvertible(
            f"{path} has no weights under {key or 'the usual keys'}. Set convert.key (--key) to the model's: "
            f"there are tensors under {', '.join(places[:12])}."
        )
    if opaque := [name for name, leaf in leaves.items() if isinstance(leaf, Skipped)]:
        raise Unconvertible(f"{path}: {opaque[0]} is among the weights, but it is of a skipped class.")
    if others := [name for name in leaves if name not in tensors and "_extra_state" not in name]:
        log.warning("%s: left out of the export, as they are not tensors: %s", path, ", ".join(others[:5]))
    return unwrap(tensors, path)


def unwrap(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Remove what DDP, FSDP, `torch.compile` and activation checkpointing add to the names."""
    names = [_WRAPPERS.sub("", name) for name in tensors]
    # Unless every name has it, `module` is a part of the model.
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    if len(set(names)) < len(names):
        raise Unconvertible(f"{path} holds two tensors whose names differ only by a wrapper's prefix.")
    return dict(zip(names, tensors.values(), strict=True))


def _usual_place(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return None
    for key in _MODEL_KEYS:
        if isinstance(inner := saved.get(key), dict) and _has_tensors(inner):
            # A model's own dict may be nested, as Megatron's is, but not around an optimizer.
            return _usual_place(inner) if inner.keys() & {*_MODEL_KEYS, *_TRAINING_KEYS} else inner
    for key in _OUTER_KEYS:
        if isinstance(inner := saved.get(key), dict) and inner.keys() & set(_MODEL_KEYS):
            return _usual_place(inner)
    rest = {
        key: value for key, value in saved.items() if key not in _TRAINING_KEYS and not _FLAT_OPTIMIZER.match(str(key))
    }
    nested = [key for key, value in rest.items() if not isinstance(value, View | Tensor) and _has_tensors(value)]
    # Several networks, or one under a key that we do not know: a guess could export the wrong one.
    return None if any("_extra_state" not in str(key) for key in nested) else rest


def _leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth < 16 and (isinstance(value, dict) or type(value) in (list, tuple)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, f"{name}.{key}" if name else str(key), depth + 1)
    elif name:
        yield name, value


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, View | Tensor) for _, leaf in _leaves(value))


def _as_tensor(leaf: View | Tensor) -> Tensor:
    return Tensor.of(leaf) if isinstance(leaf, View) else leaf
