"""Find the model's weights among everything else that a trainer saved."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Tensor, View
from trainflow.convert.unpickle import Skipped
from trainflow.convert.wrappers import unwrap

log = logging.getLogger(__name__)

# `target_encoder` is the one of V-JEPA's three networks that its evaluations load.
_MODEL_KEYS = ("state_dict", "model", "module", "model_state_dict", "model_state", "target_encoder")
_OUTER_KEYS = ("app", "state")
# torchtitan saves the weights at the top level, among these.
_TRAINING_KEYS = {"optimizer", "optimizers", "optim", "lr_scheduler", "dataloader", "train_state", "rng", "rng_state"}
_FLAT_OPTIMIZER = re.compile(r"(chained_\d+\.)?optim(izer)?\.(state|param_groups|distributed)\b")
_AVERAGED = re.compile(r"(?:^|[_-])(?:ema|swa|avg|averaged)(?:$|[_-])")
_DEEPEST = 16


class SelectedTensors(NamedTuple):
    tensors: dict[str, Tensor]
    key: str
    """Where they were. It is empty for the top."""


def select_weights(saved: Any, key: str | None, path: Path) -> SelectedTensors:
    """The tensors under `key`, or under the usual keys, with the names that the bare model gives them."""
    place, usual = _usual_place(saved)
    leaves = _under_key(key, dict(_leaves(saved)), path) if key else dict(_leaves(usual))
    if not (tensors := _tensors(leaves)):
        places = sorted({name.partition(".")[0] for name in _tensors(dict(_leaves(saved)))})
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
    if place and not key and (averaged := _averaged_keys(saved)):
        log.warning("%s: exporting %s. For averaged weights, set convert.key (--key) to %s.", path, place, averaged[0])
    return SelectedTensors(unwrap(tensors, path), key or place)


def select_part(model: Mapping[str, Tensor], key: str | None, path: Path) -> SelectedTensors:
    """Of tensors that are all the model's: those under `key`, or else every one."""
    return select_weights(dict(model), key, path) if key else SelectedTensors(unwrap(model, path), "")


def _averaged_keys(saved: Mapping[Any, Any]) -> list[str]:
    return [str(key) for key, inner in saved.items() if _AVERAGED.search(str(key)) and _has_tensors(inner)]


def _under(key: str, leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {name[len(key) + 1 :]: leaf for name, leaf in leaves.items() if name.startswith(f"{key}.")}


def _under_key(key: str, leaves: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A key may leave out the wrappers on its way, as `state_dict.model` does for `state_dict._orig_mod.model`."""
    if found := _under(key, leaves):
        return found
    parts = key.split(".")
    for cut in reversed(range(len(parts))):
        outer = _under(".".join(parts[:cut]), leaves) if cut else leaves
        if found := _under(".".join(parts[cut:]), unwrap(_tensors(outer), path)):
            return found
    return {}


def _usual_place(saved: Any, place: str = "") -> tuple[str, Any]:
    """The key of the model's state dict, and the dict."""
    if not isinstance(saved, dict):
        return "", None
    for key in _MODEL_KEYS:
        if isinstance(inner := saved.get(key), dict) and _has_tensors(inner):
            # A model's own dict may be nested, as Megatron's is, but not around an optimizer.
            is_outer = inner.keys() & {*_MODEL_KEYS, *_TRAINING_KEYS}
            return _usual_place(inner, _joined(place, key)) if is_outer else (_joined(place, key), inner)
    for key in _OUTER_KEYS:
        if isinstance(inner := saved.get(key), dict) and inner.keys() & set(_MODEL_KEYS):
            return _usual_place(inner, _joined(place, key))
    rest = {
        key: value for key, value in saved.items() if key not in _TRAINING_KEYS and not _FLAT_OPTIMIZER.match(str(key))
    }
    nested = [key for key, value in rest.items() if not isinstance(value, View | Tensor) and _has_tensors(value)]
    # Several networks, or one under a key that we do not know: a guess could export the wrong one.
    return place, None if any("_extra_state" not in str(key) for key in nested) else rest


def _leaves(value: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, dict) or type(value) in (list, tuple)
    if is_nested and len(above) < _DEEPEST and id(value) not in above:  # Settings may refer to their parent.
        above = (*above, id(value))
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, _joined(name, key), above)
    elif name:
        yield name, value


def _joined(outer: str, key: object) -> str:
    return f"{outer}.{key}" if outer else str(key)


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, View | Tensor) for _, leaf in _leaves(value))


def _tensors(leaves: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, View | Tensor)}
    return {name: Tensor.of(leaf) if isinstance(leaf, View) else leaf for name, leaf in found.items()}
