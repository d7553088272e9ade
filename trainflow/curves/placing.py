"""Where on the curve a checkpoint lies. Its own number may count epochs, saves or tokens."""

from bisect import bisect_left
from collections.abc import Sequence

from trainflow.curves.points import Point, Save
from trainflow.jobs.divergence import GoodCheckpoint

SLACK = 2.0
"""Seconds by which a line's time and a checkpoint's may be out of order."""
_LATE = 0.8
"""An asynchronous save is complete some steps after its own."""


def logged_step(step: int, saved: float, points: Sequence[Point]) -> int:
    """Its own number, if the steps that were logged around its time bear that out. Else the next that was logged.

    Steps that were read at once have their times by guess, so a number is too high only if it is above them all,
    and above the one that is to be logged next.
    """
    before, at, after = (bisect_left(points, saved + lead, key=lambda one: one.time) for lead in (-SLACK, 0, SLACK))
    is_too_low = before > 0 and step < _LATE * points[before - 1].step
    is_too_high = after < len(points) and step > next_step(points)
    if not is_too_low and not is_too_high:
        return step
    return points[at].step if at < len(points) else points[-1].step + 1


def good_checkpoints(saves: Sequence[Save], last_good: int) -> tuple[GoodCheckpoint | None, GoodCheckpoint | None]:
    """The last from before a divergence, and the last that a good loss has been logged after.

    A step's loss is from before its update, so the two differ where the first is of the last good step itself.
    """

    def last_until(step: int) -> GoodCheckpoint | None:
        found = max((one for one in saves if one.logged_step <= step), key=_age, default=None)
        return GoodCheckpoint(found.name, found.step) if found else None

    return last_until(last_good), last_until(last_good - 1)


def next_step(points: Sequence[Point]) -> int:
    """The one that is to be logged after these, at their last interval."""
    gap = points[-1].step - points[-2].step if len(points) > 1 else 1
    return points[-1].step + gap


def _age(save: Save) -> tuple[int, float]:
    return save.step, save.time
