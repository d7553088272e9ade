"""The name that a checkpoint goes by, which no other of its run has had."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainflow.checkpoints.aside import Aside, SetAside, free_name, split_repeat, with_repeat
from trainflow.checkpoints.candidate import NOT_THERE
from trainflow.checkpoints.checkpoint import Checkpoint, CheckpointGone, age
from trainflow.checkpoints.layouts import Layout
from trainflow.checkpoints.rolling import is_same_version, saved_step
from trainflow.checkpoints.versions import Versions


class Naming:
    """Knows the names that are taken: by the kept versions of rolling files, and by what is set aside."""

    def __init__(self, directory: Path, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        self.versions, self.aside = Versions(directory, layouts), Aside(directory)
        self.kept: list[Checkpoint] = []
        self.set_aside: dict[str, SetAside] = {}

    def read(self) -> bool:
        """Look at the disk. Returns whether the names of numbered checkpoints may have changed."""
        before, self.set_aside = self.set_aside, self.aside.set_aside()
        self.kept = self.versions.all()
        return before != self.set_aside

    def of_numbered(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """None for one that has the record of being set aside, and has yet to be moved."""
        if (name := free_name(checkpoint.name, self.set_aside)) == checkpoint.name:
            return checkpoint
        return None if self._is_set_aside(checkpoint) else replace(checkpoint, name=name)

    def of_rolling(self, live: Checkpoint, is_latest: bool = False) -> Checkpoint | None:
        """What a rolling file holds now. None if that has been kept, or set aside."""
        if self._is_kept(live) or self._is_set_aside(live):
            return None
        file = live.name.rpartition("@")[0]
        taken = {one.name: one.step for one in self.kept} | {one.name: one.step for one in self.set_aside.values()}
        step = live.step
        newest = max((one for one in self.kept if one.trainers_path == live.path), key=age, default=None)
        if not step and self._recorded_step(live) is None:
            step = max((step for name, step in taken.items() if name.rpartition("@")[0] == file), default=0) + 1
        elif newest and step < newest.step and (is_latest or self._progress(live) >= self._progress(newest)):
            step = newest.step + 1  # Versions are resumed from, and pruned, in the order of their steps.
        return replace(live, name=free_name(f"{file}@{step}", taken), step=step)

    def leave_room_for(self, name: str) -> None:
        """A restored `step-200~2` keeps that name only where `step-200` is known to be taken."""
        first, repeat = split_repeat(name)
        if repeat > 1 and (earlier := with_repeat(first, repeat - 1)) not in self.aside.set_aside():
            self.aside.add(SetAside(earlier, 0, f"{name} has taken its place"))

    def _recorded_step(self, version: Checkpoint) -> int | None:
        read = next(layout for layout in self._layouts if layout.name == version.layout).recorded_step
        return read(version.path) if read else None

    def _progress(self, version: Checkpoint) -> tuple[int, int]:
        """Some trainers count their steps from the start of each epoch."""
        return saved_step(version.path, "epoch") or 0, self._recorded_step(version) or 0

    def _is_kept(self, live: Checkpoint) -> bool:
        own = sorted((one for one in self.kept if one.trainers_path == live.path), key=age)
        for version in [*own[-1:], *(one for one in own[:-1] if one.step == live.step)]:
            with suppress(*NOT_THERE):  # It is being pruned, or the file is being replaced.
                if is_same_version(live.path, version.path):
                    return True
        return False

    def _is_set_aside(self, checkpoint: Checkpoint) -> bool:
        fingerprints = {record.fingerprint for record in self.set_aside.values()} - {""}
        with suppress(CheckpointGone):
            return bool(fingerprints) and checkpoint.fingerprint() in fingerprints
        return True
