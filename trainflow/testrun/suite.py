"""Which files to run, and how."""

import glob
import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainflow.errors import InputError
from trainflow.testrun.history import Timings
from trainflow.testrun.slots import SlotLayout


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "layout": SlotLayout(**fields["layout"]), "timings": Timings(**fields["timings"])})


def find_files(patterns: Sequence[str], working_dir: Path) -> list[str]:
    """Every file that a pattern matches, once, however many patterns or links lead to it."""
    names: dict[Path, str] = {}
    for pattern in patterns:
        # A name that the shell has already expanded may itself hold `[` or `*`.
        literal = os.path.isfile(working_dir / pattern)  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        matches = [pattern] if literal else glob.glob(pattern, root_dir=working_dir, recursive=True)  # noqa: PTH207
        paths = [path for match in sorted(matches) if (path := working_dir / match).is_file()]
        if not paths:
            remedy = f"Write '{pattern.rstrip('/')}/**/test_*.py'." if matches else "Correct it, or leave it out."
            raise InputError(f"--files: {pattern!r} matches no file in {working_dir}. {remedy}")
        for path in paths:
            name = path.relative_to(working_dir) if path.is_relative_to(working_dir) else path
            names.setdefault(path.resolve(), str(name))
    return sorted(names.values())


def digest(files: Sequence[str]) -> str:
    """A hash of the set of names, to tell whether two machines found the same files."""
    return hashlib.sha256(b"\0".join(sorted(map(os.fsencode, files)))).hexdigest()[:16]
