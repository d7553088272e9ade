"""One task of a job: it starts the user's command, passes signals on, and reports how it ended."""

import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO, TypeVar

from trainflow import disk
from trainflow.jobs.folder import JobFolder, tail
from trainflow.jobs.interpreter import record_python
from trainflow.node import family
from trainflow.node.insisting import insist
from trainflow.node.local_code import local_copy
from trainflow.node.ranks import Place, default_variables, torchrun_variables
from trainflow.node.reports import BEAT_SECONDS, Ending, Exit, Reports
from trainflow.placeholders import fill

R = TypeVar("R")

_TICK = 0.05
_HEALTH_SECONDS = 600
_CANNOT_START = 127


def run_task(folder: JobFolder, attempt: int) -> int:
    """Run one rank's command, and return this process's exit status."""
    return Task(folder, attempt).run()


def check_health(folder: JobFolder, attempt: int) -> int:
    """Run the user's health check on this node, and return this process's exit status."""
    return Task(folder, attempt).check_health()


class Task:
    """One of a job's Slurm tasks, which has a rank's command as its child. It is no Prefect task."""

    def __init__(self, folder: JobFolder, attempt: int) -> None:
        self.signalled = False
        for number in signal.SIGTERM, signal.SIGUSR2, signal.SIGINT:
            signal.signal(number, self._note_signal)
        self._child: subprocess.Popen[bytes] | None = None
        signal.signal(signal.SIGUSR1, self._pass_on)
        self.folder, self.attempt, self.reports = folder, attempt, Reports(folder, attempt)
        self.submission = insist(lambda: folder.submission(folder.attempt(attempt).submission), folder, "")
        self.spec = self.submission.spec
        self.place = Place.of_this_task(self.submission)
        self.rank, self.node = self.place.rank, os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.start = self._insist(self.reports.start)
        self.values = self.start.values | {name: str(number) for name, number in asdict(self.place).items()}
        self._command = self.spec.command
        if training := self.spec.training:
            self._command = self._command + (
                training.resume_args if self.values["resume_from"] else training.start_args
            )
        self.mark = family.mark(folder.path, attempt, self.rank)
        self.log_path = folder.rank_log(attempt, self.rank)
        self._beat_due = 0.0
        self._save_request = self._insist(folder.save_request)

    def run(self) -> int:
        self._insist(lambda: self.reports.beat(self.rank))
        for earlier in range(max(1, self.attempt - 3), self.attempt):
            family.kill_all(family.mark(self.folder.path, earlier))
        status = 0
        if self._insist(lambda: self.reports.ending() or self.folder.has_attempt(self.attempt + 1)):
            self.signalled = True
        with self._open_log(self.log_path) as log:
            try:
                with self._work_dir() as work_dir:
                    if not self.signalled:
                        status = self._supervise(self._spawn(self._command, work_dir, log))
            except OSError as error:
                status = _CANNOT_START
                with suppress(OSError):
                    log.write(f"trainflow: cannot run the command on {self.node}: {error}\n".encode(errors="replace"))
            finally:
                self._kill_family()
        ended = time.time()
        # Slurm signals the command and us at about the same time, so its death may be the first that we hear of it.
        while status and not self.signalled and time.time() < ended + 1:
            time.sleep(_TICK)
        report = Exit(self.rank, self.node, status, self.signalled, ended + disk.lead(self.reports.path))
        self._insist(lambda: self.folder.exit_if_deleted(self.submission.token))
        self._insist(lambda: self.reports.write_exit(report))
        # srun ends all tasks when one fails, which must not cut short those that are saving.
        return 1 if status and not report.interrupted else 0

    def check_health(self) -> int:
        if self.values["local_rank"] != "0":
            return 0
        path = self.log_path.with_name(f"health-{self.node}.log")
        with self._open_log(path) as log:
            try:
                child = self._spawn(self.spec.limits.health_check or [], Path(self.start.work_dir), log)
                deadline = time.monotonic() + _HEALTH_SECONDS
                while child.poll() is None and not self.signalled and time.monotonic() < deadline:
                    time.sleep(_TICK)
                problem = "did not end" if child.returncode is None else describe_status(child.returncode)
                healthy = child.returncode == 0
            except OSError as error:
                healthy, problem = False, f"cannot run: {error}"
            finally:
                family.kill_all(self.mark)
        if not healthy and not self.signalled:
            evidence = f"the health check {problem}. {tail(path, 3)}".strip()
            self._insist(lambda: self.reports.write_unhealthy(self.rank, self.node, evidence))
        return 0

    def _note_signal(self, _number: int, _frame: object) -> None:
        self.signalled = True

    def _pass_on(self, number: int, _frame: object) -> None:
        """`scancel -s USR1` is meant for the command. Under cgroups it reaches only us."""
        if self._child:
            self._child.send_signal(number)

    def _insist(self, work: Callable[[], R]) -> R:
        return insist(work, self.folder, self.submission.token)

    @contextmanager
    def _open_log(self, path: Path) -> Iterator[BinaryIO]:
        log = self._insist(lambda: disk.afresh(lambda path: path.open("ab", buffering=0), path))
        try:
            yield log
        finally:
            with suppress(OSError):  # NFS tells here of the trainer's writes that failed.
                log.close()

    def _kill_family(self) -> None:
        if not family.kill_all(self.mark):
            with suppress(OSError):
                self.reports.write_unhealthy(self.rank, self.node, family.UNKILLABLE)

    def _spawn(self, command: list[str], work_dir: Path, log: BinaryIO) -> "subprocess.Popen[bytes]":
        values = self.values
        environment = {**default_variables(values, self.submission), **os.environ, "PWD": str(work_dir)}
        environment |= {f"TRAINFLOW_{name.upper()}": value for name, value in values.items()}
        environment |= torchrun_variables(values, self.submission)
        environment["TORCHELASTIC_ERROR_FILE"] = str(self.log_path.with_name(f"error-{self.rank}.json"))
        environment |= {name: fill(value, values) for name, value in self.spec.env.items()}
        arguments = [fill(argument, values) for argument in command]
        if self.rank == 0 and self.spec.training and command is self._command:
            record_python(self.folder, arguments, environment, self.start.work_dir)
        return disk.patiently(
            lambda: subprocess.Popen(
                arguments,
                cwd=work_dir,
                env=environment | {family.VARIABLE: self.mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,  # `srun --mpi=pmi2` hands the command a socket. None of our own is inheritable.
                preexec_fn=family.dying_with_parent(signal.SIGKILL),
            )
        )

    def _supervise(self, child: "subprocess.Popen[bytes]") -> int:
        self._child = child
        while child.poll() is None and not self.signalled:
            self._tick(child)
        if not self.signalled:
            return child.wait()
        ending = self._ending() or Ending(self.spec.limits.grace)
        if ending.dump_stacks:
            self._dump_stacks()
        number, began = signal.Signals[self.spec.limits.signal], time.monotonic()
        child.send_signal(number)
        told: set[int] = set()
        while time.monotonic() < began + ending.grace:
            if child.poll() is not None:
                # A wrapper script dies of the signal without passing it on. What it started deserves its time too.
                if not (left := family.members(self.mark)):
                    break
                for pid in {pid for pid, parent in left.items() if parent not in left} - told:
                    family.send(pid, number)
                    told.add(pid)
            if self._tick(child):
                ending = self._ending() or ending  # A cancel cuts a save short.
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # One that cannot be killed is reported with the rest of its family.
            return child.wait(1)
        return -signal.SIGKILL

    def _ending(self) -> Ending | None:
        with suppress(OSError):
            return self.reports.ending()
        return None

    def _tick(self, child: "subprocess.Popen[bytes]") -> bool:
        """Wait a moment. Every few seconds, show life and read the folder, and return True."""
        time.sleep(_TICK)
        if time.monotonic() < self._beat_due:
            return False
        self._beat_due = time.monotonic() + BEAT_SECONDS
        with suppress(OSError):  # A file system that stalls must not end the training.
            self.reports.beat(self.rank)
        with suppress(OSError):  # Nor may a full one hide that we have been replaced.
            self.folder.exit_if_deleted(self.submission.token)
            if self.folder.has_attempt(self.attempt + 1):
                # Slurm has given this node up and started the job elsewhere. The new attempt waits for our silence.
                self.signalled = True
                child.kill()
                family.kill_all(self.mark)
            if self.reports.ending():  # In case a container's wrapper swallowed the signal.
                self.signalled = True
            if (request := self.folder.save_request()) != self._save_request and self.spec.limits.save_signal:
                self._save_request = request
                child.send_signal(signal.Signals[self.spec.limits.save_signal])
        return True

    def _dump_stacks(self) -> None:
        """Python prints every thread's stack into the log on SIGABRT, since PYTHONFAULTHANDLER is set."""
        for pid in family.members(self.mark):
            if sys.platform == "linux":
                with suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
            family.send(pid, signal.SIGABRT)
            family.send(pid, signal.SIGCONT)
        deadline = time.monotonic() + 5
        while family.members(self.mark) and time.monotonic() < deadline:
            time.sleep(_TICK)

    def _work_dir(self) -> AbstractContextManager[Path]:
        if not self.spec.node_local:
            return nullcontext(Path(self.start.work_dir))
        return local_copy(self.start.work_dir, f"{self.submission.token}-{self.submission.index}-{self.node}")


def describe_status(status: int) -> str:
    """A process's end in words, from its return code."""
    if status >= 0:
        return f"exited with {status}"
    return f"was killed by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"
