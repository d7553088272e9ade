"""`trainflow save`."""

from typing import TYPE_CHECKING

from flows.cli.output import JsonFlag, emit, out
from flows.cli.several import RunsArgument
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.jobs.watch import Status


def save(*names: RunsArgument, json: JsonFlag = False) -> None:
    """Ask the trainer for a checkpoint now, by the signal that `recovery.save_signal` names. Training goes on."""
    from trainflow.jobs.watch import observe
    from trainflow.runs.ownership import require_original
    from trainflow.runs.registry import find_each, without_duplicates

    named = find_each(names)
    runs = without_duplicates(run for own in named for run in own)
    for run in runs:
        require_original(run)
    statuses = {status.folder.path.resolve(): status for status in observe([run.jobs for run in runs])}
    to_ask = {
        status.folder.path: status.folder
        for name, own in zip(names, named, strict=True)
        for status in _able_to_save(name, [statuses[run.folder.resolve()] for run in own])
    }
    for folder in to_ask.values():
        folder.request_save()
    asked = [path.name for path in to_ask]
    if json:
        return emit({"asked": asked})
    return out.print(f"Asked {', '.join(asked)} to save. `trainflow status` shows the checkpoint once it is complete.")


def _able_to_save(name: str, statuses: "list[Status]") -> "list[Status]":
    """Those of one name that are running. Raises InputError if none is, or if one would die of the signal."""
    from trainflow.jobs.watch import Phase

    if not (running := [status for status in statuses if status.phase is Phase.RUNNING]):
        raise InputError(f"{name} is {statuses[0]}, so there is no trainer to ask.")
    if not all(status.submission and status.submission.spec.limits.save_signal for status in running):
        raise InputError(
            f"The job of {name} has no recovery.save_signal, and a signal that a trainer does not handle would kill "
            "it. Set that key and launch with --replace, or use `trainflow stop`."
        )
    return running
