"""Get checkpoints back from the store: to resume from, or to evaluate."""

import logging
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination, credentials
from tasks.policy.retries import with_backoff
from tasks.policy.stopping import transfer_progress
from trainflow.checkpoints import Checkpoint
from trainflow.config.store import Store
from trainflow.runs.run import Run
from trainflow.runs.seeding import copy_in, local_origin, stored_origin
from trainflow.store.errors import DamagedUpload
from trainflow.store.restore import restore, restore_into
from trainflow.store.run_store import RunStore

log = logging.getLogger("trainflow")


# It is called by `submit_job`, whose retries are its own too.
@task(name="restore_start", task_run_name="restore {run.name}", cache_policy=NO_CACHE, persist_result=False)
def restore_start(run: Run) -> Checkpoint | None:
    """Give a run that has no checkpoint here its newest whole one from the store, or else the one it was made from."""
    store, scanner = Destination.of(run).open(), run.scanner()
    set_aside = scanner.aside.set_aside()
    manifests = [manifest for manifest in store.manifests(exports=False) if manifest.name not in set_aside]
    for manifest in reversed(manifests):
        log.info("%s has no complete checkpoint. Restoring %s", scanner.directory, store.url_of(manifest.name))
        try:
            return restore_into(store, manifest, scanner, transfer_progress(f"{manifest.name}: restoring"))
        except DamagedUpload as error:
            if manifest is manifests[0]:
                raise  # Training from nothing would only collide with what is published.
            log.warning("%s", error)
    if not (origin := run.identity.origin):
        return None
    log.info("%s starts from step %d of %s", run.name, origin.step, origin.folder)
    if checkpoint := local_origin(origin):
        return copy_in(checkpoint, run)
    store = Destination.of(Run.open(Path(origin.folder))).open()
    return restore_into(
        store, stored_origin(origin, store), scanner, transfer_progress(f"step {origin.step}: restoring")
    )


@task(
    name="restore",
    task_run_name="restore {url}",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(lambda arguments: arguments["settings"].retries),
)
def restore_upload(url: str, parent: Path, settings: Store) -> Path:
    """Fetch `URL/NAME[/exports]/CHECKPOINT` to `parent/[exports/]CHECKPOINT`, and return that folder."""
    store, manifest = RunStore.find(url, credentials(settings.credentials))
    dest = parent / manifest.name
    if restore(store, manifest, dest, transfer_progress(f"{manifest.name}: restoring")):
        log.info("Restored %s to %s", store.url_of(manifest.name), dest)
    return dest
