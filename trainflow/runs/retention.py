"""Which of a run's checkpoints something still needs, and pruning the others."""

from collections.abc import Mapping

from trainflow.evaluations.pairs import Pair, is_due
from trainflow.evaluations.scores import Subject, best_of, pair_folders, read_scores
from trainflow.jobs.watch import observe
from trainflow.runs.overview import stored_rows
from trainflow.runs.run import Run
from trainflow.store import retention
from trainflow.store.manifest import escape, export_name
from trainflow.store.run_store import RunStore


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
    if best := best_of(read_scores([run])[run.folder], experiment.checkpoints.best):
        reasons[best.name] = "the best so far"
    return reasons
