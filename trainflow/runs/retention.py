"""Which of a run's checkpoints something still needs, and pruning the others."""

import logging
from collections.abc import Mapping

from trainflow.evaluations.pairs import Pair, is_due
from trainflow.evaluations.scores import Subject, best_of, pair_folders, read_scores
from trainflow.jobs.watch import observe
from trainflow.runs.overview import stored_rows
from trainflow.runs.run import Run
from trainflow.store import retention
from trainflow.store.manifest import escape, export_name
from trainflow.store.run_store import RunStore

log = logging.getLogger(__name__)


def prune_run(run: Run, store: RunStore, *, preview: bool = False) -> list[retention.Decision]:
    settings = run.experiment.checkpoints
    store.require_free_for(run.identity.owner)
    return retention.prune(
        run.scanner(),
        store,
        keep_last=settings.keep_last,
        keep_every=settings.keep_every,
        needed=needed(run, store),
        exports=run.folder / "exports",
        preview=preview,
    )


def needed(run: Run, store: RunStore) -> Mapping[str, str]:
    """The reason for each. It is read from the disk and the store, so it holds for the work of other flows too."""
    experiment, published = run.experiment, store.published()
    local = {checkpoint.name: checkpoint for checkpoint in run.scanner().complete()}
    steps = {row.name: row.step for row in stored_rows(store, published, local)}
    steps |= {name: checkpoint.step for name, checkpoint in local.items()}
    reasons: dict[str, str] = {}
    for place, name in enumerate(sorted(steps, key=lambda name: (steps[name], name)), 1):
        for evaluation in experiment.evaluations if name in local else ():
            pair = Pair(run, evaluation, Subject(name, steps[name]))
            if is_due(evaluation, place, last=False) and not pair.folder.current_submission():
                reasons[name] = f"{evaluation.name} has yet to evaluate it"
        if experiment.checkpoints.convert and name in local and escape(export_name(name)) not in published:
            reasons[name] = "its export is not in the store"
    busy = [status for status in observe(pair_folders(run.folder)) if status.submission and not status.phase.is_over]
    reasons |= {status.folder.path.name: "an evaluation is reading it" for status in busy}
    scores, names = read_scores([run])[run.folder], {evaluation.name for evaluation in experiment.evaluations}
    failed = [score for score in scores if score.state == "failed" and score.evaluation in names]
    reasons |= {score.subject.name: f"{score.evaluation} failed on it, and is to run again" for score in failed}
    # A misspelt metric must not cost the best checkpoint.
    metric = experiment.checkpoints.best.metric if experiment.checkpoints.best else "/"
    ranked = [score for score in scores if score.state == "done" and score.evaluation == metric.partition("/")[0]]
    if ranked and not any(metric in score.named_metrics for score in ranked):
        log.warning(
            "checkpoints.best.metric: there is no %s. Choose from %s.", metric, ", ".join(ranked[0].named_metrics)
        )
        reasons |= {score.subject.name: f"it may be the best, and has no {metric}" for score in ranked}
    if best := best_of(scores, experiment.checkpoints.best):
        reasons[best.name] = "the best so far"
    return reasons
