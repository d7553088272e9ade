"""A curve, in characters."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

_ROWS = 8
_BLANK = 0x2800
_DOTS = (0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80)
"""The bit of each dot in a Braille character, by row and column."""
_OFF_THE_CHART = 20
"""Times the median. What is higher is drawn at the top."""


def chart(curve: Sequence[Sequence[Any]], width: int, plain: bool = False) -> list[str]:
    """`curve` has steps, each with its loss or None for NaN. `plain` is for a terminal that has only ASCII."""
    losses = [loss for _, loss in curve if loss is not None]
    if len(curve) < 2 or not losses:
        return []
    low, high, first, last = min(losses), max(losses), curve[0][0], curve[-1][0]
    high = min(high, _OFF_THE_CHART * median(losses)) if median(losses) > 0 else high
    labels = {0: f"{high:.4g}", _ROWS - 1: f"{low:.4g}"}
    margin = max(map(len, labels.values()))
    columns = max(10, width - margin - 3)

    def x_of(step: int) -> int:
        return int(0.5 + (step - first) / (last - first) * (2 * columns - 1))

    def y_of(loss: float) -> int:
        return int(0.5 + (high - min(loss, high)) / ((high - low) or 1) * (4 * _ROWS - 1))

    cells = [[0] * columns for _ in range(_ROWS)]
    dots = [None if loss is None else (x_of(step), y_of(loss)) for step, loss in curve]
    for start, end in pairwise([*dots, None]):
        for x, y in _line(start, end or start) if start else ():
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    rows = [[" " if not cell else "*" if plain else chr(_BLANK + cell) for cell in row] for row in cells]
    for step in (step for step, loss in curve if loss is None):
        rows[0][x_of(step) // 2] = "x"
    lines = [
        f"{labels.get(number, ''):>{margin}} {'|' if plain else '│'}{''.join(row)}" for number, row in enumerate(rows)
    ]
    return [*map(str.rstrip, lines), f"{'':{margin}}  {first}{last:>{columns - len(str(first))}}"]


def _line(start: tuple[int, int], end: tuple[int, int]) -> list[tuple[int, int]]:
    across, down = end[0] - start[0], end[1] - start[1]
    length = max(abs(across), abs(down), 1)
    return [
        (start[0] + round(across * part / length), start[1] + round(down * part / length)) for part in range(length + 1)
    ]
