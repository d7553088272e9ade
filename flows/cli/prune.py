"""`trainflow prune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.filesize import decimal

from flows.cli.output import JsonFlag, RunArgument, emit, out, print_table
from flows.cli.transfers import access
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.lifecycle.keys import Recall
    from trainflow.runs.run import Run


def prune(
    run: RunArgument,
    /,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    yes: Annotated[bool, Parameter(name=["--yes", "-y"])] = False,
    json: JsonFlag = False,
) -> None:
    """Show which local checkpoints can go, and with --yes delete them. Nothing in the store is ever deleted.

    Parameters
    ----------
    keep_last
        Keep the newest N. The default is the run's checkpoints.keep_last.
    keep_every
        Keep those whose step is a multiple of N. The default is the run's checkpoints.keep_every.
    yes
        Delete. Without this, it is a preview.
    """
    from trainflow.lifecycle.retention import prune_run, read_inventory
    from trainflow.runs.registry import find_runs
    from trainflow.runs.run import Run
    from trainflow.store.run_store import RunStore

    given = {"keep_last": keep_last, "keep_every": keep_every}
    overrides = [f"checkpoints.{key}={value}" for key, value in given.items() if value is not None]
    runs = [Run.open(one.folder, overrides) for one in find_runs(run)]
    if not all(one.experiment.checkpoints.keep_last or one.experiment.checkpoints.keep_every for one in runs):
        raise InputError("Say what to keep: --keep-last N, --keep-every N, or both.")
    rows = []
    for one in runs:
        with access(one.experiment.store.credentials) as keys, _results(one) as recall:
            store = RunStore(one.store_url, keys)
            decisions = prune_run(one, read_inventory(one, store, recall), store, preview=not yes)
        rows += [{"run": one.name, **asdict(decision)} for decision in decisions]
    if json:
        return emit({"deleted": yes, "checkpoints": rows})
    verbs = {True: "deleted" if yes else "would go", False: "stays"}
    print_table(
        [{"run": r["run"], "checkpoint": r["checkpoint"], "": verbs[r["delete"]], "why": r["reason"]} for r in rows]
    )
    freed = decimal(sum(row["size"] for row in rows if row["delete"]))
    return out.print(f"\nFreed {freed}." if yes else f"\nThis would free {freed}. Add --yes to delete.")


@contextmanager
def _results(run: "Run") -> "Iterator[Recall | None]":
    """Only a user's own tasks are known to be done by their results alone. Reading those takes Prefect's import."""
    from trainflow.lifecycle.own_tasks import own_tasks_of

    if not own_tasks_of(run):
        yield None
        return
    from flows.base import connected
    from tasks.policy.results import Results

    with connected():
        yield Results(run.folder).recall
