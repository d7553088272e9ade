"""Measuring one attempt, from the times of its logged steps and its saves."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainflow.curves.points import Save
from trainflow.curves.traces import Trace
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.runs.goodput.delays import Delay, Excess, delays_of, excess_of
from trainflow.runs.goodput.intervals import Intervals
from trainflow.runs.goodput.kept import Fates
from trainflow.runs.goodput.pace import UsualPace
from trainflow.runs.goodput.uses import Mark, Use

_WAITS_FOR_ITS_SAVE = {Outcome.FINISHED, Outcome.STOPPED_EARLY, Outcome.STOPPED, Outcome.INTERRUPTED}
_LAST_SAVES = 2
"""A trainer may end with one that is due and a final one."""


@dataclass(frozen=True)
class Timing:
    """One attempt, as measured."""

    marks: list[Mark]
    steps: dict[Use, int]
    """Only those that it is known to have trained."""
    step_seconds: float
    saves: Sequence[Save]
    lasting_seconds: float
    """The part of its slow time that was a lasting fall in speed, and no pause."""
    writing_seconds: float = 0
    """How long after its step a save is usually complete."""


def covers_its_attempt(intervals: Intervals) -> bool:
    """False where there is no point, or the trainer went on saving when its steps were no longer read."""
    return bool(intervals.steps.size) and sum(one.time > intervals.times[-1] for one in intervals.saves) <= _LAST_SAVES


def timing_of(
    attempt: Attempt, trace: Trace, intervals: Intervals, usual: UsualPace, fates: Fates, end: float, together: int = 1
) -> Timing:
    """`intervals` cover the attempt. `delays_of` describes `together`."""
    excess = excess_of(intervals, usual)
    # A trainer that skips steps may log its first one far beyond its checkpoint.
    first_steps = min(max(trace.steps[0] - trace.after, 1), usual.logged_every) + intervals.steps[0] - trace.steps[0]
    began = max(attempt.started, intervals.times[0] - first_steps * usual.step_seconds)
    marks = [
        Mark(Use.STARTING, float(began)),
        *_until_last_point(intervals, excess, fates, min(trace.after, trace.steps[0] - 1), began, together),
        *_after_last_point(attempt, intervals, excess, usual, fates, trace.steps[-1], end),
    ]
    last_step = max([trace.steps[-1], *(save.logged_step for save in intervals.saves)])
    steps = fates.count(trace.after, max(last_step, trace.after))
    return Timing(marks, steps, usual.step_seconds, intervals.saves, float(excess.lasting.sum()), _writing(intervals))


def _until_last_point(
    intervals: Intervals, excess: Excess, fates: Fates, after: int, began: float, together: int
) -> list[Mark]:
    last = float(intervals.steps[-1])
    turns = [step for step in (fates.kept_to, fates.rolled_back_to) if after < step < last]
    delays = [*delays_of(intervals, excess, together), *(Delay(step, Use.SLOW, 0) for step in [*turns, last])]
    delays.sort(key=lambda delay: delay.after_step)
    delayed = np.concatenate([[0], np.cumsum(excess.saving + excess.pauses + excess.lasting)])
    # When each delay would have begun, had there been none before it.
    undelayed = np.interp(
        [delay.after_step for delay in delays],
        np.concatenate([[after], intervals.steps]),
        np.concatenate([[began], intervals.times - delayed]),
    )
    marks, so_far = [], 0.0
    for delay, when in zip(delays, undelayed.tolist(), strict=True):
        marks.append(Mark(fates.of(delay.after_step), when + so_far))
        so_far += delay.seconds
        marks.append(Mark(delay.use, when + so_far))
    return marks


def _after_last_point(
    attempt: Attempt, intervals: Intervals, excess: Excess, usual: UsualPace, fates: Fates, logged_to: int, end: float
) -> list[Mark]:
    step, clock, marks = int(intervals.steps[-1]), float(intervals.times[-1]), []
    quiet = min(attempt.quiet_since or end, end)
    # It may have trained until just before the next step that it would have logged.
    trained_to = logged_to + usual.logged_every - 1
    if saves := [save for save in intervals.saves if save.time > clock]:
        saved_to, complete = max(step, *(save.logged_step for save in saves)), min(saves[-1].time, end)
        held = max(complete - clock - (saved_to - step) * usual.step_seconds, 0)
        # One that does not count steps is placed just after the last logged one, whatever was trained since.
        is_placed = saves[-1].step == saved_to or saved_to != step + 1 or usual.logged_every == 1
        if attempt.outcome in _WAITS_FOR_ITS_SAVE and is_placed:
            trained_to = saved_to
        else:  # Training may have gone on meanwhile.
            held = min(held, len(saves) * _usual_save(intervals, excess, otherwise=held if is_placed else 0))
        marks += [Mark(fates.of(saved_to), complete - held), Mark(Use.SAVING, complete)]
        step, clock = saved_to, complete
    if attempt.ended is None and attempt.quiet_since is None:
        return [*marks, Mark(fates.of(math.inf), end)]
    marks.append(Mark(fates.of(step + 1), min(clock + max(trained_to - step, 0) * usual.step_seconds, quiet)))
    return [*marks, Mark(Use.ENDING, quiet), Mark(Use.HUNG, end)]


def _writing(intervals: Intervals) -> float:
    logged = [save for save in intervals.saves if intervals.steps[0] <= save.logged_step <= intervals.steps[-1]]
    began = np.interp([save.logged_step for save in logged], intervals.steps, intervals.times)
    return max(float(np.median([save.time for save in logged] - began)), 0) if logged else 0


def _usual_save(intervals: Intervals, excess: Excess, otherwise: float) -> float:
    held = excess.saving[~intervals.has_no_save].tolist()
    return statistics.median(held) if held else otherwise
