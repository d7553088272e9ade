"""`trainflow status`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flows.cli.output import JsonFlag, emit, err, out
from flows.cli.transfers import CredentialsFlag, StoreOverrides, access, refuse_without_url, stored_run

if TYPE_CHECKING:
    from trainflow.evaluations.scores import Score
    from trainflow.runs.run import Run


def status(
    *runs: Annotated[str, Parameter(name="RUN")],
    every: Annotated[bool, Parameter(name="--all")] = False,
    csv: Path | None = None,
    credentials: CredentialsFlag = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> None:
    """Show what needs attention, and how runs stand. It asks Slurm and the store, and needs no flow.

    Parameters
    ----------
    runs
        Config files, folders of runs, names, signatures, job ids, or URL/NAME. The default is all your runs.
    every
        Also list the runs that ended over a week ago and need nothing.
    csv
        Also write every score to this file.
    """
    from flows.cli.evaluate import write_csv
    from flows.cli.overviews import print_list, print_runs
    from trainflow.config.paths import local_path, naming
    from trainflow.lifecycle.triage import FOLD_DAYS, is_old_news
    from trainflow.runs.registry import all_runs, find_all
    from trainflow.stored.stored_run import stored_url

    with naming("--csv"):
        csv = csv and local_path(csv)
    names = list(filter(None, runs))
    urls = list(dict.fromkeys(name for name in names if stored_url(name)))
    if not urls:
        refuse_without_url(credentials, overrides)
    here = find_all(name for name in names if name not in urls) if names else all_runs()
    folding = not (names or every or json)
    is_one = bool(names) and len(here) + len(urls) == 1
    found, scores = _of_folders(here, in_full=json or is_one, with_warnings=bool(csv), folding=folding and not csv)
    for url in urls:
        _add_stored(url, credentials, overrides, found, scores)
    if csv:
        write_csv(csv, scores, {run["name"]: run["swept"] for run in found})
    if json:
        return emit({"runs": found})
    if is_one:
        return print_runs(found)
    if not found and not here:
        return out.print("No runs yet. For a first one: trainflow pretrain --demo")
    shown = [run for run in found if not (folding and is_old_news(run, time.time()))]
    print_list(shown)
    if folded := len(here) + len(urls) - len(shown):
        out.print(
            "\n" * bool(shown) + f"{folded} more ended over {FOLD_DAYS} days ago. To list them: trainflow status --all",
            style="dim",
        )
    return None


def _of_folders(
    runs: "Sequence[Run]", *, in_full: bool, with_warnings: bool, folding: bool
) -> "tuple[list[dict[str, Any]], list[Score]]":
    from contextlib import ExitStack

    from trainflow.lifecycle.survey import survey

    with ExitStack() as stack:
        connections = {run.experiment.store.connection for run in runs}
        keys = {connection: stack.enter_context(access(connection)) for connection in connections}
        seen = survey(runs, keys, in_full, folding)
    for one in seen:
        for warning in *one.warnings, *(one.score_warnings() if in_full or with_warnings else ()):
            err.print(f"warning: {one.overview['name']}: {warning}", style="yellow")
    return [one.overview for one in seen], [score for one in seen for score in one.scores]


def _add_stored(
    url: str, block: str | None, overrides: Sequence[str], found: list[dict[str, Any]], scores: "list[Score]"
) -> None:
    from trainflow.lifecycle.from_store import stored_overview
    from trainflow.progress import waiting_for

    with waiting_for(f"the store, for {url}"), stored_run(url, block, overrides) as stored:
        assert stored
        overview, own = stored_overview(stored)
    found.append(overview)
    scores += own
