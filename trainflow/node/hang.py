"""Telling a hung attempt from a quiet one."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.jobs.folder import OWN_FOLDERS
from trainflow.node.reports import stamp

_OURS = {*OWN_FOLDERS, ".trainflow", "evaluations", "reports"}
_CACHED_NS = 120 * 10**9


class Stopwatch:
    """Counts the seconds in which this process ran. Slurm suspends the leader along with the trainer."""

    _LONGEST_TICK = 2.0

    def __init__(self) -> None:
        self._seconds, self._read = 0.0, time.monotonic()

    def seconds(self) -> float:
        """Call it at least once a second."""
        now = time.monotonic()
        self._seconds, self._read = self._seconds + min(now - self._read, self._LONGEST_TICK), now
        return self._seconds


class HangDetector:
    def __init__(
        self, files: Sequence[Path], checkpoint_dir: str | None, timeout: float, startup: float | None
    ) -> None:
        self._files, self._checkpoint_dir, self._timeout = files, checkpoint_dir, timeout
        self._startup = 2 * timeout if startup is None else startup
        self._stamps: object = None
        self._newest_write = 0
        self._checked = self._progressed = 0.0
        self.quiet_since = time.time()

    def is_hung(self, seconds: float) -> bool:
        """`seconds` is how long the attempt has run."""
        if seconds - self._checked < self._timeout / 10:
            return False
        self._checked = seconds
        if self._has_progressed():
            self._progressed, self.quiet_since = seconds, time.time()
        return seconds >= self._startup and seconds - self._progressed >= self._timeout

    def _has_progressed(self) -> bool:
        before, self._stamps = self._stamps, [stamp(path) for path in self._files]
        if before != self._stamps:
            return True
        # Walking the checkpoints costs more, so it is left for when the trainer is quiet.
        earlier = self._newest_write
        for folder, _, names in os.walk(self._checkpoint_dir) if self._checkpoint_dir else ():
            if not _is_ours(Path(folder).relative_to(self._checkpoint_dir or "")):
                for name in names:
                    with suppress(OSError):
                        self._newest_write = max(self._newest_write, self._written(Path(folder, name)))
        return self._newest_write != earlier

    def _written(self, path: Path) -> int:
        """NFS may remember an old time for a minute, so a file that is among the newest is opened."""
        written = path.stat().st_mtime_ns
        return disk.current_stat(path).st_mtime_ns if written > self._newest_write - _CACHED_NS else written


def _is_ours(folder: Path) -> bool:
    """Some trainers save straight into the run's folder, where our own heartbeats would pass for progress."""
    return bool(folder.parts) and folder.parts[0] in _OURS
