"""Work that goes on beside the flow for a long time: it can be stopped, waits its turn, and may run elsewhere."""

import hashlib
import json
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

from tasks.jobs import run_job
from tasks.policy import LeaseBusy, lease, slug
from trainflow.config.resources import Resources
from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Spec
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.work import Work
from trainflow.store import job
from trainflow.store.workers import Progress

log = logging.getLogger("trainflow.publish")

REPORT_SECONDS = 60
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class Stopped(TrainflowError):
    """The flow is ending. The next one takes the work up where it was left."""


@contextmanager
def interruptible() -> Iterator[None]:
    """An exception in this block stops the transfers and conversions that were submitted in it.

    Prefect waits for submitted tasks before a flow ends, so without this, Ctrl-C would wait for a terabyte.
    """
    stop = threading.Event()
    token = _stop.set(stop)
    try:
        yield
    except BaseException:
        stop.set()
        raise
    finally:
        _stop.reset(token)


def pause(seconds: float = 0) -> None:
    """Wait, or raise `Stopped`."""
    if (_stop.get() or threading.Event()).wait(seconds):
        raise Stopped("The flow was interrupted.")


def reporter(doing: str) -> Progress:
    """Logs a transfer's progress once a minute, and is where it learns that it should stop."""
    started = reported = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal reported
        pause()
        if (now := time.monotonic()) - reported >= REPORT_SECONDS:
            reported = now
            log.info("%s: %d%%, %.0f MiB/s", doing, 100 * done // max(total, 1), done / 2**20 / (now - started))

    return report


@contextmanager
def turn(concern: str, subject: str, slots: threading.Semaphore | None, *, wait: bool) -> Iterator[None]:
    """Hold one of this process's slots, and the lease on `subject`. Raises `LeaseBusy`, unless told to wait."""
    while True:
        with ExitStack() as held:
            if slots:
                held.enter_context(slots)
            pause()
            try:
                held.enter_context(lease(concern, subject))
            except LeaseBusy:
                if not wait:
                    raise
            else:
                yield
                return
        pause(2)


def in_child(request: Mapping[str, Any]) -> dict[str, Any]:
    """Do a conversion in a process of its own, so that running out of memory does not take the flow along."""
    with tempfile.TemporaryDirectory(prefix="trainflow-") as name, Path(name, "output").open("wb") as output:
        command = job.prepare(Path(name), request)
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
        try:
            while child.poll() is None:
                pause(0.05)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            raise
        if (result := job.take_answer(Path(name))) is not None:
            return result
        tail = Path(name, "output").read_text(errors="replace")[-2000:].strip()
    if child.returncode < 0:
        raise TransientError(f"The {request['work']} process was killed by signal {-child.returncode}. {tail}".strip())
    raise TrainflowError(f"The {request['work']} process failed: {tail}")


def job_folder(folder: Path, request: Mapping[str, Any]) -> Path:
    """The same request has the same folder, which is how a later flow finds its job."""
    identity = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:8]
    return folder / "publishing" / f"{request['work']}-{slug(request['checkpoint']['name'])}-{identity}"


def in_job(
    place: Path, request: Mapping[str, Any], resources: Resources, secrets: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Do a conversion or an upload as a job, which outlives the flow. The next flow adopts it, or takes its answer."""
    what = f"{request['work']} {request['checkpoint']['name']}"
    spec = Spec(job.prepare(place, request, "{python}"), work_dir=str(place))
    work = Work(JobFolder(place), what, spec, resources, launch_dir=request.get("cwd"), secrets=secrets or {})
    log.info("%s: as a job, with its logs in %s", what, place / "logs")
    ending: Future[Status] = Future()

    def watch() -> None:
        try:
            ending.set_result(run_job(work, again=lambda _: not job.has_answer(place)))
        except BaseException as error:
            ending.set_exception(error)

    # In a thread that nobody has to wait for, since watching a job cannot be stopped.
    threading.Thread(target=copy_context().run, args=[watch], name="watch-job", daemon=True).start()
    while not ending.done():
        pause(0.2)
    status = ending.result()
    if (result := job.take_answer(place)) is not None:
        return result
    kind = TrainflowError if status.phase is Phase.CANCELLED else TransientError
    raise kind(f"The job to {what} ended without an answer: {status}\n{status.log_tail()}".strip())
