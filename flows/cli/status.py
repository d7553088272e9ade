"""`trainflow status`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flows.cli.output import JsonFlag, emit, err, out
from flows.cli.transfers import access
from trainflow.errors import TrainflowError

if TYPE_CHECKING:
    from trainflow.jobs.watch import Status
    from trainflow.runs.overview import Row
    from trainflow.runs.run import Run


def status(
    run: Annotated[str | None, Parameter(name="RUN")] = None, /, *, csv: Path | None = None, json: JsonFlag = False
) -> None:
    """Show runs, their jobs, their uploads and their scores. It asks Slurm and the store, and needs no flow.

    Parameters
    ----------
    run
        A config file, a run's folder, a name, a signature or a job id. The default is all your runs.
    csv
        Also write every score to this file.
    """
    from flows.cli.evaluate import write_csv
    from flows.cli.overviews import print_runs
    from trainflow.evaluations.scores import read_scores
    from trainflow.jobs.watch import observe
    from trainflow.runs.overview import overview
    from trainflow.runs.registry import all_runs, find_runs

    runs = find_runs(run) if run else all_runs()
    statuses, scores = observe([one.jobs for one in runs]), read_scores(runs)
    in_full = json or (bool(run) and len(runs) == 1)
    found = []
    for one, state, (rows, error) in zip(runs, statuses, _read_stores(runs, statuses, in_full), strict=True):
        found.append(overview(one, state, rows, scores[one.folder]) | ({"store_error": error} if error else {}))
        if error:
            err.print(f"warning: {one.name}: {error}", style="yellow")
    if csv:
        write_csv(csv, [score for own in scores.values() for score in own])
    if json:
        emit({"runs": found})
    elif in_full:
        print_runs(found)
    elif found:
        from flows.cli.output import print_table
        from trainflow.runs.tables import runs_table

        print_table(runs_table(found))
    else:
        out.print("No runs yet. For a first one: trainflow pretrain --demo")


def _read_stores(runs: "list[Run]", statuses: "list[Status]", in_full: bool) -> "list[tuple[list[Row], str]]":
    """Each run's checkpoints, and what kept its store from answering."""
    from contextvars import copy_context

    from trainflow.runs.overview import read_rows
    from trainflow.store.run_store import RunStore

    def read(run: "Run", state: "Status") -> "tuple[list[Row], str]":
        try:
            store = RunStore(run.store_url, keys[run.experiment.store.credentials])
            store.require_free_for(run.identity.owner)
            return read_rows(run, state, store, brief=not in_full), ""
        except TrainflowError as error:
            return read_rows(run, state, None), str(error)

    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        blocks = {run.experiment.store.credentials for run in runs}
        keys: dict[str | None, Any] = {block: stack.enter_context(access(block)) for block in blocks}
        reads = [pool.submit(copy_context().run, read, run, state) for run, state in zip(runs, statuses, strict=True)]
        return [one.result() for one in reads]
