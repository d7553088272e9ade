"""Writing down how far an attempt got, by its own runner or, if that died, by whoever comes next."""

import time
from contextlib import suppress
from dataclasses import replace

from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.slurm_queue import failed_nodes
from trainflow.jobs.spec import Training


def complete_checkpoints(training: Training | None) -> list[Checkpoint]:
    """Oldest first. Only for when no trainer runs."""
    return Scanner(training.checkpoint_dir, training.layout).complete(ended=True) if training else []


def closed(attempt: Attempt, training: Training | None, ended: float | None = None) -> Attempt:
    checkpoints = complete_checkpoints(training)
    saved = []
    for checkpoint in checkpoints:
        is_new = attempt.resume_step is None or checkpoint.step > attempt.resume_step
        if is_new and (when := checkpoint.saved_at()) is not None:
            saved.append((checkpoint.step, when - disk.lead(checkpoint.directory)))
    last_step = checkpoints[-1].step if checkpoints else None
    return replace(attempt, ended=ended or time.time(), last_step=last_step, saved=saved)


def close_abandoned(folder: JobFolder, attempt: Attempt, outcome: Outcome, detail: str) -> None:
    """Close an attempt whose runner is gone. What the runner had already found out stands."""
    submission = folder.submission(attempt.submission)
    if not attempt.outcome:
        bad_nodes = failed_nodes(attempt.nodes, submission.cluster) if submission.executor == "slurm" else {}
        attempt = replace(attempt, outcome=outcome, detail=detail, bad_nodes=bad_nodes)
    signs_of_life = [attempt.started]
    for path in disk.glob(folder.reports(attempt.number), "*"):
        with suppress(FileNotFoundError):
            signs_of_life.append(disk.current_stat(path).st_mtime - disk.lead(folder.path))
    folder.write_attempt(closed(attempt, submission.spec.training, ended=max(signs_of_life)))
