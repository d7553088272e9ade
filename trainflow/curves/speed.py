"""The rule for a lasting fall in speed."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

_SLOW = 1.25
_SHORTEST_LAP = 1.0
"""Seconds. The times of steps that are closer than that say little."""
_FEWEST_LAPS = 10
_SHORTEST_FALL, _LONGEST_FALL = 30, 600


@dataclass(frozen=True)
class Slowdown:
    attempt: int
    step: int
    """The last at the old speed."""
    before: float
    after: float
    """Both are seconds for a step."""


class SpeedWatch:
    """Is given each logged step of one attempt. `usual` is the seconds for a step in the attempts before."""

    def __init__(self, attempt: int, usual: float | None = None) -> None:
        self._attempt = attempt
        self._paces = deque([usual] * 2 * _FEWEST_LAPS if usual else [], maxlen=200)
        self._marks = deque[tuple[int, float]](maxlen=200)
        self._latest = 0, 0.0
        self._slow: list[float] = []
        self._slow_since = 0, 0.0

    @property
    def usual(self) -> float | None:
        return median(self._paces) if len(self._paces) >= _FEWEST_LAPS else None

    @property
    def steps_per_second(self) -> float | None:
        """Lately, with the saves and all else that comes between steps."""
        (first, began), (last, ended) = self._marks[0] if self._marks else self._latest, self._latest
        return (last - first) / (ended - began) if ended > began else None

    def add(self, step: int, time: float) -> Slowdown | None:
        """Each fall is told once. The speed that it has led to then counts as the usual one."""
        if math.isnan(time):
            return None
        self._latest = step, time
        if self._marks and time - self._marks[-1][1] < _SHORTEST_LAP:
            return None
        self._marks.append(self._latest)
        if len(self._marks) == 1:
            return None
        before = self._marks[-2]
        pace, usual = (time - before[1]) / (step - before[0]), self.usual
        if not usual or (not self._slow and pace <= _SLOW * usual):
            self._paces.append(pace)
            return None
        self._slow_since = self._slow_since if self._slow else before
        self._slow.append(pace)
        last = self._slow[-_FEWEST_LAPS:]
        if 2 * sum(one > _SLOW * usual for one in last) <= len(last):
            self._slow = []
        # In a run of weeks, a slow minute is nothing to tell of.
        lasting = min(max(_SHORTEST_FALL, step * usual / 10), _LONGEST_FALL)
        if len(self._slow) < 2 * _FEWEST_LAPS or time - self._slow_since[1] < lasting:
            return None
        found = Slowdown(self._attempt, self._slow_since[0], usual, median(self._slow))
        self._paces, self._slow = deque(self._slow, maxlen=self._paces.maxlen), []
        return found
