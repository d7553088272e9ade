"""Which node moves which bytes."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Self

from trainflow.store.content import MIB, Part

LEAST_SAVING = 16 * MIB
"""What one more node must take off the share of each other. A larger job waits longer in the queue."""


class FilePiece(NamedTuple):
    """Parts of one file that follow each other."""

    file: str
    start: int
    size: int
    part_size: int

    @classmethod
    def whole(cls, file: str, size: int) -> Self:
        """A file that is not to be divided."""
        return cls(file, 0, size, size or 1)

    def parts(self) -> list[Part]:
        """With the numbers that they have in the file. An empty file is one empty part."""
        end, step = self.start + self.size, self.part_size
        return [Part(at // step + 1, at, min(step, end - at)) for at in range(self.start, end or 1, step)]


def pieces_of(file: str, parts: Iterable[Part], part_size: int) -> list[FilePiece]:
    """As few as hold just these parts, which are in order."""
    runs = groupby(enumerate(parts), key=lambda counted: counted[1].number - counted[0])
    neighbours = ([part for _, part in run] for _, run in runs)
    return [FilePiece(file, run[0].start, sum(part.size for part in run), part_size) for run in neighbours]


def nodes_worth(size: int, most: int) -> int:
    """How many nodes this many bytes are worth."""
    nodes = 1
    while nodes < most and size / nodes - size / (nodes + 1) >= LEAST_SAVING:
        nodes += 1
    return nodes


def share_out(pieces: Sequence[FilePiece], nodes: int) -> list[list[FilePiece]]:
    """Each node's pieces, with about as many bytes as any other's.

    Pieces of one part are dealt first. The others fill the nodes up, one after another, and are cut only where a node
    is full: a file server reads ahead for one reader, and takes a lock back from each second writer.
    """
    largest_first = sorted(pieces, key=lambda piece: -piece.size)
    shares: list[list[FilePiece]] = [[] for _ in range(nodes)]
    loads = [(0, 0, node) for node in range(nodes)]
    for piece in largest_first:
        if piece.size <= piece.part_size:
            size, count, node = loads[0]
            shares[node].append(piece)
            heapq.heapreplace(loads, (size + piece.size, count + 1, node))

    waiting = [piece for piece in reversed(largest_first) if piece.size > piece.part_size]
    left = sum(piece.size for piece in pieces)
    for filled, (size, _, node) in enumerate(sorted(loads, key=lambda load: -load[0])):
        fair = left / (nodes - filled)
        while waiting and (fitting := _fitting(waiting[-1], fair - size)):
            piece = waiting.pop()
            shares[node].append(piece._replace(size=fitting))
            size += fitting
            if fitting < piece.size:
                waiting.append(piece._replace(start=piece.start + fitting, size=piece.size - fitting))
                break
        left -= size
    return [sorted(share, key=lambda piece: -piece.size) for share in shares]


def _fitting(piece: FilePiece, room: float) -> int:
    """The bytes of those of its first parts that come nearest to filling the room."""
    if piece.size <= room:
        return piece.size
    return min(piece.size, max(0, round(room / piece.part_size)) * piece.part_size)
