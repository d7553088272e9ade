"""The safetensors format: a JSON header, then each tensor's bytes.

The library of that name wants a file's tensors in memory all at once, and torch for bfloat16.
"""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path

from trainflow.convert.dtypes import DTYPES
from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Tensor, View, row_major

_LENGTH = struct.Struct("<Q")
_LARGEST_HEADER = 100_000_000
_BY_CODE = {dtype.code: dtype for dtype in DTYPES}


def load(path: Path) -> dict[str, Tensor]:
    size, tensors = path.stat().st_size, {}
    try:
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            header = json.loads(file.read(min(length, _LARGEST_HEADER)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _BY_CODE:
                raise Unconvertible(f"{path}: {name} has the type {entry['dtype']}, which trainflow does not know.")
            dtype, shape = _BY_CODE[entry["dtype"]], tuple(entry["shape"])
            start, end = (_LENGTH.size + length + offset for offset in entry["data_offsets"])
            if end > size or end - start != math.prod(shape) * dtype.size:
                raise ValueError(name)
            tensors[name] = Tensor.of(View(path, start, dtype, shape, row_major(shape)))
    except (struct.error, ValueError, KeyError, TypeError, AttributeError):
        raise Unconvertible(f"{path} is truncated or damaged. Use another checkpoint.") from None
    return tensors


def lay_out(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and the byte at which each tensor starts."""
    entries, starts, offset = {}, {}, 0
    # The format allows no gaps, so only this order keeps each tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.size):
        starts[name], offset = offset, offset + tensor.nbytes
        entries[name] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": (starts[name], offset)}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = _LENGTH.pack(len(text)) + text
    return header, {name: len(header) + start for name, start in starts.items()}
