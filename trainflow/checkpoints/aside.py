"""What trainflow keeps about a checkpoint folder, out of its trainer's sight.

set-aside/NAME.json, set-aside/NAME/   a checkpoint that the run went back from, and why
unfinished/attempt-N/NAME              a save that was cut short, until the run has got past it
started-over/attempt-N/NAME            what a trainer saved that did not resume
complete.json                          how far checkpoints without a marker are known to be complete
"""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from trainflow import disk
from trainflow.records import read_if_there, write_record

_REPEAT = re.compile(r"(.+)~([1-9]\d{0,8})")


@dataclass(frozen=True)
class SetAside:
    """A checkpoint that is no longer resumed from. Its name stays its own, on the disk and in the store."""

    name: str
    step: int
    reason: str
    attempt: int = 0
    """The last one before it was set aside."""
    fingerprint: str = ""


class Aside:
    """Keep it between polls: it reads each record once."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._read: dict[Path, SetAside] = {}

    @property
    def folder(self) -> Path:
        """Accelerate names its folder `checkpoints`, and takes all in there for one. So ours is then beside it."""
        real = self._directory.resolve()
        inside = real / ".trainflow"
        is_parent_unusable = real.is_mount() or disk.exists(inside / "owner.json")
        if real.name != "checkpoints" or is_parent_unusable:
            return inside
        return real.parent / ".trainflow" / "checkpoints.aside"

    def set_aside(self) -> dict[str, SetAside]:
        """By name."""
        folder = self.folder / "set-aside"
        paths = disk.glob(folder, "*.json") if disk.is_dir(folder) else []
        self._read = {path: self._read.get(path) or _read(path) for path in paths}
        return {record.name: record for record in self._read.values()}

    def has(self, name: str) -> bool:
        return disk.exists(self._record(name))

    def add(self, record: SetAside) -> None:
        write_record(self._record(record.name), asdict(record))

    def remove(self, name: str) -> None:
        disk.patiently(self._record(name).unlink, missing_ok=True)

    def place_of(self, name: str) -> Path:
        """Where the files of one that is set aside lie, as `restore` would give them."""
        return self.folder / "set-aside" / name

    def complete_up_to(self) -> int | None:
        """The number of the last checkpoint without a marker that is known to be complete."""
        return (read_if_there(self.folder / "complete.json") or {}).get("step")

    def write_complete_up_to(self, step: int | None) -> None:
        if step != self.complete_up_to():
            write_record(self.folder / "complete.json", {"step": step})

    def _record(self, name: str) -> Path:
        return self.folder / "set-aside" / f"{name}.json"


def split_repeat(name: str) -> tuple[str, int]:
    """`step-200~2` is the second checkpoint that its trainer has called `step-200`."""
    return (match[1], int(match[2])) if (match := _REPEAT.fullmatch(name)) else (name, 1)


def with_repeat(name: str, repeat: int) -> str:
    return name if repeat == 1 else f"{name}~{repeat}"


def free_name(name: str, taken: Iterable[str]) -> str:
    """The name for one more checkpoint that its trainer calls so."""
    repeats = [repeat for first, repeat in map(split_repeat, taken) if first == name]
    return with_repeat(name, max(repeats, default=0) + 1)


def _read(path: Path) -> SetAside:
    fields = read_if_there(path)
    return SetAside(**fields) if fields else SetAside(path.stem, 0, "its record is damaged")
