"""Megatron-Core's `torch_dist` checkpoints: DCP, with the same weight of all layers stacked into one tensor."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trainflow import disk
from trainflow.convert.assets import read_settings
from trainflow.convert.errors import Unconvertible
from trainflow.convert.tensors import Piece, Tensor

# Where layers differ from each other, Megatron-Core saves them one by one, and a number follows.
_STACKED = re.compile(r"((?:.*\.)?(?:decoder|encoder)\.layers)\.(?!\d+\.)(.+)")


def is_megatron_core(folder: Path) -> bool:
    """Refuses an unfinished save: common.pt is written first, and metadata.json last."""
    if disk.exists(folder / "common.pt") and not read_settings(folder / "metadata.json"):
        raise Unconvertible(f"{folder} has no whole metadata.json, so its save did not finish. Use another checkpoint.")
    return "sharded_backend" in (read_settings(folder / "metadata.json") or {})


def unstack_layers(tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Give each layer its own tensors, as the running model has them."""
    unstacked = {}
    for name, tensor in tensors.items():
        if not (match := _STACKED.fullmatch(name)):
            unstacked[name] = tensor
            continue
        for layer in range(tensor.shape[0]):
            pieces = partial(_pieces_of_layer, tensor, layer, f"{folder}: {name}")
            one = tensor._replace(shape=tensor.shape[1:], grid=tensor.grid[1:], pieces=pieces)
            unstacked[f"{match[1]}.{layer}.{match[2]}"] = one
    return unstacked


def _pieces_of_layer(stack: Tensor, layer: int, place: str) -> list[Piece]:
    pieces = stack.pieces()
    if any(piece.view.shape[0] != 1 for piece in pieces):
        raise Unconvertible(f"{place} was not saved layer by layer, as a stack of layers is. Set convert.command.")
    return [
        Piece(corner[1:], view._replace(shape=view.shape[1:], strides=view.strides[1:]))
        for corner, view in pieces
        if corner[0] == layer
    ]
