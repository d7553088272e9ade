"""Tensors that stay on disk. Each is a set of byte ranges in the checkpoint, read one small block at a time."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainflow.convert.dtypes import Bits, Dtype, cast
from trainflow.convert.errors import Unconvertible

Shape = tuple[int, ...]

# Small enough to stay in the processor's cache from the read, through the cast and the check, to the write.
BLOCK_BYTES = 2**20
_GAP_BYTES = 2**14


class View(NamedTuple):
    """Strided elements of one file."""

    path: Path
    start: int
    """In bytes."""
    dtype: Dtype
    shape: Shape
    strides: Shape
    """In elements."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements lie between the first and the last, both included."""
        return self.numel and 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return not self.numel or all(size == 1 or step == wanted for size, step, wanted in steps)

    def box(self, corner: Sequence[int], shape: Sequence[int]) -> "View":
        skipped = sum(index * step for index, step in zip(corner, self.strides, strict=True))
        return self._replace(start=self.start + skipped * self.dtype.size, shape=tuple(shape))

    def flat(self, first: int, count: int) -> "View":
        """A run of elements in row-major order."""
        if not self.is_contiguous or first + count > self.numel:
            raise Unconvertible(f"{self.path} holds a partition that does not fit the recorded shapes.")
        return View(self.path, self.start + first * self.dtype.size, self.dtype, (count,), (1,))


class Piece(NamedTuple):
    corner: Shape
    view: View


class Tensor(NamedTuple):
    dtype: Dtype
    """What the blocks are cast to."""
    shape: Shape
    stored: Dtype
    grid: Shape
    """The shape that the pieces tile: `shape`, or a flat one. For a packed type it counts bytes."""
    pieces: Callable[[], Sequence[Piece]]
    """Asked for late: a thousand ranks times a thousand tensors would not fit in memory."""

    @classmethod
    def of(cls, view: View) -> "Tensor":
        shape, corner = view.dtype.unpacked(view.shape), (0,) * len(view.shape)
        return cls(view.dtype, shape, view.dtype, view.shape, lambda: [Piece(corner, view)])

    @classmethod
    def joined(cls, dtype: Dtype, shape: Shape, runs: Callable[[], Sequence[View]]) -> "Tensor":
        """A tensor whose elements are these flat runs, end to end."""

        def pieces() -> list[Piece]:
            views = runs()
            starts = itertools.accumulate((view.numel for view in views), initial=0)
            return [Piece((start,), view) for start, view in zip(starts, views, strict=False)]

        return cls(dtype, shape, dtype, (math.prod(shape),), pieces)

    @property
    def nbytes(self) -> int:
        return math.prod(self.grid) * self.dtype.size

    def to(self, dtype: Dtype | None) -> "Tensor":
        return self._replace(dtype=dtype) if dtype and self.stored.castable else self

    def blocks(self) -> Iterator[Bits]:
        """The elements in row-major order. A block is valid until the next one is asked for."""
        if not self.nbytes:
            return
        pieces, limit = self.pieces(), BLOCK_BYTES // self.stored.size
        for piece in pieces:
            if piece.view.dtype != self.stored:
                raise Unconvertible(f"{piece.view.path} holds {piece.view.dtype.name}, not {self.stored.name}.")
        dimensions = (len(pieces), len(self.grid))
        firsts = np.array([piece.corner for piece in pieces], np.int64).reshape(dimensions)
        ends = firsts + np.array([piece.view.shape for piece in pieces], np.int64).reshape(dimensions)
        buffer = np.empty(min(limit, math.prod(self.grid)), self.stored.bits)
        with _Reader() as reader:
            for corner, shape in _boxes(self.grid, limit):
                block, filled = buffer[: math.prod(shape)], 0
                origin = np.array(corner, np.int64)
                low, high = np.maximum(firsts, origin), np.minimum(ends, origin + np.array(shape, np.int64))
                for index in np.flatnonzero((low < high).all(axis=1)).tolist():
                    view = pieces[index].view.box((low - firsts)[index].tolist(), (high - low)[index].tolist())
                    window: Any = (*map(slice, low[index] - origin, high[index] - origin), ...)
                    reader.fill(block.reshape(shape)[window], view)
                    filled += view.numel
                if filled != block.size:
                    raise Unconvertible(f"The partitions of a tensor of shape {self.shape} do not add up to it.")
                yield cast(block, self.stored, self.dtype)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _boxes(shape: Shape, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a shape into boxes of at most `limit` elements that follow each other in row-major order."""
    if not shape:
        yield (), ()
        return
    axis, inner = next((axis, inner) for axis, inner in enumerate(row_major(shape)) if inner <= limit)
    rows, rest = limit // inner, shape[axis + 1 :]
    for outer in itertools.product(*map(range, shape[:axis])):
        for row in range(0, shape[axis], rows):
            yield (*outer, row, *(0 for _ in rest)), (*(1 for _ in outer), min(rows, shape[axis] - row), *rest)


class _Reader:
    """Plain reads, with one file open at a time. A mapped file that the trainer truncates would kill the process."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._descriptor = -1

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, *_: object) -> None:
        if self._path:
            os.close(self._descriptor)
            self._path = None

    def fill(self, target: Bits, view: View) -> None:
        size = view.dtype.size
        if view.is_contiguous and target.flags.c_contiguous:
            self._read(target.reshape(-1), view)
        elif view.span * size <= 4 * view.numel * size + _GAP_BYTES:
            self._read(span := np.empty(view.span, target.dtype), view)
            target[...] = np.ndarray(view.shape, target.dtype, span, strides=[step * size for step in view.strides])
        else:
            # Mostly gaps, as in a few rows of a transposed matrix: halve it where the gaps are widest.
            axis = max(range(target.ndim), key=lambda axis: view.strides[axis] * (view.shape[axis] > 1))
            corner, half = [0] * target.ndim, view.shape[axis] // 2
            for part in np.split(target, [half], axis):
                self.fill(part, view.box(corner, part.shape))
                corner[axis] = half

    def _read(self, target: Bits, view: View) -> None:
        if view.path != self._path:
            self.__exit__()
            self._descriptor, self._path = os.open(view.path, os.O_RDONLY), view.path
        rest, position = target.data.cast("B"), view.start
        while rest:
            if not (count := os.preadv(self._descriptor, [rest], position)):
                raise Unconvertible(f"{view.path} is truncated: it ends before byte {position}.")
            rest, position = rest[count:], position + count
