"""Which run a config refers to.

At first it is the one in `run_dir`. `--fresh`, `--replace-done` and `--from` each add a numbered successor, in
`.trainflow/NAME/` beside that folder. Only one process can take a number, so two such launches at once make one run.
"""

import time
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

from trainflow import disk
from trainflow.config.experiment import Experiment
from trainflow.config.loading import relocated
from trainflow.records import create_record, read_if_there
from trainflow.runs.run import SUCCESSOR, Origin, Run, read_identity, successors_folder


@dataclass(frozen=True)
class Successor:
    number: int
    suffix: str
    origin: Origin | None = None


def last_successor(base: Path) -> Successor | None:
    if not (numbers := [int(path.stem) for path in disk.glob(successors_folder(base), "[0-9]*.json")]):
        return None
    if not (fields := read_if_there(successors_folder(base) / f"{max(numbers)}.json")):
        return _newest_beside(base, max(numbers))
    fields["origin"] = fields["origin"] and Origin(**fields["origin"])
    return Successor(**fields)


def next_successor(base: Path, origin: Origin | None = None) -> Successor:
    last, suffix = last_successor(base), time.strftime("%Y%m%d-%H%M%S")
    number = last.number + 1 if last else 1
    taken = (last and last.suffix.startswith(suffix)) or disk.exists(Path(f"{base}-{suffix}"))
    return Successor(number, f"{suffix}-{number}" if taken else suffix, origin)


def add_successor(base: Path, successor: Successor) -> bool:
    return create_record(successors_folder(base) / f"{successor.number}.json", asdict(successor))


def remove_successor(base: Path, successor: Successor) -> None:
    (successors_folder(base) / f"{successor.number}.json").unlink(missing_ok=True)


def current(experiment: Experiment) -> Experiment:
    """The experiment, in the folder of the run that its config refers to."""
    successor = last_successor(experiment.run_dir)
    return relocated(experiment, successor.suffix) if successor else experiment


def current_folder(base: Path) -> Path:
    successor = last_successor(base)
    return Path(f"{base}-{successor.suffix}") if successor else base


def predecessor_of(run: Run) -> str | None:
    """The name of the run that this one was made in place of."""
    base = Path(run.identity.base)
    records = filter(None, map(read_if_there, disk.glob(successors_folder(base), "[0-9]*.json")))
    suffixes = [record["suffix"] for record in sorted(records, key=lambda record: record["number"])]
    folders = [base, *(Path(f"{base}-{suffix}") for suffix in suffixes)]
    before = next((earlier for earlier, later in pairwise(folders) if later == run.folder), None)
    return identity.name if before and (identity := read_identity(before)) else None


def _newest_beside(base: Path, number: int) -> Successor | None:
    """In place of a torn record. Each run knows its own base."""
    for folder in reversed(disk.glob(base.parent, "*/")):
        named = SUCCESSOR.fullmatch(folder.name)
        if named and named[1] == base.name and (identity := read_identity(folder)):
            return Successor(number, named[2], identity.origin)
    return Successor(number, f"lost-{number}")  # It never had a folder, and the run before it is not to go on.
