"""Which files to run, and how."""

import glob
import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainflow.advice import option
from trainflow.config.paths import expand, naming
from trainflow.errors import InputError
from trainflow.testrun.history import Timings
from trainflow.testrun.slots import SlotLayout

Search = tuple[str, Sequence[str]]
"""A pattern's folder, and the files that it matched. A plain name stands in for its own folder."""


@dataclass(frozen=True)
class Suite:
    """All that a machine needs to run some of the files. Files are named from `working_dir`."""

    command: Sequence[str]
    working_dir: str
    layout: SlotLayout = field(default_factory=SlotLayout)
    timings: Timings = field(default_factory=Timings)
    batch_size: int | None = None
    timeout: float | None = None
    fail_fast: bool = False
    seed: int | None = None
    verbose: bool = False
    searches: Sequence[Search] = ()

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "layout": SlotLayout(**fields["layout"]), "timings": Timings(**fields["timings"])})


def find_files(patterns: Sequence[str], working_dir: Path) -> list[str]:
    """Every file that a pattern matches, once, however many patterns or links lead to it."""
    return files_of(search(patterns, working_dir))


def search(patterns: Sequence[str], working_dir: Path) -> list[Search]:
    names: dict[Path, str] = {}
    searches: list[Search] = []
    for pattern in patterns:
        folder, matches = _match(pattern, working_dir)
        if not matches:
            with naming(option("--files")):
                folder, matches = _match(expand(pattern), working_dir)
        paths = [path for match in matches if (path := working_dir / match).is_file()]
        if not paths:
            remedy = f"Write '{pattern.rstrip('/')}/**/test_*.py'." if matches else "Correct it, or leave it out."
            raise InputError(f"{option('--files')}: {pattern!r} matches no file in {working_dir}. {remedy}")
        # A link to a test may lie where pytest does not look, so the test's own name comes first.
        paths.sort(key=lambda path: (path.resolve() != working_dir.resolve() / _name(path, working_dir), str(path)))
        files = [names.setdefault(path.resolve(), _name(path, working_dir)) for path in paths]
        searches.append((_name(working_dir / folder, working_dir) if folder is not None else files[0], files))
    return searches


def files_of(searches: Sequence[Search]) -> list[str]:
    return sorted({file for _, files in searches for file in files})


def _match(pattern: str, working_dir: Path) -> tuple[Path | None, list[str]]:
    """The folder before the first wildcard, if there is one, and the matches."""
    # A name that the shell has already expanded may itself hold `[` or `*`.
    if os.path.isfile(working_dir / pattern):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        return None, [pattern]
    folder = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, Path(pattern).parts))
    return folder, glob.glob(pattern, root_dir=working_dir, recursive=True)  # noqa: PTH207


def _name(path: Path, working_dir: Path) -> str:
    return str(path.relative_to(working_dir) if path.is_relative_to(working_dir) else path)


def digest(files: Sequence[str]) -> str:
    """A hash of the set of names, to tell whether two machines found the same files."""
    return hashlib.sha256(b"\0".join(sorted(map(os.fsencode, files)))).hexdigest()[:16]
