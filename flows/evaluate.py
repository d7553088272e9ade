"""Score a run's checkpoints, or any other: `python -m flows.evaluate --help`."""

import sys

if __name__ == "__main__":
    from flows.cli import main

    sys.exit(main(["evaluate", *sys.argv[1:]]))

from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from flows.base import flow, name_after, require_reachable
from tasks.artifacts import showing
from tasks.conclude import conclude_evaluation
from tasks.evaluate import EvaluationFailed, Scoreboard
from tasks.evaluate import evaluate as evaluate_pairs
from tasks.fetch_model import fetch_model, find_checkpoints, remove_restored
from tasks.oversight import in_charge
from tasks.sync_logs import syncing_logs
from trainflow.evaluations.targets import runs_to_evaluate


@flow(name="evaluate", flow_run_name=name_after("evaluate", "config"))
def evaluate(
    config: Path,
    checkpoint: str | None = None,
    overrides: list[str] = [],  # noqa: B006  A form shows a list better than `list | None`.
    force: bool = False,
    use_fname_as_folder: bool = False,
) -> dict[str, Any]:
    """Run each of the config's evaluations on these checkpoints, where it has no result yet.

    Args:
        config: An experiment file, a V-JEPA 2 evaluation file, or a run's folder. A deployment needs an absolute path.
        checkpoint: `latest` (the default), `all`, a step, a path, or a URL in a store.
        overrides: Changes to the file, each as KEY=VALUE, such as evaluations.0.timeout=2h.
        force: Repeat those that have a result, with the code as it is now.
        use_fname_as_folder: For V-JEPA 2's files: add each file's name to its `folder`.
    """
    force = force and flow_run.run_count == 1  # The UI's Retry repeats no finished work.
    runs = runs_to_evaluate(require_reachable([config])[0], overrides, use_fname_as_folder)
    wanted = find_checkpoints(runs, checkpoint, force)
    scoreboard = Scoreboard(runs)
    missing = {one: [pair for pair in one.pairs if force or not scoreboard.is_done(pair)] for one in wanted}

    with (
        in_charge(jobs=[pair.folder.path for pairs in missing.values() for pair in pairs]),
        syncing_logs(runs) as sync_problems,
        showing(runs[0].name, lambda board: board.scores([score for run in runs for score in scoreboard.of(run)])),
    ):
        fetched = [fetch_model(one, pairs, scoreboard) for one, pairs in missing.items() if pairs]  # restore -> convert
        if assignments := list(filter(None, fetched)):
            with suppress(EvaluationFailed):
                evaluate_pairs(assignments, scoreboard, force=force).result()
        remove_restored(wanted, scoreboard)
    return conclude_evaluation(runs, missing, scoreboard, sync_problems)
