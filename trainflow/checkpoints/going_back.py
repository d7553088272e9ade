"""Taking checkpoints out of a trainer's sight, and putting them back. Only for when no trainer runs."""

import shutil
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints.aside import SetAside
from trainflow.checkpoints.checkpoint import Checkpoint, CheckpointGone
from trainflow.checkpoints.scanner import Scanner


def set_aside(scanner: Scanner, checkpoint: Checkpoint, reason: str, attempt: int) -> None:
    """Nothing is deleted. The record comes first, so a kill leaves one that is still in place and does not count."""
    # Asked first: one without a marker may count only because this one follows it.
    remaining = [one for one in scanner.complete(ended=True) if one.name != checkpoint.name]
    with suppress(CheckpointGone, FileNotFoundError):  # Another flow was first.
        scanner.aside.add(SetAside(checkpoint.name, checkpoint.step, reason, attempt, checkpoint.fingerprint()))
        is_written_over = bool(remaining) and remaining[-1].trainers_path == checkpoint.path
        if is_written_over:  # A rolling file that was not kept has no other copy.
            _move(checkpoint, scanner.aside.place_of(checkpoint.name))
        if remaining:
            scanner.make_newest(remaining[-1])
        else:
            scanner.remove_pointer(checkpoint)
        if not is_written_over:
            _move(checkpoint, scanner.aside.place_of(checkpoint.name))
    if checkpoint.is_kept_version and not any(one.trainers_path == checkpoint.trainers_path for one in remaining):
        checkpoint.trainers_path.unlink(missing_ok=True)  # It is a copy of what was set aside.


def finish_setting_aside(scanner: Scanner) -> None:
    """Move what has the record and is still in place, where a trainer would find it."""
    names = {record.fingerprint: name for name, record in scanner.aside.set_aside().items()}
    candidates = scanner.candidates() if names else {}
    for place in scanner.incomplete() if names else ():
        for checkpoint in filter(None, (candidate.examined() for candidate in candidates[place])):
            if (name := names.get(checkpoint.fingerprint())) and not disk.exists(scanner.aside.place_of(name)):
                _move(checkpoint, scanner.aside.place_of(name))
                break


def take_back(scanner: Scanner, record: SetAside) -> None:
    """Have one count again. If its files are no longer here, the store may have them."""
    if disk.is_dir(folder := scanner.aside.place_of(record.name)):
        scanner.install(folder, record.name)
    scanner.aside.remove(record.name)


def move_unfinished(scanner: Scanner, place: str, attempt: int) -> Path:
    """For a save that was cut short. A trainer may take it for its newest, or refuse to write over it."""
    dest = scanner.aside.folder / "unfinished" / f"attempt-{attempt}" / place
    disk.make_folder(dest.parent)
    return disk.patiently((scanner.directory / place).rename, dest)


def move_started_over(scanner: Scanner, checkpoint: Checkpoint, attempt: int) -> None:
    """It gets no record: its name may be that of a checkpoint which it has overwritten, and which the store has."""
    dest = scanner.aside.folder / "started-over" / f"attempt-{attempt}" / checkpoint.name
    disk.make_folder(dest.parent)
    _move(checkpoint, dest)


def remove_unfinished(scanner: Scanner) -> None:
    """Once the run has got past them. Left in place, they would have been written over."""
    shutil.rmtree(scanner.aside.folder / "unfinished", ignore_errors=True)


def _move(checkpoint: Checkpoint, dest: Path) -> None:
    path = checkpoint.path.parent if checkpoint.is_kept_version else checkpoint.path
    if disk.is_dir(path):
        disk.patiently(path.rename, dest)
    else:
        disk.make_folder(dest)
        for name in (path.name, *checkpoint.companions):
            disk.patiently(path.with_name(name).rename, dest / name)
    if checkpoint.marker and "/" not in checkpoint.marker:
        path.with_name(checkpoint.marker).unlink(missing_ok=True)
