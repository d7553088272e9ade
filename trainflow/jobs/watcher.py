"""Observing again and again, while sparing Slurm's controller."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Status, observe


class Watcher:
    """One query serves every job that any thread has asked about. It comes often only while records are changing."""

    CALM_SECONDS, BUSY_SECONDS, BUSY_SPELL = 10, 1, 20

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Path, Status] = {}
        self._stamps: dict[Path, int] = {}
        self._asked = self._changed = -float("inf")

    def poll(self, folders: Sequence[JobFolder], now: bool = False) -> list[Status]:
        with self._lock:
            clock = time.monotonic()
            stamps = {folder.path: _stamp(folder) for folder in folders}
            if any(self._stamps.get(path) != stamp for path, stamp in stamps.items()):
                self._changed = clock
            # Many runs are never all calm, and reading them all takes a while.
            busy = min(self.BUSY_SECONDS + len(self._known) / 50, self.CALM_SECONDS)
            if clock - self._asked >= (busy if clock - self._changed < self.BUSY_SPELL else self.CALM_SECONDS):
                self._known = {path: status for path, status in self._known.items() if status.phase.is_live}
                self._stamps = {path: stamp for path, stamp in self._stamps.items() if path in self._known}
                stale = {path: status.folder for path, status in self._known.items()}
                stale, self._asked = stale | {folder.path: folder for folder in folders}, clock
            else:
                stale = {folder.path: folder for folder in folders if now or not self._can_wait(folder)}
            self._stamps |= stamps
            self._known |= {status.folder.path: status for status in observe(list(stale.values()))}
            return [self._known[folder.path] for folder in folders]

    def _can_wait(self, folder: JobFolder) -> bool:
        """Only a job that Slurm has to be asked about is costly."""
        status = self._known.get(folder.path)
        return bool(status and status.phase.is_live and status.submission and status.submission.executor == "slurm")


def _stamp(folder: JobFolder) -> int:
    try:
        return folder.records.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
