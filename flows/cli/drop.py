"""`trainflow drop`."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from flows.cli.output import JsonFlag, emit, err, out
from flows.cli.several import RunsArgument
from flows.cli.transfers import access, bar
from trainflow.errors import TrainflowError

if TYPE_CHECKING:
    from trainflow.jobs.watch import Status
    from trainflow.runs.run import Run


def drop(
    *names: RunsArgument,
    undo: bool = False,
    yes: Annotated[bool, Parameter(name=["--yes", "-y"])] = False,
    json: JsonFlag = False,
) -> None:
    """End members of a sweep for good. Their checkpoints stay, no launch restarts them, and the sweep can succeed.

    Parameters
    ----------
    undo
        Take a drop back. A run that it ended is then stopped, so the next launch resumes it.
    yes
        Go ahead although one name stands for several runs, or nothing of a sweep would be left.
    """
    from trainflow.runs.dropping import described, way_back
    from trainflow.runs.ownership import require_original
    from trainflow.runs.registry import find_each, without_duplicates
    from trainflow.runs.sweeps import swept_values

    named = find_each(names)
    found = without_duplicates(run for own in named for run in own)
    for run in found:
        require_original(run)
    if not undo and not yes:
        _require_few(dict(zip(names, named, strict=True)), found)
    statuses = _take_back(found) if undo else _end(found)
    if json:
        rows = zip(found, statuses, strict=True)
        emit({"runs": [{"name": run.name, "state": one.phase, "swept": swept_values(run)} for run, one in rows]})
    else:
        for name, status in zip(described(found), statuses, strict=True):
            out.print(f"{name}: {status.phase}{_next_step(status) if undo else ''}", soft_wrap=True)
    if not undo:
        err.print(f"The checkpoints stay. To take this back: {way_back(found)}")
    _tell_stores(found)


def _require_few(named: "dict[str, list[Run]]", found: "Sequence[Run]") -> None:
    from trainflow.runs.dropping import too_many, whole_sweeps
    from trainflow.runs.registry import all_runs

    for text, own in named.items():
        if len(own) > 1:
            raise too_many(f"{text} stands for {len(own)} runs", own)
    if len(found) > 1 and (members := whole_sweeps(found, all_runs())):
        raise too_many("No member of the sweep would be left", members)


def _end(runs: "Sequence[Run]") -> "list[Status]":
    from trainflow.jobs.control import await_ends
    from trainflow.runs.dropping import drop_runs
    from trainflow.runs.flow_records import cancel_work

    if ending := drop_runs(runs):
        err.print(f"Waiting for {len(ending)} job(s) to end. The drop holds even if you press Ctrl-C.")
        await_ends([status.folder for status in ending])
        ending = cancel_work([run.folder for run in runs])  # A flow may have been starting an evaluation just then.
    statuses = await_ends([*(run.jobs for run in runs), *(status.folder for status in ending)])
    for status in statuses:
        status.require_readable()
    return statuses[: len(runs)]


def _take_back(runs: "Sequence[Run]") -> "list[Status]":
    from trainflow.jobs.control import await_ends
    from trainflow.jobs.watch import observe

    if not (dropped := [run.jobs for run in runs if run.jobs.is_dropped()]):
        err.print("Nothing of this is dropped.")
    for folder in dropped:
        try:
            folder.take_drop_back()
        except OSError as error:
            raise TrainflowError(f"{folder.records}: {error.strerror}. Put that right, and repeat this.") from None
    await_ends(dropped)
    return observe([run.jobs for run in runs])


def _next_step(status: "Status") -> str:
    from trainflow.jobs.watch import Phase

    if status.phase.is_live or status.phase is Phase.FINISHED:
        return ""
    retry = " --retry" * (status.phase.is_over and status.phase is not Phase.STOPPED)
    return f". To go on: trainflow pretrain {shlex.quote(str(status.folder.path))}{retry}"


def _tell_stores(runs: "Sequence[Run]") -> None:
    """No flow may look at these runs again, and a launch after a purge goes by the store."""
    from trainflow.store.run_store import RunStore
    from trainflow.stored.saving import save_run

    failed = set[str | None]()
    for run in runs:
        if run.experiment.store.url in failed:
            continue
        try:
            with access(run.experiment.store) as keys, bar(f"Telling {run.store_url}"):
                store = RunStore(run.store_url, keys)
                save_run(store, store.claim(run.identity.owner), run, is_attended=False)
        except (TrainflowError, OSError) as error:
            failed.add(run.experiment.store.url)
            err.print(f"warning: the store learns of this only at the next launch. {error}", style="yellow")
