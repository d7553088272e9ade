"""Upload one checkpoint or export."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect import Task, task
from prefect.events import emit_event
from rich.filesize import decimal

from tasks.background import log, reporter, turn
from tasks.credentials import Destination, for_job
from tasks.elsewhere import in_job, job_folder
from tasks.policy import LeaseBusy, recall, remembered, retrying, slug
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.config.resources import Resources
from trainflow.errors import TransientError
from trainflow.store import upload as uploads
from trainflow.store.job import has_answer
from trainflow.store.manifest import escape, export_name
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify

Outcome = dict[str, Any]
"""Its `status` is `done`, `gone` (the trainer deleted the checkpoint) or `busy` (another flow is at it)."""

# Each upload keeps a link busy by itself. The second slot keeps a new checkpoint from waiting behind an export.
_slots = threading.Semaphore(2)


@task(name="upload")
def upload(
    destination: Destination, checkpoint: Checkpoint, folder: Path, *, force: bool = False, wait: bool = True
) -> Outcome:
    """Send a checkpoint to the store, check it, and commit it by writing its manifest."""
    return _send(destination, checkpoint, folder, force=force, wait=wait)


@task(name="upload_export")
def upload_export(
    destination: Destination,
    checkpoint: Checkpoint,
    conversion: Outcome,
    folder: Path,
    *,
    force: bool = False,
    wait: bool = True,
) -> Outcome:
    """Upload what `convert` made of a checkpoint."""
    if conversion["status"] != "done":
        return {"status": conversion["status"]}
    export = Checkpoint(export_name(checkpoint.name), checkpoint.step, Path(conversion["path"]), "export")
    return _send(destination, export, folder, force=force, wait=wait)


def result_key(destination: Destination, name: str, fingerprint: str) -> str:
    return f"upload/v1/{slug(destination.url)}/{slug(name)}-{fingerprint}"


def is_uploaded(
    destination: Destination, name: str, fingerprint: str, folder: Path, published: Mapping[str, str]
) -> bool:
    """Whether a result says so, and the manifest that it speaks of is still the one in `published`, a fresh listing."""
    tag = published.get(escape(name))
    result = recall(folder / "results", result_key(destination, name, fingerprint)) if tag else None
    return isinstance(result, dict) and result.get("tag") == tag


def with_policy(
    uploader: Task[..., Outcome], destination: Destination, name: str, fingerprint: str, folder: Path, *, done: bool
) -> Task[..., Outcome]:
    """A result counts only where the caller has checked it against the store. Otherwise the task asks the store."""
    key = result_key(destination, name, fingerprint)
    named = uploader.with_options(task_run_name=lambda: f"upload {destination.name}/{name}")
    return retrying(remembered(named, folder / "results", key, refresh=not done), destination.store.retries)


def _send(destination: Destination, checkpoint: Checkpoint, folder: Path, *, force: bool, wait: bool) -> Outcome:
    store, name, resources = destination.open(), checkpoint.name, destination.store.resources
    try:
        with turn("upload", store.url_of(name), None if resources else _slots, wait=wait):
            store.claim(destination.owner)
            started = time.monotonic()
            if resources:
                result = _send_in_job(destination, store, checkpoint, folder, resources, force)
            else:
                progress = reporter(f"{name}: uploading")
                sent = uploads.upload(store, name, checkpoint.step, checkpoint.files, force=force, progress=progress)
                result = sent.to_json()
    except LeaseBusy:
        log.info("%s: another flow is uploading it", name)
        return {"status": "busy"}
    except CheckpointGone as error:
        log.warning("%s: not uploaded. %s", name, error)
        return {"status": "gone"}
    if result["committed"]:
        adopted = f", {result['adopted']} files were there already" if result["adopted"] else ""
        checked = f"{decimal(result['size'])} in {time.monotonic() - started:.1f} s, checked by {result['level']}"
        log.info("%s: uploaded to %s (%s%s)", name, store.url_of(name), checked, adopted)
        _announce(destination, checkpoint, folder, store.url_of(name))
    return {"status": "done", "url": store.url_of(name), "tag": store.manifest_tag(name), **result}


def _send_in_job(
    destination: Destination, store: RunStore, checkpoint: Checkpoint, folder: Path, resources: Resources, force: bool
) -> dict[str, Any]:
    client, secrets = for_job(destination.store.credentials)
    request = {"work": "upload", "checkpoint": checkpoint.to_json(), "url": store.url, "client": client, "force": force}
    place = job_folder(folder, {**request, "fingerprint": checkpoint.fingerprint()})
    # What needs no reading needs no job.
    if not force and not has_answer(place) and (found := uploads.standing(store, checkpoint.name, checkpoint.files)):
        return found.to_json()
    result = in_job(place, request, resources, secrets)
    # The answer may be old, and a node that lacks this machine's AWS settings may have written elsewhere.
    if not (manifest := store.manifest(checkpoint.name)) or verify(store, manifest):
        raise TransientError(
            f"The job reported {store.url_of(checkpoint.name)} as uploaded, but it is not whole there."
        )
    return result


def _announce(destination: Destination, checkpoint: Checkpoint, folder: Path, url: str) -> None:
    kind, name = "export" if checkpoint.layout == "export" else "checkpoint", checkpoint.name.rpartition("/")[2]
    emit_event(
        f"trainflow.{kind}.published",
        resource={
            "prefect.resource.id": f"trainflow.run.{destination.name}",
            "prefect.resource.name": destination.name,
        },
        payload={
            "run": destination.name,
            "folder": str(folder),
            "checkpoint": name,
            "step": checkpoint.step,
            "url": url,
        },
    )
