"""Get the checkpoint that `init_from` names into the run's own folder, where no one prunes it."""

import logging
from dataclasses import replace
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination, access_to
from tasks.policy.stopping import transfer_progress
from tasks.store_jobs import fetcher
from trainflow.advice import command
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.errors import InputError, TrainflowError
from trainflow.lifecycle.starts import StartingPoint, point_of
from trainflow.runs.run import Run
from trainflow.runs.seeding import init_folder, link_init, point_at_init, stored_step
from trainflow.runs.stages import Init, Kind, write_init
from trainflow.store.errors import NotFound
from trainflow.store.manifest import Manifest
from trainflow.store.pins import PinKind, add_pin
from trainflow.store.restore import restore
from trainflow.store.run_store import RunStore

log = logging.getLogger("trainflow")


# It is called by `submit_job`, whose retries are its own too.
@task(name="fetch_init", task_run_name="fetch what {run.name} begins with", cache_policy=NO_CACHE, persist_result=False)
def fetch_init(run: Run, init: Init) -> Init:
    """Link the other run's checkpoint, or else restore it. Returns the record, with the step and the path."""
    found = locate_init(run, init)
    if isinstance(found, Checkpoint):
        if init.step is None:  # Otherwise its launch has done it.
            pin_start(point_of(init.source, found.step, run), run)
        try:
            path, step = link_init(found, run), found.step
        except CheckpointGone:  # It was pruned just now, so the store has it.
            found = _stored(run, replace(init, step=found.step))
    if not isinstance(found, Checkpoint):
        store, manifest = found
        if init.kind is not Kind.RUN or init.step is None:
            pin_start(StartingPoint(store.url, manifest.step, store.backend.access.settings), run)
        folder = init_folder(run, store.url, manifest.name)
        by = fetcher(run.experiment.store, run.folder)
        restore(store, manifest, folder, transfer_progress(f"{manifest.name}: restoring"), by=by)
        path, step = point_at_init(folder), manifest.step
    write_init(run, init := replace(init, step=step, path=str(path)))
    log.info("%s begins with %s", run.name, init)
    return init


def pin_start(start: StartingPoint, run: Run) -> None:
    """Have the other run's store keep what this one starts from. That store may be someone else's, or down."""
    try:
        add_pin(RunStore(start.url, access_to(start.connection)).backend, start.step, PinKind.START, run.name)
    except TrainflowError as error:
        pin = command("pin", start.url, str(start.step))
        log.warning(
            "%s could not be told that %s starts from its step %d. If it is thinned, have its owner run `%s`. %s",
            *(start.url, run.name, start.step, pin, error),
        )


def locate_init(run: Run, init: Init) -> Checkpoint | tuple[RunStore, Manifest]:
    """On the disk, or in a store. Raises InputError where it is in neither."""
    if init.kind is Kind.PATH:
        raise InputError(f"init_from: {init.source} does not exist any more. Put it back.")
    if init.kind is Kind.RUN:
        local = Run.open(Path(init.source)).scanner().complete(ended=True)
        if found := [checkpoint for checkpoint in local if init.step in (None, checkpoint.step)]:
            return found[-1]
    return _stored(run, init)


def _stored(run: Run, init: Init) -> tuple[RunStore, Manifest]:
    if init.kind is Kind.RUN:
        parent = Run.open(Path(init.source))
        store = Destination.of(parent).open()
        return store, stored_step("init_from", init.step, store, parent)
    keys = access_to(run.experiment.store)
    try:
        store, name = RunStore.locate(init.source, keys)
    except NotFound as error:
        if init.step is None or not init.text.endswith(f"@{init.step}"):
            raise InputError(f"init_from: {error}") from None
        return _stored(run, replace(init, source=str(init), step=None))  # A version of a rolling file.
    if name and (manifest := store.manifest(name)) and init.step in (None, manifest.step):
        return store, manifest
    return store, stored_step("init_from", init.step, store)
