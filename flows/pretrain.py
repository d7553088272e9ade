"""Train, and publish and evaluate each checkpoint: `python -m flows.pretrain --help`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "pretrain")
    runpy.run_module("flows.cli", run_name="__main__")

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run
from prefect.utilities.annotations import opaque

from flows.base import form_flow, name_after
from flows.showing import shown_to_the_end, title_of
from flows.steps import after, submit_due
from flows.upkeep import upkeep
from tasks import take_over as stored
from tasks.await_checkpoint import await_checkpoint
from tasks.naming import show_name
from tasks.plan_shards import plan_shards
from tasks.policy.heartbeats import tag_this_flow_run
from tasks.policy.history import Occasion, first_began, this_start
from tasks.policy.stopping import pause
from tasks.prepare_runs import prepare_runs
from tasks.submit_job import submit_job
from tasks.supervision import pausable, supervised
from tasks.watch import OwnTask, Watch, require_exports
from trainflow.disk import patiently
from trainflow.lifecycle.due import TaskName
from trainflow.runs.again import await_stops, request_again
from trainflow.runs.launch import Mode, Request, decide
from trainflow.runs.pausing import read_pause
from trainflow.runs.preparing import data_to_plan
from trainflow.stored.finding import require_fitting


@form_flow(name="pretrain", flow_run_name=name_after("pretrain", "config"))
def pretrain(
    config: Path | list[Path],
    overrides: list[str] = [],  # noqa: B006  A form shows a list better than `list | None`.
    mode: Mode = Mode.LAUNCH,
    from_step: int | None = None,
    use_fname_as_folder: bool = False,
    accept_changes: bool = False,
    take_over: bool = False,
    force: bool = False,
    reproduce: bool = False,
) -> dict[str, Any]:
    """Train each run of the config to its end, and upload, convert and evaluate its checkpoints as they appear.

    Launching again attaches to the live job, and repeats no finished work.

    Args:
        config: An experiment file, a file that lists such files, or a run's folder. A deployment needs absolute paths.
            With `take_over` or `reproduce`, it may be a run's URL in its store.
        overrides: Changes to the file, each as KEY=VALUE, such as resources.nodes=2.
        mode: For a run that exists. `launch` attaches, and resumes a stopped run. `attach` resumes nothing. `retry`
            resubmits a failed or cancelled run, and `replace` swaps a live job, both with the code as it is now.
            `replace-done` makes a new run in place of a finished one, and `fresh` in place of any.
        from_step: Go back to the checkpoint of this step, as a new run. The later checkpoints stay.
        use_fname_as_folder: For V-JEPA 2's files: add each file's name to its `folder`.
        accept_changes: Go on with a run although its trainer or data settings have changed, with the code as it is
            now. The difference is recorded with the step.
        take_over: Go on here with the run that the store has. Its old folder can then neither train nor publish.
        force: Take it over although its old owner shows signs of life.
        reproduce: Start a new run from a stored one's own code and settings.
    """
    configs = config if isinstance(config, list) else [config]
    request = Request(configs, overrides, mode, from_step, use_fname_as_folder, accept_changes)
    require_fitting(request, take_over=take_over, force=force, reproduce=reproduce)
    if take_over:
        request = stored.take_over(request, force and this_start() is Occasion.FIRST)
    if reproduce:
        request = stored.reproduce(request)
    return train(request)


def train(request: Request, after_export: Sequence[OwnTask] = ()) -> dict[str, Any]:
    """The DAG of `pretrain`, which a flow of your own can call too.

    Each task of `after_export` is run on every export once that is in the store. Until it has succeeded, the export's
    checkpoint is not pruned.
    """
    tag_this_flow_run()
    request = _for_this_start(request)
    decision = patiently(decide, request)
    show_name(title_of([launch.run for launch in decision.launches]))
    require_exports(decision.launches, after_export)

    plans: dict[Path, Any] = {}
    with pausable([launch.run.folder for launch in decision.launches if not launch.is_new]):
        for (data, ranks), folders in data_to_plan(decision.launches).items():
            plan = opaque(plan_shards(data, ranks))  # Or Prefect would look through every shard's name for futures.
            plans |= dict.fromkeys(folders, plan)
        runs = prepare_runs(decision, plans, **after(request))

    with ExitStack() as last, supervised([run.folder for run in runs]) as owed:
        refusals = submit_job(decision.launches, **after(runs))
        watch = patiently(Watch.of_runs, runs, after_export, refusals)
        last.enter_context(shown_to_the_end(watch))
        with upkeep(watch):
            due = await_checkpoint(watch, **after(refusals))
            while due:
                if needs := due.needs(TaskName.SUBMIT_JOB):  # A job ended badly, and its backoff has passed.
                    watch.track(needs, submit_job.submit(due.relaunches, **after(due)))
                submit_due(watch, due)  # Each checkpoint's tasks, then pruning and the logs.
                due = await_checkpoint(watch, **after(due))
        owed += watch.owed()
    return patiently(watch.summarize)


def _for_this_start(request: Request) -> Request:
    """Only a person's Retry resubmits a run that has failed. No later start replaces or reruns anything again."""
    if (start := this_start()) is Occasion.FIRST:
        return request
    await_stops(request, pause)
    if start is Occasion.RESUMED:
        paused = read_pause(flow_run.id)
        request = replace(request, resumed=paused.to_resume() if paused else ())
        makes_a_run = request.mode is Mode.FRESH or request.from_step is not None
        if not (paused and paused.has_launched) and not makes_a_run:
            return request
    mode = Mode.RETRY if start is Occasion.RETRIED else Mode.ATTACH
    return patiently(request_again, request, mode, first_began())
