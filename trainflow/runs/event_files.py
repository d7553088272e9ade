"""TensorBoard's files, wherever in a run its trainer has put them."""

import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pathspec import GitIgnoreSpec

from trainflow import disk
from trainflow.records import TornRecord, read_if_there, warn_once
from trainflow.runs.run import RECORD
from trainflow.store.run_store import RESERVED

_DEEPEST = 10
_MOST_IN_A_FOLDER = 10_000
_MOST_IN_A_TREE = 100_000
_EVENTS = re.compile(r"(?P<folder>.*/|)[^/]*tfevents[^/]*")
_BESIDE_EVENTS = re.compile(
    r"(?P<folder>.*/|)(hparams\.yaml|projector_config\.pbtxt|\d{5,}/[^/]+/(tensors\.tsv|metadata\.tsv|sprite\.png))"
)


def event_files(folder: Path, exclude: Sequence[str], skip: Collection[Path], known_as: str = "") -> dict[str, Path]:
    """By their names in the folder. A pattern of `exclude` may also have `known_as` before such a name."""
    return _with_companions(dict(_walk(folder, _excluder(exclude, known_as), skip, follow_top_links=True)))


def event_files_in_code(run_dir: Path, exclude: Sequence[str], skip: Collection[Path]) -> dict[str, Path]:
    """What was written to a relative path, and so into a copy of the code. By their names in the run's folder."""
    files: dict[str, Path] = {}
    for copy in disk.glob(run_dir / "code", "[0-9]*/"):
        prefix = f"code/{copy.name}/"
        # A link in the copy leads to the user's own folders.
        found = dict(_walk(copy, _excluder(exclude, prefix), skip, follow_top_links=False))
        copied = {name for name in found if _EVENTS.fullmatch(name) and _came_with_the_code(copy, name)}
        own = _with_companions({name: path for name, path in found.items() if name not in copied})
        files |= {prefix + name: path for name, path in own.items()}
    return files


def _came_with_the_code(copy: Path, name: str) -> bool:
    """A copied file keeps its source's time, and the copy's record is written after it."""
    try:
        file, record = (copy / name).lstat(), disk.current_stat(copy.with_suffix(".json"))
    except FileNotFoundError:  # The file is gone, or no trainer has started in this copy.
        return True
    if file.st_mtime_ns < record.st_mtime_ns:
        return True
    with suppress(OSError, TornRecord, KeyError):  # The source's clock may be ahead of this disk's.
        source = Path((read_if_there(copy.with_suffix(".json")) or {})["root"], name).lstat()
        return (source.st_size, int(source.st_mtime)) == (file.st_size, int(file.st_mtime))
    return False


def _excluder(exclude: Sequence[str], known_as: str) -> Callable[[str], bool]:
    unwanted = GitIgnoreSpec.from_lines(exclude)
    return lambda name: unwanted.match_file(name) or unwanted.match_file(known_as + name)


def _with_companions(files: dict[str, Path]) -> dict[str, Path]:
    """Without the files of a companion's name that have no event file beside them."""
    folders = {match["folder"] for match in map(_EVENTS.fullmatch, files) if match}
    return {name: path for name, path in files.items() if (match := _match(name)) and match["folder"] in folders}


def _match(name: str) -> re.Match[str] | None:
    return _EVENTS.fullmatch(name) or _BESIDE_EVENTS.fullmatch(name)


def _walk(
    top: Path, is_excluded: Callable[[str], bool], skip: Collection[Path], *, follow_top_links: bool
) -> Iterator[tuple[str, Path]]:
    """The nearest folders first, so that a deep tree of samples or caches cannot use up the search."""
    skipped = {os.path.realpath(path) for path in skip}
    waiting, seen = deque([(top, "")]), 0
    while waiting and seen < _MOST_IN_A_TREE:
        folder, prefix = waiting.popleft()
        entries = _listing(folder)
        seen += len(entries)
        if prefix and {RECORD, "jobs"} <= {entry.name for entry in entries}:
            continue  # Another run's.
        follow = follow_top_links and not prefix
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith(".") or (follow_top_links and name in RESERVED):
                continue
            if entry.is_dir(follow_symlinks=follow):
                if (
                    name.count("/") < _DEEPEST
                    and not is_excluded(f"{name}/")
                    and os.path.realpath(entry) not in skipped
                ):
                    waiting.append((Path(entry), f"{name}/"))
            elif _match(name) and entry.is_file(follow_symlinks=False) and not is_excluded(name):
                yield name, Path(entry)
    if waiting:
        _warn_of_size(top, _MOST_IN_A_TREE)


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_IN_A_FOLDER + 1))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    if len(entries) > _MOST_IN_A_FOLDER:
        _warn_of_size(folder, _MOST_IN_A_FOLDER)
    return entries


def _warn_of_size(folder: Path, most: int) -> None:
    warn_once(
        f"{folder} holds over {most:,} names, so not all of it is searched for TensorBoard's files. "
        "Name the large folders in store.logs.exclude."
    )
