"""Making the checkpoint folder fit to start from, and choosing the checkpoint. No trainer runs meanwhile."""

import logging
import math
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.checkpoints.candidate import Candidate
from trainflow.checkpoints.completion import STRAGGLER_SECONDS
from trainflow.checkpoints.going_back import finish_setting_aside, move_unfinished, remove_unfinished
from trainflow.checkpoints.keeper import Keeper, TrainerState
from trainflow.checkpoints.layouts import is_weights
from trainflow.checkpoints.listing import like
from trainflow.checkpoints.rolling import Wholeness, wholeness
from trainflow.checkpoints.torchfile import look_up
from trainflow.checkpoints.unknown import fits_its_layout, last_write, search, unknown_weights
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.folder import OWN_FOLDERS, JobFolder
from trainflow.jobs.spec import Training
from trainflow.node.reports import Reports

log = logging.getLogger(__name__)


class CannotStart(Exception):
    """The trainer would start from nothing, in a run that has got further."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


@dataclass(frozen=True)
class LastTrainer:
    """The last attempt whose trainer was started."""

    attempt: Attempt
    exited_well: bool


def last_trainer(folder: JobFolder, before: int) -> LastTrainer | None:
    for number in range(before - 1, 0, -1):
        attempt, reports = folder.attempt(number), Reports(folder, number)
        if reports.has_start() and attempt.outcome is not Outcome.UNHEALTHY:
            return LastTrainer(attempt, reports.exited_well(folder.submission(attempt.submission).tasks))
    return None


def accept_last_save(scanner: Scanner, keeper: Keeper, trainer: TrainerState, must_end: Callable[[], bool]) -> None:
    """Have all that a trainer left count, as far as it can be trusted."""
    if trainer is TrainerState.EXITED_WELL:
        unmarked = [one for found in scanner.candidates().values() for one in found if _is_whole_and_unmarked(one)]
        if unmarked:
            scanner.aside.write_complete_up_to(max(int(one.number or 0) for one in unmarked))
    deadline = time.monotonic() + STRAGGLER_SECONDS + 5
    while not must_end() and time.monotonic() < deadline:
        is_settling = keeper.look(trainer) and trainer is TrainerState.EXITED_WELL
        # One that a failure may have cut short is waited for only where there is no other to resume from.
        is_worth_waiting = not scanner.complete() or trainer is TrainerState.EXITED_WELL
        if not (is_settling or (scanner.is_settling and is_worth_waiting)):
            return
        time.sleep(1)


def checkpoints_to_start_from(
    folder: JobFolder, training: Training, attempt: int, must_end: Callable[[], bool]
) -> list[Checkpoint]:
    """Oldest first. The trainer finds the last of them whether it is told, or looks for its newest itself."""
    scanner, last = Scanner(training.checkpoint_dir, training.layout), last_trainer(folder, attempt)
    keeper = Keeper(scanner)
    scanner.versions.remove_leftovers()
    if isinstance(training.layout, dict) and training.layout.get("rolling"):
        disk.make_folder(scanner.versions.folder)
    # What is there before the first attempt, its user has brought.
    accept_last_save(
        scanner, keeper, TrainerState.FAILED if last and not last.exited_well else TrainerState.EXITED_WELL, must_end
    )
    if last and last.attempt.made_progress:
        remove_unfinished(scanner)
    finish_setting_aside(scanner)
    kept = {version.trainers_path for version in scanner.versions.all()}
    for place in keeper.damaged:
        if scanner.directory / place in kept:  # With nothing to put in its place, the trainer may as well try it.
            move_unfinished(scanner, place, attempt - 1)
    complete = scanner.complete(ended=True)
    if not complete and (unproven := _unproven_files(scanner)):
        log.warning("Nothing shows that %s is whole, and there is no other to resume from.", unproven[-1].path)
        return unproven
    cut_short = _cut_short(scanner, complete, kept, last)
    if not complete:
        _require_no_progress(folder, training, scanner, cut_short)
    for place in cut_short:
        moved = move_unfinished(scanner, place, attempt - 1)
        log.info("%s is not known to be complete, and was moved to %s", place, moved)
    for newest in {one.trainers_path: one for one in complete if one.is_kept_version}.values():
        if newest.trainers_path.name in cut_short:
            scanner.make_newest(newest)
    if not complete:
        scanner.aside.write_complete_up_to(None)
        return []
    if cut_short or scanner.set_aside or complete[-1].is_kept_version:
        scanner.make_newest(complete[-1])
    if (latest := _vjepas_latest(complete[-1])) and not disk.exists(latest):
        scanner.versions.put_back(complete[-1], latest)
    folder.note_saved()
    return complete


def _vjepas_latest(newest: Checkpoint) -> Path | None:
    """V-JEPA 2 resumes from latest.pt alone, which holds what its eN.pt of that epoch does."""
    is_numbered = newest.layout == "vjepa" and not newest.is_rolling
    return newest.path.with_name("latest.pt") if is_numbered and look_up(newest.path, "encoder") is not None else None


def _unproven_files(scanner: Scanner) -> list[Checkpoint]:
    """Rolling files whose format does not show its end. If one is torn, its trainer will say so."""
    files = (found[0] for found in scanner.candidates().values() if found[0].is_rolling_file())
    return list(filter(None, map(scanner.new_version, files)))


def _is_whole_and_unmarked(candidate: Candidate) -> bool:
    layout = candidate.layout
    return bool(layout.among_others) and (not layout.finished or layout.finished(candidate.path))


def _cut_short(
    scanner: Scanner, complete: Sequence[Checkpoint], kept: Collection[Path], last: LastTrainer | None
) -> list[str]:
    """The saves that the last trainer did not finish. Other things may have a checkpoint's name, and they stay.

    `kept` are the rolling files that have a version to take their place.
    """
    if not last or last.exited_well:
        return []
    began, candidates = last.attempt.started + disk.lead(scanner.directory) - 2, scanner.candidates()

    def is_cut_short(fitting: Sequence[Candidate]) -> bool:
        first = fitting[0]
        if first.path in kept:
            return True
        if last_write(first.path) < began:
            return False
        if first.rolling:
            return first.is_rolling_file() and wholeness(first.path) is Wholeness.TORN
        if first.lacks_only_its_pointer():
            return False
        return _follows(first, complete[-1], scanner) if complete else any(map(_is_a_torn_first_save, fitting))

    return [place for place in scanner.incomplete(ended=True) if is_cut_short(candidates[place])]


def _is_a_torn_first_save(candidate: Candidate) -> bool:
    """Under a name that all kinds of trainers use, whole files may be all of a save in another layout."""
    if not candidate.layout.parts:
        return True
    weights = [file for file in search(candidate.path) if is_weights(file.name)]
    is_torn = any(file.suffix == ".distcp" or wholeness(file) is Wholeness.TORN for file in weights)
    has_hardly_begun = all(re.fullmatch(r"\..*|.*config\.json", entry.name) for entry in disk.entries(candidate.path))
    return fits_its_layout(candidate) and (is_torn or has_hardly_begun)


def _follows(candidate: Candidate, newest: Checkpoint, scanner: Scanner) -> bool:
    """Whether it is named as the next save after this one would be."""
    if candidate.layout.name in {"custom", "lightning"}:  # Their names are no one else's, and may hold a loss.
        return True
    place = newest.trainers_path.relative_to(scanner.directory).as_posix()
    return bool(re.fullmatch(like(place), candidate.place)) and int(candidate.number or 0) > newest.step


def _require_no_progress(folder: JobFolder, training: Training, scanner: Scanner, cut_short: Sequence[str]) -> None:
    if folder.has_saved():
        # As a failure, this gives the nodes back, and a flow restores what the store has.
        raise CannotStart(Outcome.NOT_STARTED, f"the run has had checkpoints, and {scanner.directory} has none now")
    first_save = [scanner.directory / place for place in cut_short] if len(cut_short) == 1 else []
    skip = {*first_save, *(folder.path / name for name in (*OWN_FOLDERS, "evaluations")), *map(Path, training.others)}
    if unknown := unknown_weights(scanner, skip, ended=True, patience=math.inf):
        remedy = unknown.remedy("checkpoints.dir", "checkpoints.layout")
        detail = f"the trainer would start from nothing. {unknown} {remedy} If they are no checkpoints, move them away"
        raise CannotStart(Outcome.REFUSED, detail)
