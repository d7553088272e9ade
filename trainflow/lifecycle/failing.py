"""The work on a run's checkpoints that keeps failing. A flow writes it down, so that `status` can give the cause.

It only explains. What is uploaded or converted is never judged by it.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from trainflow import disk
from trainflow.lifecycle.due import Failure, Need, TaskName
from trainflow.lifecycle.inventory import Inventory
from trainflow.records import read_if_there, write_record
from trainflow.secret_values import masked_text

_TASKS = TaskName.UPLOAD, TaskName.CONVERT, TaskName.UPLOAD_EXPORT


@dataclass(frozen=True)
class FailedWork:
    """One task of one checkpoint, which has used up its retries."""

    task: TaskName
    checkpoint: str
    problem: str
    needs_a_person: bool = False


def failed_work(failures: Mapping[Need, Failure]) -> list[FailedWork]:
    """Of one folder's failures, oldest checkpoint first."""
    return [
        FailedWork(need.task, need.checkpoint, masked_text(failure.problem), failure.needs_a_person)
        for need, failure in sorted(failures.items(), key=lambda item: item[0].step)
        if need.task in _TASKS and failure.problem
    ]


def write_failing(folder: Path, failed: list[FailedWork]) -> None:
    if not failed:
        disk.patiently(_path(folder).unlink, missing_ok=True)
    elif disk.exists(folder):
        write_record(_path(folder), {"failed": list(map(asdict, failed))})


def read_failing(folder: Path) -> list[FailedWork]:
    """As the last flow left it. See `still_failing`."""
    record = read_if_there(_path(folder)) or {"failed": []}
    return [FailedWork(**fields | {"task": TaskName(fields["task"])}) for fields in record["failed"]]


def still_failing(failed: list[FailedWork], inventory: Inventory) -> list[FailedWork]:
    """Less what another flow has done since, and what the run has gone on without."""

    def is_undone(one: FailedWork) -> bool:
        state = inventory.checkpoints.get(one.checkpoint)
        if not state or not state.local:
            return False
        if one.task is TaskName.UPLOAD:
            return state.uploaded.is_owed
        return bool(inventory.folder.convert) and state.export_uploaded.is_owed

    return list(filter(is_undone, failed))


def _path(folder: Path) -> Path:
    return folder / "publishing" / "failing.json"
