"""A run's moves: each time that a folder took it over from its store, and the mark in a folder that has lost it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from trainflow import disk
from trainflow.records import read_if_there, write_record
from trainflow.store.owner import TakenOver

_LEFT = "jobs/taken-over.json"


@dataclass(frozen=True)
class RunMove:
    """`changes/move-N.json`."""

    number: int
    time: float
    step: int
    """Of the store's newest checkpoint, or 0."""
    source: str
    folder: str
    paths: list[str]
    """The settings that differ only by where things are."""
    submissions: int
    attempts: int
    """How many there were before. Only the store has their logs."""
    identity: dict[str, str]
    """The fields of run.json that it has changed, in case that is torn."""

    def __str__(self) -> str:
        if self.source == self.folder:
            return "its folder was made anew from the store"
        return f"taken over from {self.source} by {self.folder}"


def add_move(run_dir: Path, move: RunMove) -> None:
    write_record(run_dir / "changes" / f"move-{move.number}.json", asdict(move))


def read_moves(run_dir: Path) -> list[RunMove]:
    """Oldest first."""
    records = filter(None, map(read_if_there, disk.glob(run_dir / "changes", "move-*.json")))
    return sorted((RunMove(**fields) for fields in records), key=lambda move: move.number)


def note_taken_over(run_dir: Path, error: TakenOver) -> None:
    """So that the folder goes on refusing while its store is down."""
    write_record(run_dir / _LEFT, {"reason": str(error)}, make_folder=False)


def forget_taken_over(run_dir: Path) -> None:
    """The store has said that it is this folder's."""
    (run_dir / _LEFT).unlink(missing_ok=True)


def require_not_taken_over(run_dir: Path) -> None:
    if record := read_if_there(run_dir / _LEFT):
        raise TakenOver(record["reason"])
