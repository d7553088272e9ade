"""Which run a config refers to.

At first it is the one in `run_dir`. `--fresh`, `--replace-done` and `--from` each add a numbered successor, in
`.trainflow/NAME/` beside that folder. Only one process can take a number, so two such launches at once make one run.
"""

import time
from dataclasses import asdict, dataclass
from pathlib import Path

from trainflow.config.experiment import Experiment
from trainflow.config.loading import relocated
from trainflow.records import create_record, read_record
from trainflow.runs.run import Origin


@dataclass(frozen=True)
class Successor:
    number: int
    suffix: str
    origin: Origin | None = None


def last_successor(base: Path) -> Successor | None:
    if not (numbers := [int(path.stem) for path in _folder(base).glob("[0-9]*.json")]):
        return None
    fields = read_record(_folder(base) / f"{max(numbers)}.json")
    fields["origin"] = fields["origin"] and Origin(**fields["origin"])
    return Successor(**fields)


def next_successor(base: Path, origin: Origin | None = None) -> Successor:
    last, suffix = last_successor(base), time.strftime("%Y%m%d-%H%M%S")
    number = last.number + 1 if last else 1
    taken = (last and last.suffix.startswith(suffix)) or Path(f"{base}-{suffix}").exists()
    return Successor(number, f"{suffix}-{number}" if taken else suffix, origin)


def add_successor(base: Path, successor: Successor) -> bool:
    return create_record(_folder(base) / f"{successor.number}.json", asdict(successor))


def remove_successor(base: Path, successor: Successor) -> None:
    (_folder(base) / f"{successor.number}.json").unlink(missing_ok=True)


def current(experiment: Experiment) -> Experiment:
    """The experiment, in the folder of the run that its config refers to."""
    successor = last_successor(experiment.run_dir)
    return relocated(experiment, successor.suffix) if successor else experiment


def current_folder(base: Path) -> Path:
    successor = last_successor(base)
    return Path(f"{base}-{successor.suffix}") if successor else base


def _folder(base: Path) -> Path:
    return base.parent / ".trainflow" / base.name
