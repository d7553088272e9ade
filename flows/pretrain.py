"""Train, and publish and evaluate each checkpoint: `python -m flows.pretrain --help`."""

import sys

if __name__ == "__main__":
    from flows.cli import main

    sys.exit(main(["pretrain", *sys.argv[1:]]))

from functools import partial
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from flows.base import flow, name_after, require_reachable
from tasks.artifacts import draw_watch, showing
from tasks.await_checkpoint import Watch, await_checkpoint
from tasks.conclude import conclude
from tasks.evaluate import evaluate
from tasks.oversight import in_charge
from tasks.prepare_runs import plan_runs, prepare_runs
from tasks.prune import prune_after
from tasks.report import report_run
from tasks.submit_job import submit_job
from tasks.sync_logs import syncing_logs
from trainflow.runs.launch import Mode, Request, decide


@flow(name="pretrain", flow_run_name=name_after("pretrain", "config"))
def pretrain(
    config: Path | list[Path],
    overrides: list[str] = [],  # noqa: B006  A form shows a list better than `list | None`.
    mode: Mode = Mode.LAUNCH,
    from_step: int | None = None,
    use_fname_as_folder: bool = False,
) -> dict[str, Any]:
    """Train each run of the config to its end, and upload, convert and evaluate its checkpoints as they appear.

    Launching again attaches to the live job, and repeats no finished work.

    Args:
        config: An experiment file, a file that lists such files, or a run's folder. A deployment needs absolute paths.
        overrides: Changes to the file, each as KEY=VALUE, such as resources.nodes=2.
        mode: For a run that exists. `launch` attaches, and resumes a stopped run. `attach` resumes nothing. `retry`
            resubmits a failed or cancelled run, and `replace` swaps a live job, both with the code as it is now.
            `replace-done` makes a new run in place of a finished one, and `fresh` in place of any.
        from_step: Go back to the checkpoint of this step, as a new run. The later checkpoints stay.
        use_fname_as_folder: For V-JEPA 2's files: add each file's name to its `folder`.
    """
    configs = require_reachable(config if isinstance(config, list) else [config])
    if flow_run.run_count > 1:  # The UI's Retry must not replace or rerun anything a second time.
        mode, from_step = Mode.ATTACH, None
    decision = decide(Request(configs, overrides, mode, from_step, use_fname_as_folder))
    runs = prepare_runs(decision, plan_runs(decision.launches))

    with in_charge([run.folder for run in runs]):
        watch = Watch(runs, refusals=submit_job(decision.launches))
        with syncing_logs(runs) as sync_problems, showing(watch.name, partial(draw_watch, watch=watch)) as board:
            while arrivals := await_checkpoint(watch):
                published = {arrival: arrival.publish() for arrival in arrivals}  # upload | convert -> upload
                due = [arrival.assignment(tasks) for arrival, tasks in published.items() if arrival.pairs]
                scoring = [evaluate(due, watch.scoreboard)] if due else []
                watch.side_work += [*scoring, *prune_after(published, scoring)]
            report_run(watch, board)
    return conclude(watch, sync_problems)
