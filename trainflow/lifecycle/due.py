"""Which of the work that is needed starts now. This is all the scheduling that is not Prefect's.

Prefect has no priorities, and gives each submitted task a thread and rows in its database. So a backlog waits here,
and goes in through a window, newest first.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

WINDOW = 6
"""How many runs of one task may be under way. Each task has its own places, so a slow one holds up no other."""
FIRST_REST, LONGEST_REST = 60.0, 3600.0
"""Seconds before work whose task has used up its retries gets a new one."""


class TaskName(StrEnum):
    """The tasks that `await_checkpoint` can find due, each after those whose results it takes."""

    SUBMIT_JOB = "submit_job"
    NOTIFY = "notify"
    LIST_PUBLISHED = "list_published"
    UPLOAD = "upload"
    CONVERT = "convert"
    UPLOAD_EXPORT = "upload_export"
    AFTER_EXPORT = "after_export"
    """A task of the user's."""
    EVALUATE = "evaluate"
    PRUNE = "prune"
    THIN = "thin"
    WRITE_REPORT = "write_report"
    SYNC_LOGS = "sync_logs"


_BATCHED = {TaskName.SUBMIT_JOB, TaskName.EVALUATE}
"""One task run takes all that is due, so that it goes to Slurm as one array."""
_CLOSING = {TaskName.WRITE_REPORT: 1, TaskName.SYNC_LOGS: 2}
"""These wait, in this order, until their folder has nothing else to do."""


@dataclass(frozen=True)
class Need:
    """Work that is not done. It is known by its first four fields."""

    task: TaskName
    folder: Path
    checkpoint: str = ""
    name: str = ""
    """Of the evaluation, the user's task or the notice."""
    step: int = field(default=0, compare=False)
    fingerprint: str = field(default="", compare=False)
    """Of the checkpoint's files, when the work was found to be needed."""
    after: "Need | None" = field(default=None, compare=False)
    """The need whose result it takes."""
    not_before: float = field(default=0, compare=False)
    is_last_try: bool = field(default=False, compare=False)
    """No trainer is left to keep the flow going, so a failure is not rested and not tried again."""


@dataclass(frozen=True)
class Failure:
    """How a need's last task run ended, with Prefect's retries used up."""

    problem: str
    """Empty where nothing is wrong, as when the trainer deleted the checkpoint."""
    at: float
    count: int = 1
    needs_a_person: bool = False
    """Any other flow would fail in the same way."""
    is_final: bool = False
    """This flow will not try again."""
    was_busy: bool = False
    """Another flow was at the same work."""


def rest_after(failures: int) -> float:
    """Seconds to wait after this many failures in a row."""
    return min(FIRST_REST * 2.0 ** min(failures - 1, 20), LONGEST_REST)


def still_open(needs: Iterable[Need], failures: Mapping[Need, Failure]) -> list[Need]:
    """Those that can yet be met: neither they nor their input have failed for good."""

    def is_open(need: Need | None) -> bool:
        return not need or (not (need in failures and failures[need].is_final) and is_open(need.after))

    return list(filter(is_open, needs))


def due(
    needs: Iterable[Need],
    running: Mapping[Need, Hashable],
    failures: Mapping[Need, Failure],
    now: float,
    *,
    one_array: bool = False,
) -> list[Need]:
    """The needs to start now: by task, and then newest first.

    Args:
        running: The task run of each need that has one.
        one_array: Evaluations wait until the last conversion has started, so that they all go together.
    """
    waiting = [need for need in still_open(needs, failures) if need not in running]
    stages: dict[Path, int] = {}
    for need in *waiting, *running:
        stages[need.folder] = min(_stage(need), stages.get(need.folder, _stage(need)))
    task_of_run = {task_run: need.task for need, task_run in running.items()}
    taken = Counter(task_of_run.values())
    order = list(TaskName)
    started: dict[Need, None] = {}
    conversions_are_left = False
    for need in sorted(waiting, key=lambda need: (order.index(need.task), -need.step)):
        has_input = not need.after or need.after in running or need.after in started
        if not has_input or _stage(need) > stages[need.folder] or now < _earliest(need, failures.get(need)):
            continue
        if need.task is TaskName.EVALUATE and one_array and conversions_are_left:
            continue
        if taken[need.task] >= WINDOW:
            conversions_are_left |= need.task is TaskName.CONVERT
            continue
        started[need] = None
        if need.task not in _BATCHED:
            taken[need.task] += 1
    return list(started)


def _stage(need: Need) -> int:
    return _CLOSING.get(need.task, 0)


def _earliest(need: Need, failure: Failure | None) -> float:
    if failure and not need.is_last_try:
        return max(need.not_before, failure.at + rest_after(failure.count))
    return need.not_before
