"""The safetensors format: a JSON header, then each tensor's bytes.

The library of that name wants a file's tensors in memory all at once, and torch for bfloat16. What it refuses is
refused here too, since a file may be copied into an export as it is.
"""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainflow.convert.dtypes import DTYPES
from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Tensor, View

LARGEST_HEADER = 2**25
"""In bytes. That is some 250,000 tensors in one file."""

_LENGTH = struct.Struct("<Q")
_BY_CODE = {dtype.code: dtype for dtype in DTYPES}
_Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class _Entry(BaseModel):
    dtype: str
    shape: tuple[_Count, ...] = Field(max_length=64)
    data_offsets: tuple[_Count, _Count]


class _Header(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Entry]
    metadata: dict[str, str] | None = Field(default=None, alias="__metadata__")


def load(path: Path) -> dict[str, Tensor]:
    """Each tensor of a file that is whole."""
    entries, position = _read_header(path)
    tensors, data_start = {}, position
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if not (dtype := _BY_CODE.get(entry.dtype)):
            raise Unconvertible(f"{path}: {name} has the type {entry.dtype}, which trainflow does not know.")
        start, end = (data_start + offset for offset in entry.data_offsets)
        if start != position or (end - start) * 8 != math.prod(entry.shape) * dtype.width:
            raise _damaged(path, f"the bytes of {name} do not fit its shape, or do not follow those before")
        flat = View(path, start, dtype, ((end - start) // dtype.size,), (1,))
        tensors[name], position = Tensor.of(flat)._replace(shape=entry.shape), end
    if position != (size := path.stat().st_size):
        raise _damaged(path, f"it has {size:,} bytes, and its header describes {position:,}")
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


def _read_header(path: Path) -> tuple[dict[str, _Entry], int]:
    """The entries, and the byte at which their data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH.size), "little")
        if _LENGTH.size + length > path.stat().st_size:
            raise _damaged(path, "it ends before its header does")
        if length > LARGEST_HEADER:
            raise Unconvertible(f"{path} has a header of more than {LARGEST_HEADER >> 20} MiB. Save it in parts.")
        try:
            header = _Header.model_validate_json(file.read(length))
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            raise _damaged(path, " ".join(["its header:", *map(str, problem["loc"]), problem["msg"]])[:200]) from None
    return header.__pydantic_extra__, _LENGTH.size + length


def _damaged(path: Path, cause: str) -> Unconvertible:
    return Unconvertible(f"{path} is truncated or damaged ({cause}). Use another checkpoint.")
