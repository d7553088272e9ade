"""What a curve is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

MOST_VALUES = 16
"""How many of a point's `others` are kept."""


class Point(NamedTuple):
    """One logged step."""

    step: int
    time: float
    """When it was logged, by the clock of the job's first node. NaN where that is not known."""
    loss: float
    others: Mapping[str, float]


@dataclass(frozen=True)
class Save:
    """A checkpoint, and where on the curve it lies."""

    name: str
    step: int
    """Its own number, which may count epochs or saves."""
    time: float
    """When it became complete."""
    logged_step: int
    """In the steps that the trainer logs."""


class PointReader(Protocol):
    """Follows what one attempt's trainer writes."""

    @property
    def name(self) -> str:
        """What it reads, in words, such as `Megatron's lines in the log of rank 7`. Empty until it has a point."""

    @property
    def final_step(self) -> int | None:
        """The step that the trainer has said it will end at."""

    @property
    def problem(self) -> str:
        """What keeps it from reading the curve, with the way out. Empty while all is well."""

    @property
    def is_behind(self) -> bool:
        """Whether the last `read` left something unread."""

    def read(self, is_last: bool = False) -> list[Point]:
        """The next points, whose steps rise. It takes little time and memory, however much is unread.

        `is_last` says that the trainer has ended, so that a line without its end counts too.
        """
