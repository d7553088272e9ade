"""Making a run's restored records fit to go on from. No job of the old site may be looked for in this one's queue."""

import time
from dataclasses import replace

from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.folder import End, JobFolder, Submission, Wish
from trainflow.jobs.spec import Spec
from trainflow.jobs.watch import Phase, as_recorded
from trainflow.processes import Process
from trainflow.records import is_on_record
from trainflow.stored.stored_run import StoredRun

_TAKEN_OVER = "TAKEN_OVER"


def fill_gaps(folder: JobFolder, run: StoredRun) -> None:
    """A log may have reached the store without its attempt's record. That number stays taken."""
    last = max([folder.last("attempt"), *run.logged_attempts])
    when, series, submission = run.identity.created, 1, 1
    for number in range(1, last + 1):
        if folder.has_attempt(number):
            known = folder.attempt(number)
            when, series, submission = known.ended or known.started, known.series, known.submission
        else:
            detail = "the store has only its log"
            folder.add_attempt(
                Attempt(number, submission, series, "", when, ended=when, outcome=Outcome.LOST, detail=detail)
            )
    needed = max([folder.last("submission"), *(one.submission for one in folder.attempts())])
    for number in range(1, needed + 1):
        if not is_on_record(folder.records / f"submission-{number}.json"):
            folder.add_submission(_unknown_submission(number, series, when))
            folder.add_end(number, End(_TAKEN_OVER))


def close(folder: JobFolder, run: StoredRun) -> None:
    """Leave it finished if the store has its last checkpoint, and otherwise stopped, which a launch resumes."""
    step = run.checkpoints[-1].step if run.checkpoints else None
    for attempt in folder.attempts():
        if attempt.ended is None:
            folder.write_attempt(_ended(attempt, run))
    if not (submission := folder.current_submission()):
        return
    folder.add_end(submission.number, End(_TAKEN_OVER))
    status = as_recorded(folder)
    if status.phase is Phase.FINISHED:
        if (status.attempts[-1].last_step or 0) <= (step or 0):
            return
        now, detail = time.time(), "its last checkpoint never reached the store"
        numbers = len(status.attempts) + 1, submission.number, submission.series
        folder.add_attempt(Attempt(*numbers, "", now, ended=now, outcome=Outcome.LOST, detail=detail, last_step=step))
    folder.write_wish(Wish.STOP, submission.series)


def saves_of(attempt: Attempt, run: StoredRun) -> list[tuple[int, float]]:
    """The step and time of each stored checkpoint that is later than the one it resumed from."""
    return [(one.step, one.saved) for one in run.checkpoints if one.step > (attempt.resume_step or 0)]


def _ended(attempt: Attempt, run: StoredRun) -> Attempt:
    saved = saves_of(attempt, run)
    ended = max(attempt.started, run.summary.time or 0, *(when for _, when in saved))
    attempt = replace(attempt, ended=ended, saved=saved, last_step=saved[-1][0] if saved else attempt.resume_step)
    if attempt.outcome in {None, Outcome.FINISHED}:  # How far a finished one got is recorded with its end.
        return replace(attempt, outcome=Outcome.LOST, detail="the run went on from its store")
    return attempt


def _unknown_submission(number: int, series: int, when: float) -> Submission:
    return Submission(
        number=number,
        series=series,
        token="",
        job_name="",
        index=0,
        executor="local",
        user="",
        submitter=Process("", 0, "gone"),
        created=when,
        tasks=1,
        gpus=0,
        time_limit=None,
        spec=Spec([], ""),
    )
