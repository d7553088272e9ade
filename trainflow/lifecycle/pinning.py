"""Pinning a step by hand. It succeeds only once no thinning, begun or to come, can take that checkpoint."""

import getpass
from contextlib import suppress
from dataclasses import dataclass

from trainflow.advice import command
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.lifecycle.thinning_lock import thinning_lock
from trainflow.runs.run import Run
from trainflow.store.errors import StoreError
from trainflow.store.manifest import escape
from trainflow.store.pins import PinKind, add_pin, read_pins, remove_pin
from trainflow.store.run_store import RunStore
from trainflow.store.thinning import withdraw


@dataclass(frozen=True)
class Pinned:
    """The checkpoints of the step."""

    stored: list[str]
    only_here: list[str]
    """Those on the disk that have yet to be uploaded, or were thinned and are now owed again."""


def pin_step(store: RunStore, step: int, run: Run | None = None) -> Pinned:
    """`run` is given where its folder is here, and owns the store's run."""
    steps = {one.name: one.step for one in store.manifests(exports=False)} | _local_steps(run)
    if not (names := sorted(name for name in steps if steps[name] == step)):
        near = sorted(sorted(set(steps.values()), key=lambda other: abs(other - step))[:10])
        choice = f"The nearest are {', '.join(map(str, near))}." if near else "It has none at all."
        where = f"{run.name} has no checkpoint of step {step}, here or in its store" if run else ""
        raise InputError(f"{where or f'{store.url} has no checkpoint of step {step}'}. {choice}")
    add_pin(store.backend, step, PinKind.BY_HAND, getpass.getuser())
    listing = store.listing()
    begun = [name for name in names if escape(name) in listing.half_thinned]
    # A listing is not of one moment. What it shows no thinning of has either met the pin, or has lost its manifest.
    stored = [name for name in names if store.manifest_tag(name)]
    if run and (begun or stored != names):
        with thinning_lock(run):
            for name in begun:
                withdraw(store, name)
            stored = [name for name in names if store.manifest_tag(name)]
    elif set(begun) & set(stored):
        raise TransientError(
            f"A thinning of {store.url_of(begun[0])} has begun, and may not see the pin. Repeat this in a minute. "
            "If that thinning was killed, run this where the run's folder is, and name that."
        )
    only_here = [name for name in names if name not in stored and name in _local_steps(run)]
    if not stored and not only_here:
        with suppress(TrainflowError):
            remove_pin(store.backend, step, PinKind.BY_HAND)
        raise StoreError(f"Step {step} was thinned just now. `{command('ls', store.url)}` lists what is left.")
    return Pinned(stored, only_here)


def unpin_step(store: RunStore, step: int, *, force: bool = False) -> bool:
    """Returns whether it stays all the same, because another run starts from it. `force` ends that too."""
    pins = read_pins(store.backend)
    if step not in pins.by_hand and step in pins.starts and not force:
        raise InputError(
            f"Step {step} of {store.url} has no pin of yours. It stays because another run starts from it. "
            "If no such run is to be started, taken over or reproduced any more, add --force."
        )
    if step not in pins.by_hand | pins.starts:
        pinned = f"These are: {', '.join(map(str, sorted(pins.by_hand)))}." if pins.by_hand else "None is."
        raise InputError(f"Step {step} of {store.url} is not pinned. {pinned}")
    if step in pins.by_hand:
        remove_pin(store.backend, step, PinKind.BY_HAND)
    if step in pins.starts and force:
        remove_pin(store.backend, step, PinKind.START)
    return step in pins.starts and not force


def _local_steps(run: Run | None) -> dict[str, int]:
    """A file that the trainer overwrites in place cannot be kept."""
    found = run.scanner().complete(ended=True) if run else []
    return {one.name: one.step for one in found if one.written_ns is None}
