"""A name in the checkpoint folder that fits a layout, and the judgement of whether it is complete."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainflow.checkpoints.checkpoint import Checkpoint, walk
from trainflow.checkpoints.layouts import Layout
from trainflow.checkpoints.torchfile import is_whole
from trainflow.errors import TrainflowError
from trainflow.placeholders import fill

# How a checkpoint looks while it is being written or deleted. Any other error is no answer, and must not pass for one.
NOT_THERE = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)


@dataclass(frozen=True)
class Candidate:
    """A file or folder, as one layout would read it."""

    path: Path
    layout: Layout
    number: str | None
    rolling: bool
    marker: str | None
    companions: tuple[str, ...]

    def stamp(self) -> object:
        """Changes when the checkpoint is replaced or loses its marker. It opens nothing."""
        stats = [(self.path.parent / name).stat() for name in (self.path.name, self.marker) if name]
        return self.companions, [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    def is_committed(self) -> bool:
        """Whether the trainer's pointer, if it keeps one, has reached this checkpoint."""
        pointer = self.layout.pointer
        return not (pointer and pointer.commits) or self.is_behind_pointer()

    def is_behind_pointer(self) -> bool:
        assert self.layout.pointer
        file = self.path.with_name(self.layout.pointer.file)
        try:
            text = file.read_text(errors="replace").strip()
        except NOT_THERE:
            return False
        if match := re.fullmatch(r"(\d+)", text) or re.fullmatch(self.layout.pattern, Path(text).name):
            return int(match[1]) >= int(self.number or 0)
        # Empty while the trainer rewrites it, or for ever if it died then. Or a tag without a number, such as `final`.
        return file.stat().st_mtime_ns >= self.path.stat().st_mtime_ns

    def examine(self) -> Checkpoint | None:
        """The checkpoint, if its own files show it complete. May raise one of NOT_THERE to say that they do not."""
        layout, folder = self.layout, self.path.parent
        written_ns = (folder / (self.marker or self.path.name)).stat().st_mtime_ns
        if layout.finished and not layout.finished(self.path):
            return None
        if layout.companions and not all(is_whole(folder / name) for name in self.companions):
            return None
        step = layout.recorded_step(self.path) if layout.recorded_step else None
        if step is None:
            step = int(self.number or 0)
        count = 0
        with suppress(NotADirectoryError, TrainflowError):  # A broken link is reported to whoever asks for the files.
            count = sum(not name.endswith(".tmp") for name, _ in walk(self.path))
        if self.rolling:
            # The name carries the step so that each version has a place of its own in the store.
            name = f"{self.path.name}@{step}"
            return Checkpoint(name, step, self.path, layout.name, written_ns=written_ns, file_count=count)
        return Checkpoint(self.path.name, step, self.path, layout.name, self.marker, self.companions, file_count=count)


def candidates_for(path: Path, layouts: Iterable[Layout], siblings: Sequence[str]) -> list[Candidate]:
    """One candidate for each layout that the name fits."""
    candidates = []
    for layout in layouts:
        if not (match := re.fullmatch(layout.pattern, path.name, re.ASCII)):
            continue
        if layout.rolling and re.fullmatch(layout.rolling, path.name):
            candidates.append(Candidate(path, layout, None, True, None, ()))
            continue
        marker = layout.marker_of(path, match[1])
        companions: set[str] = set()
        if layout.companions:
            companions.update(filter(re.compile(fill(layout.companions, {"step": match[1]})).fullmatch, siblings))
        if marker and "/" not in marker and not path.is_dir():
            companions.add(marker)
        candidates.append(Candidate(path, layout, match[1], False, marker, tuple(sorted(companions - {path.name}))))
    return candidates
