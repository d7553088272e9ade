"""Score a run's checkpoints, or any other: `python -m flows.evaluate --help`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "evaluate")
    runpy.run_module("flows.cli", run_name="__main__")

import logging
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from httpx import HTTPError
from prefect.runtime import flow_run

from flows.base import form_flow, name_after
from flows.steps import submit_due
from flows.upkeep import upkeep
from tasks.await_checkpoint import await_checkpoint
from tasks.find_checkpoints import bring_back_for_evaluation, fetch_missing, find_checkpoints, remove_restored
from tasks.supervision import supervised
from tasks.watch import Watch
from tasks.watched_folder import WatchedFolder
from trainflow.disk import patiently
from trainflow.lifecycle.needs import Goal, Scoring
from trainflow.lifecycle.summary import summarize_evaluations
from trainflow.lifecycle.targets import evaluation_warnings, runs_to_evaluate

log = logging.getLogger("trainflow")


@form_flow(name="evaluate", flow_run_name=name_after("evaluate", "config"))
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
        checkpoint: `latest` (the default), `all`, a step, a checkpoint's name, a path, or a URL in a store.
        overrides: Changes to the file, each as KEY=VALUE, such as evaluations.0.timeout=2h.
        force: Repeat those that have a result, with the code as it is now.
        use_fname_as_folder: For V-JEPA 2's files: add each file's name to its `folder`.
    """
    force = force and flow_run.run_count == 1  # The UI's Retry repeats no finished work.
    runs = patiently(runs_to_evaluate, config, overrides, use_fname_as_folder)
    if bring_back_for_evaluation(runs):
        runs = patiently(runs_to_evaluate, config, overrides, use_fname_as_folder)
    for warning in patiently(evaluation_warnings, runs, config, overrides, force=force):
        log.warning("%s", warning)
    asked = find_checkpoints(runs, checkpoint, force)
    syncs = any(one.is_for_the_store for one in asked)
    goal = Goal(uploads=False, scoring=Scoring.ALL, force=force, syncs=syncs)
    # The name is that of its artifacts, which must not replace the run's.
    watch = Watch(
        runs[0].name if syncs else f"{runs[0].name}-others", [WatchedFolder(one.inventory, goal) for one in asked]
    )

    jobs = [pair.folder.path for one in asked for pairs in one.missing.values() for pair in pairs]
    with supervised(jobs=jobs), upkeep(watch) if syncs else nullcontext():
        for one in asked:
            patiently(fetch_missing, one)
        while due := await_checkpoint(watch):
            submit_due(watch, due)
        for one in asked:
            remove_restored(one)
    if not syncs:
        with suppress(HTTPError):
            watch.artifacts.scores([score for one in asked for score in one.inventory.all_scores()])
    return summarize_evaluations([one.inventory for one in asked], watch.failures)
