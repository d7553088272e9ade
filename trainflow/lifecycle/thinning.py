"""Which of a run's uploads something still needs, and thinning the others out of its store."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from trainflow import disk
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.retention import best_after_going_back, still_needed, to_go_back_to
from trainflow.lifecycle.states import CheckpointState, InStore
from trainflow.lifecycle.store_policy import (
    Newest,
    check_newest,
    is_thinned_by,
    kept_by_store_policy,
    listed_as_newest,
    steps_to_start_from,
)
from trainflow.lifecycle.thinning_lock import Pause, thinning_lock
from trainflow.runs.ownership import require_original
from trainflow.runs.run import Run
from trainflow.store.damage import read_manifest
from trainflow.store.manifest import DamagedRecord, escape, export_name
from trainflow.store.pins import why_pinned
from trainflow.store.run_store import RunStore
from trainflow.store.thinning import finish, read_thinned, thin_upload
from trainflow.store.workers import Progress


@dataclass(frozen=True)
class ThinDecision:
    """Whether one upload goes from the store, and why."""

    upload: str
    """`CHECKPOINT`, or `exports/CHECKPOINT`."""
    step: int
    delete: bool
    reason: str
    size: int = 0
    """The bytes that deleting it frees."""
    in_doubt: bool = False
    """It stays because something is wrong with it."""
    unchecked: bool = False
    """The store refused to answer for it."""


def may_thin(run: Run, inventory: Inventory) -> bool:
    """Whether a thinning could find anything to do. It asks no one."""
    settings = run.experiment.store
    if inventory.half_thinned or not is_thinned_by(settings):
        return bool(inventory.half_thinned)
    states = inventory.in_use()
    newest = listed_as_newest(states, inventory, settings)
    return any(_uploads(run, inventory, one) and not kept_by_store_policy(one.id, newest, settings) for one in states)


def thin_run(
    run: Run,
    inventory: Inventory,
    store: RunStore,
    *,
    preview: bool = False,
    progress: Progress | None = None,
    pause: Pause = time.sleep,
) -> Iterator[ThinDecision]:
    """Delete what the settings let go and nothing needs. Each decision comes once it is carried out, oldest first.

    The inventory only ever spares: the store is asked afresh. The first error ends it, so that a store which fails
    halfway has at most one upload left to finish.
    """
    require_original(run)
    with nullcontext() if preview else thinning_lock(run, pause):
        store.require_free_for(run.identity.owner)
        inventory.follow_thinning(store)
        thinning = _Thinning(run, inventory, store, preview, progress)
        yield from thinning.finish_earlier()
        if is_thinned_by(run.experiment.store):
            yield from thinning.thin_all()


class _Thinning:
    """One pass over a run's store."""

    def __init__(
        self, run: Run, inventory: Inventory, store: RunStore, preview: bool, progress: Progress | None
    ) -> None:
        self._run, self._inventory, self._store = run, inventory, store
        self._preview, self._progress = preview, progress
        self._settings, self._rules = run.experiment.store, _rules(run)
        inventory.scanner.complete()  # It also reads what has been set aside since the last scan.
        self._set_aside = set(inventory.scanner.set_aside)

    def finish_earlier(self) -> Iterator[ThinDecision]:
        store = self._store
        for name in sorted(self._inventory.half_thinned):
            record = read_thinned(store, name) if self._preview else finish(store, name, self._progress)
            if not self._preview:
                self._inventory.half_thinned -= {name}
            if record:
                yield ThinDecision(record.name, record.step, True, "its thinning was cut short", record.size)

    def thin_all(self) -> Iterator[ThinDecision]:
        run, inventory = self._run, self._inventory
        uploads = {state: names for state in inventory.all() if (names := _uploads(run, inventory, state))}
        newest = check_newest(inventory, self._store, self._settings)
        kept = self._kept(list(uploads), newest)
        for state, names in uploads.items():
            reason = kept.get(state.name)
            for name in names:
                if reason:
                    doubt = {"in_doubt": name in newest.doubts, "unchecked": name in newest.unchecked}
                    yield ThinDecision(name, state.id.step, False, reason, **doubt)
                    continue
                yield (decision := self._thin(state, name))
                reason = None if decision.delete else decision.reason  # An export stays with its checkpoint.

    def _kept(self, states: list[CheckpointState], newest: Newest) -> dict[str, str]:
        """Why each checkpoint stays that does."""
        run, inventory, reasons = self._run, self._inventory, {}
        for state in states:
            if state.name in self._set_aside:
                reasons[state.name] = "it is set aside"
            elif why := inventory.pins.reason(state.id.step) or kept_by_store_policy(state.id, newest, self._settings):
                reasons[state.name] = why
        if not (others := [state for state in states if state.name not in reasons]):
            return reasons
        needed = still_needed(run, inventory, {state.name for state in others})
        needed |= to_go_back_to(run, inventory.resumable())
        needed = best_after_going_back(run, inventory, newest) | needed
        starts = steps_to_start_from(run, inventory)
        for state in others:
            why = needed.get(state.name) or starts.get(state.id.step)
            why = why or _why_fetched(run, state) or _why_unscored(run, inventory, state)
            if why := why or _why_unexported(run, state):
                reasons[state.name] = why
        return reasons

    def _thin(self, state: CheckpointState, name: str) -> ThinDecision:
        inventory, store, step = self._inventory, self._store, state.id.step
        tag = inventory.tags.get(escape(name))
        try:
            manifest = read_manifest(store, name)
        except DamagedRecord as error:
            return ThinDecision(name, step, False, f"which files it has is not known: {error}", in_doubt=True)
        if not manifest or manifest.step != step:
            return ThinDecision(name, step, False, "the store has nothing of that step under its name any more")
        if not self._preview:
            if reason := thin_upload(store, manifest, lambda: self._last_look(state), self._progress):
                return ThinDecision(name, step, False, reason)
            inventory.add_thinned(escape(name), tag, store)
        return ThinDecision(name, step, True, "the store has later ones whole", manifest.size)

    def _last_look(self, state: CheckpointState) -> str | None:
        """For what has come while earlier uploads were being deleted, which can take minutes."""
        run = self._run
        self._store.require_free_for(run.identity.owner)
        if _rules(run) != self._rules:
            return "a later launch has changed the settings"
        if run.scanner().aside.set_aside().keys() != self._set_aside:
            return "the run is going back to an earlier checkpoint"
        return why_pinned(self._store.backend, state.id.step) or _why_fetched(run, state)


def _rules(run: Run) -> object:
    """The settings that decide what stays."""
    experiment = run.experiment
    return experiment.store, experiment.checkpoints, experiment.evaluations


def _uploads(run: Run, inventory: Inventory, state: CheckpointState) -> list[str]:
    """Those of a checkpoint that the store has, and that thinning is about."""
    names = [state.name] if run.experiment.store.keep_exports else [state.name, export_name(state.name)]
    is_known = escape(state.name) in inventory.tags or escape(state.name) in inventory.thinned
    return [name for name in names if is_known and escape(name) in inventory.tags]


def _why_fetched(run: Run, state: CheckpointState) -> str | None:
    """`evaluate` makes this folder before it fetches anything, and removes it once all is scored."""
    folder = run.folder / "restored" / state.name
    return f"an evaluation is due to read it from the store, into {folder}" if disk.exists(folder) else None


def _why_unscored(run: Run, inventory: Inventory, state: CheckpointState) -> str | None:
    """No flow scores one that only the store has, as after a take-over, and it may be the best."""
    best = run.experiment.checkpoints.best
    for evaluation in run.experiment.evaluations:
        is_ranking = best and best.metric.partition("/")[0] == evaluation.name
        is_due = is_ranking and not inventory.place(state.name) % evaluation.every
        score = inventory.scores.get((evaluation.name, state.name))
        if is_due and not (score and score.state == "done"):
            return f"it may be the best, and {evaluation.name} has yet to evaluate it"
    return None


def _why_unexported(run: Run, state: CheckpointState) -> str | None:
    """Whoever keeps exports counts on one for each step, and only the checkpoint can still give it."""
    if not run.experiment.checkpoints.convert or not run.experiment.store.keep_exports:
        return None
    reasons = {InStore.NO: "its export is not in the store", InStore.DAMAGED: "its export in the store is damaged"}
    return reasons.get(state.export_uploaded)
