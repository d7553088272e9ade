"""The nodes of one transfer. The first decides all, and has the bytes moved in rounds, of which each does a share.

Orders and replies are records on the shared disk. Each attempt of a job has a folder of its own for them, so a reply
is always to this attempt's order. No one here looks for a lost node: Slurm ends the attempt, and starts another.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainflow import disk
from trainflow.errors import TrainflowError
from trainflow.records import read_record, write_record
from trainflow.store.answers import answer_of, result_of
from trainflow.store.errors import Overtaken
from trainflow.store.journal import Journal
from trainflow.store.run_store import RunStore
from trainflow.store.shares import FilePiece, share_out
from trainflow.store.workers import Workers

D = TypeVar("D")
R = TypeVar("R")

_END = "end.json"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25


@dataclass(frozen=True)
class TeamNode:
    """What one node works with."""

    store: RunStore
    workers: Workers
    journal: Journal


Chore = Callable[[TeamNode, FilePiece, D], R]
"""Takes a piece and what the first node says of its file. That and the result are plain JSON values."""


class Team:
    """By default, this process alone."""

    def __init__(self, nodes: int = 1, folder: Path = Path(), journal: Journal | None = None) -> None:
        self.nodes, self._folder, self.journal = nodes, folder, journal or Journal()
        self._round = 0

    def share(
        self,
        chore: Chore[D, R],
        store: RunStore,
        workers: Workers,
        pieces: Sequence[FilePiece],
        details: Mapping[str, D],
    ) -> list[tuple[FilePiece, R]]:
        """For the first node. Returns the pieces as they were cut, in order, each with its result.

        An error is raised only once every node has ended. An upload that was overtaken looks for harm after its last
        write, and what the others get done the next try need not do.
        """
        if not pieces:
            return []
        self._round += 1
        shares = share_out(pieces, self.nodes)
        for node in range(1, self.nodes):
            about = {piece.file: details[piece.file] for piece in shares[node]}
            write_record(self._order(node), {"chore": chore.__name__, "pieces": shares[node], "details": about})
        own = partial(_do, chore, TeamNode(store, workers, self.journal), shares[0], details)
        results: list[R] = []
        errors: list[TrainflowError] = []
        for outcome in own, *(partial(self._results_of, node) for node in range(1, self.nodes)):
            try:
                results += outcome()
            except TrainflowError as error:
                errors.append(error)
        if errors:
            raise next((error for error in errors if isinstance(error, Overtaken)), errors[0])
        done = zip((piece for share in shares for piece in share), results, strict=True)
        return sorted(done, key=lambda one: one[0])

    def dismiss(self) -> None:
        """For the first node, however it ends."""
        if self.nodes > 1:
            write_record(self._folder / _END, {})

    def follow(self, node: int, open_store: Callable[[], RunStore], chores: Iterable[Chore[Any, Any]]) -> None:
        """For each other node: do as ordered, until dismissed."""
        by_name = {chore.__name__: chore for chore in chores}

        def obey(order: Mapping[str, Any]) -> list[Any]:
            if not (chore := by_name.get(order["chore"])):
                raise TrainflowError("The job's nodes have different versions of trainflow. Install one for all.")
            store, pieces = open_store(), [FilePiece(*fields) for fields in order["pieces"]]
            with store.backend.workers(sum(piece.size for piece in pieces)) as workers:
                return _do(chore, TeamNode(store, workers, self.journal), pieces, order["details"])

        while True:
            self._round += 1
            if _await(self._folder / _END, self._order(node)).name == _END:
                return
            write_record(self._reply(node), answer_of(partial(obey, read_record(self._order(node)))))

    def _results_of(self, node: int) -> Any:
        reply = read_record(_await(self._reply(node)))
        for path in self._order(node), self._reply(node):
            with suppress(OSError):
                path.unlink()
        return result_of(reply)

    def _order(self, node: int) -> Path:
        return self._folder / f"order-{self._round}-{node}.json"

    def _reply(self, node: int) -> Path:
        return self._folder / f"reply-{self._round}-{node}.json"


def _do(chore: Chore[D, R], node: TeamNode, pieces: Sequence[FilePiece], details: Mapping[str, D]) -> list[R]:
    return node.workers.files(lambda piece: chore(node, piece, details[piece.file]), pieces)


def _await(*paths: Path) -> Path:
    """The first of them that is there."""
    pause = _SHORTEST_PAUSE
    while True:
        with suppress(OSError):  # A file server that stalls must not cost a share.
            if found := next(filter(disk.exists, paths), None):
                return found
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)
