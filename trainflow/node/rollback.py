"""Taking a run back to before a divergence. No trainer runs meanwhile, and it is safe to repeat."""

from collections.abc import Sequence

from trainflow import disk
from trainflow.checkpoints import Scanner
from trainflow.checkpoints.aside import SetAside
from trainflow.checkpoints.going_back import set_aside
from trainflow.curves import traces
from trainflow.curves.points import Save
from trainflow.jobs.attempts import GOES_BACK, Attempt
from trainflow.jobs.divergence import Divergence, GoodCheckpoint
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Training


def roll_back(folder: JobFolder, training: Training, divergence: Divergence, attempts: Sequence[Attempt]) -> None:
    """Set aside all that is later than the last good checkpoint, whether or not its trainer has deleted that."""
    scanner, saves = Scanner(training.checkpoint_dir, training.layout), traces.read_saves(folder)
    local, good = scanner.complete(ended=True), divergence.checkpoint
    if not good and _knows_all_saves(folder, attempts):
        folder.note_saved(False)
    later = {one.name for one in local if not good or one.step > good.step} | _later_than(good, saves)
    reason = f"attempt {divergence.attempt} diverged: {divergence.what}"
    deleted = later - {one.name for one in local} - scanner.set_aside.keys()
    for save in saves:
        if save.name in deleted:  # The store may have it, so its name is taken.
            scanner.aside.add(SetAside(save.name, save.step, reason))
    for checkpoint in reversed(local):
        if checkpoint.name in later:
            set_aside(scanner, checkpoint, reason, attempt=0)


def why_wait_for_a_flow(divergence: Divergence | None, newest: int | None, training: Training) -> str | None:
    """What a job cannot do by itself after this rollback. `newest` is the step of the last checkpoint on the disk."""
    if not divergence:
        return None
    if divergence.checkpoint and (newest is None or newest < divergence.checkpoint.step):
        return f"{GOES_BACK} {divergence.checkpoint.name}, which is not on the disk"
    if (newest or 0) < training.planned_from:
        return f"{GOES_BACK} before step {training.planned_from}, where its plan was for other settings"
    return None


def still_to_undo(attempt: Attempt) -> Divergence | None:
    """Its divergence, if its leader died before it had rolled that back."""
    if not (divergence := attempt.divergence) or attempt.last_step is None:
        return None
    return divergence if not divergence.checkpoint or attempt.last_step > divergence.checkpoint.step else None


def _later_than(good: GoodCheckpoint | None, saves: Sequence[Save]) -> set[str]:
    """By their places on the curve too, since a trainer may number some by their step and others by their epoch."""
    names = {save.name for save in saves if not good or save.step > good.step}
    for own in (save for save in saves if good and save.name == good.name):
        names |= {save.name for save in saves if save.logged_step > own.logged_step and save.time > own.time}
    return names


def _knows_all_saves(folder: JobFolder, attempts: Sequence[Attempt]) -> bool:
    """Whether the curve is recorded from the run's very start."""
    recorded = (one for one in attempts if disk.exists(traces.path_of(folder, one.number, traces.STEPS)))
    return next(recorded, attempts[-1]).resume_step is None
