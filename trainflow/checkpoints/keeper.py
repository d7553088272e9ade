"""Keeping each whole version of a rolling file, while its trainer goes on."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from trainflow import disk
from trainflow.checkpoints.candidate import NOT_THERE, Candidate
from trainflow.checkpoints.checkpoint import Checkpoint
from trainflow.checkpoints.rolling import Wholeness, wholeness
from trainflow.checkpoints.scanner import Scanner
from trainflow.checkpoints.versions import DamagedVersion
from trainflow.records import warn_once

log = logging.getLogger(__name__)

_NAME_THE_KEY = "Name a key that does, as in checkpoints.layout: {rolling: FILE, step: epoch}."


class TrainerState(Enum):
    """How the trainer stands. That decides about a file whose format does not show its end."""

    RUNNING = auto()
    EXITED_WELL = auto()
    FAILED = auto()


class Keeper:
    """Keep it between looks: it opens a file again only after that has changed."""

    def __init__(self, scanner: Scanner, accepts: Callable[[Checkpoint], bool] | None = None) -> None:
        """`accepts` is for beside a trainer. It tells whether that has gone on from where it was to."""
        self._scanner, self._accepts = scanner, accepts
        self._listed: object = None
        self._files: list[Candidate] = []
        self._dealt_with: dict[str, object] = {}
        self.last_change = time.monotonic()
        """When it last saw a file change."""
        self.damaged: set[str] = set()
        """The places of files that look whole and are not."""

    def look(self, trainer: TrainerState) -> bool:
        """Keep what is new and whole. Returns whether a file has yet to lie still for long enough."""
        is_settling = False
        for file in self._rolling_files():
            with suppress(*NOT_THERE):  # It is being replaced.
                stamp = file.stamp(current=True)
                if self._dealt_with.get(file.place) == stamp:
                    continue
                if self._deal_with(file, trainer):
                    self._dealt_with[file.place], self.last_change = stamp, time.monotonic()
                is_settling |= self._scanner.is_settling
        return is_settling

    def _rolling_files(self) -> list[Candidate]:
        try:
            stat = disk.current_stat(self._scanner.directory)
        except FileNotFoundError:
            return []
        # A folder's time may be in whole seconds, and a file that appears in the same one would be missed.
        listed = stat.st_mtime_ns, stat.st_size, disk.now(self._scanner.directory) - stat.st_mtime > 2
        if listed != self._listed or not listed[-1]:
            firsts = (candidates[0] for candidates in self._scanner.candidates().values())
            self._files = [one for one in firsts if one.is_rolling_file()]
            self._listed = listed
        return self._files

    def _deal_with(self, file: Candidate, trainer: TrainerState) -> bool:
        """Returns False where the same file may be judged otherwise later."""
        self.damaged.discard(file.place)
        step = file.layout.recorded_step(file.path) if file.layout.recorded_step else None
        if not (version := self._scanner.new_version(file)):
            return not self._scanner.is_settling
        if file.layout.name == "rolling" and any(one.layout != "rolling" for one in self._scanner.complete()):
            return True  # The scanner would pass over it.
        if (found := wholeness(file.path)) is Wholeness.UNKNOWN and not self._can_be_trusted(version, trainer):
            return False
        if self._accepts and not self._accepts(version):
            return True
        if self._accepts:  # Its trainer has resumed, so a lower step is one that it went back to by itself.
            version = self._scanner.new_version(file, is_latest=True) or version
        if step is not None and step != version.step:
            warn_once(f"The steps in {file.place} do not always rise, so its versions are numbered on. {_NAME_THE_KEY}")
        try:
            if shutil.disk_usage(file.path).free < 2 * file.path.stat().st_size:  # The trainer needs room too.
                return self._do_without(version, found)
            kept = self._scanner.versions.keep(version, found, step)
        except DamagedVersion as error:
            log.warning("%s It is not kept.", error)
            self.damaged.add(file.place)
        except OSError as error:
            if not disk.is_full(error):
                raise
            return self._do_without(version, found)  # A quota shows in no other way.
        else:
            log.info("Kept %s" if kept else "%s was overwritten before it could be kept", version.name)
        return True

    def _do_without(self, version: Checkpoint, found: Wholeness) -> bool:
        """The file itself still counts, once no trainer runs."""
        log.warning("%s is not kept, since there is no room for it. Set checkpoints.keep_last.", version.name)
        if found is Wholeness.UNKNOWN:
            self._scanner.versions.vouch_for(version)
        return True

    def _can_be_trusted(self, version: Checkpoint, trainer: TrainerState) -> bool:
        """It has lain still. So does one whose trainer was killed, or hangs, in the middle of it."""
        if trainer is not TrainerState.RUNNING:
            return trainer is TrainerState.EXITED_WELL
        earlier = [one for one in self._scanner.complete() if one.trainers_path == version.path]
        return not earlier or version.path.stat().st_size >= 0.99 * earlier[-1].path.stat().st_size
