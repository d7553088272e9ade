"""Which of a run's checkpoints something still needs, and pruning the others."""

import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext

from trainflow.curves.standing import read_standing
from trainflow.evaluations.scores import Score, best_of, read_scores
from trainflow.jobs.attempts import Outcome
from trainflow.jobs.watch import Phase, observe
from trainflow.lifecycle.due import Need, TaskName
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.keys import Recall
from trainflow.lifecycle.needs import Goal, Scoring, checkpoint_needs
from trainflow.lifecycle.own_tasks import own_tasks_of
from trainflow.lifecycle.states import CheckpointState, InStore
from trainflow.lifecycle.store_policy import Newest, check_newest, kept_by_store_policy, steps_to_start_from
from trainflow.lifecycle.thinning_lock import Pause, thinning_lock
from trainflow.runs.changing import last_segment_end
from trainflow.runs.ownership import require_original, require_own_checkpoint_dir
from trainflow.runs.run import Run, pair_folders
from trainflow.store import retention
from trainflow.store.manifest import escape
from trainflow.store.pins import read_pins
from trainflow.store.run_store import RunStore

_READING = "an evaluation is reading it"
_MOST_BEYOND_THE_CURVE = 10
"""A curve that is no longer read must not fill the disk."""
_CURVE_LAG_SECONDS = 600
"""A trainer may hold its steps back for minutes, as TensorBoard's writers do."""


def read_inventory(run: Run, store: RunStore, recall: Recall | None) -> Inventory:
    """The run's checkpoints as they are now, for a caller that keeps no inventory."""
    [inventory] = Inventory.of_runs([run], [recall])
    inventory.scan(ended=False)
    inventory.read_store(store)
    return inventory


def beyond_policy(run: Run, inventory: Inventory) -> set[str]:
    """The local checkpoints that `keep_last` and `keep_every` would let go."""
    settings = run.experiment.checkpoints
    # A file that the trainer overwrites in place is never pruned, and is not one of the last N.
    local = [one for state in inventory.local() if (one := state.local) and one.written_ns is None]
    kept = retention.kept_by_policy(local, settings.keep_last, settings.keep_every)
    return {checkpoint.name for checkpoint in local} - kept.keys()


def prune_run(
    run: Run, inventory: Inventory, store: RunStore, *, preview: bool = False, pause: Pause = time.sleep
) -> list[retention.PruneDecision]:
    """Delete what the settings let go and nothing needs. The inventory only ever spares: the store is asked afresh."""
    settings = run.experiment.checkpoints
    require_original(run)
    require_own_checkpoint_dir(run)
    store.require_free_for(run.identity.owner)
    pins = inventory.follow_thinning(store).pins
    candidates, local = beyond_policy(run, inventory), inventory.local()
    last_copies = [state for state in local if state.name in candidates and state.uploaded is InStore.THINNED]
    tags = inventory.tags.copy()
    # `pin` takes the lock before it says that a last copy is safe.
    with thinning_lock(run, pause) if last_copies and not preview else nullcontext():
        needed = _kept_as_last_copies(run, inventory, store, last_copies) | still_needed(run, inventory, candidates)
        needed |= _damaged(inventory) | to_go_back_to(run, local)
        needed |= {state.name: "it is pinned" for state in local if state.id.step in pins.by_hand}
        decisions = retention.prune(
            inventory.scanner,
            store,
            keep_last=settings.keep_last,
            keep_every=settings.keep_every,
            needed=needed,
            among=candidates,
            listed=inventory.tags,
            exports=run.folder / "exports",
            thinned={state.name for state in last_copies},
            preview=preview,
        )
    for name in (escape(decision.damaged) for decision in decisions if decision.damaged):
        inventory.add_damage(name, tags.get(name), store)
    return decisions


def _kept_as_last_copies(
    run: Run, inventory: Inventory, store: RunStore, states: Sequence[CheckpointState]
) -> dict[str, str]:
    """Of those that were thinned from the store, the reason for each that would not be thinned today."""
    if not states:
        return {}
    settings, pins, reasons = run.experiment.store, read_pins(store.backend), {}
    newest, starts = check_newest(inventory, store, settings), steps_to_start_from(run, inventory)
    bests = best_after_going_back(run, inventory, newest)
    for state in states:
        step = state.id.step
        reason = pins.reason(step) or starts.get(step) or bests.get(state.name)
        if reason := reason or kept_by_store_policy(state.id, newest, settings):
            reasons[state.name] = f"this is its last copy, since it was thinned from the store, and {reason}"
    return reasons


def to_go_back_to(run: Run, states: Sequence[CheckpointState]) -> dict[str, str]:
    """The last checkpoint from before each divergence, and of these, those that may turn out to be that."""
    standing, reasons = read_standing(run.jobs), {}
    if standing.step is not None and not standing.is_left_diverged and not _is_finished(run):
        later = [state for state in states if state.id.step >= (standing.proven or 0)]
        on_the_curve = sum((one.saved or 0) <= (standing.time or 0) + _CURVE_LAG_SECONDS for one in later)
        in_doubt = (one.name for one in later[: on_the_curve + _MOST_BEYOND_THE_CURVE])
        reasons = dict.fromkeys(in_doubt, "the loss has yet to show that a later one is good")
    for divergence in standing.divergences:
        in_case = divergence.earlier if divergence is standing.divergences[-1] else None
        for checkpoint in filter(None, [divergence.checkpoint, in_case]):
            reasons[checkpoint.name] = f"it is from before the divergence at step {divergence.first_bad}"
    return reasons


def best_after_going_back(run: Run, inventory: Inventory, newest: Newest) -> dict[str, str]:
    """The best may yet be set aside, and the one that is the best then must still have a copy."""
    if not (wanted := run.experiment.checkpoints.best) or _is_finished(run):
        return {}
    states = inventory.resumable()
    in_doubt, names = to_go_back_to(run, states), {state.name for state in states}
    steps = {state.id.step for state in states if state.name in in_doubt} | {one.step for one in newest.whole}
    if run.steps and states:
        steps.add(last_segment_end(run, states[-1].id.step))
    scores, reasons = [score for score in inventory.all_scores() if score.checkpoint.name in names], {}
    for step in sorted(steps):
        if best := best_of([score for score in scores if score.checkpoint.step <= step], wanted):
            reasons[best.name] = f"it is the best if the run goes back to step {step}"
    return reasons


def _is_finished(run: Run) -> bool:
    attempts = run.jobs.last("attempt")
    return bool(attempts) and run.jobs.attempt(attempts).outcome is Outcome.FINISHED


def _damaged(inventory: Inventory) -> dict[str, str]:
    """The reason for each that has yet to be mended from here."""
    reasons = {}
    for state in inventory.local():
        if state.uploaded is InStore.DAMAGED:
            reasons[state.name] = "the store could not vouch for it: its copy there is damaged"
        elif state.export_uploaded is InStore.DAMAGED:
            reasons[state.name] = "its export in the store is damaged"
    return reasons


def still_needed(run: Run, inventory: Inventory, candidates: set[str]) -> dict[str, str]:
    """The reason for each. Evaluations are read from the disk again, so that it holds for other flows' too."""
    goal = Goal(scoring=Scoring.BY_SCHEDULE, own_tasks=tuple(own_tasks_of(run)))  # Another flow may have added one.
    needs = [
        need
        for need in checkpoint_needs(inventory, goal)
        if need.task is not TaskName.UPLOAD and not _met_by_another_flow(need, inventory, candidates)
    ]
    scores = inventory.scores.copy()
    reasons = {need.checkpoint: _reason(need, scores.get((need.name, need.checkpoint))) for need in needs}

    best = best_of(list(scores.values()), run.experiment.checkpoints.best, inventory.scanner.set_aside)
    free = candidates - reasons.keys()
    names = {evaluation.name for evaluation in run.experiment.evaluations}
    for score in read_scores([run], only=free | ({best.name} if best else set()))[run.folder]:
        scores[score.evaluation, score.checkpoint.name] = score
        if score.state == "failed" and score.evaluation in names:
            reasons[score.checkpoint.name] = _failed(score)
    for status in observe(pair_folders(run.folder, only=free)):
        if status.phase is not Phase.NEW and not status.phase.is_over:
            reasons[status.folder.path.name] = _READING
    return reasons | _maybe_best(run, inventory, scores.values())


def _met_by_another_flow(need: Need, inventory: Inventory, candidates: set[str]) -> bool:
    is_worth_asking = need.task is TaskName.AFTER_EXPORT and need.checkpoint in candidates
    return is_worth_asking and inventory.has_had(need.checkpoint, need.name)


def _reason(need: Need, score: Score | None) -> str:
    if need.task is TaskName.AFTER_EXPORT:
        return f"{need.name} has yet to run on its export"
    if need.task is not TaskName.EVALUATE:
        return "its export is not in the store"
    if not score:
        return f"{need.name} has yet to evaluate it"
    return _READING if score.is_under_way else _failed(score)


def _failed(score: Score) -> str:
    return f"{score.evaluation} failed on it, and is to run again"


def _maybe_best(run: Run, inventory: Inventory, scores: Collection[Score]) -> dict[str, str]:
    if not (wanted := run.experiment.checkpoints.best):
        return {}
    if best := best_of(list(scores), wanted, inventory.scanner.set_aside):
        return {best.name: "the best so far"}
    # A misspelt metric must not cost the best checkpoint.
    metric = wanted.metric
    ranked = [score for score in scores if score.state == "done" and score.evaluation == metric.partition("/")[0]]
    if not ranked or any(score.metric(metric) is not None for score in ranked):
        return {}
    choices = ", ".join(ranked[0].named_metrics)
    inventory.warn_once(f"checkpoints.best.metric: there is no {metric}. Choose from {choices}.")
    return {score.checkpoint.name: f"it may be the best, and has no {metric}" for score in ranked}
