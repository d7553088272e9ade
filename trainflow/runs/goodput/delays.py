"""What held training up between an attempt's first logged step and its last."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainflow.runs.goodput.intervals import Floats, Intervals
from trainflow.runs.goodput.pace import UsualPace, lasting_paces
from trainflow.runs.goodput.uses import Use


class Delay(NamedTuple):
    after_step: float
    use: Use
    seconds: float


@dataclass(frozen=True)
class Excess:
    """The seconds of each interval that were not its steps' at the usual pace."""

    saving: Floats
    pauses: Floats
    lasting: Floats


def excess_of(intervals: Intervals, usual: UsualPace) -> Excess:
    seconds, counts, paces = intervals.seconds, intervals.counts, lasting_paces(intervals, usual)
    over = np.maximum(seconds - paces * counts, 0)
    least = usual.least_pause(paces * counts)
    saving = np.minimum(over, _until_complete(intervals, paces))
    pauses = np.where(over - saving > least, over - saving, 0)
    # A save goes on for a moment after its last write.
    saving = np.where(intervals.has_no_save, 0, over - pauses)
    lasting = np.where(paces > usual.step_seconds, seconds - saving - pauses - usual.step_seconds * counts, 0)
    return Excess(saving, pauses, np.maximum(lasting, 0))


def delays_of(intervals: Intervals, excess: Excess, together: int) -> list[Delay]:
    """The slow time of `together` intervals is one delay, so that a million steps do not make as many."""
    first_steps: dict[int, int] = {}
    for save, place in zip(intervals.saves, intervals.save_places.tolist(), strict=True):
        if 0 <= place < len(intervals):
            first_steps.setdefault(
                place, min(max(save.logged_step, intervals.steps[place]), intervals.steps[place + 1])
            )
    delays = [Delay(float(step), Use.SAVING, float(excess.saving[place])) for place, step in first_steps.items()]
    if len(intervals):
        starts = np.arange(0, len(intervals), together)
        slow = np.add.reduceat(excess.pauses + excess.lasting, starts)
        delays += [Delay(float(intervals.steps[starts[at]]), Use.SLOW, float(slow[at])) for at in np.flatnonzero(slow)]
    return delays


def _until_complete(intervals: Intervals, paces: Floats) -> Floats:
    """For each interval, the longest that its saves can have held training up."""
    is_inside = (intervals.save_places >= 0) & (intervals.save_places < len(intervals))
    places = intervals.save_places[is_inside]
    steps = np.array([save.logged_step for save in intervals.saves], np.int64)[is_inside]
    times = np.array([save.time for save in intervals.saves], np.float64)[is_inside]
    # One that does not count steps is placed at the next logged one, and may have begun anywhere before it.
    trained = np.where(steps < intervals.steps[places + 1], np.maximum(steps - intervals.steps[places], 0), 0)
    longest = np.zeros(len(intervals))
    np.maximum.at(longest, places, times - intervals.times[places] - trained * paces[places])
    return longest
