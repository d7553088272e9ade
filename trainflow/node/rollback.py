"""Taking a run back to before a divergence. No trainer runs meanwhile, and it is safe to repeat."""

from collections.abc import Sequence

from trainflow import disk
from trainflow.checkpoints import Scanner
from trainflow.checkpoints.aside import SetAside
from trainflow.checkpoints.going_back import set_aside
from trainflow.curves import traces
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Training


def roll_back(folder: JobFolder, training: Training, divergence: Divergence, attempts: Sequence[Attempt]) -> None:
    """Set aside all that is later than the last good checkpoint on the disk.

    If the trainer has deleted every good one, only the bad are set aside, and a flow restores the newest of the rest.
    """
    scanner = Scanner(training.checkpoint_dir, training.layout)
    local, good = scanner.complete(ended=True), divergence.checkpoint.step if divergence.checkpoint else -1
    step = max((one.step for one in local if one.step <= good), default=good)
    if not divergence.checkpoint and _knows_all_saves(folder, attempts):
        folder.note_saved(False)
    reason = f"attempt {divergence.attempt} diverged: {divergence.what}"
    known = {one.name for one in local} | scanner.set_aside.keys()
    for save in traces.read_saves(folder):
        if save.step > step and save.name not in known:  # The store may have it, so its name is taken.
            scanner.aside.add(SetAside(save.name, save.step, reason))
    for checkpoint in reversed(local):
        if checkpoint.step > step:
            set_aside(scanner, checkpoint, reason, attempt=0)


def still_to_undo(attempt: Attempt) -> Divergence | None:
    """Its divergence, if its leader died before it had rolled that back."""
    if not (divergence := attempt.divergence) or attempt.last_step is None:
        return None
    return divergence if not divergence.checkpoint or attempt.last_step > divergence.checkpoint.step else None


def _knows_all_saves(folder: JobFolder, attempts: Sequence[Attempt]) -> bool:
    """Whether the curve is recorded from the run's very start."""
    recorded = (one for one in attempts if disk.exists(traces.path_of(folder, one.number, traces.STEPS)))
    return next(recorded, attempts[-1]).resume_step is None
