"""The checkpoints of a run, as its recorder sees them come."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.curves.placing import SLACK, logged_step
from trainflow.curves.points import Point, Save

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_LONGEST_REST = 60
"""After a slow scan, which may only have waited out an error."""


class SeenSaves:
    """A rollback has to know those too that have been deleted since, for the store may have them."""

    def __init__(self, scanner: Scanner, recorded: Sequence[Save]) -> None:
        self._scanner = scanner
        self._placed = {save.name: save for save in recorded}
        self._new: dict[str, Save] = {}
        """Too little has been logged after these to be sure of their place."""
        self._next_scan, self._last_found = 0.0, time.monotonic()

    def scan(self, *, at_once: bool = False, ended: bool = False) -> None:
        began, scanner = time.monotonic(), self._scanner
        if began < self._next_scan and not at_once:
            return
        for checkpoint in scanner.complete(ended):
            if checkpoint.name in self._placed or checkpoint.name in self._new:
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                when = self._saved_at(checkpoint)
                self._new[checkpoint.name] = Save(checkpoint.name, checkpoint.step, when, checkpoint.step)
                self._last_found = began
        pause = min(max(_SHORTEST_PAUSE, (began - self._last_found) / 10), _LONGEST_PAUSE)
        self._next_scan = time.monotonic() + max(pause, min(50 * (time.monotonic() - began), _LONGEST_REST))

    def _saved_at(self, checkpoint: Checkpoint) -> float:
        """By this host's clock. A full disk does not show its own, and a time that is too late makes no save good."""
        try:
            return checkpoint.sure_saved_at() - disk.sure_lead(self._scanner.directory)
        except OSError as error:
            if disk.is_full(error):
                return time.time()
            raise

    def in_use(self, points: Sequence[Point]) -> list[Save]:
        """Those that are not set aside."""
        saves = self._placed | {name: _placed(save, points) for name, save in self._new.items()}
        return [save for save in saves.values() if save.name not in self._scanner.set_aside]

    def place_before(self, first: int, given: int) -> list[Save]:
        """An attempt that was `given` a checkpoint has logged its `first` step. Returns the saves that this moves.

        Nothing is logged after an attempt's last save, so its number was believed, though it may count tokens.
        """
        too_late = (save for save in self._placed.values() if save.step <= given and save.logged_step > first)
        moved = {save.name: replace(save, logged_step=first - 1) for save in too_late}
        self._placed |= moved
        return list(moved.values())

    def news(self, points: Sequence[Point]) -> list[Save]:
        """Those to be recorded: each at first sight, and once more if its place then turns out to be another."""
        found = []
        for save in [_placed(one, points) for one in self._new.values()]:
            if save != self._placed.get(save.name):
                found.append(save)
                self._placed[save.name] = save
            if points[-1].time >= save.time + SLACK:
                del self._new[save.name]
        return found


def _placed(save: Save, points: Sequence[Point]) -> Save:
    return replace(save, logged_step=logged_step(save.step, save.time, points))
