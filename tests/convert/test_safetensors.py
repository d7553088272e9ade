"""Our reader, against the library that users load an export with."""

import json

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.convert.exports import convert
from trainflow.convert import Unconvertible
from trainflow.convert.dtypes import DTYPES
from trainflow.convert.safetensors import LARGEST_HEADER, load

HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
    "b": {"dtype": "U8", "shape": [4], "data_offsets": [8, 12]},
}
DATA = bytes(range(12))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-13, 13) | st.sampled_from([2**63, 1.0, "F16", "I32", "f32", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*HEADER["a"]]), inner),
    max_leaves=4,
)


def content(header, data=DATA):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def by_the_library(saved):
    return {name: (one["dtype"], one["shape"], bytes(one["data"])) for name, one in safetensors.deserialize(saved)}


def assert_read_rightly_or_refused(file, saved):
    file.write_bytes(saved)
    try:
        tensors = load(file)
    except Unconvertible:
        return
    read = {
        name: (one.dtype.code, list(one.shape), b"".join(block.tobytes() for block in one.blocks()))
        for name, one in tensors.items()
    }
    assert read == by_the_library(saved)


@settings(max_examples=500)
@given(name=st.sampled_from([*HEADER, "c"]), field=st.sampled_from([None, *HEADER["a"]]), value=VALUES)
def test_any_header_is_read_as_the_library_reads_it_or_refused(tmp_path_factory, name, field, value):
    header = HEADER | {name: HEADER.get(name, {}) | {field: value} if field else value}
    assert_read_rightly_or_refused(tmp_path_factory.getbasetemp() / "fuzzed.safetensors", content(header))


@settings(max_examples=500)
@given(start=st.integers(0, len(content(HEADER))), length=st.integers(0, 9), put=st.binary(max_size=3))
def test_any_damage_is_read_as_the_library_reads_it_or_refused(tmp_path_factory, start, length, put):
    saved = content(HEADER)[:start] + put + content(HEADER)[start + length :]
    assert_read_rightly_or_refused(tmp_path_factory.getbasetemp() / "fuzzed.safetensors", saved)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.code)
def test_every_type_is_written_as_it_was_read(dtype, tmp_path):
    data = bytes([1, 0] * dtype.width)
    saved = content({"w": {"dtype": dtype.code, "shape": [2, 8], "data_offsets": [0, len(data)]}}, data)
    (tmp_path / "in.safetensors").write_bytes(saved)
    export = convert(tmp_path / "in.safetensors", tmp_path / "out")
    assert by_the_library((export / "model.safetensors").read_bytes()) == {"w": (dtype.code, [2, 8], data)}


BAD = {
    "negative offsets": (lambda: {"a": {"dtype": "U8", "shape": [12], "data_offsets": [-12, 0]}}, "greater than"),
    "overlap": (lambda: HEADER | {"c": HEADER["b"]}, "do not follow"),
    "bytes left over": (lambda: {"a": HEADER["a"]}, "its header describes"),
    "nesting": (lambda: b'{"a":' * 100_000 + b"1" + b"}" * 100_000, "recursion limit"),
    "size": (lambda: b"{}" + b" " * LARGEST_HEADER, "more than 32 MiB"),
}


@pytest.mark.parametrize(("header", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause(header, message, tmp_path, trainflow_cli):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/model.safetensors").write_bytes(content(header()))
    done = trainflow_cli("convert", tmp_path / "saved", tmp_path / "out")
    assert (done.returncode, message in done.stderr, (tmp_path / "out").exists()) == (2, True, False), done.stderr
