"""Which tensors a cast changes."""

import re
from collections.abc import Mapping

from trainflow.convert.dtypes import Dtype
from trainflow.convert.tensors import Tensor

_PACKED_WEIGHT = re.compile(r"q?weight(_packed)?|W_q|_data|\w*qdata|\w*_?blocks|codes")
_SCALE = re.compile(r"(.*[._])?scales?(_\w+)?")


def cast_weights(tensors: Mapping[str, Tensor], dtype: Dtype | None) -> dict[str, Tensor]:
    """Cast the floating tensors, but not those that a quantised weight is read with: its scales, zeros and tables."""
    layers = {name.rpartition(".")[0] for name, tensor in tensors.items() if _is_quantised(name, tensor)}

    def stays(name: str) -> bool:
        layer, _, last = name.rpartition(".")
        # bitsandbytes keeps its tables one level down, as `weight.absmax`. A cache's scales have no weight beside them.
        is_beside = layer.removesuffix("weight").removesuffix(".") in layers or layer in layers
        return bool(layers) and not last.endswith("bias") and (is_beside or bool(_SCALE.fullmatch(last)))

    return {name: tensor if stays(name) else tensor.to(dtype) for name, tensor in tensors.items()}


def _is_quantised(name: str, tensor: Tensor) -> bool:
    """A counter or a mask is an integer too, so those go by their names."""
    if tensor.stored.code.startswith("F"):
        return tensor.stored.size == 1
    return tensor.stored.code[0] in "IU" and bool(_PACKED_WEIGHT.fullmatch(name.rpartition(".")[2]))
