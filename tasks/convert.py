"""Make one checkpoint's export."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from prefect import task
from prefect.context import TaskRunContext
from prefect.runtime import task_run

from tasks.policy.results import Results, remembered
from tasks.policy.retries import with_backoff
from tasks.policy.slots import SlotBusy, checkpoint_slot, slot
from tasks.policy.stopping import pause
from tasks.side_jobs import in_job, job_folder
from trainflow import disk
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.config.checkpoints import Convert
from trainflow.errors import TrainflowError, TransientError
from trainflow.export_check import Check, checks_folder, write_check
from trainflow.lifecycle.child_process import child_process
from trainflow.lifecycle.keys import convert_key, last_convert_key, made_with, standing_export

log = logging.getLogger("trainflow")


class Converted(TypedDict):
    """What a conversion came to. All keys but `status` are there only when that is `done`."""

    status: Literal["done", "gone", "busy"]
    """`gone`: the trainer deleted the checkpoint. `busy`: another flow is at it, and this one was not to wait."""
    path: NotRequired[str]
    """The model's folder, which may be inside the checkpoint."""
    made_with: NotRequired[str]
    """A digest of the settings."""


def converted(export: Path, settings: Convert | Literal[False]) -> Converted:
    """The result that stands for an export which these settings made, or which is none of our making."""
    return Converted(status="done", path=str(export), made_with=made_with(settings) if settings else "")


def _key(context: TaskRunContext, arguments: dict[str, Any]) -> str | None:
    """A result stands while its export is there, and no conversion with other settings has written over it."""
    checkpoint, settings, results = arguments["checkpoint"], arguments["settings"], Results(arguments["folder"])
    try:
        fingerprint = checkpoint.fingerprint()
    except (TrainflowError, OSError):
        return None  # The task meets the same error, and reports it.

    def standing(_old: Converted) -> Converted | None:
        export = standing_export(results.recall, checkpoint.name, fingerprint, settings)
        return converted(export, settings) if export and not arguments.get("force") else None

    return results.cache_key(context, convert_key(checkpoint.name, fingerprint, settings), standing)


def _run_name() -> str:
    folder, checkpoint = task_run.parameters["folder"], task_run.parameters["checkpoint"]
    run = folder.parent if folder.name == ".trainflow" else folder
    return f"convert {run.name}/{checkpoint.name}"


@task(name="convert", task_run_name=_run_name, **remembered(_key), **with_backoff(2))
def convert(
    checkpoint: Checkpoint,
    folder: Path,
    settings: Convert,
    *,
    cwd: Path | None = None,
    placeholders: Mapping[str, Any] | None = None,
    force: bool = False,
    wait: bool | float = True,
    python: Sequence[str] | None = None,
) -> Converted:
    """Turn a checkpoint into a Hugging Face model folder.

    Args:
        folder: Gets `exports/`, `checks/` and `results/`. Flows that share it share their work.
        cwd: Where the user's converter runs, with these further `placeholders`.
        force: Convert again, although an export is there.
        wait: As for `upload`, about another flow that is converting into this folder.
        python: The command that starts the trainer's Python, where the export is checked. By default, the converter's.
    """
    name, dest, results = checkpoint.name, folder / "exports" / checkpoint.name, Results(folder)
    subjects = str(dest.parent.resolve()), str(dest.resolve())
    try:
        with checkpoint_slot("convert", *subjects, step=checkpoint.step, wait=wait, is_a_job=bool(settings.resources)):
            fingerprint = checkpoint.fingerprint()
            checkpoint.require_in_use()
            # The flow that had the slot may have done it.
            if not force and (export := standing_export(results.recall, name, fingerprint, settings)):
                return converted(export, settings)
            key = convert_key(name, fingerprint, settings)
            if not results.write(last_convert_key(name), key):
                raise TransientError(f"The results in {folder} cannot be written, and they tell how {dest} was made.")
            request = {
                "work": "convert",
                "checkpoint": checkpoint.to_json(),
                "dest": str(dest),
                "settings": _as_json(settings),
                "cwd": cwd and str(cwd),
                "placeholders": {name: str(value) for name, value in (placeholders or {}).items()},
                "fingerprint": fingerprint,
            }
            checking = {"python": python, "checks": str(checks_folder(folder) / "models")}
            answer = _answer(request | checking, job_folder(folder, request), settings, checkpoint.step)
            export, check = Path(answer["path"]), Check.from_json(answer.get("check"))
            if not disk.is_dir(export):  # A job's answer may be old.
                raise TransientError(f"{export} was deleted after it was converted.")
            write_check(folder, name, check)
            results.write(key, result := converted(export, settings))
    except SlotBusy:
        log.info("%s: another flow is converting this run", name)
        return Converted(status="busy")
    except CheckpointGone as error:
        log.warning("%s: not converted. %s", name, error)
        return Converted(status="gone")
    level = logging.INFO if check.model else logging.WARNING
    log.log(level, "%s: %s %s, %s", name, "converted to" if export == dest else "using", export, check)
    return result


def _as_json(settings: Convert) -> dict[str, Any]:
    """The request names its job's folder, so a key that the first release lacked is left out unless it is set."""
    has_cluster = settings.resources and settings.resources.cluster
    return settings.model_dump(mode="json", exclude=None if has_cluster else {"resources": {"cluster"}})


def _answer(request: Mapping[str, Any], place: Path, settings: Convert, step: int) -> dict[str, Any]:
    if settings.resources:
        return in_job(place, request, settings.resources)
    with slot("convert-here", step=step) as here:  # A converter may take all of this machine's memory.
        return here.keep(child_process).answer(request, pause)
