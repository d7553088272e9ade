"""What wraps a model while it trains, and shows in the names of its weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Tensor

# `torch.compile`, activation checkpointing, FSDP and Lightning. No model has a part of such a name.
_ANYWHERE = re.compile(
    r"(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|fpw_module|orig_module|forward_module)\."
)
# Each wrapper's attribute for the model, and the counters beside it: DDP, torch's AveragedModel, and ema-pytorch.
_AROUND = (("module.", ()), ("module.", ("n_averaged",)), ("ema_model.", ("initted", "step")))
_ATTRIBUTE = re.compile(r"(net|network|model\.model|model\.transformer)\.")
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


def likely_wrappers(names: Collection[str], is_bare: bool) -> list[str]:
    """The prefixes that a model may be under, where no config can tell. `is_bare`: such files seldom have one."""
    inner: defaultdict[str, set[str]] = defaultdict(set)
    for name in names:
        outer, dot, rest = name.partition(".")
        inner[outer + dot].add(rest)
    modules = {prefix: rest for prefix, rest in inner.items() if prefix.endswith(".") and not prefix[0].isdigit()}
    if len(inner) == 1 and not is_bare:
        return list(modules)
    # A teacher or an average has the names of the model. So has one plain layer those of another.
    copies = Counter(frozenset(rest) for rest in modules.values() if any("." in name for name in rest))
    twins = [prefix for prefix, rest in modules.items() if copies[frozenset(rest)] > 1]
    return twins or [prefix for prefix in modules if any(_ATTRIBUTE.match(prefix + rest) for rest in modules[prefix])]


def _without_outermost(tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Unless all other names have it, `module` is a part of the model. A wrapper with counters may be at any depth."""
    for attribute, counters in _AROUND:
        with_counters = {name.rpartition(".")[0] + "." for name in tensors if name.rpartition(".")[2] in counters}
        for place in ["", *sorted(with_counters)]:
            wrapped = {name for name in tensors if name.startswith(place + attribute)}
            beside = {name.removeprefix(place) for name in tensors if name.startswith(place) and name not in wrapped}
            if wrapped and beside == set(counters):
                outside = {name: tensor for name, tensor in tensors.items() if not name.startswith(place)}
                return outside | {
                    place + name.removeprefix(place + attribute): tensors[name] for name in sorted(wrapped)
                }
    return None
