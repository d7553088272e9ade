"""The list of the user's runs, and finding the ones that a command means."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from trainflow import disk
from trainflow.config import load_experiments
from trainflow.config.paths import existing_path, trim
from trainflow.errors import InputError, TrainflowError
from trainflow.home import home
from trainflow.jobs.folder import JobFolder, Submission
from trainflow.records import read_if_there, write_record
from trainflow.runs.entries import entries, entry_file
from trainflow.runs.lineage import current, current_folder
from trainflow.runs.picking import BY_VALUES, pick
from trainflow.runs.run import Identity, Run, read_identity

log = logging.getLogger(__name__)


def register(run: Run, sweep: Path | None = None) -> None:
    """`sweep` is the file that lists this run among others."""
    known = read_if_there(entry_file(run.folder))
    fields = {"folder": str(run.folder), "sweep": str(sweep) if sweep else known and known["sweep"]}
    if fields != known:
        write_record(entry_file(run.folder), fields)
    if last_place(run.identity) != run.folder:
        write_record(_place(run.identity), {"folder": str(run.folder)})


def last_place(identity: Identity) -> Path | None:
    """The folder in which this user last launched the run."""
    return Path(record["folder"]) if (record := read_if_there(_place(identity))) else None


def all_runs() -> list[Run]:
    """Oldest first. A run whose folder is gone is left out, but stays on the list: its disk may only be unmounted."""
    runs = []
    for folder, _ in entries():
        try:
            runs += [Run.open(folder)] if read_identity(folder) else []
        except (TrainflowError, OSError) as error:
            log.warning("%s", error)
    return sorted(runs, key=lambda run: run.identity.created)


def no_longer_listed(files: Sequence[Path], runs: Sequence[Run]) -> list[Path]:
    """The folders of runs that these sweep files once listed, and now do not."""
    bases, names = {run.identity.base for run in runs}, {str(file) for file in files}
    folders = [folder for folder, sweep in entries() if sweep in names]
    return sorted(folder for folder in folders if (known := read_identity(folder)) and known.base not in bases)


def find_runs(text: str) -> list[Run]:
    """The runs of a config file, or the one with this folder, name, signature or job id. A sweep's name finds all.

    `SWEEP:KEY=VALUE,...` finds the members with these swept values.
    """
    return _find(text, all_runs)


def find_all(texts: Iterable[str]) -> list[Run]:
    """The runs that any of these names, each once, in the order given. One wrong name raises InputError."""
    return without_duplicates(run for runs in find_each(texts) for run in runs)


def find_each(texts: Iterable[str]) -> list[list[Run]]:
    """`find_runs` of each name."""
    known = cache(all_runs)
    return [_find(text, known) for text in texts]


def without_duplicates(runs: Iterable[Run]) -> list[Run]:
    by_folder: dict[Path, Run] = {}
    for run in runs:
        by_folder.setdefault(run.folder.resolve(), run)
    return list(by_folder.values())


def _find(text: str, every_run: Callable[[], list[Run]]) -> list[Run]:
    if (named := BY_VALUES.fullmatch(trim(text))) and not os.path.lexists(text):
        return pick(_find(named["sweep"], every_run), named["values"], text)
    try:
        path = existing_path(text)
    except ValueError as error:
        raise InputError(f"{text} names no run: {error}") from None
    if read_identity(path):
        return [Run.open(path)]
    if disk.is_file(path):
        experiments = load_experiments([path])
        folders = [current(experiment).run_dir for experiment in experiments]
        if runs := [Run.open(folder) for folder in folders if read_identity(folder)]:
            return runs
        raise InputError(
            f"{text} has not been launched: there is no run in {folders[0]}. See `trainflow status`, "
            f"or for one that only its store has, `trainflow ls {experiments[0].store.url}`."
        )
    known, text = every_run(), trim(text)
    runs = [run for run in known if text in (run.name, run.experiment.name, run.identity.signature)]
    runs = [run for run in runs if current_folder(Path(run.identity.base)) == run.folder] or runs
    if not (runs := runs or _with_job(known, text)):
        raise InputError(f"No run has the config, folder, name, signature or job id {text}. See `trainflow status`.")
    if len({run.folder.parent for run in runs}) > 1:
        raise _ambiguous(text, runs)
    return runs


def find_run(text: str) -> Run:
    if len(runs := find_runs(text)) > 1:
        raise _ambiguous(text, runs)
    return runs[0]


def _ambiguous(text: str, runs: Sequence[Run]) -> InputError:
    folders = "".join(f"\n  {run.folder}" for run in runs[:20])
    return InputError(f"{text} could mean {len(runs)} runs. Name one by its folder:{folders}")


def _with_job(runs: Sequence[Run], job_id: str) -> list[Run]:
    """The id of an array finds all its members. Slurm gives ids out again, so only the latest use counts."""
    found: list[tuple[Submission, Run]] = []
    for run in runs if job_id[:1].isdigit() else ():
        try:
            found += [(submission, run) for submission in _submissions_with_job(run.jobs, job_id)]
        except (TrainflowError, OSError) as error:
            log.warning("%s is not searched for the job: %s", run.name, error)
    latest = max((submission for submission, _ in found), key=lambda submission: submission.created, default=None)
    return [run for submission, run in found if latest and submission.token == latest.token]


def _submissions_with_job(jobs: JobFolder, job_id: str) -> Iterator[Submission]:
    attempts = jobs.attempts()
    for number in range(1, jobs.last("submission") + 1):
        receipt = jobs.receipt(number)
        ids = {receipt and receipt.job_id, *(one.job_id for one in attempts if one.submission == number)}
        if any(one and job_id in (one, one.partition("_")[0]) for one in ids):
            yield jobs.submission(number)


def _place(identity: Identity) -> Path:
    return home() / "places" / f"{hashlib.sha256(os.fsencode(identity.owner)).hexdigest()[:16]}.json"
