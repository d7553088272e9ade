"""What `store.keep_last` and `store.keep_every` let go, for thinning, and for pruning a copy that is then the last."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trainflow.config.store import Store
from trainflow.errors import TransientError
from trainflow.evaluations.scores import CheckpointId
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.starts import started_from
from trainflow.lifecycle.states import CheckpointState
from trainflow.runs.changing import last_segment_end
from trainflow.runs.run import Run
from trainflow.store.damage import check_upload, read_manifest
from trainflow.store.errors import Overtaken, StoreError
from trainflow.store.manifest import DamagedRecord, escape
from trainflow.store.run_store import RunStore


@dataclass(frozen=True)
class Newest:
    """The newest uploads in use, as far back as it took to find enough that are whole."""

    whole: list[CheckpointId] = field(default_factory=list)
    """Newest first."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Why each of the others does not count."""
    unchecked: set[str] = field(default_factory=set)
    """Those of the others for which the store refused to answer."""


def is_thinned_by(settings: Store) -> bool:
    return bool(settings.keep_last or settings.keep_every)


def kept_by_store_policy(checkpoint: CheckpointId, newest: Newest, settings: Store) -> str | None:
    """Why the settings keep a checkpoint, or None where they let it go."""
    count, names = settings.keep_last or 1, [one.name for one in newest.whole]
    if not is_thinned_by(settings):
        return "thinning is off"
    if checkpoint.name in names:
        return "the newest" if checkpoint.name == names[0] else f"one of the newest {count}"
    if doubt := newest.doubts.get(checkpoint.name):
        return f"it would be one of the newest, and {doubt}"
    if settings.keep_every and not checkpoint.step % settings.keep_every:
        return f"its step is a multiple of {settings.keep_every}"
    if sum(one.step > checkpoint.step for one in newest.whole) < count:
        return f"the store has fewer than {count} later ones whole" if count > 1 else "the store has no later one whole"
    return None


def listed_as_newest(states: Iterable[CheckpointState], inventory: Inventory, settings: Store) -> Newest:
    """On the inventory's word. That is ground enough to keep a checkpoint, and none to delete one."""
    names = inventory.tags.keys() - inventory.damaged
    return Newest([state.id for state in states if escape(state.name) in names][::-1][: settings.keep_last or 1])


def check_newest(inventory: Inventory, store: RunStore, settings: Store) -> Newest:
    """Ask the store now. A store that does not answer raises."""
    newest = Newest()
    for state in reversed(inventory.in_use()):
        if len(newest.whole) == (settings.keep_last or 1):
            break
        if escape(state.name) not in inventory.tags:
            continue
        try:
            doubt = _doubt(state, inventory, store)
        except (StoreError, Overtaken) as error:
            doubt = f"the store could not vouch for it: {error}"
            if not isinstance(error, DamagedRecord | TransientError):
                newest.unchecked.add(state.name)
        if doubt:
            newest.doubts[state.name] = doubt
        else:
            newest.whole.append(state.id)
    return newest


def steps_to_start_from(run: Run, inventory: Inventory) -> Mapping[int, str]:
    """Why each stays that another run starts from, or that this one would go back to if its plan were changed."""
    reasons = {step: f"{name} starts from it" for step, name in started_from(run).items()}
    newest = max((state.id.step for state in inventory.in_use()), default=0)
    if run.steps and newest < run.steps[-1]:
        reasons.setdefault(last_segment_end(run, newest), "a change of the plan would go on from it")
    return reasons


def _doubt(state: CheckpointState, inventory: Inventory, store: RunStore) -> str | None:
    if escape(state.name) in inventory.damaged:  # A check would read its bad files in full each time.
        return "it is damaged"
    if not (manifest := read_manifest(store, state.name)):
        return "its manifest is gone"
    if manifest.step != state.id.step:
        return f"the store has step {manifest.step} under its name"
    return next((f"its {file} {problem}" for file, problem in check_upload(store, manifest).items()), None)
