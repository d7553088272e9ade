"""Load tensors that have shapes and no data into the model that ./config.json describes, and report what is left.

This file's text runs in the trainer's Python, which may be an older one and need not have trainflow. It asks
`from_pretrained` itself, since only that knows which names a version renames, ties, joins or ignores.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def answer(shapes: dict[str, list[int]], prefixes: list[str]) -> dict[str, Any]:
    """Try the tensors under each prefix, without it, on each class that the config may mean."""
    import transformers

    settings = json.loads(Path("config.json").read_bytes())
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        return {"plain": f"transformers {transformers.__version__} has no model type {settings['model_type']}"}
    try:
        config = transformers.AutoConfig.from_pretrained(".", trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:
        return {"bad_config": _said(error)}

    # FSDP2 puts its name before that of the class which it wraps.
    named = [name.replace("FSDP", "", 1) for name in settings.get("architectures") or ()]
    classes = [getattr(transformers, name) for name in named if hasattr(transformers, name)]
    own_class = named[0] if named and not classes else None
    tries = []
    for prefix in prefixes:
        inner = {name[len(prefix) :]: shape for name, shape in shapes.items() if name.startswith(prefix)}
        for model_class in classes or _classes_for(config.model_type, list(shapes)):
            found = _load(model_class, config, inner)
            tries.append({"prefix": prefix, "model": model_class.__name__, **found})
            # `from_pretrained` takes off a prefix such as `model.` by itself, which other readers do not.
            may_be_wrapped = found["renamed"] and len({name.partition(".")[0] for name in shapes}) == 1
            if not (prefix or may_be_wrapped or found["missing"] or found["extra"] or found["misshapen"]):
                return {"tries": tries[-1:], "own_class": own_class}
    return {"tries": tries, "own_class": own_class}


def _classes_for(model_type: str, names: list[str]) -> list[Any]:
    """What the `AutoModel` classes would give for a config that names no class."""
    import transformers
    from transformers.models.auto import modeling_auto

    tables = [name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("MAPPING_NAMES")]
    found: list[str] = []
    for table in sorted(tables, key=lambda table: "CAUSAL_LM" not in table):
        entry = getattr(modeling_auto, table).get(model_type, ())
        found += [entry] if isinstance(entry, str) else entry
    classes = [getattr(transformers, name) for name in dict.fromkeys(found) if hasattr(transformers, name)]
    # A name such as `model.norm.weight` is of a model with a head. The bare model would fit with that head lost.
    has_head = any(one.base_model_prefix in name.split(".") for one in classes[:1] for name in names)
    bare = modeling_auto.MODEL_MAPPING_NAMES.get(model_type) if has_head else None
    return [one for one in classes if one.__name__ != bare] or classes


def _load(model_class: Any, config: Any, shapes: dict[str, list[int]]) -> dict[str, Any]:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class StaysEmpty(TorchDispatchMode):  # type: ignore[no-untyped-call]
        """`from_pretrained` gives memory to each weight that it misses, which may be all of a large model."""

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if args and getattr(args[0], "is_meta", False):
                if function is torch.ops.aten.equal.default:  # Of two weights that the config ties.
                    return args[0].shape == args[1].shape
                if "device" in kwargs:
                    kwargs["device"] = args[0].device
            return function(*args, **kwargs)

    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "attn_implementation": "eager"}
    try:
        with StaysEmpty():  # type: ignore[no-untyped-call]
            model, info = model_class.from_pretrained(None, config=config, state_dict=empty, **options)
    except RuntimeError as error:
        if "automatic conversion of the weights" not in str(error):
            raise
        part = "a part of a weight that is joined from several, such as one expert's"
        return {"missing": [part], "extra": [], "misshapen": [], "renamed": 0}
    wanted = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    # Some versions of transformers give a name, and some a name with both shapes.
    misshapen = [
        (one, shapes.get(one), wanted.get(one)) if isinstance(one, str) else one for one in info["mismatched_keys"]
    ]
    return {
        "missing": sorted(info["missing_keys"]),
        "extra": sorted(info["unexpected_keys"]),
        "misshapen": sorted(misshapen),
        "renamed": len(shapes.keys() - wanted.keys()),
    }


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


if __name__ == "__main__":
    try:
        result = answer(**json.loads(Path("question.json").read_bytes()))
    except ModuleNotFoundError as error:
        result = {"unchecked": f"the trainer's Python has no {error.name}" if error.name else _said(error)}
    except Exception as error:
        result = {"unchecked": f"transformers cannot build its model without weights ({_said(error)})"}
    Path("answer.json").write_text(json.dumps(result))
