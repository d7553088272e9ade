"""A whole curve in a few hundred numbers, for `status` and for the plot of a sweep."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

_MOST_PARTS = 160


class CurveOutline:
    """The mean loss in each of equally long stretches of steps, which double in length as the curve grows."""

    def __init__(self, parts: Iterable[Sequence[Any]] = ()) -> None:
        """`parts` are what `to_json` gave."""
        self._parts = [(step, (mean or 0.0) * count, count) for step, mean, count in parts]
        """The last step, and the sum and number of the finite losses."""
        self._length = 1

    def go_back(self, step: int) -> None:
        self._parts = [part for part in self._parts if part[0] <= step]

    def add(self, step: int, loss: float) -> None:
        self._merge(*((step, loss, 1) if math.isfinite(loss) else (step, 0.0, 0)))
        while len(self._parts) > _MOST_PARTS:
            parts, self._parts, self._length = self._parts, [], 2 * self._length
            for part in parts:
                self._merge(*part)

    def to_json(self) -> list[list[Any]]:
        """Each stretch's last step, its mean loss or None, and how many losses that is of."""
        return [[step, float(f"{total / count:.6g}") if count else None, count] for step, total, count in self._parts]

    def _merge(self, step: int, total: float, count: int) -> None:
        if self._parts and self._parts[-1][0] // self._length == step // self._length:
            _, earlier_total, earlier_count = self._parts.pop()
            total, count = total + earlier_total, count + earlier_count
        self._parts.append((step, total, count))
