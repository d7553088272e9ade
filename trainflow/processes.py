"""Processes that are found again by another process, and never mistaken for a later one with the same id."""

import atexit
import gc
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType


@dataclass(frozen=True)
class Process:
    """One process, by its host, its id and when it started."""

    host: str
    pid: int
    born: str

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(socket.gethostname(), pid, _birth(pid) or "gone")

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def is_alive(self) -> bool:
        """Whether it runs on this host. Of a process on another host nothing is known: check `is_here` first."""
        return self.is_here and _birth(self.pid) == self.born

    def signal(self, number: int) -> None:
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


@dataclass(frozen=True)
class Stat:
    """What Linux says of a process. Unlike its environment, reading this never waits for one that is stuck."""

    name: str
    state: str
    parent: int
    ticks: int
    """Of the CPU, with those of its children that have ended."""
    born: str


def stat_of(pid: int) -> Stat | None:
    """None for one that is gone."""
    with suppress(OSError, IndexError):
        head, _, rest = Path(f"/proc/{pid}/stat").read_bytes().decode(errors="replace").rpartition(") ")
        fields = rest.split()
        return Stat(head.partition("(")[2], fields[0], int(fields[1]), sum(map(int, fields[11:15])), fields[19])
    return None


def handle_signal(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """For the rest of this process's life.

    Python drops its handlers while it exits. A signal would then kill it, and srun would end all other tasks for that.
    """
    signal.signal(number, handler)
    atexit.register(signal.signal, number, signal.SIG_IGN)


def spare_the_collector() -> None:
    """For a program that is about to import a lot, such as Prefect.

    Python would search those modules for garbage again and again while they load, and once more at exit. Together
    that takes over a second, and finds nothing.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def free_port(host: str = "127.0.0.1", preferred: int = 0) -> int:
    """The preferred port if nothing listens on it, or else any that is free."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, preferred))
        except OSError:
            probe.bind((host, 0))
        return int(probe.getsockname()[1])


def _birth(pid: int) -> str | None:
    """When a live process started, in a form that is only good for comparing."""
    if not Path("/proc/self/stat").exists():
        listing = subprocess.run(["ps", "-o", "stat=,lstart=", "-p", str(pid)], capture_output=True, text=True)
        state, _, started = listing.stdout.strip().partition(" ")
        return None if not state or state.startswith("Z") else started.strip()
    stat = stat_of(pid)
    return stat.born if stat and stat.state != "Z" else None
