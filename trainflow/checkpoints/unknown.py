"""Weights that a scanner passes over, and what their owner can do about that."""

import itertools
import json
import os
import re
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints.candidate import Candidate
from trainflow.checkpoints.checkpoint import Checkpoint
from trainflow.checkpoints.layouts import is_weights
from trainflow.checkpoints.scanner import Scanner
from trainflow.errors import TrainflowError

_MOST_ENTRIES = 50_000
_MOST_OF_A_FOLDER = 5_000
_DEEPEST = 6
_LONGEST_SAVE_SECONDS = 3600
_TEMPORARY = re.compile(r"tmp[-_.]|.*[-.](tmp|part|partial|orbax-checkpoint-tmp.*)$")
_A_SAVE = re.compile(r"(checkpoint|ckpt|snapshot|save|state|step|epoch|iter(ation)?|it)[-_=]?\d+", re.IGNORECASE)
_BY_PRODUCTS = re.compile(r"eval|val|sample|result|metric|log|pred|generat|profil|trace", re.IGNORECASE)
_NO_STATE = re.compile(r".*\.(log|out|err|txt|md|csv|tsv|jsonl|ya?ml|html|png|jpe?g|gif|svg|pdf|mp4|wav)|.*tfevents.*")


@dataclass(frozen=True)
class UnknownWeights:
    """Files of weights that belong to no checkpoint."""

    directory: Path
    files: list[Path]

    @property
    def names(self) -> list[str]:
        """What holds them, directly in the folder."""
        return list(dict.fromkeys(file.relative_to(self.directory).parts[0] for file in self.files))

    def __str__(self) -> str:
        firsts = {file.relative_to(self.directory).parts[0]: file for file in reversed(self.files)}
        shown = [str(firsts[name].relative_to(self.directory)) for name in self.names[:3]]
        more = f" and {len(firsts) - len(shown):,} more" if len(firsts) > len(shown) else ""
        return (
            f"{self.directory} holds weights that are no complete checkpoint of its layout: {', '.join(shown)}{more}."
        )

    def remedy(self, folder_setting: str, layout_setting: str) -> str:
        """The arguments are what the user gives the folder and the layout by."""
        if found := _checkpoints_in(self.directory):
            return f"They follow the layout {found[-1].layout}. Set {layout_setting} to that."
        if any(one.path == self.directory for one in _checkpoints_in(self.directory.parent)):
            return f"It is one checkpoint. Set {folder_setting} to the folder that holds it, {self.directory.parent}."
        below = {folder for file in self.files for folder in file.parents if self.directory in folder.parents}
        nearest_first = sorted(below, key=lambda folder: (len(folder.parts), folder))[:200]
        holders = {folder for folder in nearest_first if _checkpoints_in(folder)}
        if meant := sorted(folder for folder in holders if holders.isdisjoint(folder.parents)):
            return (
                f"Set {folder_setting} to the subfolder that holds the checkpoints: {' or '.join(map(str, meant[:5]))}"
            )
        if not (path := self._numbered()):
            newest = max(self.files, key=last_write)
            where = "" if newest.parent == self.directory else f"{folder_setting} to {newest.parent} and "
            return (
                f"If the trainer overwrites that file at each save, set {where}{layout_setting} to "
                f"'{{rolling: {json.dumps(newest.name)}}}'. "
                "Any other layout needs the step in each name, as in ckpt_100."
            )
        where = "" if path.parent == self.directory else f"{folder_setting} to {path.parent} and "
        layout = f'{{pattern: "{_pattern(path.name)}", complete: "{_written_last(path)}"}}'
        advice = ", where `complete` is the file that the trainer writes last, if any" if path.is_dir() else ""
        return f"Set {where}{layout_setting} to '{layout}'{advice}."

    def _numbered(self) -> Path | None:
        """The first folder or file on the way down to the weights that could be named for its step."""
        for file in self.files:
            path = self.directory
            for name in file.relative_to(self.directory).parts:
                path /= name
                if re.search(r"\d", _stem(name)) and not re.match(r"version_\d|.*-of-\d|.*rank_\d|__\d", name):
                    return path
        return None


def unknown_weights(
    scanner: Scanner, skip: Collection[Path] = (), ended: bool = False, patience: float = _LONGEST_SAVE_SECONDS
) -> UnknownWeights | None:
    """`ended` says that no trainer is running, so that nothing will be completed.

    A first checkpoint or a temporary name passes for a save in progress until it has lain still for `patience` seconds.
    """
    if files := _passed_over(scanner, skip, ended, patience):
        files &= _passed_over(scanner, skip, ended, patience)  # A save may have begun between the scan and the search.
    return UnknownWeights(scanner.directory, sorted(files)) if files else None


def _passed_over(scanner: Scanner, skip: Collection[Path], ended: bool, patience: float) -> set[Path]:
    (complete, incomplete), candidates = scanner.survey(ended=True), scanner.candidates()
    known = {one.trainers_path.with_name(name) for one in complete for name in (one.path.name, *one.companions)}
    places = [place for place in incomplete if place in candidates]
    unfinished = [scanner.directory / place for place in places]
    # Beside a complete checkpoint, these are of its kind. Alone, two of them are not both the first.
    if complete or (len(places) == 1 and not ended and _may_be_completed(candidates[places[0]], patience)):
        known.update(unfinished)
    files = set(search(scanner.directory, {*known, *skip}, patience))
    if unfinished and unfinished[-1] in {*known, *skip}:  # Its companions come before the file that completes it.
        number = _number(unfinished[-1].name)
        files = {file for file in files if file.parent != scanner.directory or _number(file.name) != number}
    return files


def search(
    directory: Path, skip: Collection[Path] = (), patience: float = _LONGEST_SAVE_SECONDS, *, links: bool = True
) -> Iterator[Path]:
    """The files that look like a trainer's state. Breadth first and with limits, since a data set may lie here."""
    folders, seen = deque([(directory, 0)]), 0
    while folders and seen < _MOST_ENTRIES:
        folder, depth = folders.popleft()
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in itertools.islice(listing, _MOST_OF_A_FOLDER if depth else None):
                seen, path = seen + 1, Path(entry.path)
                if path in skip or _is_passing(entry, patience):
                    continue
                if entry.is_symlink() and (
                    not links or Path(os.path.realpath(path)).is_relative_to(directory.resolve())
                ):
                    continue
                if entry.is_dir() and depth < _DEEPEST:
                    folders.append((path, depth + 1))
                elif is_weights(entry.name) or _is_part_of_a_save(path.relative_to(directory)):
                    yield path


def fits_its_layout(candidate: Candidate) -> bool:
    """Its name does, but it may be another trainer's."""
    if not (parts := candidate.layout.parts):
        return True
    weights = (file.name for file in search(candidate.path) if is_weights(file.name))
    return disk.is_dir(candidate.path) and all(re.fullmatch(parts, name) for name in weights)


def last_write(path: Path) -> float:
    """To a file, or to anything in a folder."""
    with suppress(OSError):  # It is changing just now.
        return max(file.stat().st_mtime for file in (path, *itertools.islice(path.rglob("*"), _MOST_OF_A_FOLDER)))
    return time.time()


def _is_part_of_a_save(path: Path) -> bool:
    """Whatever its format, if it or a folder that it is in is named for a step."""
    if _NO_STATE.fullmatch(path.name) or any(map(_BY_PRODUCTS.match, path.parts)):
        return False
    return any(_A_SAVE.fullmatch(one.partition(".")[0]) for one in path.parts)


def _is_passing(entry: os.DirEntry[str], patience: float) -> bool:
    """Hidden, replaced by a restore, or about to be renamed."""
    if entry.name.startswith(".") or ".replaced-" in entry.name:
        return True
    return bool(_TEMPORARY.match(entry.name)) and _is_recent(Path(entry.path), patience)


def _may_be_completed(candidates: Sequence[Candidate], patience: float) -> bool:
    if candidates[0].layout.among_others and not candidates[0].layout.finished:
        return True  # It counts once the next appears.
    return any(map(fits_its_layout, candidates)) and _is_recent(candidates[0].path, patience)


def _is_recent(path: Path, seconds: float) -> bool:
    return disk.now(path.parent) - last_write(path) < seconds


def _checkpoints_in(folder: Path) -> list[Checkpoint]:
    with suppress(TrainflowError):
        return Scanner(folder).complete(ended=True)
    return []


def _stem(name: str) -> str:
    return re.sub(r"\.(h5|hdf5)$", "", name)


def _number(name: str) -> str | None:
    return numbers[-1] if (numbers := re.findall(r"\d+", name)) else None


def _pattern(name: str) -> str:
    """The number after `step` or the like, or else the last one. The others may change too."""
    stem = _stem(name)
    patterns = r"(?:steps?|iter\w*?)[-_=]?(\d+)", r"epoch[-_=]?(\d+)", r"(\d+)\D*$"
    step = next(filter(None, (re.search(pattern, stem, re.IGNORECASE) for pattern in patterns)))
    before, after = (re.sub(r"\d+(\.\d+)?", "*", part) for part in (stem[: step.start(1)], stem[step.end(1) :]))
    return f"{before}{{step}}{after}{name.removeprefix(stem)}"


def _written_last(path: Path) -> str:
    with suppress(OSError, ValueError):
        files = (file for file in path.rglob("*") if file.is_file())
        return str(max(files, key=lambda file: (file.stat().st_mtime_ns, file.name)).relative_to(path))
    return "{name}"
