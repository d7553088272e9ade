"""An attempt's time between each logged step and the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainflow.curves.points import Save
from trainflow.curves.traces import Trace

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Intervals:
    """Interval `i` leads from point `i` to the next. Only points with a time count."""

    steps: Integers
    times: Floats
    saves: Sequence[Save]
    save_places: Integers
    """The interval in which each save began. -1 is before the first point, and `len(self)` after the last."""

    @classmethod
    def of(cls, trace: Trace, saves: Sequence[Save], start: float, end: float) -> Self:
        steps, times = np.asarray(trace.steps, np.int64), np.asarray(trace.times, np.float64)
        is_timed = np.isfinite(times)
        steps, times = steps[is_timed], np.maximum.accumulate(times[is_timed].clip(start, max(start, end)))
        # A save in the background is complete long after its step, and some trainers log a step after saving it.
        by_step = np.searchsorted(steps, [save.logged_step for save in saves], side="right")
        by_time = np.searchsorted(times, [save.time for save in saves], side="left")
        return cls(steps, times, saves, np.minimum(by_step, by_time) - 1)

    def __len__(self) -> int:
        return max(len(self.steps) - 1, 0)

    @property
    def seconds(self) -> Floats:
        return np.diff(self.times)

    @property
    def counts(self) -> Integers:
        """Of the steps in each."""
        return np.diff(self.steps)

    @property
    def paces(self) -> Floats:
        """Seconds a step."""
        return self.seconds / self.counts

    @property
    def has_no_save(self) -> Flags:
        return ~np.isin(np.arange(len(self)), self.save_places)
