"""What a folder's checkpoints still need, from its inventory. Pruning spares a checkpoint by this same answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from trainflow.config.evaluation import Evaluation
from trainflow.lifecycle.due import Need, TaskName
from trainflow.lifecycle.inventory import CheckpointState, InStore, Inventory


class Scoring(Enum):
    """Which checkpoints a flow evaluates."""

    NONE = auto()
    BY_SCHEDULE = auto()
    """Every `every`th."""
    BY_SCHEDULE_AND_LAST = auto()
    ALL = auto()


@dataclass(frozen=True)
class Goal:
    """What a flow is to do with each checkpoint."""

    uploads: bool = True
    scoring: Scoring = Scoring.NONE
    own_tasks: tuple[str, ...] = ()
    """The names of the user's tasks that each published export is given to."""
    prunes: bool = False
    draws_timeline: bool = False
    force: bool = False
    """Its tasks replace what is there."""
    syncs: bool = True
    """The folder's logs and records go to its store."""


def checkpoint_needs(inventory: Inventory, goal: Goal, *, is_last_try: bool = False) -> Iterator[Need]:
    """Each upload, conversion, evaluation and task of the user's that the goal asks for, and that is not done."""
    local = inventory.local()
    last = inventory.in_use()[-1:] if local and goal.scoring is Scoring.BY_SCHEDULE_AND_LAST else []
    for state in inventory.in_use() if goal.own_tasks else local:
        if state.passed_over:
            continue
        need = partial(
            Need,
            folder=inventory.folder.path,
            checkpoint=state.name,
            step=state.id.step,
            fingerprint=state.fingerprint,
            is_last_try=is_last_try,
        )
        export_uploaded = state.export_uploaded  # Read once: `prune` asks from its own thread.
        if export_uploaded is InStore.YES:
            yield from (
                need(TaskName.AFTER_EXPORT, name=one) for one in goal.own_tasks if one not in state.own_tasks_done
            )
        if not state.local:
            continue
        if goal.uploads and state.uploaded.is_owed:
            yield need(TaskName.UPLOAD)
        lacks_export = goal.uploads and inventory.folder.convert and export_uploaded.is_owed
        evaluations = _unscored(inventory, state, goal.scoring, is_last=state in last)
        conversion = None
        if inventory.folder.convert and not state.export and (lacks_export or evaluations):
            yield (conversion := need(TaskName.CONVERT))
        # A forced upload that replaces a checkpoint withdraws its export from the store, so it has to come first.
        if lacks_export and (not goal.force or state.uploaded is InStore.YES):
            yield need(TaskName.UPLOAD_EXPORT, after=conversion)
        yield from (need(TaskName.EVALUATE, name=one.name, after=conversion) for one in evaluations)


def _unscored(inventory: Inventory, state: CheckpointState, scoring: Scoring, *, is_last: bool) -> list[Evaluation]:
    def is_wanted(evaluation: Evaluation) -> bool:
        if score := inventory.scores.get((evaluation.name, state.name)):
            return score.state != "done"  # Whoever began it, for whatever reason.
        if scoring is Scoring.ALL or is_last or evaluation.every == 1:
            return True
        # The count includes the checkpoints that only the store has, so it waits for those.
        return inventory.knows_store and inventory.place(state.name) % evaluation.every == 0

    run = inventory.folder.run
    return list(filter(is_wanted, run.experiment.evaluations)) if run and scoring is not Scoring.NONE else []
