"""Measuring each attempt of a run that has logged enough steps."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainflow.curves.points import Save
from trainflow.curves.traces import Trace
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.folder import Submission
from trainflow.runs.goodput.intervals import Intervals
from trainflow.runs.goodput.kept import fates_of, newest_kept, saves_by_attempt
from trainflow.runs.goodput.pace import usual_pace
from trainflow.runs.goodput.timing import Timing, covers_its_attempt, timing_of

_MOST_SLOW_STRETCHES = 2000
"""About as many as a picture can show."""


def timings_of(
    attempts: Sequence[Attempt],
    submissions: Mapping[int, Submission],
    traces: Sequence[Trace],
    saves: Sequence[Save],
    now: float,
    changed_after: Sequence[int] = (),
) -> dict[int, Timing]:
    """By attempt. `changed_after` are the submissions after which the run took on other settings."""
    trace_of = {trace.attempt: trace for trace in traces}
    own_saves, limits = saves_by_attempt(attempts, saves), newest_kept(attempts, trace_of)
    alike: dict[tuple[int, int, int], list[tuple[Attempt, Intervals, int]]] = defaultdict(list)
    skips_to = 0
    for attempt in attempts:
        if trace := trace_of.get(attempt.number):
            own = _with_unrecorded(own_saves[attempt.number], attempt, trace)
            intervals = Intervals.of(trace, own, attempt.started, attempt.ended or now)
            submission, settings = submissions[attempt.submission], bisect_left(changed_after, attempt.submission)
            if covers_its_attempt(intervals):
                alike[submission.tasks, submission.gpus, settings].append((attempt, intervals, skips_to))
        if attempt.divergence:
            skips_to = max(skips_to, attempt.divergence.found_at)

    timings, together = {}, 1 + sum(len(trace.steps) for trace in traces) // _MOST_SLOW_STRETCHES
    for group in alike.values():
        if usual := usual_pace([(intervals, skips_to) for _, intervals, skips_to in group]):
            for attempt, intervals, _ in group:
                trace, end = trace_of[attempt.number], attempt.ended or now
                fates = fates_of(attempt, trace, intervals.saves, limits[attempt.number])
                timings[attempt.number] = timing_of(attempt, trace, intervals, usual, fates, end, together)
    return timings


def _with_unrecorded(saves: Sequence[Save], attempt: Attempt, trace: Trace) -> list[Save]:
    """A job that was killed may not have recorded its last save, and no later one may have run yet."""
    known, found = {save.step for save in saves}, list(saves)
    for step, when in attempt.saved:
        if step not in known and when > max(attempt.started, saves[-1].time if saves else 0):
            logged = bisect_right(trace.times, when)
            found.append(Save("", step, when, trace.steps[logged - 1] if logged else trace.after))
    return found
