"""A run has one folder, and its checkpoint folder has one run, by whatever path either is reached."""

import errno
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.advice import launch_of, option
from trainflow.checkpoints import Scanner
from trainflow.config.experiment import Experiment
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import observe
from trainflow.records import ensure_record, read_if_there
from trainflow.runs.registry import all_runs, find_all, last_place
from trainflow.runs.run import Run, is_folder_of, read_identity
from trainflow.store.owner import Owner


def original_of(run: Run) -> Path | None:
    """The folder that this one is a copy of. A run that is no longer where it last was has been moved."""
    for place in _earlier_places(run):
        if _is_same_folder(place, run.folder):
            return None
        if _holds(place, run):
            return place
    return None


def require_original(run: Run) -> None:
    """A copy has the original's jobs in its records, and its place in the store."""
    if not (original := original_of(run)):
        return
    if not read_identity(run.folder):
        raise moved_away(run.folder, original)
    raise InputError(
        f"{run.folder} is a copy of the run in {original}, whose jobs and uploads it must not touch. Name that folder, "
        f"or make a run of its own from the copy: {launch_of(run.folder, option('--from', 'STEP'))}\n"
        "If the copy is to replace the original, rename or delete that first."
    )


def moved_away(old: Path, new: Path) -> InputError:
    return InputError(
        f"run_dir: the run in {old} was moved to {new}. Go on with `trainflow pretrain {shlex.quote(str(new))}`, "
        f"or make another with {option('--fresh')}."
    )


def find_originals(*texts: str) -> list[Run]:
    """`find_all`, for a command that acts on their jobs."""
    runs = find_all(texts)
    for run in runs:
        require_original(run)
    return runs


def claim_checkpoint_dir(run: Run) -> None:
    """Once the run's own record is written. Of two runs that claim at once, at least one then sees the other."""
    folder = run.experiment.checkpoint_dir.resolve()
    if not folder.is_relative_to(run.folder.resolve()):
        beside, inside, _ = _claims(run.experiment)
        try:
            ensure_record(beside, {"owner": run.identity.owner})
        except OSError as error:
            if error.errno not in {errno.EACCES, errno.EPERM, errno.EROFS}:
                raise
            ensure_record(inside, {"owner": run.identity.owner})  # Some trainers want an empty folder, so this is last.
    require_own_checkpoint_dir(run)


def inheritable_claims(experiment: Experiment, owner: Owner, present: Collection[str]) -> list[Path]:
    """The claims on its checkpoint folder that a run's earlier folders have left. Raises InputError for any other.

    Only the checkpoints of the `present` owners are known to be of the run as it has gone on.
    """
    folder, found = experiment.checkpoint_dir, []
    for path in _claims(experiment):
        if not (record := read_if_there(path)):
            continue
        holder = Path(record["owner"].rpartition("@")[0])
        if record["owner"] != owner.owner and record["owner"] not in owner.earlier:
            raise _claimed(folder, record["owner"], path)
        if read_identity(holder) and (status := observe([JobFolder(holder)])[0]).phase.is_live:
            raise InputError(f"checkpoints.dir: {holder} saves into {folder}, and is {status}. Cancel that first.")
        if record["owner"] not in present and Scanner(folder, experiment.checkpoints.layout_spec).complete(ended=True):
            raise InputError(
                f"checkpoints.dir: the run has gone on elsewhere since it saved into {folder}. Rename that."
            )
        found.append(path)
    return found


def release_checkpoint_dir(run: Run) -> None:
    for path in _claims(run.experiment):
        if read_if_there(path) == {"owner": run.identity.owner}:
            path.unlink(missing_ok=True)


def require_own_checkpoint_dir(run: Run) -> None:
    folder = run.experiment.checkpoint_dir.resolve()
    for other in folder, *folder.parents:
        if not _is_same_folder(other, run.folder) and _checkpoint_dir_of(other) == folder:
            raise _taken(run, other)
    _require_no_other_claim(run)


def require_own_checkpoint_dirs(runs: Sequence[Run]) -> None:
    """For the runs of one launch."""
    seen: dict[Path, Run] = {}
    for run in runs:
        require_own_checkpoint_dir(run)
        if (other := seen.setdefault(folder := run.experiment.checkpoint_dir.resolve(), run)) is not run:
            raise InputError(f"checkpoints.dir: {other.name} and {run.name} would both save into {folder}.")
    # The first release claimed a link, and not the folder that it led to.
    inherited = {folder: run for folder, run in seen.items() if disk.exists(folder) and not read_identity(run.folder)}
    for other in all_runs() if inherited else ():
        if newcomer := inherited.get(other.experiment.checkpoint_dir.resolve()):
            raise _taken(newcomer, other.folder)


def _require_no_other_claim(run: Run) -> None:
    folder = run.experiment.checkpoint_dir
    if folder.resolve().is_relative_to(run.folder.resolve()) and run.jobs.last("submission"):
        return  # The first release let another run claim it all the same.
    for path in _claims(run.experiment):
        if not (record := read_if_there(path)) or record["owner"] == run.identity.owner:
            continue
        # Whether a purged folder held this run, only the store can tell. This is asked again after that.
        if record["owner"].rpartition("@")[0] != str(run.folder) or read_identity(run.folder):
            raise _claimed(folder, record["owner"], path)


def _claimed(folder: Path, owner: str, claim: Path) -> InputError:
    return InputError(
        f"checkpoints.dir: {folder} belongs to the run {owner}. "
        f"Choose another folder, or delete {claim} if that run is gone."
    )


def _checkpoint_dir_of(folder: Path) -> Path | None:
    """The real one of the run in this folder, if there is such a run."""
    with suppress(TrainflowError, PermissionError):
        return Run.open(folder).experiment.checkpoint_dir.resolve()
    return None


def _claims(experiment: Experiment) -> tuple[Path, Path, Path]:
    """Beside the real folder, inside it, and beside the path as it was written."""
    written = experiment.checkpoint_dir
    real = written.resolve()
    beside, beside_written = (one.parent / ".trainflow" / f"{one.name}.owner.json" for one in (real, written))
    return beside, real / ".trainflow" / "owner.json", beside_written


def _taken(run: Run, other: Path) -> InputError:
    return InputError(
        f"checkpoints.dir: {run.experiment.checkpoint_dir} belongs to the run {other.name}, in {other}. "
        f"Choose another folder. To start from a step of it: {launch_of(other, option('--from', 'STEP'))}"
    )


def _earlier_places(run: Run) -> Iterator[Path]:
    """Where it was last launched, where its last job was, and where it began."""
    if place := last_place(run.identity):
        yield place
    if (submission := run.jobs.current_submission()) and "run_dir" in submission.spec.values:
        yield Path(submission.spec.values["run_dir"])
    yield Path(run.identity.owner.rpartition("@")[0])


def _holds(folder: Path, run: Run) -> bool:
    with suppress(TrainflowError, PermissionError):
        return is_folder_of(run.identity.owner, folder)
    return False


def _is_same_folder(one: Path, other: Path) -> bool:
    """A file server's folder may be mounted twice, and is then on two devices."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        first, second = disk.current_stat(one), disk.current_stat(other)
        return os.path.samestat(first, second) or (first.st_ino, first.st_ctime_ns) == (
            second.st_ino,
            second.st_ctime_ns,
        )
    return False
