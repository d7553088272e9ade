"""Element types. Elements travel as unsigned integers of the same width, since numpy has no bfloat16."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[Any]


class Dtype(NamedTuple):
    name: str
    """As torch spells it, if it has the type."""
    code: str
    """As safetensors spells it."""
    size: int
    storage: str | None = None
    """Its storage class in torch files. Newer types have none."""
    nonfinite: int | None = None
    """The lowest bit pattern, sign aside, that is infinity or NaN."""
    nan: int | None = None
    """For a type with no infinity and one NaN: its bit pattern."""
    packed: int | None = None
    """For a type that is narrower than a byte: its bits. It travels as bytes."""

    @property
    def width(self) -> int:
        """Of an element, in bits."""
        return self.packed or 8 * self.size

    def unpacked(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A shape in elements, from torch's, whose last axis counts the bytes of a packed type."""
        return (*shape[:-1], math.prod(shape[-1:]) * 8 // self.packed) if self.packed else shape

    @property
    def bits(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.size}")

    @property
    def castable(self) -> bool:
        """8-bit floats are left alone: they are quantized weights, which mean something only with their scales."""
        return self.nonfinite is not None and self.size > 1


FP64 = Dtype("float64", "F64", 8, "DoubleStorage", 0x7FF0 << 48)
FP32 = Dtype("float32", "F32", 4, "FloatStorage", 0x7F80 << 16)
FP16 = Dtype("float16", "F16", 2, "HalfStorage", 0x7C00)
BF16 = Dtype("bfloat16", "BF16", 2, "BFloat16Storage", 0x7F80)
BYTE = Dtype("uint8", "U8", 1, "ByteStorage")
DTYPES = (
    *(FP64, FP32, FP16, BF16, BYTE),
    Dtype("float8_e4m3fn", "F8_E4M3", 1, nonfinite=0x7F),
    Dtype("float8_e5m2", "F8_E5M2", 1, nonfinite=0x7C),
    Dtype("float8_e4m3fnuz", "F8_E4M3FNUZ", 1, nan=0x80),
    Dtype("float8_e5m2fnuz", "F8_E5M2FNUZ", 1, nan=0x80),
    Dtype("float8_e8m0fnu", "F8_E8M0", 1, nan=0xFF),
    Dtype("float4_e2m1fn_x2", "F4", 1, packed=4),
    Dtype("", "F6_E2M3", 1, packed=6),
    Dtype("", "F6_E3M2", 1, packed=6),
    Dtype("complex64", "C64", 8, "ComplexFloatStorage"),
    Dtype("int64", "I64", 8, "LongStorage"),
    Dtype("int32", "I32", 4, "IntStorage"),
    Dtype("int16", "I16", 2, "ShortStorage"),
    Dtype("int8", "I8", 1, "CharStorage"),
    Dtype("uint64", "U64", 8),
    Dtype("uint32", "U32", 4),
    Dtype("uint16", "U16", 2),
    Dtype("bool", "BOOL", 1, "BoolStorage"),
)
TARGETS = {"fp32": FP32, "bf16": BF16, "fp16": FP16}


def cast(block: Bits, source: Dtype, target: Dtype) -> Bits:
    """Cast between floating types as torch does: through float32, to the nearest value, ties to even."""
    if source == target:
        return block
    with np.errstate(over="ignore", invalid="ignore"):
        if source == BF16:
            single = np.left_shift(block, 16, dtype=np.uint32).view(np.float32)
        else:
            single = block.view(f"<f{source.size}").astype(np.float32, copy=False)
        return _to_bfloat16(single) if target == BF16 else single.astype(f"<f{target.size}").view(target.bits)


def is_finite(block: Bits, dtype: Dtype) -> bool:
    if dtype.nan is not None:
        return not (block == dtype.nan).any()
    if dtype.nonfinite is None or not block.size:
        return True
    # The largest positive element is the signed maximum, and the most negative one is the unsigned maximum.
    sign = 1 << (8 * dtype.size - 1)
    return int(block.view(f"<i{dtype.size}").max()) < dtype.nonfinite and int(block.max()) < sign | dtype.nonfinite


def _to_bfloat16(single: NDArray[np.float32]) -> Bits:
    bits = single.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    if np.isnan(single.max()):
        rounded[np.isnan(single)] = 0x7FC0  # Rounding would carry some NaNs over into zero or infinity.
    return rounded.astype(np.uint16)
