"""A run's trainer, as work for an executor."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from trainflow.config.recovery import Recovery
from trainflow.jobs.attempts import Attempt, Outcome, fruitless_failures
from trainflow.jobs.bad_nodes import avoiding, bad_nodes
from trainflow.jobs.spec import Limits, Spec, Training
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.work import Work, command_and_files
from trainflow.runs.run import Run

log = logging.getLogger(__name__)


def training_work(run: Run, code: Path, attempts: Sequence[Attempt] = ()) -> Work:
    experiment = run.experiment
    command, files = command_and_files(experiment.trainer, run.values)
    training = Training(str(experiment.checkpoint_dir), experiment.checkpoints.layout_spec, run.final_step)
    limits, env = _limits(experiment.recovery), experiment.trainer.env
    spec = Spec(command, str(code), env, run.values, limits, training, experiment.code.node_local)
    evidence = bad_nodes(attempts, experiment.recovery)
    resources = avoiding(experiment.resources, list(evidence))
    for node, why in evidence.items():
        left_out = node in (resources.exclude or "").split(",")
        log.warning("%s: %s %s: %s", run.name, "leaving out" if left_out else "cannot do without", node, why)
    return Work(run.jobs, run.name, spec, resources, experiment.config_dir, files)


def remedy(run: Run, status: Status, steps: Sequence[int]) -> str:
    """What to do about a run that is over and not finished. `steps` are those of its checkpoints."""
    launch = f"trainflow pretrain {shlex.quote(str(run.folder))}"
    if status.phase is Phase.STOPPED:
        return f"Resume it with: {launch}"
    series = [one for one in status.attempts if status.submission and one.series == status.submission.series]
    failures = fruitless_failures(series) if status.phase is Phase.FAILED else []
    resumed = {one.resume_step if one.outcome is Outcome.CRASHED else None for one in failures}
    if len(resumed) == 1 and (step := resumed.pop()) is not None and (earlier := [one for one in steps if one < step]):
        return (
            f"Every attempt to resume from step {step} crashed. If that checkpoint is at fault, go back with: "
            f"{launch} --from {max(earlier)}\nOtherwise fix the cause, and go on with: {launch} --retry"
        )
    return f"To go on from its newest checkpoint: {launch} --retry"


def _limits(recovery: Recovery) -> Limits:
    return Limits(
        max_failures=recovery.max_failures,
        max_requeues=recovery.max_requeues,
        signal=recovery.signal,
        grace=recovery.grace,
        save_signal=recovery.save_signal,
        dependents=recovery.dependents,
        hang_timeout=recovery.hang_timeout,
        startup_timeout=recovery.startup_timeout,
        health_check=list(recovery.health_check) if recovery.health_check else None,
    )
