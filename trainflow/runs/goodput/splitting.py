"""Cutting a run's wall time into stretches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.folder import Submission
from trainflow.jobs.watch import Phase, Status
from trainflow.runs.goodput.kept import has_diverged, newest_kept
from trainflow.runs.goodput.timing import Timing
from trainflow.runs.goodput.uses import Mark, Stretch, Use


class _Marks(NamedTuple):
    marks: Sequence[Mark]
    attempt: int | None = None
    gpus: int = 0
    are_measured: bool = False


def split(
    attempts: Sequence[Attempt],
    submissions: dict[int, Submission],
    status: Status,
    now: float,
    timings: Mapping[int, Timing] | None = None,
) -> Iterator[Stretch]:
    """Stretches that cover the time without gap or overlap, even where the nodes' clocks disagree."""
    timings, groups = timings or {}, []
    limits = newest_kept(attempts, timings)
    for attempt in attempts:
        submission, timing = submissions[attempt.submission], timings.get(attempt.number)
        if not attempt.began_in_place:
            groups += _waiting(submission, attempt.number, attempt.started)
        marks = timing.marks if timing else _estimated(attempt, limits[attempt.number], now)
        groups.append(_Marks(marks, attempt.number, submission.gpus, are_measured=bool(timing)))
    if status.submission and status.phase is Phase.QUEUED:
        groups += _waiting(status.submission, len(attempts) + 1, now)
    clock = groups[0].marks[0].end if groups else now
    for group in groups:
        for use, end in group.marks:
            if end > clock:
                yield Stretch(use, clock, end, group.attempt, group.gpus, group.are_measured)
                clock = end


def _waiting(submission: Submission, attempt: int, until: float) -> list[_Marks]:
    return [_Marks([Mark(Use.NO_JOB, submission.created)]), _Marks([Mark(Use.QUEUED, until)], attempt)]


def _estimated(attempt: Attempt, newest_kept: float, now: float) -> list[Mark]:
    end = attempt.ended or now
    quiet = min(attempt.quiet_since or end, end)
    saves = [min(when, end) for _, when in attempt.saved]
    # A trainer that prints nothing on rank 0 has no start that we can see.
    began = min([attempt.first_output or (attempt.started if saves else quiet), *saves, quiet])
    saved = end if attempt.outcome is Outcome.FINISHED else max(saves, default=began)
    kept = saved
    if any(step > newest_kept for step, _ in attempt.saved):
        kept = max((min(when, end) for step, when in attempt.saved if step <= newest_kept), default=began)
    return [
        Mark(Use.STARTING, began),
        Mark(Use.PRODUCTIVE, kept),
        Mark(Use.ROLLED_BACK, quiet if has_diverged(attempt) else saved),
        Mark(Use.LOST if attempt.ended else Use.UNSAVED, quiet),
        Mark(Use.HUNG, end),
    ]
