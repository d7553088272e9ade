"""`trainflow prune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.filesize import decimal

from flows.cli.output import JsonFlag, emit, out, print_table
from flows.cli.several import RunsArgument
from flows.cli.transfers import access
from trainflow.errors import InputError, TrainflowError, TransientError

if TYPE_CHECKING:
    from trainflow.lifecycle.keys import Recall
    from trainflow.runs.run import Run
    from trainflow.store.retention import PruneDecision


def prune(
    *names: RunsArgument,
    keep_last: int | None = None,
    keep_every: int | None = None,
    yes: Annotated[bool, Parameter(name=["--yes", "-y"])] = False,
    json: JsonFlag = False,
) -> None:
    """Show which local checkpoints can go, and with --yes delete them. Nothing in the store is ever deleted.

    The exit status is 1 if the store could not be asked about one of them.

    Parameters
    ----------
    keep_last
        Keep the newest N. The default is the run's checkpoints.keep_last.
    keep_every
        Keep those whose step is a multiple of N. The default is the run's checkpoints.keep_every.
    yes
        Delete. Without this, it is a preview.
    """
    from trainflow.runs.ownership import find_originals, require_own_checkpoint_dir
    from trainflow.runs.run import Run

    given = {"keep_last": keep_last, "keep_every": keep_every}
    overrides = [f"checkpoints.{key}={value}" for key, value in given.items() if value is not None]
    runs = [Run.open(one.folder, overrides) for one in find_originals(*names)]
    for one in runs:  # Before any store is asked, and before any member of a sweep has lost a checkpoint.
        require_own_checkpoint_dir(one)
    if not all(one.experiment.checkpoints.keep_last or one.experiment.checkpoints.keep_every for one in runs):
        raise InputError("Say what to keep: --keep-last N, --keep-every N, or both.")
    rows, problems = list[dict[str, Any]](), list[str]()
    for one in runs:
        decisions, problem = _decide(one, preview=not yes)
        rows += [{"run": one.name, **asdict(decision)} for decision in decisions]
        if problem:
            problems.append(f"{one.name}: {problem}")
    if json:
        emit({"deleted": yes, "checkpoints": rows, "problems": problems})
    else:
        _show(rows, yes)
    if problems:
        raise TrainflowError(
            "\n".join([*problems, "What could not be checked stays. Repeat this once the store answers."])
        )


def _decide(run: "Run", *, preview: bool) -> "tuple[list[PruneDecision], str]":
    """Each checkpoint's fate, and what kept the store from answering."""
    from trainflow.lifecycle.retention import prune_run, read_inventory
    from trainflow.store.errors import StoreError
    from trainflow.store.retention import PruneDecision
    from trainflow.store.run_store import RunStore

    with access(run.experiment.store) as keys, _results(run) as recall:
        try:
            store = RunStore(run.store_url, keys)
            if run.jobs.has_saved() and not store.owner() and not store.published():
                raise StoreError(f"{store.url} has nothing of the run. If it is on a disk, see that that is mounted.")
            decisions = prune_run(run, read_inventory(run, store, recall), store, preview=preview)
        except (StoreError, TransientError) as error:
            kept = partial(PruneDecision, delete=False, reason="the store was not read", in_doubt=True, unchecked=True)
            return [kept(one.name, one.step) for one in run.scanner().complete()], f"its store was not read. {error}"
    return decisions, next((f"{one.checkpoint}: {one.reason}" for one in decisions if one.unchecked), "")


def _show(rows: list[dict[str, Any]], deleted: bool) -> None:
    verbs = {True: "deleted" if deleted else "would go", False: "stays"}
    print_table(
        [{"run": r["run"], "checkpoint": r["checkpoint"], "": verbs[r["delete"]], "why": r["reason"]} for r in rows]
    )
    freed = decimal(sum(row["size"] for row in rows if row["delete"]))
    out.print(f"\nFreed {freed}." if deleted else f"\nThis would free {freed}. Add --yes to delete.")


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
