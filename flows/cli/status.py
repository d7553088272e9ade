"""`trainflow status`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flows.cli.output import JsonFlag, emit, err, out
from flows.cli.transfers import CredentialsFlag, access, stored_run
from trainflow.errors import TrainflowError

if TYPE_CHECKING:
    from trainflow.jobs.watch import Status
    from trainflow.lifecycle.inventory import Inventory
    from trainflow.stored.stored_run import StoredRun


def status(
    run: Annotated[str | None, Parameter(name="RUN")] = None,
    /,
    *,
    csv: Path | None = None,
    credentials: CredentialsFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show runs, their jobs, their uploads and their scores. It asks Slurm and the store, and needs no flow.

    Parameters
    ----------
    run
        A config file, a run's folder, a name, a signature, a job id, or URL/NAME. The default is all your runs.
    csv
        Also write every score to this file.
    """
    from flows.cli.evaluate import write_csv
    from flows.cli.overviews import print_runs
    from trainflow.config.paths import local_path, naming
    from trainflow.jobs.watch import observe
    from trainflow.lifecycle.inventory import Inventory
    from trainflow.lifecycle.overview import overview
    from trainflow.runs.ownership import original_of
    from trainflow.runs.registry import all_runs, find_runs

    with naming("--csv"):
        csv = csv and local_path(csv)
    with stored_run(run, credentials) as stored:
        if stored:
            return _of_store(stored, csv, json)
    runs = find_runs(run) if run else all_runs()
    statuses, inventories = observe([one.jobs for one in runs]), Inventory.of_runs(runs)
    in_full = json or (bool(run) and len(runs) == 1)
    found = []
    errors = _read_checkpoints(inventories, statuses, in_full)
    for one, state, inventory, error in zip(runs, statuses, inventories, errors, strict=True):
        found.append(overview(one, state, inventory) | ({"store_error": error} if error else {}))
        original = None if state.error else original_of(one)
        copied = original and f"it is a copy of {original}, and shows that run's job"
        unseen = _unseen(inventory, state) if in_full or not inventory.checkpoints else None
        for warning in filter(None, [error, copied, unseen, *(_score_warnings(inventory) if in_full or csv else [])]):
            err.print(f"warning: {one.name}: {warning}", style="yellow")
    if csv:
        write_csv(csv, [score for inventory in inventories for score in inventory.all_scores()])
    if json:
        emit({"runs": found})
    elif in_full:
        print_runs(found)
    elif found:
        from flows.cli.output import print_table
        from trainflow.lifecycle.tables import runs_table

        print_table(runs_table(found))
    else:
        out.print("No runs yet. For a first one: trainflow pretrain --demo")
    return None


def _of_store(stored: "StoredRun", csv: Path | None, as_json: bool) -> None:
    from flows.cli.evaluate import write_csv
    from flows.cli.overviews import print_runs
    from trainflow.lifecycle.from_store import stored_overview

    found, scores = stored_overview(stored)
    if csv:
        write_csv(csv, scores)
    if as_json:
        emit({"runs": [found]})
    else:
        print_runs([found])


def _unseen(inventory: "Inventory", state: "Status") -> str | None:
    from trainflow.lifecycle.unseen import unseen_saves

    with suppress(TrainflowError, OSError):
        return " ".join(unseen_saves(inventory, state).values()) if state.phase.is_live and state.attempts else None
    return None


def _score_warnings(inventory: "Inventory") -> list[str]:
    """Of each evaluation, those of the last score that has any. Its earlier ones mostly say the same."""
    last = {score.evaluation: score for score in inventory.all_scores() if score.warnings}
    return [f"{name} of {score.checkpoint.name}: {text}" for name, score in last.items() for text in score.warnings]


def _read_checkpoints(inventories: "list[Inventory]", statuses: "list[Status]", in_full: bool) -> list[str]:
    """Fill each inventory from the disk and the store, and return what kept its store from answering."""
    from contextvars import copy_context

    from trainflow.lifecycle.inventory import Extent
    from trainflow.store.run_store import RunStore

    def read(inventory: "Inventory", state: "Status") -> str:
        folder = inventory.folder
        try:
            inventory.scan(ended=state.phase.is_over)
            store = RunStore(folder.url, keys[folder.store.credentials])
            store.require_free_for(folder.owner)
            inventory.read_store(store, Extent.ALL if in_full else Extent.NEWEST_UPLOADED)
        except (TrainflowError, OSError) as error:
            return str(error)
        return ""

    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        blocks = {inventory.folder.store.credentials for inventory in inventories}
        keys: dict[str | None, Any] = {block: stack.enter_context(access(block)) for block in blocks}
        reads = [
            pool.submit(copy_context().run, read, one, state) for one, state in zip(inventories, statuses, strict=True)
        ]
        return [one.result() for one in reads]
