"""What follows a complete checkpoint, in `pretrain` and in `publish`: upload it | convert it -> upload the export."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectConcurrentFuture, PrefectFuture

from tasks import convert, upload
from tasks.credentials import Destination
from tasks.policy import retrying
from tasks.upload import Outcome
from trainflow.checkpoints import Checkpoint
from trainflow.config.checkpoints import Convert
from trainflow.errors import TrainflowError, TransientError
from trainflow.runs.overview import Row, stored_rows
from trainflow.store.manifest import escape, export_name


@dataclass(frozen=True)
class Publishing:
    """The task runs of one checkpoint. Each gives an `Outcome`."""

    checkpoint: Checkpoint
    upload: PrefectFuture[Outcome]
    conversion: PrefectFuture[Outcome] | None = None
    export_upload: PrefectFuture[Outcome] | None = None

    @property
    def futures(self) -> list[PrefectFuture[Outcome]]:
        return [future for future in (self.upload, self.conversion, self.export_upload) if future]

    def has(self, step: str) -> bool:
        return self._steps()[step] is not None

    def outcomes(self) -> dict[str, Outcome]:
        """Of each step that has ended. One that failed has the status `failed`, an `error` and `can_pass`."""
        outcomes = {step: _outcome(future) for step, future in self._steps().items() if future and is_over(future)}
        if outcomes.get("convert", {}).get("status") == "failed":
            outcomes.pop("upload_export", None)
        return outcomes

    def wait(self) -> dict[str, Outcome]:
        for future in self.futures:
            future.wait()
        return self.outcomes()

    def _steps(self) -> dict[str, PrefectFuture[Outcome] | None]:
        return {"upload": self.upload, "convert": self.conversion, "upload_export": self.export_upload}


def is_over(future: PrefectFuture[Any]) -> bool:
    """Without asking the Prefect server, which may be down, and hears of a task's end only late."""
    return isinstance(future, PrefectConcurrentFuture) and future.wrapped_future.done()


@task(name="list_published", task_run_name="list {destination.name}", cache_policy=NO_CACHE, persist_result=False)
def _list_published(destination: Destination) -> dict[str, str]:
    store = destination.open()
    store.claim(destination.owner)
    return store.published()


def list_published(destination: Destination) -> dict[str, str]:
    """Claim the run's NAME in the store, and list its manifests. This also shows that the store can be reached."""
    return retrying(_list_published, destination.store.retries)(destination)


@task(name="list_published", task_run_name="list {destination.name}", cache_policy=NO_CACHE, persist_result=False)
def _survey_store(destination: Destination, local: frozenset[str]) -> tuple[dict[str, str], list[Row]]:
    published = _list_published.fn(destination)
    return published, stored_rows(destination.open(), published, local)


def survey_store(destination: Destination, local: Collection[str]) -> PrefectFuture[tuple[dict[str, str], list[Row]]]:
    """Submit `list_published`, which then also describes the checkpoints that are not among the `local` ones."""
    return retrying(_survey_store, destination.store.retries).submit(destination, frozenset(local))


def publish_checkpoint(
    destination: Destination,
    checkpoint: Checkpoint,
    folder: Path,
    settings: Convert | Literal[False],
    *,
    published: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    placeholders: Mapping[str, Any] | None = None,
    force: bool = False,
    wait: bool = True,
) -> Publishing:
    """Submit a checkpoint's tasks, and return at once.

    Args:
        folder: Gets `results/` and `exports/`. Flows that share it share their work.
        published: From `list_published`. With it, what is done and still in the store is not looked at again.
        cwd: Where the user's converter runs, with these further `placeholders`.
        force: Convert and upload again, over what is in the store.
        wait: Wait for another flow that holds a lease. Otherwise that step's outcome is `busy`.
    """
    name, listed = checkpoint.name, {} if force else published or {}
    try:
        fingerprint = checkpoint.fingerprint()
    except (TrainflowError, OSError):
        fingerprint, listed = "unknown", {}  # The tasks meet the same error, and report it as this checkpoint's.

    done = upload.is_uploaded(destination, name, fingerprint, folder, listed)
    uploader = upload.with_policy(upload.upload, destination, name, fingerprint, folder, done=done)
    uploading = uploader.submit(destination, checkpoint, folder, force=force, wait=wait)
    if not settings:
        return Publishing(checkpoint, uploading)

    converter = convert.with_policy(checkpoint, fingerprint, folder, settings, run_name=destination.name, force=force)
    converting = converter.submit(
        checkpoint, folder, settings, cwd=cwd, placeholders=placeholders, force=force, wait=wait
    )
    if escape(export_name(name)) in listed:
        return Publishing(checkpoint, uploading, converting)
    uploader = upload.with_policy(upload.upload_export, destination, export_name(name), fingerprint, folder, done=False)
    exporting = uploader.submit(destination, checkpoint, converting, folder, force=force, wait=wait)
    return Publishing(checkpoint, uploading, converting, exporting)


def _outcome(future: PrefectFuture[Outcome]) -> Outcome:
    try:
        result: Any = future.result(raise_on_failure=False)
    except Exception as error:  # Such as a task that never started, because the one before it failed.
        result = error
    if isinstance(result, dict):
        return result
    words = str(result) if isinstance(result, TrainflowError) else repr(result)
    return {"status": "failed", "error": words, "can_pass": isinstance(result, TransientError)}
