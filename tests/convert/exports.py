"""Convert, and read the result back with the libraries that users read it with."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainflow.checkpoints import identify
from trainflow.config.checkpoints import Convert
from trainflow.convert import export_checkpoint

ZERO = Path(__file__).parent / "data" / "zero"
ZERO_CASES = json.loads((ZERO / "index.json").read_text())["cases"]


def convert(source, dest, **settings):
    return export_checkpoint(identify(source), dest, Convert(**settings))


def converted(source, dest, **settings):
    return load_export(convert(source, dest, **settings))


def load_export(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    for file in folder.glob("*.bin"):
        tensors |= torch.load(file, weights_only=True, mmap=True)
    return tensors


def assert_same_bits(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (name, actual[name].dtype, actual[name].shape) == (name, tensor.dtype, tensor.shape)
        assert _bytes(actual[name]) == _bytes(tensor), name


def copy_zero(case, dest):
    """A fixture's checkpoint, without the answers beside it."""
    return Path(shutil.copytree(ZERO / case, dest, ignore=shutil.ignore_patterns("*.safetensors")))


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def _bytes(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1).view(torch.uint8).tolist()
