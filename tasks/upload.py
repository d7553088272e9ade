"""Upload one checkpoint, or its export."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from prefect import task
from prefect.context import TaskRunContext
from rich.filesize import decimal

from tasks.convert import Converted
from tasks.credentials import Destination
from tasks.events import emit_run_event
from tasks.job_keys import client_for_job, keys_for_job
from tasks.policy.results import Results, remembered
from tasks.policy.retries import with_backoff
from tasks.policy.slots import SlotBusy, checkpoint_slot
from tasks.policy.stopping import transfer_progress
from tasks.side_jobs import in_job, job_folder
from tasks.store_jobs import connection_for_job, sized_for
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.config.resources import Resources
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.export_check import Check, read_check
from trainflow.lifecycle.keys import upload_key
from trainflow.store import upload as uploads
from trainflow.store.damage import is_damaged
from trainflow.store.errors import Conflict
from trainflow.store.job import has_answer
from trainflow.store.manifest import export_name
from trainflow.store.run_store import RunStore
from trainflow.store.thinning import read_thinned, stays_out

log = logging.getLogger("trainflow")


class Uploaded(TypedDict):
    """What an upload came to. All keys but `status` are there only when that is `done`."""

    status: Literal["done", "gone", "busy", "thinned"]
    """`gone`: the trainer deleted the checkpoint. `busy`: another flow is at it, and this one was not to wait.
    `thinned`: the store had it, and let it go on purpose."""
    url: NotRequired[str]
    tag: NotRequired[str]
    """The manifest's, as the store lists it."""
    committed: NotRequired[bool]
    """Whether this task run wrote the manifest. Otherwise it was published already."""
    size: NotRequired[int]
    level: NotRequired[str]
    """How its bytes were checked."""
    objects: NotRequired[str]
    """One tag for all of its objects, by which a listing shows that they are unchanged."""
    sent: NotRequired[int]
    adopted: NotRequired[int]
    """How many files were in the store without a manifest, and proved to be right."""
    made_with: NotRequired[str]
    """For an export, the digest of its conversion's settings."""


def _key(context: TaskRunContext, arguments: dict[str, Any]) -> str | None:
    """A result stands while the store, asked now, has these very files under the manifest that the result names."""
    destination, checkpoint, conversion = arguments["destination"], arguments["checkpoint"], arguments.get("conversion")
    if "conversion" in arguments and not (conversion and conversion["status"] == "done"):
        return None
    files = _export_of(checkpoint, conversion) if conversion else checkpoint
    made_with = conversion.get("made_with", "") if conversion else ""

    def standing(old: Uploaded) -> Uploaded | None:
        with suppress(TrainflowError, OSError):
            store = destination.open()
            store.require_free_for(destination.owner)
            if not arguments.get("force") and (found := uploads.standing(store, files.name, files.files, made_with)):
                return _result(store, files.name, found.to_json(), made_with)
        return None

    try:
        key = upload_key(destination.url, files.name, checkpoint.fingerprint())
    except (TrainflowError, OSError):
        return None  # The task meets the same error, and reports it.
    return Results(arguments["folder"]).cache_key(context, key, standing)


_RETRIES = with_backoff(lambda arguments: arguments["destination"].store.retries)


@task(name="upload", task_run_name="upload {destination.name}/{checkpoint.name}", **remembered(_key), **_RETRIES)
def upload(
    destination: Destination, checkpoint: Checkpoint, folder: Path, *, force: bool = False, wait: bool | float = True
) -> Uploaded:
    """Send a checkpoint to the store, check it, and commit it by writing its manifest.

    Args:
        folder: Gets `results/`. Flows that share it share their work.
        force: Send every file again, over what is in the store.
        wait: True, or how many seconds, to wait for another flow that is uploading this run. False goes ahead, unless
            another caller that does not wait has this very checkpoint.
    """
    if not force and stays_out(destination.open(), checkpoint):
        return Uploaded(status="thinned")
    return _send(destination, checkpoint, folder, force=force, wait=wait)


@task(
    name="upload_export",
    task_run_name="upload {destination.name}/exports/{checkpoint.name}",
    **remembered(_key),
    **_RETRIES,
)
def upload_export(
    destination: Destination,
    checkpoint: Checkpoint,
    conversion: Converted,
    folder: Path,
    *,
    force: bool = False,
    wait: bool | float = True,
) -> Uploaded:
    """Upload what `convert` made of a checkpoint, in place of an export of other settings or of an earlier save."""
    if not conversion:
        raise InputError(f"{checkpoint.name} has no export to upload. Give `upload_export` what `convert` returned.")
    if conversion["status"] != "done":
        return Uploaded(status=conversion["status"])
    if not force:
        store = destination.open()
        if read_thinned(store, export_name(checkpoint.name)) and stays_out(store, checkpoint):
            return Uploaded(status="thinned")
        uploads.require_not_taken(store, checkpoint.name, checkpoint.files)
    export, made_with = _export_of(checkpoint, conversion), conversion.get("made_with", "")
    try:
        return _send(destination, export, folder, force=force, wait=wait, made_with=made_with)
    except Conflict:
        if force or not uploads.predates(destination.open(), export.name, checkpoint.files):
            raise
    log.warning("%s was saved again after its export was made. Replacing that.", checkpoint.name)
    return _send(destination, export, folder, force=True, wait=wait, made_with=made_with)


def _export_of(checkpoint: Checkpoint, conversion: Converted) -> Checkpoint:
    return Checkpoint(export_name(checkpoint.name), checkpoint.step, Path(conversion["path"]), "export")


def _send(
    destination: Destination, files: Checkpoint, folder: Path, *, force: bool, wait: bool | float, made_with: str = ""
) -> Uploaded:
    store, name, resources = destination.open(), files.name, destination.store.resources
    kind = "export" if files.layout == "export" else "checkpoint"
    check = read_check(folder, name.removeprefix(export_name(""))) if kind == "export" else None
    # One upload keeps a link busy by itself. Exports have a slot of their own, so that no checkpoint waits for one.
    subjects = store.url, store.url_of(name)
    try:
        with checkpoint_slot(f"upload-{kind}", *subjects, step=files.step, wait=wait, is_a_job=bool(resources)):
            if kind == "checkpoint":
                files.require_in_use()
            store.claim(destination.owner)
            started = time.monotonic()
            if resources:
                done = _send_in_job(destination, store, files, folder, resources, force, made_with, check)
            else:
                progress = transfer_progress(f"{name}: uploading")
                options: dict[str, Any] = {"force": force, "progress": progress, "made_with": made_with, "check": check}
                done = uploads.upload(
                    store, name, files.step, files.files, owner=destination.owner, **options
                ).to_json()
    except SlotBusy:
        log.info("%s: another flow is uploading this run", name)
        return Uploaded(status="busy")
    except CheckpointGone as error:
        log.warning("%s: not uploaded. %s", name, error)
        return Uploaded(status="gone")
    if done["committed"]:
        adopted = f", {done['adopted']} files were there already" if done["adopted"] else ""
        checked = f"{decimal(done['size'])} in {time.monotonic() - started:.1f} s, checked by {done['level']}"
        log.info("%s: uploaded to %s (%s%s)", name, store.url_of(name), checked, adopted)
        about = {"checkpoint": name.rpartition("/")[2], "step": files.step, "url": store.url_of(name)}
        emit_run_event(f"trainflow.{kind}.published", destination.name, folder, about)
    return _result(store, name, done, made_with)


def _result(store: RunStore, name: str, done: dict[str, Any], made_with: str) -> Uploaded:
    if not (tag := store.manifest_tag(name)):
        raise TransientError(f"The manifest of {store.url_of(name)} was taken away just after it was written.")
    result = {"status": "done", "url": store.url_of(name), "tag": tag, **done}
    return cast(Uploaded, result | {"made_with": made_with} if made_with else result)


def _send_in_job(
    destination: Destination,
    store: RunStore,
    files: Checkpoint,
    folder: Path,
    resources: Resources,
    force: bool,
    made_with: str,
    check: Check | None,
) -> dict[str, Any]:
    client = client_for_job(destination.store.credentials)
    request = {"work": "upload", "checkpoint": files.to_json(), "url": store.url, "client": client, "force": force}
    place = job_folder(folder, {**request, "fingerprint": files.fingerprint()})
    # What needs no reading needs no job.
    if not force and not has_answer(place) and (found := uploads.standing(store, files.name, files.files, made_with)):
        return found.to_json()
    request |= {"made_with": made_with, "check": check and check.to_json(), "owner": destination.owner}
    request["connection"] = connection_for_job(destination.store)
    resources = sized_for(resources, files.sizes(), divisible=store.backend.takes_parts)
    with keys_for_job(destination.store.credentials, place) as secrets:
        done = in_job(place, request, resources, secrets)
    # The answer may be old, and a node that lacks this machine's AWS settings may have written elsewhere.
    if is_damaged(store, files.name):
        raise TransientError(f"The job reported {store.url_of(files.name)} as uploaded, but it is not whole there.")
    return done
