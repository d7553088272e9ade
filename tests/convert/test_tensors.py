"""Reading and casting, against torch's own answers."""

import math
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.convert.exports import assert_same_bits, convert, converted
from trainflow.convert import tensors, torchzip
from trainflow.convert.dtypes import BF16, DTYPES, FP16, FP32, FP64, cast, is_finite
from trainflow.convert.tensors import Piece, Tensor


def as_torch(bits, dtype):
    return torch.frombuffer(bytearray(bits.tobytes()), dtype=getattr(torch, dtype.name))


def hard_values(dtype):
    """Every narrow value. For wider types every leading half, with the tails at which rounding turns."""
    if dtype.size <= 2:
        return np.arange(256**dtype.size).astype(dtype.bits)
    tails = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype.bits)
    return ((np.arange(2**16, dtype=dtype.bits)[:, None] << 16 | tails) << (8 * dtype.size - 32)).reshape(-1)


@pytest.mark.parametrize("target", [FP32, BF16, FP16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("source", [FP64, FP32, BF16, FP16], ids=lambda dtype: dtype.name)
def test_casts_round_as_torch_does(source, target):
    bits = hard_values(source)
    actual, expected = (
        as_torch(cast(bits, source, target), target),
        as_torch(bits, source).to(getattr(torch, target.name)),
    )
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual[~actual.isnan()].view(torch.uint8), expected[~actual.isnan()].view(torch.uint8))


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in DTYPES if dtype.nonfinite or dtype.nan], ids=lambda dtype: dtype.name
)
def test_finite_check_agrees_with_torch(dtype):
    bits = hard_values(dtype)
    finite = as_torch(bits, dtype).double().isfinite().numpy()
    assert is_finite(bits[finite], dtype)
    assert not any(is_finite(np.array([0, bad], dtype.bits), dtype) for bad in bits[~finite])


@pytest.mark.parametrize("format", ["safetensors", "bin"])
def test_every_type_survives_and_only_floats_are_cast(format, tmp_path):
    kinds = {f"{dtype.name}.table": getattr(torch, dtype.name) for dtype in DTYPES if dtype.name}
    weights = {name: torch.tensor([0, 1] * 12, dtype=torch.uint8).view(kind) for name, kind in kinds.items()}
    torch.save(weights, tmp_path / "in.pt")
    assert_same_bits(converted(tmp_path / "in.pt", tmp_path / "same", format=format), weights)
    halved = {f"{name}.table": weights[f"{name}.table"].half() for name in ("float64", "float32", "bfloat16")}
    assert_same_bits(converted(tmp_path / "in.pt", tmp_path / "cast", format=format, dtype="fp16"), weights | halved)


@settings(max_examples=60)
@given(shape=st.lists(st.integers(1, 6), max_size=4), block=st.sampled_from([4, 12, 40, 4096]), data=st.data())
def test_any_view_split_any_way_reads_back_in_blocks_of_any_size(tmp_path_factory, shape, block, data):
    strides = [data.draw(st.integers(0, 50)) for _ in shape]
    whole = torch.arange(2000, dtype=torch.int32).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    parts = [((0,) * len(shape), whole)]
    for axis, size in enumerate(shape):
        cut = data.draw(st.integers(0, size))
        parts = [
            ((*corner[:axis], start, *corner[axis + 1 :]), half)
            for corner, part in parts
            for start, half in zip((0, cut), part.split([cut, size - cut], axis), strict=True)
        ]
    torch.save(parts, file := tmp_path_factory.getbasetemp() / "views.pt")
    pieces = [Piece(*part) for part in torchzip.load(file)]
    dtype = pieces[0].view.dtype

    with patch.multiple(tensors, BLOCK_BYTES=block, _GAP_BYTES=0):
        blocks = [block.tolist() for block in Tensor(dtype, tuple(shape), dtype, tuple(shape), lambda: pieces).blocks()]

    assert [value for values in blocks for value in values] == whole.reshape(-1).tolist()
    assert max(map(len, blocks)) <= min(block // 4, math.prod(shape))


@pytest.mark.parametrize("format", ["safetensors", "bin"])
def test_a_tensor_is_never_in_memory_whole(format, tmp_path):
    torch.save({"weight": torch.ones(8, 2**20)}, tmp_path / "in.pt")
    tracemalloc.start()
    try:
        convert(tmp_path / "in.pt", tmp_path / "out", dtype="bf16", format=format)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
