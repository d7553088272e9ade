"""How long a step usually takes, and where it took longer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainflow.runs.goodput.intervals import Floats, Intervals

_FEWEST = 3
"""Intervals without a save, to know a pace from."""
_SIGMAS_IN_A_MAD = 1.4826
_WINDOW, _SHORTEST_WINDOW = 15, 7
"""Intervals. A fall in speed is lasting if it shows in the median of so many."""
_LASTING_SHARE, _LASTING_SIGMAS = 0.03, 1.5
_PAUSE_SHARE, _PAUSE_SIGMAS = 0.1, 5
_CLOCK_TICK = 0.01
"""Seconds. A file's time may be this coarse."""
_CHUNK = 2**16


@dataclass(frozen=True)
class UsualPace:
    """That of the attempts with one job shape and the same settings."""

    step_seconds: float
    noise: float
    """The standard deviation of an interval, as a share of its length."""
    logged_every: int

    def least_pause(self, expected: Floats) -> Floats:
        """The excess that is beyond noise, in intervals that should take this long."""
        return np.maximum(expected * max(_PAUSE_SHARE, _PAUSE_SIGMAS * self.noise), _CLOCK_TICK)


def usual_pace(attempts: Sequence[tuple[Intervals, int]]) -> UsualPace | None:
    """Each attempt comes with the step up to which its trainer may skip. None where too few steps are known."""
    paces, counts = [], []
    for intervals, skips_to in attempts:
        is_ordinary = intervals.has_no_save & (intervals.steps[:-1] >= skips_to)
        paces.append(intervals.paces[is_ordinary])
        counts.append(intervals.counts[is_ordinary])
    every = np.concatenate(paces)
    if len(every) < _FEWEST or not (usual := float(np.median(every))):
        return None
    # From one interval to the next, so that a lasting fall in speed does not pass for noise.
    noise = _SIGMAS_IN_A_MAD * float(np.median(np.abs(np.diff(every)))) / 2**0.5 / usual
    return UsualPace(usual, noise, int(np.median(np.concatenate(counts))))


def lasting_paces(intervals: Intervals, usual: UsualPace) -> Floats:
    """Seconds a step around each interval: the usual, or more inside a lasting fall in speed."""
    places = np.flatnonzero(intervals.has_no_save)
    if len(places) < _SHORTEST_WINDOW:
        return np.full(len(intervals), usual.step_seconds)
    around = np.interp(np.arange(len(intervals)), places, _running_median(intervals.paces[places]))
    is_slow = around > usual.step_seconds * (1 + max(_LASTING_SHARE, _LASTING_SIGMAS * usual.noise))
    return np.where(is_slow, around, usual.step_seconds)


def _running_median(values: Floats) -> Floats:
    windows = sliding_window_view(np.pad(values, _WINDOW // 2, mode="symmetric"), _WINDOW)
    # A median copies all of its windows.
    return np.concatenate([np.median(windows[at : at + _CHUNK], axis=1) for at in range(0, len(windows), _CHUNK)])
