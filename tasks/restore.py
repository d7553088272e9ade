"""Get checkpoints back from the store: to resume from, or to evaluate."""

import logging
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination, access_to
from tasks.policy.retries import with_backoff
from tasks.policy.stopping import transfer_progress
from tasks.store_jobs import fetcher
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.checkpoints.aside import SetAside
from trainflow.config.store import Store
from trainflow.runs.run import Origin, Run, read_identity
from trainflow.runs.seeding import copy_in, local_origin, stored_origin
from trainflow.store.errors import DamagedUpload
from trainflow.store.manifest import Manifest
from trainflow.store.restore import restore, restore_into
from trainflow.store.run_store import RunStore
from trainflow.store.thinning import set_thinned_aside
from trainflow.stored.records import read_records
from trainflow.stored.stored_run import stored_url

log = logging.getLogger("trainflow")


# It is called by `submit_job`, whose retries are its own too.
@task(name="restore_start", task_run_name="restore {run.name}", cache_policy=NO_CACHE, persist_result=False)
def restore_start(run: Run) -> Checkpoint | None:
    """Give a run the store's newest whole checkpoint, or else the one it was made from, unless it has a later one."""
    store, scanner = Destination.of(run).open(), run.scanner()
    here = max((one.step for one in scanner.complete(ended=True)), default=-1)
    records = read_records(store, owner) if here < 0 and (owner := store.owner()) else None
    for record in records.set_aside if records else ():  # These were purged with the checkpoints.
        if record.name not in scanner.aside.set_aside():
            scanner.aside.add(record)
    set_aside = scanner.aside.set_aside()
    manifests = [one for one in store.manifests(exports=False) if one.name not in set_aside and one.step > here]
    lacking, damaged = "complete" if here < 0 else "such", list[Manifest]()
    restored = None
    for manifest in reversed(manifests):
        log.info("%s has no %s checkpoint. Restoring %s", scanner.directory, lacking, store.url_of(manifest.name))
        try:
            restored = restore_for(run, store, manifest, scanner)
            break
        except DamagedUpload as error:
            if manifest is manifests[0] and here < 0:
                raise  # Training from nothing would only collide with what is published.
            log.warning("%s", error)
            damaged.append(manifest)
    for one in damaged:  # Or the trainer's next save of that name would collide with it.
        scanner.aside.add(SetAside(one.name, one.step, "it is damaged in the store"))
    if damaged:
        set_thinned_aside(store, scanner, restored.step if restored else here, "the later ones are damaged")
    if restored or here >= 0 or not (origin := run.identity.origin):
        return restored
    log.info("%s starts from step %d of %s", run.name, origin.step, origin.folder)
    if original := local_origin(origin):
        return copy_in(original, run)
    store = _store_of(origin, run)
    return restore_for(run, store, stored_origin(origin, store), scanner)


def restore_for(run: Run, store: RunStore, manifest: Manifest, scanner: Scanner) -> Checkpoint:
    """Put a checkpoint among a run's, from any store."""
    progress = transfer_progress(f"{manifest.name}: restoring")
    return restore_into(store, manifest, scanner, progress, by=fetcher(run.experiment.store, run.folder))


def _store_of(origin: Origin, run: Run) -> RunStore:
    """Where its folder is purged, or at another site, it is looked for beside the run that it was made into."""
    if read_identity(folder := Path(origin.folder)):
        return Destination.of(Run.open(folder)).open()
    settings = run.experiment.store
    return RunStore(stored_url(origin.folder) or settings.url_of(folder.name), access_to(settings))


@task(
    name="restore",
    task_run_name="restore {url}",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(lambda arguments: arguments["settings"].retries),
)
def restore_upload(url: str, parent: Path, settings: Store) -> Path:
    """Fetch `URL/NAME[/exports]/CHECKPOINT` to `parent/[exports/]CHECKPOINT`, and return that folder."""
    store, manifest = RunStore.find(url, access_to(settings))
    dest = parent / manifest.name
    if restore(store, manifest, dest, transfer_progress(f"{manifest.name}: restoring"), by=fetcher(settings)):
        log.info("Restored %s to %s", store.url_of(manifest.name), dest)
    return dest
