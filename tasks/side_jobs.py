"""A conversion or an upload that runs away from the flow: in a child process, or as a job."""

import hashlib
import json
import logging
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tasks.jobs import run_job
from tasks.policy.stopping import pause
from trainflow.config.resources import Resources
from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs.folder import JobFolder, tail
from trainflow.jobs.spec import Spec
from trainflow.jobs.watch import Phase
from trainflow.jobs.work import Work
from trainflow.lifecycle.keys import slug
from trainflow.store import job

log = logging.getLogger("trainflow")


class ChildProcess:
    """Does conversions in a process of its own, so that running out of memory does not take the flow along.

    Starting Python takes longer than a small conversion, so one process does them all, one after another.
    """

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="trainflow-")
        self._folder = Path(self._scratch.name)
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self._scratch.cleanup()

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Do one piece of work. Its error is raised here."""
        if not self._child or self._child.poll() is not None:
            self._start()
        child, output = self._child, self._folder / "output"
        assert child and child.stdin and child.stdout
        job.write_request(self._folder, request)
        output.write_bytes(b"")
        try:
            with suppress(BrokenPipeError):
                child.stdin.write(json.dumps(str(self._folder)).encode() + b"\n")
            with selectors.DefaultSelector() as replies:
                replies.register(child.stdout, selectors.EVENT_READ)
                while not replies.select(0.1):
                    pause()
        except BaseException:
            self._kill()
            raise
        if child.stdout.read(1) and (result := job.take_answer(self._folder)) is not None:
            return result
        status, last_words = child.wait(), tail(output)[-2000:].strip()
        self._kill()
        if status < 0:
            raise TransientError(f"The {request['work']} process was killed by signal {-status}. {last_words}".strip())
        raise TrainflowError(f"The {request['work']} process failed: {last_words}")

    def _start(self) -> None:
        self._kill()
        with (self._folder / "output").open("ab") as output:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self._child = subprocess.Popen([sys.executable, *job.ARGUMENTS], stderr=output, process_group=0, **pipes)

    def _kill(self) -> None:
        """With whatever a user's converter has started."""
        if child := self._child:
            self._child = None
            with child, suppress(ProcessLookupError):
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)


def job_folder(folder: Path, request: Mapping[str, Any]) -> Path:
    """The same request has the same folder, which is how a later flow finds its job."""
    identity = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:8]
    return folder / "publishing" / f"{request['work']}-{slug(request['checkpoint']['name'])}-{identity}"


def in_job(
    place: Path, request: Mapping[str, Any], resources: Resources, secrets: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Do a conversion or an upload as a job, which outlives the flow. The next flow adopts it, or takes its answer."""
    what = f"{request['work']} {request['checkpoint']['name']}"
    spec = Spec(job.write_request(place, request, "{python}"), work_dir=str(place))
    work = Work(JobFolder(place), what, spec, resources, launch_dir=request.get("cwd"), secrets=secrets or {})
    log.info("%s: as a job, with its logs in %s", what, place / "logs")
    status = run_job(work, again=lambda _: not job.has_answer(place))
    if (result := job.take_answer(place)) is not None:
        return result
    kind = TrainflowError if status.phase is Phase.CANCELLED else TransientError
    raise kind(f"The job to {what} ended without an answer: {status}\n{status.log_tail()}".strip())
