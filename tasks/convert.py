"""Make one checkpoint's export."""

import hashlib
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect import Task, task

from tasks.background import log, turn
from tasks.elsewhere import in_child, in_job, job_folder
from tasks.policy import LeaseBusy, recall, remembered, retrying, slug
from tasks.upload import Outcome
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.config.checkpoints import Convert
from trainflow.errors import TransientError

RETRIES = 2

_slots = threading.Semaphore(1)


@task(name="convert")
def convert(
    checkpoint: Checkpoint,
    folder: Path,
    settings: Convert,
    *,
    cwd: Path | None = None,
    placeholders: Mapping[str, Any] | None = None,
    force: bool = False,
    wait: bool = True,
) -> Outcome:
    """Convert into `folder/exports`. The outcome's `path` is the model's folder, which may be inside the checkpoint."""
    dest = folder / "exports" / checkpoint.name
    request: dict[str, Any] = {
        "work": "convert",
        "checkpoint": checkpoint.to_json(),
        "dest": str(dest),
        "settings": settings.model_dump(mode="json"),
        "cwd": cwd and str(cwd),
        "placeholders": {name: str(value) for name, value in (placeholders or {}).items()},
    }
    try:
        with turn("convert", str(dest.resolve()), None if settings.resources else _slots, wait=wait):
            request["fingerprint"] = fingerprint = checkpoint.fingerprint()
            # The flow that held the lease may have done it.
            if not force and (outcome := converted(checkpoint, fingerprint, folder, settings)):
                return outcome
            resources = settings.resources
            result = in_job(job_folder(folder, request), request, resources) if resources else in_child(request)
    except LeaseBusy:
        log.info("%s: another flow is converting it", checkpoint.name)
        return {"status": "busy"}
    except CheckpointGone as error:
        log.warning("%s: not converted. %s", checkpoint.name, error)
        return {"status": "gone"}
    if not Path(result["path"]).is_dir():  # A job's answer may be old.
        raise TransientError(f"{result['path']} was deleted after it was converted.")
    log.info("%s: %s %s", checkpoint.name, "converted to" if result["path"] == str(dest) else "using", result["path"])
    return {"status": "done", **result}


def converted(checkpoint: Checkpoint, fingerprint: str, folder: Path, settings: Convert) -> Outcome | None:
    """The outcome of an earlier conversion, if its export is still there."""
    outcome = recall(folder / "results", _result_key(checkpoint, fingerprint, settings))
    return outcome if isinstance(outcome, dict) and "path" in outcome and Path(outcome["path"]).is_dir() else None


def with_policy(
    checkpoint: Checkpoint, fingerprint: str, folder: Path, settings: Convert, *, run_name: str, force: bool = False
) -> Task[..., Outcome]:
    named = convert.with_options(task_run_name=lambda: f"convert {run_name}/{checkpoint.name}")
    refresh = force or not converted(checkpoint, fingerprint, folder, settings)
    key = _result_key(checkpoint, fingerprint, settings)
    return retrying(remembered(named, folder / "results", key, refresh=refresh), RETRIES)


def _result_key(checkpoint: Checkpoint, fingerprint: str, settings: Convert) -> str:
    how = hashlib.sha256(settings.model_dump_json(exclude={"resources"}).encode()).hexdigest()[:12]
    return f"convert/v1/{slug(checkpoint.name)}-{fingerprint}-{how}"
