"""An attempt's recorder, as a process beside the leader. A regular expression would hold up every thread of that.

The leader sends it a line with its assignment, and one more once the trainer has ended. It answers with a line if the
attempt is to end for a divergence. No file lies between them, so that works on a full disk too.
"""

import json
import logging
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from trainflow import disk
from trainflow.curves.reading import written_so_far
from trainflow.curves.recorder import OUTAGE, Assignment, Recorder
from trainflow.curves.standing import read_standing, write_standing
from trainflow.errors import TrainflowError
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.culprit import Cause
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.folder import JobFolder, Submission
from trainflow.jobs.spec import CurveSource
from trainflow.node.reports import Exit
from trainflow.placeholders import fill
from trainflow.records import warn_once

log = logging.getLogger(__name__)
R = TypeVar("R")

_CATCHING_UP = 5
"""Seconds of the CPU, for what is still unread when the trainer has ended."""
_PATIENCE = OUTAGE + 30
_NOT_FINITE = re.compile(r"(?<![\w/.-])(inf/|-)?(nans?|non-?finite)(/infs?)?(?![\w/-]|\.\w)", re.IGNORECASE)
_OF_TRAINING = re.compile(r"loss|grad|\bnorm|backward", re.IGNORECASE)
_OF_AN_EVALUATION = re.compile(r"\b(eval|val|test)[a-z]*[_ /]loss", re.IGNORECASE)


class Recording:
    """The leader's end. Make it before the trainer starts."""

    def __init__(
        self, folder: JobFolder, submission: Submission, attempts: Sequence[Attempt], values: Mapping[str, str]
    ) -> None:
        """The last of the `attempts` is this one, and `values` are its placeholders."""
        spec, attempt = submission.spec, attempts[-1]
        assert spec.training and spec.guarding
        source = _located(spec.guarding.source, values, spec.work_dir)
        assignment = Assignment(
            attempt.number,
            time.time(),
            attempt.resume_step,
            submission.tasks,
            spec.training,
            replace(spec.guarding, source=source),
            skip=written_so_far(source),
            last_rollback=next((one.divergence for one in reversed(attempts) if one.divergence), None),
        )
        self._folder, self._heard = folder, b""
        command = [sys.executable, "-I", "-S", sys.argv[0], "record", str(folder.path)]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, preexec_fn=_ignore_signals
        )
        self._tell(asdict(assignment))
        self._has_failed = False

    def divergence(self) -> Divergence | None:
        """The one that is to end the attempt. It never waits."""
        assert self._child.stdout
        status = self._child.poll()
        while select.select([self._child.stdout], [], [], 0)[0] and (said := self._child.stdout.read(2**16)):
            self._heard += said
        if status and not self._has_failed:
            self._has_failed = True
            self._note_failure(status)
        return Divergence.from_json(json.loads(self._heard)) if self._heard.endswith(b"\n") else None

    def finish(self, exits: Sequence[Exit], must_end: Callable[[], bool]) -> Divergence | None:
        """Have it take in the trainer's last steps. `exits` are those of a trainer that has ended by itself."""
        errors = [report.error for report in exits if report.error and not report.interrupted]
        errors = [error for error in errors if not error.lost_touch]
        # A NaN just before a GPU's fault is that GPU's, and a restart is its remedy.
        by_itself = bool(exits) and all(error.cause in {Cause.EXCEPTION, Cause.OTHER} for error in errors)
        gave_up = by_itself and any(gives_up_on_a_nan(error.headline) for error in errors)
        self._tell({"by_itself": by_itself, "gave_up": gave_up})
        began = time.monotonic()
        while self._child.poll() is None and time.monotonic() < began + (2 if must_end() else _PATIENCE):
            time.sleep(0.005)
        found = self.divergence()
        self._child.kill()
        for pipe in filter(None, [self._child.stdin, self._child.stdout]):
            pipe.close()
        return found

    def _tell(self, message: object) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(message).encode() + b"\n")

    def _note_failure(self, status: int) -> None:
        problem = f"its recorder ended with status {status}, so nothing is read until the next attempt"
        log.warning("The curve is not watched: %s.", problem)
        with suppress(OSError, TrainflowError):
            write_standing(self._folder, replace(read_standing(self._folder), problem=problem))


def gives_up_on_a_nan(headline: str) -> bool:
    """A path may have the word too, and so may the error of an evaluation's metric."""
    return bool(_NOT_FINITE.search(headline) and _OF_TRAINING.search(_OF_AN_EVALUATION.sub("", headline)))


def record(folder: JobFolder) -> int:
    """The recorder's end. It also stops if the leader dies."""
    with os.fdopen(0, "rb", buffering=0) as orders:
        if not (assignment := orders.readline()):
            return 0
        begin = partial(Recorder, folder, Assignment.from_json(json.loads(assignment)), _tell)
        recorder = _waiting_out(begin, until=time.monotonic() + OUTAGE)
        while not select.select([orders], [], [], recorder.pause())[0]:
            try:
                recorder.look()
            except OSError as error:  # A file system that stalls must not end the watch.
                _warn_of(error)
                time.sleep(1)
        conclude(recorder, json.loads(orders.readline() or "{}"))
    return 0


def conclude(recorder: Recorder, ending: Mapping[str, bool]) -> None:
    """Take in what is unread when the trainer has ended. How that ended counts only once its last loss is known."""
    out_of_cpu, until = time.process_time() + _CATCHING_UP, time.monotonic() + OUTAGE
    has_read_all = False
    with suppress(OSError):
        while not has_read_all and time.process_time() < out_of_cpu and time.monotonic() < until:
            _waiting_out(partial(recorder.look, is_last=True), until)
            has_read_all = not recorder.is_behind
    recorder.finish(until, **ending if has_read_all else {})


def _waiting_out(work: Callable[[], R], until: float) -> R:
    while True:
        try:
            return disk.patiently(work)
        except OSError as error:
            _warn_of(error)
            if not disk.is_passing(error) or time.monotonic() > until:
                raise


def _warn_of(error: OSError) -> None:
    warn_once(f"Cannot read the trainer's steps just now: {error.strerror or error}")


def _tell(divergence: Divergence) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(asdict(divergence)).encode() + b"\n")


def _ignore_signals() -> None:
    """Slurm may send the job's to all of its processes, and the steps that are logged after one count too."""
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)


def _located(source: CurveSource, values: Mapping[str, str], work_dir: str) -> CurveSource:
    def absolute(path: str | None) -> str | None:
        return path and str(Path(work_dir, fill(path, {**values, "rank": 0, "local_rank": 0, "node_rank": 0})))

    return replace(source, tensorboard=absolute(source.tensorboard), jsonl=absolute(source.jsonl))
