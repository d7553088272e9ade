"""From rows to points: steps that rise, and times that never fall."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from trainflow import disk
from trainflow.curves.lines import NewLines
from trainflow.curves.points import Point
from trainflow.curves.values import STEPS_END, Row

_MOST_BELOW = 20


class RisingSteps:
    """Drops the repeats of several workers in one log, and of a bar that redraws."""

    def __init__(self) -> None:
        self._highest = -1
        self._last_below = -1
        self._below = 0

    @property
    def problem(self) -> str:
        if self._below < _MOST_BELOW:
            return ""
        return (
            f"the steps went back from {self._highest} and are now at {self._last_below}, so they are left out. "
            "If the counter starts again with each epoch, have `metrics` read one that counts the whole run."
        )

    def accepts(self, step: int) -> bool:
        if self._highest < step < STEPS_END:
            self._highest, self._below = step, 0
            return True
        if step < self._highest and step != self._last_below:
            self._last_below = step
            self._below += 1
        return False

    def of(self, rows: Iterable[Row]) -> list[Row]:
        accepts = self.accepts
        return [row for row in rows if accepts(row[0])]


class FileClock:
    """Tells when the lines of a file were written, from its time at each read. Without `began` it cannot."""

    def __init__(self, path: Path, began: float) -> None:
        self._folder = path.parent
        self._began = began
        self._unread_since = began
        self._last: float | None = None
        self._pace = math.inf
        """Seconds for each point of the last read that had any."""

    def dated(self, rows: list[Row], lines: NewLines) -> list[Point]:
        """Call it after each read, also with no rows."""
        times = self._times(len(rows), lines) if self._began else [math.nan] * len(rows)
        return [Point(step, when, loss, others) for (step, loss, others), when in zip(rows, times, strict=True)]

    def _times(self, count: int, lines: NewLines) -> list[float]:
        polled, self._unread_since = self._unread_since, time.time()
        if not count and lines.share == 1:
            return []
        try:
            modified = lines.modified - disk.sure_lead(self._folder)
        except OSError:  # The file's time may be off by any amount, and later points could not go back from it.
            modified = self._unread_since
        earliest = self._began if self._last is None else self._last
        modified = max(modified, earliest)
        start = min(polled, modified) if self._last is None else self._last
        end = modified
        if lines.share < 1:
            end = self._unread_since = start + (modified - start) * lines.share
        if not count:
            return []
        even = (end - start) / count
        # After a pause, such as a save, the points came at their usual pace. Buffered ones came before the last poll.
        gap = min(even, max(self._pace, (end - polled) / count))
        self._last, self._pace = end, math.inf if self._last is None else even
        return [end - gap * later for later in range(count - 1, -1, -1)]
