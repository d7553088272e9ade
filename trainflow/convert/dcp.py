"""Read `torch.distributed.checkpoint` folders. Only the chunks of the tensors that are asked for are ever opened."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.convert import torchzip
from trainflow.convert.errors import Unconvertible
from trainflow.convert.megatron import is_megatron_core, unstack_layers
from trainflow.convert.state_dict import SelectedTensors, select_weights
from trainflow.convert.tensors import Piece, Shape, Tensor, View, row_major
from trainflow.convert.unpickle import unpickle


def is_dcp(folder: Path) -> bool:
    return disk.exists(folder / ".metadata") or any(disk.glob(folder, "*.distcp"))


def read_dcp(folder: Path, key: str | None, skip: Collection[str]) -> SelectedTensors:
    described: dict[str, dict[str, Any]] = {}
    places: dict[str, tuple[Any, ...]] = {}
    chunks: defaultdict[str, dict[Shape, Shape]] = defaultdict(dict)
    stored: dict[tuple[str, Shape], dict[str, Any]] = {}
    for file in _metadata_files(folder):
        metadata = unpickle(file.read_bytes(), file, skip).state
        places |= metadata.get("planner_data") or {}
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.state and "chunks" in entry.state:
                described[name] = entry.state
                chunks[name] |= {chunk.state["offsets"]: chunk.state["sizes"] for chunk in entry.state["chunks"]}
        for index, place in metadata["storage_data"].items():
            stored[index.state["fqn"], index.state.get("offset")] = place.state

    def pieces(name: str) -> list[Piece]:
        boxes = {corner: shape for corner, shape in chunks[name].items() if math.prod(shape)}
        if not tiles(described[name]["size"], boxes.items()) or any((name, box) not in stored for box in boxes):
            raise Unconvertible(f"{folder}: the saved chunks of {name} do not cover it. A rank's part is missing.")
        return [Piece(corner, _chunk(folder, stored[name, corner], shape)) for corner, shape in boxes.items()]

    tensors = {}
    for name, entry in described.items():
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        tensors[name] = Tensor(dtype, dtype.unpacked(entry["size"]), dtype, entry["size"], partial(pieces, name))
    if is_megatron_core(folder):  # A key would take off the part of a name that marks a stack.
        tensors = unstack_layers(tensors, folder)
    saved: dict[Any, Any] = {}
    for name, tensor in tensors.items():
        *outer, last = places.get(name, (name,))
        level = saved
        for part in outer:
            level = level.setdefault(part, {})
        level[last] = tensor
    return select_weights(saved, key, folder)


def tiles(shape: Shape, boxes: Iterable[tuple[Shape, Shape]]) -> bool:
    """Whether the boxes cover a shape exactly once.

    Give each corner of a box a sign that flips along every edge. In an exact tiling, and only there, the corners
    cancel except for those of the whole shape. That takes linear time, where comparing boxes pairwise would not.
    """
    corners: Counter[Shape] = Counter()
    for weight, first, sizes in [(-1, (0,) * len(shape), shape), *((1, *box) for box in boxes)]:
        for far in itertools.product((0, 1), repeat=len(shape)):
            corner = tuple(start + size * side for start, size, side in zip(first, sizes, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())


def _metadata_files(folder: Path) -> list[Path]:
    if disk.exists(folder / ".metadata"):
        return [folder / ".metadata"]
    ranks = len({file.name.rpartition("_")[0] for file in disk.glob(folder, "*.distcp")})
    files = [folder / f"__{rank}.metadata" for rank in range(ranks)]
    if not all(disk.exists(file) for file in files):
        raise Unconvertible(f"{folder} has no .metadata, so its save did not finish. Use another checkpoint.")
    return files


def _chunk(folder: Path, place: dict[str, Any], shape: Shape) -> View:
    relative = Path(place["relative_path"])
    if relative.is_absolute() or ".." in relative.parts:
        raise Unconvertible(f"{folder}: its metadata names {relative}, which is outside the checkpoint.")
    if transforms := place.get("transform_descriptors"):
        raise Unconvertible(f"{folder} was saved through the extension {transforms[0]}. Set convert.command.")
    if not disk.exists(file := folder / relative):
        raise Unconvertible(f"{file} is missing. Use another checkpoint.")
    if file.stat().st_size < place["offset"] + place["length"]:
        raise Unconvertible(f"{file} is truncated. Use another checkpoint.")
    view = torchzip.load(file, start=place["offset"], length=place["length"])
    if not isinstance(view, View) or view.numel != math.prod(shape):
        raise Unconvertible(f"{file} does not hold the chunk that the metadata describes. Are they from one save?")
    if view.shape != shape:  # Megatron saves a layer without the axis along which it stacks the layers.
        view = view.flat(0, view.numel)._replace(shape=shape, strides=row_major(shape))
    return view
