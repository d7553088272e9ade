"""One task of a job: it starts the user's command, passes signals on, and reports how it ended."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from trainflow import disk
from trainflow.jobs.culprit import Cause
from trainflow.jobs.folder import JobFolder, tail
from trainflow.jobs.interpreter import record_python
from trainflow.node import family
from trainflow.node.activity import memory_kills
from trainflow.node.errors import LINES_READ, describe_status, last_step, read_error, without_secrets
from trainflow.node.insisting import insist
from trainflow.node.local_code import local_copy
from trainflow.node.news import NewsReader
from trainflow.node.ranks import Place, environment_of, values_of
from trainflow.node.reports import SHORT_GRACE, Ending, Exit, Reports
from trainflow.node.stacks import dump_stacks
from trainflow.placeholders import fill
from trainflow.processes import handle_signal

R = TypeVar("R")

_TICK = 0.05
_HEALTH_SECONDS = 600
_CANNOT_START = 127
_AS_IF_SIGNALLED = {status for number in (signal.SIGTERM, signal.SIGINT) for status in (-number, 128 + number)}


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
            handle_signal(number, self._note_signal)
        self._child: subprocess.Popen[bytes] | None = None
        handle_signal(signal.SIGUSR1, self._pass_on)
        self.folder, self.attempt, self.reports = folder, attempt, Reports(folder, attempt)
        self.submission = insist(lambda: folder.submission(folder.attempt(attempt).submission), folder, "")
        self.spec = self.submission.spec
        self.place = Place.of_this_task(self.submission)
        self.rank, self.node = self.place.rank, os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.start = self._insist(self.reports.start)
        self.values = values_of(self.start.values, self.place, self.reports.heartbeat(self.rank))
        self._command = self.spec.arguments(resumes=bool(self.values["resume_from"]))
        self.mark = family.mark(folder.path, attempt, self.rank)
        self.log_path = folder.rank_log(attempt, self.rank)
        self._news = NewsReader(folder, self.submission, attempt, self.node)
        self._stacks: list[list[str]] = []
        self._was_killed = False
        """By us, so that its end says nothing of it."""
        self._save_request = self._insist(folder.save_request)

    def run(self) -> int:
        self._insist(lambda: self.reports.mark_start(self.rank, self.node))
        for earlier in range(max(1, self.attempt - 3), self.attempt):
            family.kill_all(family.mark(self.folder.path, earlier))
        family.adopt_orphans()
        status, kills = 0, memory_kills()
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
                self._news.leave()
                report = self._report(status, killed_for_memory=memory_kills() > kills)
                self._kill_family()
        self._insist(lambda: self.folder.exit_if_deleted(self.submission.token))
        self._insist(lambda: self.reports.write_exit(report))
        if not status or report.interrupted:
            return 0  # srun ends all tasks when one fails, which must not cut short those that are saving.
        # A collective's timeout is another rank's hang. The leader then ends the others, since srun leaves no stacks.
        is_hang = bool(report.error and report.error.cause is Cause.HANG)
        with suppress(OSError):
            self.reports.add_ending(Ending(min(self.spec.limits.grace, SHORT_GRACE), dump_stacks=is_hang))
            return 0 if is_hang else 1
        return 1

    def _report(self, status: int, killed_for_memory: bool) -> Exit:
        ended, error, step = time.time(), None, None
        if status and not self._was_killed:
            log = self._tail(self.log_path, LINES_READ)
            error = read_error(log, status, killed_for_memory)
            # Slurm signals the command and us at about the same time, so its death may be the first that we hear of
            # it. Other nodes may have been signalled a little sooner.
            is_doubtful = status in _AS_IF_SIGNALLED or error.lost_touch
            while not self.signalled and time.time() < ended + (1 if is_doubtful else 0.2):
                time.sleep(_TICK)
            if not is_doubtful and (step := last_step(log)) is None:
                step = last_step(tail(self.folder.rank_log(self.attempt, 0), LINES_READ))
        when = ended + disk.lead(self.reports.path)
        return Exit(self.rank, self.node, status, self.signalled, when, error=error, step=step, stacks=self._stacks)

    def _tail(self, log: Path, lines: int) -> str:
        return without_secrets(tail(log, lines), {**os.environ, **self.spec.env})

    def check_health(self) -> int:
        if self.values["local_rank"] != "0":
            return 0
        path = self.log_path.with_name(f"health-{self.node}.log")
        self._news.read()  # Which shows life. A check may be what freezes a node, and the leader must see that.
        with self._open_log(path) as log:
            try:
                child = self._spawn(self.spec.limits.health_check or [], Path(self.start.work_dir), log)
                deadline = time.monotonic() + _HEALTH_SECONDS
                while child.poll() is None and not self.signalled and time.monotonic() < deadline:
                    time.sleep(_TICK)
                    self._news.read()
                problem = "did not end" if child.returncode is None else describe_status(child.returncode)
                healthy = child.returncode == 0
            except OSError as error:
                healthy, problem = False, f"cannot run: {error}"
            finally:
                family.kill_all(self.mark)
        if not healthy and not self.signalled:
            evidence = f"the health check {problem}. {self._tail(path, 3)}".strip()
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
        error_file = self.log_path.with_name(f"error-{self.rank}.json")
        environment = environment_of(self.values, self.submission, work_dir, error_file)
        arguments = [fill(argument, self.values) for argument in command]
        if self.rank == 0 and self.spec.training and command is self._command:
            record_python(self.folder, self.submission.number, arguments, environment, self.start.work_dir)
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
            self._stacks, self._was_killed = dump_stacks(self.mark, self.log_path), True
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
        self._was_killed |= child.poll() is None
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # One that cannot be killed is reported with the rest of its family.
            return child.wait(1)
        return -signal.SIGKILL

    def _ending(self) -> Ending | None:
        with suppress(OSError):
            return self.reports.ending()
        return None

    def _tick(self, child: "subprocess.Popen[bytes]") -> bool:
        """Wait a moment. If there is news in the run's folder, act on it and return True."""
        time.sleep(_TICK)
        family.reap_orphans(child.pid)
        if not (news := self._news.read()):
            return False
        if news.is_replaced:
            # Slurm has given this node up and started the job elsewhere. The new attempt waits for our silence.
            self.signalled = self._was_killed = True
            child.kill()
            family.kill_all(self.mark)
        if news.ending:  # In case a container's wrapper swallowed the signal.
            self.signalled = True
        if news.save_request != self._save_request and self.spec.limits.save_signal:
            self._save_request = news.save_request
            child.send_signal(signal.Signals[self.spec.limits.save_signal])
        return True

    def _work_dir(self) -> AbstractContextManager[Path]:
        if not self.spec.node_local:
            return nullcontext(Path(self.start.work_dir))
        return local_copy(self.start.work_dir, f"{self.submission.token}-{self.submission.index}-{self.node}")
