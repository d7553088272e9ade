"""Get checkpoints back from the store: to resume from, or to evaluate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.background import log, reporter
from tasks.credentials import Destination, credentials
from tasks.policy import retrying
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.config.store import Store
from trainflow.store.errors import DamagedUpload
from trainflow.store.restore import restore, restore_into
from trainflow.store.run_store import RunStore


@task(name="restore_newest", task_run_name="restore {destination.name}", cache_policy=NO_CACHE, persist_result=False)
def _restore_newest(destination: Destination, scanner: Scanner) -> Checkpoint | None:
    store = destination.open()
    store.require_free_for(destination.owner)
    manifests = store.manifests(exports=False)
    for manifest in reversed(manifests):
        log.info("%s has no complete checkpoint. Restoring %s", scanner.directory, store.url_of(manifest.name))
        try:
            return restore_into(store, manifest, scanner, reporter(f"{manifest.name}: restoring"))
        except DamagedUpload as error:
            if manifest is manifests[0]:
                raise  # Training from nothing would only collide with what is published.
            log.warning("%s", error)
    return None


def restore_newest(
    destination: Destination, checkpoint_dir: Path, layout: str | Mapping[str, Any]
) -> Checkpoint | None:
    """Where no complete checkpoint is left here, fetch the newest whole one. Call it only while no trainer runs."""
    scanner = Scanner(checkpoint_dir, layout)
    if scanner.complete(ended=True):
        return None
    return retrying(_restore_newest, destination.store.retries)(destination, scanner)


@task(name="restore", task_run_name="restore {url}", cache_policy=NO_CACHE, persist_result=False)
def _restore_upload(url: str, parent: Path, settings: Store) -> tuple[Path, int]:
    store, manifest = RunStore.find(url, credentials(settings.credentials))
    dest = parent / manifest.name
    if restore(store, manifest, dest, reporter(f"{manifest.name}: restoring")):
        log.info("Restored %s to %s", store.url_of(manifest.name), dest)
    return dest, manifest.step


def restore_upload(url: str, parent: Path, settings: Store) -> tuple[Path, int]:
    """Fetch `URL/NAME[/exports]/CHECKPOINT`, or the newest of `URL/NAME`, to `parent/[exports/]CHECKPOINT`.

    Returns that folder and the step. Of `settings`, only the credentials and the retries are used.
    """
    return retrying(_restore_upload, settings.retries)(url, parent, settings)
