"""Which of each attempt's work is part of the run as it stands."""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainflow.curves.points import Save
from trainflow.curves.traces import Trace
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.runs.goodput.uses import Use

_NOTHING = -1
"""Lower than any checkpoint's step."""


@dataclass(frozen=True)
class Fates:
    """What became of an attempt's logged steps."""

    kept_to: float
    rolled_back_to: float
    rest: Use

    def of(self, step: float) -> Use:
        if step <= self.kept_to:
            return Use.PRODUCTIVE
        return Use.ROLLED_BACK if step <= self.rolled_back_to else self.rest

    def count(self, after: int, last: int) -> dict[Use, int]:
        """How many of these steps met each."""
        kept = int(min(max(self.kept_to, after), last))
        rolled_back = int(min(max(self.rolled_back_to, kept), last))
        return {Use.PRODUCTIVE: kept - after, Use.ROLLED_BACK: rolled_back - kept, self.rest: last - rolled_back}


def has_diverged(attempt: Attempt) -> bool:
    """Only its end tells which checkpoint the run has gone back to."""
    return attempt.ended is not None and (attempt.outcome is Outcome.DIVERGED or attempt.divergence is not None)


def newest_kept(attempts: Sequence[Attempt], trained: Collection[int]) -> dict[int, float]:
    """For each attempt, the step above which the run has gone back from its checkpoints, in their own numbers.

    `trained` are the attempts that have logged a step. One that never ran may have found no checkpoint at all.
    """
    limits, limit = {}, math.inf
    for attempt in reversed(attempts):
        if has_diverged(attempt):
            limit = min(limit, _NOTHING if attempt.last_step is None else attempt.last_step)
        limits[attempt.number] = limit
        has_run = attempt.resume_step is not None or attempt.made_progress or attempt.number in trained
        # What an attempt went back from may have been taken back since, if nothing of its own was kept.
        is_built_on = limit == math.inf or (attempt.made_progress and limit <= (attempt.last_step or 0))
        if has_run and is_built_on:
            limit = min(limit, _NOTHING if attempt.resume_step is None else attempt.resume_step)
    return limits


def fates_of(attempt: Attempt, trace: Trace, saves: Sequence[Save], newest_kept: float) -> Fates:
    """`saves` are its own."""
    saved_to = max((save.logged_step for save in saves), default=trace.after)
    kept_to = trace.until
    if kept_to == math.inf and attempt.outcome is not Outcome.FINISHED:
        kept_to = saved_to
    if any(save.step > newest_kept for save in saves):
        kept = [save.logged_step for save in saves if save.step <= newest_kept]
        kept_to = min(kept_to, max(kept, default=trace.after))
    rolled_back_to = math.inf if has_diverged(attempt) else saved_to
    return Fates(kept_to, rolled_back_to, Use.LOST if attempt.ended else Use.UNSAVED)


def saves_by_attempt(attempts: Sequence[Attempt], saves: Sequence[Save]) -> dict[int, list[Save]]:
    """By their times, since the last save of a job that was killed is recorded by the next."""
    starts = [attempt.started for attempt in attempts]
    found: dict[int, list[Save]] = {attempt.number: [] for attempt in attempts}
    for save in saves:
        if place := bisect_right(starts, save.time):
            found[attempts[place - 1].number].append(save)
    return found
