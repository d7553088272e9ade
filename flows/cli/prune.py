"""`trainflow prune`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.filesize import decimal

from flows.cli.output import JsonFlag, emit, out, print_table
from flows.cli.several import RunsArgument
from flows.cli.transfers import access, bar
from trainflow.errors import InputError, TrainflowError, TransientError

if TYPE_CHECKING:
    from trainflow.lifecycle.keys import Recall
    from trainflow.lifecycle.thinning import ThinDecision
    from trainflow.runs.run import Run
    from trainflow.store.retention import PruneDecision


@dataclass
class _Outcome:
    """What became of one run's checkpoints, or would."""

    here: "list[PruneDecision]" = field(default_factory=list)
    stored: "list[ThinDecision]" = field(default_factory=list)
    problem: str = ""


def prune(
    *names: RunsArgument,
    keep_last: int | None = None,
    keep_every: int | None = None,
    store_keep_last: int | None = None,
    store_keep_every: int | None = None,
    yes: Annotated[bool, Parameter(name=["--yes", "-y"])] = False,
    json: JsonFlag = False,
) -> None:
    """Show which local checkpoints can go, and with --yes delete them. The store is thinned only if asked to.

    The exit status is 1 if the store could not be asked about one of them, or could not be thinned.

    Parameters
    ----------
    keep_last
        Keep the newest N on the disk. The default is the run's checkpoints.keep_last.
    keep_every
        Keep those whose step is a multiple of N on the disk. The default is the run's checkpoints.keep_every.
    store_keep_last
        Thin the store, and keep the newest N there. The default is the run's store.keep_last.
    store_keep_every
        Thin the store, and keep those whose step is a multiple of N. The default is the run's store.keep_every.
    yes
        Delete. Without this, it is a preview.
    """
    from trainflow.runs.ownership import find_originals, require_own_checkpoint_dir
    from trainflow.runs.run import Run

    given = {"checkpoints.keep_last": keep_last, "checkpoints.keep_every": keep_every}
    given |= {"store.keep_last": store_keep_last, "store.keep_every": store_keep_every}
    overrides = [f"{key}={value}" for key, value in given.items() if value is not None]
    runs = [Run.open(one.folder, overrides) for one in find_originals(*names)]
    for one in runs:  # Before any store is asked, and before any member of a sweep has lost a checkpoint.
        require_own_checkpoint_dir(one)
    if not all(_prunes(one) or _thins(one) or _is_half_thinned(one) for one in runs):
        raise InputError(
            "Say what to keep: --keep-last N, --keep-every N, or both. "
            "For the store, it is --store-keep-last and --store-keep-every."
        )
    rows, uploads, problems = list[dict[str, Any]](), list[dict[str, Any]](), list[str]()
    for one in runs:
        outcome = _decide(one, preview=not yes)
        rows += [{"run": one.name, **asdict(decision)} for decision in outcome.here]
        uploads += [{"run": one.name, **asdict(decision)} for decision in outcome.stored]
        if outcome.problem:
            problems.append(f"{one.name}: {outcome.problem}")
    if json:
        emit({"deleted": yes, "checkpoints": rows, "store": uploads, "problems": problems})
    else:
        _show(rows, uploads, yes)
    if problems:
        raise TrainflowError(
            "\n".join([*problems, "What could not be checked stays. Repeat this once the store answers."])
        )


def _prunes(run: "Run") -> bool:
    return bool(run.experiment.checkpoints.keep_last or run.experiment.checkpoints.keep_every)


def _thins(run: "Run") -> bool:
    from trainflow.lifecycle.store_policy import is_thinned_by

    return is_thinned_by(run.experiment.store)


def _is_half_thinned(run: "Run") -> bool:
    """A thinning that flags asked for, and that was cut short, can be finished without them."""
    from trainflow.store.run_store import RunStore

    with suppress(TrainflowError), access(run.experiment.store) as keys:
        return bool(RunStore(run.store_url, keys).listing().half_thinned)
    return False


def _decide(run: "Run", *, preview: bool) -> _Outcome:
    from trainflow.lifecycle.retention import prune_run, read_inventory
    from trainflow.lifecycle.thinning import thin_run
    from trainflow.store.errors import StoreError
    from trainflow.store.retention import PruneDecision
    from trainflow.store.run_store import RunStore

    with access(run.experiment.store) as keys, _results(run) as recall:
        try:
            store = RunStore(run.store_url, keys)
            if run.jobs.has_saved() and not store.owner() and not store.published():
                raise StoreError(f"{store.url} has nothing of the run. If it is on a disk, see that that is mounted.")
            inventory = read_inventory(run, store, recall)
            outcome = _Outcome(prune_run(run, inventory, store, preview=preview) if _prunes(run) else [])
        except (StoreError, TransientError) as error:
            kept = partial(PruneDecision, delete=False, reason="the store was not read", in_doubt=True, unchecked=True)
            here = [kept(one.name, one.step) for one in run.scanner().complete()]
            return _Outcome(here, problem=f"its store was not read. {error}")
        problems = [f"{one.checkpoint}: {one.reason}" for one in outcome.here if one.unchecked]
        if _thins(run) or inventory.half_thinned:
            try:
                with bar(f"Thinning {store.url}") as report:
                    for decision in thin_run(run, inventory, store, preview=preview, progress=report):
                        outcome.stored.append(decision)  # One by one, so that what went before an error is told.
            except (StoreError, TransientError) as error:
                problems.insert(0, f"its store was not thinned to the end. {error}")
    problems += [f"{one.upload}: {one.reason}" for one in outcome.stored if one.unchecked]
    outcome.problem = next(iter(problems), "")
    return outcome


def _show(rows: list[dict[str, Any]], uploads: list[dict[str, Any]], deleted: bool) -> None:
    verbs = {True: "deleted" if deleted else "would go", False: "stays"}

    def show(found: list[dict[str, Any]], key: str, heading: str) -> str:
        print_table([{"run": r["run"], heading: r[key], "": verbs[r["delete"]], "why": r["reason"]} for r in found])
        return decimal(sum(row["size"] for row in found if row["delete"]))

    freed = show(rows, "checkpoint", "checkpoint")
    if uploads:
        out.print("\n" * bool(rows), end="")
        freed = f"{freed} on the disk, and " * bool(rows) + f"{show(uploads, 'upload', 'in the store')} in the store"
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
