"""A run's goodput, from its recorded submissions, attempts, steps and checkpoints."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.curves.standing import read_standing
from trainflow.curves.traces import read_saves, read_traces
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.watch import Status
from trainflow.runs.goodput.advice import InUse, largest_losses
from trainflow.runs.goodput.measuring import timings_of
from trainflow.runs.goodput.splitting import split
from trainflow.runs.goodput.totals import Goodput
from trainflow.runs.run import Run


def measure(run: Run, status: Status, save_seconds: float | None = None) -> Goodput:
    """Account for a run's time until now."""
    attempts, checkpoints = list(status.attempts), run.scanner().complete(ended=status.phase.is_over)
    if attempts and (live := attempts[-1]).ended is None:
        times = [(one.step, one.saved_at() or 0) for one in checkpoints]
        attempts[-1] = replace(live, saved=[(step, when) for step, when in times if when > live.started])
    by_files = _save_seconds(checkpoints[-1]) if checkpoints else None
    return account_for(run, status, attempts, time.time(), save_seconds, by_files)


def account_for(
    run: Run,
    status: Status,
    attempts: Sequence[Attempt],
    now: float,
    save_seconds: float | None,
    estimated_save_seconds: float | None,
) -> Goodput:
    """A save takes `save_seconds` if the user has given them, or else what is measured, or else the estimate."""
    submissions = {number: run.jobs.submission(number) for number in range(1, run.jobs.last("submission") + 1)}
    changed_after = [change.submissions for change in run.changes]
    timings = timings_of(attempts, submissions, read_traces(run.jobs), read_saves(run.jobs), now, changed_after)
    goodput = Goodput(list(split(attempts, submissions, status, now, timings)), list(attempts), None, timings)
    known = (save_seconds or None, goodput.measured_save_seconds, estimated_save_seconds)
    goodput = replace(goodput, save_seconds=next((seconds for seconds in known if seconds is not None), None))
    in_use = InUse(
        recovery=run.experiment.recovery,
        metrics=run.experiment.metrics,
        node_local=run.experiment.code.node_local,
        time_limit=status.submission.time_limit if status.submission else None,
        on_slurm=any(submission.executor == "slurm" for submission in submissions.values()),
    )
    left = next((one for one in read_standing(run.jobs).divergences if one.action == "notify"), None)
    return replace(goodput, remedies=largest_losses(goodput, in_use), trained_on_after=left)


def _save_seconds(checkpoint: Checkpoint) -> float | None:
    """From the birth of its first file to the last write. Python cannot read a birth time on Linux, and `stat` can."""
    with suppress(CheckpointGone, OSError):
        written = [path.stat().st_mtime for path in checkpoint.files().values()]
        answer = subprocess.run(["stat", "-c", "%.3W", checkpoint.path], capture_output=True, text=True).stdout
        born = [float(answer)] if answer.strip().replace(".", "").isdigit() and float(answer) else []
        return (max(written) - min(written + born)) or None
    return None
