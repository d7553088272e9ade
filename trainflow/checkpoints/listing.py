"""The names in a checkpoint folder, and in the subfolders that a slash in a checkpoint's name has made."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trainflow import disk
from trainflow.checkpoints.candidate import NOT_THERE, Candidate, candidates_for
from trainflow.checkpoints.layouts import Layout
from trainflow.errors import InputError

_MOST_SLASHES = 5


class PointerState(NamedTuple):
    """A trainer's pointer, as it was last read."""

    text: str
    written: float
    stamp: object


class FolderListing:
    """Keep it between polls: it reads a pointer again only after that has changed."""

    def __init__(self, directory: Path, layouts: Sequence[Layout]) -> None:
        self._directory, self._layouts = directory, layouts
        self.pointers: dict[str, PointerState] = {}
        """Those of the layouts that go by content, by file name."""

    def candidates(self) -> dict[str, list[Candidate]]:
        """By their path below the folder."""
        for layout in self._layouts:
            if layout.signs and layout.pointer:
                self._read_pointer(layout.pointer.file)
        subfolders = {layout: pattern for layout in self._layouts if (pattern := self._subfolders(layout))}
        try:
            folders = list(self._walk("", self._layouts, subfolders))
        except FileNotFoundError:
            return {}
        except (NotADirectoryError, PermissionError) as error:
            raise InputError(f"{self._directory}: {error.strerror}. Name the folder that holds checkpoints.") from None
        real = {(self._directory / prefix).resolve() for prefix, _, _ in folders}
        found: dict[str, list[Candidate]] = {}
        for prefix, entries, layouts in folders:
            # Links such as Lightning's `last.ckpt` are a second name for a checkpoint, not another one.
            names = [
                entry.name
                for entry in entries
                if not (entry.is_symlink() and Path(os.path.realpath(entry)).parent in real)
            ]
            found |= {prefix + name: candidates_for(self._directory, prefix + name, layouts, names) for name in names}
        markers = {candidate.marker for candidates in found.values() for candidate in candidates}
        holders = {place.rpartition("/")[0] for place, candidates in found.items() if candidates}
        others = markers | holders
        found = {place: candidates for place, candidates in found.items() if candidates and place not in others}
        _note_neighbours(found)
        return found

    def _walk(
        self, prefix: str, layouts: Sequence[Layout], subfolders: dict[Layout, str]
    ) -> Iterator[tuple[str, list[os.DirEntry[str]], Sequence[Layout]]]:
        entries = [entry for entry in disk.scandir(self._directory / prefix) if not entry.name.startswith(".")]
        yield prefix, entries, layouts
        if prefix.count("/") >= _MOST_SLASHES:
            return
        for entry in entries:
            place = prefix + entry.name
            inner = [layout for layout, pattern in subfolders.items() if re.fullmatch(pattern, place)]
            if inner and entry.is_dir(follow_symlinks=False):
                with suppress(*NOT_THERE):
                    yield from self._walk(f"{place}/", inner, {layout: subfolders[layout] for layout in inner})

    def _subfolders(self, layout: Layout) -> str | None:
        """A pointer that says `epoch_3/state` leads to `epoch_2/state` as well."""
        pointer = layout.pointer and layout.pointer.may_have_slash and self.pointers.get(layout.pointer.file)
        if not pointer:
            return layout.subfolders
        return "|".join(like(str(folder)) for folder in Path(pointer.text).parents if folder.name)

    def _read_pointer(self, name: str) -> None:
        try:
            stat = disk.current_stat(self._directory / name)
            stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns
            known = self.pointers.get(name)
            # It is empty while the trainer rewrites it. A large file is no pointer.
            if 0 < stat.st_size < 4096 and not (known and known.stamp == stamp):
                text = (self._directory / name).read_text(errors="replace").strip()
                self.pointers[name] = PointerState(text, stat.st_mtime, stamp)
        except NOT_THERE:
            self.pointers.pop(name, None)


def _note_neighbours(found: dict[str, list[Candidate]]) -> None:
    """Each candidate whose layout goes by its neighbours is replaced by one that knows them."""
    series: dict[str, list[Candidate]] = {}
    for candidate in (one for candidates in found.values() for one in candidates if one.layout.among_others):
        # A layout of the user's own may have other text that changes, such as a loss.
        kind = "" if candidate.layout.name == "custom" else like(candidate.place)
        series.setdefault(kind, []).append(candidate)
    for candidates in series.values():
        numbers = sorted({int(one.number or 0): one.path for one in candidates}.items())
        paths = [None, *(path for _, path in numbers), None]
        neighbours = {number: (paths[index], paths[index + 2]) for index, (number, _) in enumerate(numbers)}
        for candidate in candidates:
            earlier, later = neighbours[int(candidate.number or 0)]
            own = found[candidate.place]
            own[own.index(candidate)] = replace(candidate, earlier=earlier, later=later)


def like(name: str) -> str:
    """A regular expression for a name with any other numbers in it."""
    return re.sub(r"\d+", r"\\d+", re.escape(name))
