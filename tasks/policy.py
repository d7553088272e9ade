"""Prefect's answers to "is this done?", "is someone doing it?" and "try again?"."""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import httpx
from prefect import Task, get_client
from prefect.blocks.core import Block
from prefect.concurrency.sync import concurrency
from prefect.filesystems import LocalFileSystem, WritableFileSystem
from prefect.results import ResultStore

from trainflow.errors import InputError, TrainflowError, TransientError

P = ParamSpec("P")
R = TypeVar("R")

LEASE_SECONDS = 60
_LONGEST_DELAY = 300
_asking = threading.Lock()

# Prefect logs a busy slot as an error, though it is the ordinary way to learn that someone else is at work.
logging.getLogger("prefect._internal.concurrency").addFilter(
    lambda record: "ConcurrencySlotAcquisition" not in record.getMessage()
)


def remembered(task: Task[P, R], results: Path, key: str, *, refresh: bool = False) -> Task[P, R]:
    """The task, skipped when `results` holds its result under `key`.

    Give a versioned key that names all that the result depends on, and return plain JSON values. Prefect drops a
    result that it cannot write without a word, so a missing one may only cost time.
    """
    storage, key = _place(results, key)
    return task.with_options(
        cache_key_fn=lambda _context, _arguments: key,
        persist_result=True,
        result_storage=storage,
        result_serializer="json",
        cache_result_in_memory=False,
        refresh_cache=refresh,
    )


def recall(results: Path, key: str) -> Any | None:
    """What a `remembered` task returned, without the cost of a task run."""
    storage, key = _place(results, key)
    block = LocalFileSystem(basepath=str(storage)) if isinstance(storage, Path) else storage
    try:
        return ResultStore(result_storage=block, cache_result_in_memory=False).read(key).result
    except Exception:  # Each kind of storage has errors of its own, and a miss only costs time.
        return None


def _place(results: Path, key: str) -> tuple[Any, str]:
    """The folder, or the block that TRAINFLOW_RESULTS names, where each folder has a prefix."""
    if name := os.environ.get("TRAINFLOW_RESULTS"):
        return _results_block(name), f"{slug(str(results))}/{key}"
    return results, key


@cache
def _results_block(name: str) -> WritableFileSystem:
    import prefect_aws  # noqa: F401  It registers the block types, and takes over a second.

    with suppress(ValueError):  # Prefect's word for "no such block".
        if isinstance(block := Block.load(name), WritableFileSystem):
            return block
    raise InputError(f"TRAINFLOW_RESULTS: this Prefect server has no storage block {name}. Write s3-bucket/NAME.")


def retrying(task: Task[P, R], times: int, first_delay: float = 2) -> Task[P, R]:
    """The task, tried again after a `TransientError` with capped, jittered backoff."""
    return task.with_options(
        retries=times,
        # Prefect takes at most 50 delays, and repeats the last.
        retry_delay_seconds=[min(first_delay * 2**n, _LONGEST_DELAY) for n in range(min(max(times, 1), 50))],
        retry_jitter_factor=0.5,
        retry_condition_fn=_can_pass,
    )


def _can_pass(_task: Any, _task_run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


class LeaseBusy(TrainflowError):
    """Another process is doing this work."""


@contextmanager
def lease(concern: str, subject: str, *, wait: bool = False) -> Iterator[None]:
    """Be the only one on this Prefect server at work on `subject`. Raises `LeaseBusy`, unless told to wait.

    A lease only saves duplicate work. If it cannot be renewed the holder carries on, so the work must be safe without.
    """
    name = f"trainflow-{concern}-{slug(subject)}"
    with ExitStack() as held:
        while not _acquire_in_turn(name, held):
            if not wait:
                raise LeaseBusy(f"another flow holds the {concern} lease for {subject}")
            time.sleep(2)
        yield


def _acquire_in_turn(name: str, held: ExitStack) -> bool:
    """SQLite turns away one of two requests that come at once, and Prefect's client then waits two seconds."""
    with _asking:
        return _acquire(name, held)


def _acquire(name: str, held: ExitStack) -> bool:
    try:
        with get_client(sync_client=True) as client:
            try:
                client.upsert_global_concurrency_limit_by_name(name, 1)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != httpx.codes.CONFLICT:  # Someone else created it just now.
                    raise
        held.enter_context(
            concurrency(
                name, strict=True, max_retries=0, lease_duration=LEASE_SECONDS, raise_on_lease_renewal_failure=False
            )
        )
    except Exception as error:
        cause = error.__cause__
        if isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code == httpx.codes.LOCKED:
            return False
        raise TransientError(f"The Prefect server gave no lease: {cause or error}") from error
    return True


def slug(text: str) -> str:
    """A readable, unique spelling of any text in the letters that Prefect allows in names and artifact keys."""
    readable = re.sub(r"[^a-z0-9]+", "-", text.lower())[-60:].strip("-")
    return f"{readable}-{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:10]}".lstrip("-")
