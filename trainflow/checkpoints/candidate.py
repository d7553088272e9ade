"""A name in the checkpoint folder that fits a layout, and the judgement of whether it is complete."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints.aside import Aside
from trainflow.checkpoints.checkpoint import SLASH, Checkpoint, walk
from trainflow.checkpoints.completion import Unsettled
from trainflow.checkpoints.layouts import Layout
from trainflow.checkpoints.torchfile import is_whole
from trainflow.errors import TrainflowError
from trainflow.placeholders import fill

# How a checkpoint looks while it is being written or deleted. Any other error is no answer, and must not pass for one.
NOT_THERE = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)


@dataclass(frozen=True)
class Candidate:
    """A file or folder, as one layout would read it."""

    directory: Path
    """The folder that holds the checkpoints, and the pointer."""
    place: str
    """Its path below that. Most have no slash."""
    layout: Layout
    number: str | None
    rolling: bool
    marker: str | None
    companions: tuple[str, ...]
    earlier: Path | None = None
    later: Path | None = None
    """Its neighbours by number, for a layout that goes by them."""

    @cached_property
    def path(self) -> Path:
        return self.directory / self.place

    def is_rolling_file(self) -> bool:
        return self.rolling and self.layout.rolls_as_a_file(self.place) and disk.is_file(self.path)

    def may_be_changing(self) -> bool:
        """Whether a trainer that runs could be overwriting it."""
        try:
            return self.rolling and not (self.layout.at_rest and self.layout.at_rest(self.path))
        except NOT_THERE:
            return True

    def stamp(self, *, current: bool) -> object:
        """Changes when the checkpoint is replaced or loses its marker. Only a `current` one opens anything."""
        paths = [self.path.parent / name for name in (self.path.name, self.marker) if name]
        stats = [disk.current_stat(path) if current else disk.afresh(Path.stat, path) for path in paths]
        return self.companions, [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    def is_committed(self) -> bool:
        """Whether what lies around it shows it complete: its trainer's pointer, or its neighbours."""
        if among_others := self.layout.among_others:
            is_vouched_for = Aside(self.directory).complete_up_to() == int(self.number or 0)
            return is_vouched_for or among_others(self.path, self.earlier, self.later)
        pointer = self.layout.pointer
        return not (pointer and pointer.commits) or self.is_behind_pointer()

    def lacks_only_its_pointer(self) -> bool:
        return bool(self.layout.pointer and self.examined())

    def is_behind_pointer(self) -> bool:
        assert self.layout.pointer
        file = self.directory / self.layout.pointer.file
        try:
            text = disk.afresh(Path.read_bytes, file).decode(errors="replace").strip()
        except NOT_THERE:
            return False
        if text == self.place:
            return True
        if (match := re.fullmatch(r"(\d+)", text) or re.fullmatch(self.layout.pattern, Path(text).name)) and match[1]:
            return int(match[1]) >= int(self.number or 0)
        # Empty while the trainer rewrites it, or for ever if it died then. Or a tag without a number, such as `final`.
        return file.stat().st_mtime_ns >= disk.current_stat(self.path).st_mtime_ns

    def examined(self) -> Checkpoint | None:
        """As `examine`, with None for each kind of no."""
        with suppress(*NOT_THERE, Unsettled):
            return self.examine()
        return None

    def examine(self) -> Checkpoint | None:
        """The checkpoint, if its own files show it complete. NOT_THERE and Unsettled say that they do not."""
        layout, folder = self.layout, self.path.parent
        disk.current_stat(self.path)  # NFS forgets what it found missing in there while the trainer was saving.
        written_ns = disk.current_stat(folder / (self.marker or self.path.name)).st_mtime_ns
        if layout.finished and not layout.finished(self.path):
            return None
        if layout.companions and not all(is_whole(folder / name) for name in self.companions):
            return None
        step = layout.recorded_step(self.path) if layout.recorded_step else None
        if step is None:
            step = int(self.number or 0)  # The scanner numbers a rolling file that holds no step.
        count = 0
        with suppress(NotADirectoryError, TrainflowError):  # A broken link is reported to whoever asks for the files.
            count = sum(not name.endswith(".tmp") for name, _ in walk(self.path))
        name = self.place.replace("/", SLASH)
        if self.rolling:
            # The name carries the step so that each version has a place of its own in the store.
            name = f"{name}@{step}"
            return Checkpoint(name, step, self.path, layout.name, self.marker, written_ns=written_ns, file_count=count)
        return Checkpoint(name, step, self.path, layout.name, self.marker, self.companions, file_count=count)


def candidates_for(directory: Path, place: str, layouts: Iterable[Layout], siblings: Sequence[str]) -> list[Candidate]:
    """One candidate for each layout that the name fits."""
    candidates, path = [], directory / place
    for layout in layouts:
        if not (match := re.fullmatch(layout.pattern, place, re.ASCII)) or not layout.is_shown_by(path):
            continue
        if layout.is_rolling(place):
            # A folder's own time does not change when the files in it are overwritten.
            sign = next((f"{path.name}/{sign}" for sign in layout.signs if disk.exists(path / sign)), None)
            candidates.append(Candidate(directory, place, layout, None, True, sign, ()))
            continue
        marker = layout.marker_of(path, match[1])
        companions: set[str] = set()
        if layout.companions:
            companions.update(filter(re.compile(fill(layout.companions, {"step": match[1]})).fullmatch, siblings))
        if marker and "/" not in marker and not disk.is_dir(path):
            companions.add(marker)
        others = tuple(sorted(companions - {path.name}))
        candidates.append(Candidate(directory, place, layout, match[1], False, marker, others))
    return candidates
