"""The user's tasks that each export of a run is to have. Whoever prunes the run waits for them.

Each has a file of its own, so that flows which start together cannot undo each other's.
"""

from collections.abc import Sequence
from pathlib import Path

from trainflow.jobs.folder import read_if_there
from trainflow.lifecycle.keys import slug
from trainflow.records import create_record
from trainflow.runs.run import Run

_FOLDER = "after-export"


def own_tasks_of(run: Run) -> dict[str, Path]:
    """Each task's name, with the file that holds it."""
    paths = sorted((run.folder / _FOLDER).glob("*.json"))
    return {record["task"]: path for path in paths if (record := read_if_there(path))}


def add_own_tasks(run: Run, names: Sequence[str]) -> None:
    """Have pruning wait for these too. Those of other flows stay."""
    for name in names:
        create_record(run.folder / _FOLDER / f"{slug(name)}.json", {"task": name})
