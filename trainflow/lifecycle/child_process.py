"""The process in which a flow's conversions run, unless they are jobs."""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs.folder import tail
from trainflow.store import job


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

    def answer(self, request: Mapping[str, Any], pause: Callable[[], None]) -> dict[str, Any]:
        """Do one piece of work. Its error is raised here. An exception from `pause` kills it."""
        if not self._child or self._child.poll() is not None:
            self.start()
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

    def start(self) -> None:
        """Start the process, in place of any earlier one."""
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


_started_ahead: list[ChildProcess] = []


@contextmanager
def starting_ahead() -> Iterator[None]:
    """Start the first conversion's process now, so that it loads while this one imports Prefect."""
    with ChildProcess() as child:
        child.start()
        _started_ahead.append(child)
        try:
            yield
        finally:
            _started_ahead.clear()


def child_process() -> ChildProcess:
    """The one that was started ahead, or else a new one."""
    return _started_ahead.pop() if _started_ahead else ChildProcess()
