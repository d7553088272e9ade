"""What `evaluate` would do. It reads the disk, Slurm and the store, and changes none of them."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from trainflow.evaluations.pairs import Pair
from trainflow.evaluations.scores import score_of
from trainflow.jobs.submit import preview
from trainflow.jobs.watch import Status, observe
from trainflow.jobs.work import Work, executor_of
from trainflow.lifecycle.targets import Target
from trainflow.placeholders import fill
from trainflow.runs.run import Run
from trainflow.secret_values import hidden


class PairAction(StrEnum):
    """What would become of a pair."""

    RUN = "run"
    RUN_AGAIN = "run again"
    WAIT = "wait for its job"
    KEEP = "keep its result"


@dataclass(frozen=True)
class PairPreview:
    run: str
    checkpoint: str
    step: int
    evaluation: str
    action: PairAction
    executor: str
    fetched_from: str | None
    command: str
    """`{model}` stays where the export is yet to be made, and so does what only a job knows."""


@dataclass(frozen=True)
class EvaluationPreview:
    pairs: list[PairPreview]
    scripts: list[str]
    """The batch scripts of those that would go to Slurm."""


def preview_evaluations(found: Sequence[tuple[Run, Sequence[Target]]], *, force: bool) -> EvaluationPreview:
    asked = [
        (Pair(run, evaluation, target.id), target)
        for run, targets in found
        for target in targets
        for evaluation in run.experiment.evaluations
    ]
    rows, to_submit = [], []
    for (pair, target), status in zip(asked, observe([pair.folder for pair, _ in asked]), strict=True):
        action, work = _action(pair, status, force), _work(pair, target, status)
        executor = executor_of(work.resources)
        if action in {PairAction.RUN, PairAction.RUN_AGAIN} and executor == "slurm":
            to_submit.append((work, status))
        values = {"python": work.resources.python or sys.executable, **work.spec.values}
        command = pair.evaluation.entrypoint or shlex.join(hidden([fill(one, values) for one in work.spec.command]))
        rows.append(
            PairPreview(
                run=pair.run.name,
                checkpoint=target.id.origin or target.id.name,
                step=target.id.step,
                evaluation=pair.evaluation.name,
                action=action,
                executor=executor,
                fetched_from=target.url,
                command=command,
            )
        )
    return EvaluationPreview(rows, preview(to_submit))


def _action(pair: Pair, status: Status, force: bool) -> PairAction:
    if not (score := score_of(pair.run, status)):
        return PairAction.RUN
    if score.is_under_way:
        return PairAction.WAIT
    return PairAction.KEEP if score.state == "done" and not force else PairAction.RUN_AGAIN


def _work(pair: Pair, target: Target, status: Status) -> Work:
    checkpoint = target.checkpoint.path if target.checkpoint else Path("{checkpoint}")
    model = Path("{model}") if pair.run.experiment.checkpoints.convert else checkpoint
    return pair.work(status, checkpoint, model, code=pair.run.folder / "code")
