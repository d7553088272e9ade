"""A run's trainer, as work for an executor."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainflow.advice import launch_of, option, retry_of
from trainflow.checkpoints.going_back import take_back
from trainflow.config.markers import require_filled
from trainflow.config.metrics import Metrics
from trainflow.config.recovery import Recovery
from trainflow.config.resources import Resources
from trainflow.jobs.attempts import NEEDS_A_PERSON, Attempt, Outcome, fruitless_failures
from trainflow.jobs.bad_nodes import bad_nodes
from trainflow.jobs.culprit import Cause
from trainflow.jobs.placement import Where, placement
from trainflow.jobs.slurm_request import least_gpus, resource_flags, site_defaults
from trainflow.jobs.spec import CurveSource, Guarding, Limits, Nodes, Spec, Training
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.work import (
    Work,
    command_and_files,
    executor_of,
    plain_and_secret_params,
    plain_and_secret_variables,
)
from trainflow.runs.run import Run
from trainflow.runs.stages import read_init
from trainflow.secret_values import holds_a_secret

log = logging.getLogger(__name__)

LEAST_HANG_TIMEOUT = 15 * 60
"""Longer than NCCL waits by default, so that its own error comes first."""


def training_work(run: Run, code: Path, attempts: Sequence[Attempt] = (), counts_from: int = 0) -> Work:
    """`counts_from` is that of its `Limits`."""
    require_training_secrets(run)
    work = trainer_work(run, code, training_values(run), counts_from)
    resources, recovery, nodes = work.resources, run.experiment.recovery, work.spec.nodes
    evidence = bad_nodes(attempts, nodes)
    chosen = placement(list(evidence), nodes, resources.tasks, _where(resources))
    for node, why in evidence.items():
        verdict = "leaving out" if node in chosen.exclude else "cannot do without"
        log.warning("%s: %s %s: %s", run.name, verdict, node, why)
    if chosen.spares < recovery.spare_nodes:
        log.warning("%s: there is room for %d of its %d spare nodes", run.name, chosen.spares, recovery.spare_nodes)
    if chosen.exclude:
        exclude = ",".join(filter(None, [resources.exclude, *chosen.exclude]))
        resources = resources.model_copy(update={"exclude": exclude})
    return replace(work, resources=resources, spares=chosen.spares)


def training_values(run: Run) -> dict[str, str]:
    """The placeholders of its trainer that are the same in every attempt."""
    return run.values | {"init_from": init.path if (init := read_init(run)) else "", "run_id": run.id}


def trainer_work(run: Run, code: Path, values: dict[str, str], counts_from: int = 0) -> Work:
    """As `training_work`, before any node is chosen or left out."""
    experiment, trainer = run.experiment, run.experiment.trainer
    env, secrets = plain_and_secret_variables(trainer)
    command, files = command_and_files(trainer, values)
    params, secret_params = plain_and_secret_params(trainer, values)
    values, secrets = values | params, secrets | secret_params
    training = Training(
        checkpoint_dir=str(experiment.checkpoint_dir),
        layout=experiment.checkpoints.layout_spec,
        final_step=run.final_step,
        start_args=list(trainer.start_args),
        resume_args=list(trainer.resume_args),
        others=[str(folder) for folder in _other_weights(run)],
        planned_from=run.planned_from,
    )
    resources, recovery = experiment.resources, experiment.recovery
    limits, nodes = _limits(recovery, counts_from), _nodes(resources, recovery)
    spec = Spec(command, str(code), env, values, limits, training, experiment.code.node_local, nodes, guarding(run))
    return Work(
        run.jobs,
        run.name,
        spec,
        resources,
        experiment.config_dir,
        files,
        secrets=secrets,
        files_are_private=holds_a_secret(trainer.params),
    )


def guarding(run: Run) -> Guarding:
    metrics, on_divergence = run.experiment.metrics, run.experiment.recovery.on_divergence
    return Guarding(curve_source(metrics), metrics.spike or None, metrics.patience, on_divergence)


def curve_source(metrics: Metrics) -> CurveSource:
    return CurveSource(metrics.pattern, metrics.tensorboard, metrics.jsonl, metrics.loss, metrics.step)


def require_training_secrets(run: Run) -> None:
    """Raises InputError if a marker is left in what its trainer's job is made of."""
    require_filled(run.experiment.model_dump(include={"trainer", "resources", "recovery"}), run.name)


def remedy(run: Run, status: Status, steps: Sequence[int]) -> str:
    """What to do about a run that is over and not finished. `steps` are those of its checkpoints."""
    retry, accept = retry_of(run.folder), option("--accept-changes")
    if status.phase is Phase.STOPPED:
        return f"Resume it with: {launch_of(run.folder)}"
    if status.attempts and status.attempts[-1].outcome in NEEDS_A_PERSON:
        return f"Once its experiment file is put right, launch that again with {option('--retry')}, or with {accept}."
    if status.attempts and (divergence := status.attempts[-1].divergence):
        good = f"{divergence.checkpoint.name}, from before it" if divergence.checkpoint else "what is left"
        return (
            f"The later checkpoints are set aside. To go on from {good}: {retry}\n"
            f"To change its settings too, launch its experiment file with {accept}."
        )
    failures = fruitless_failures(status.series) if status.phase is Phase.FAILED else []
    resumed = {one.resume_step if _may_be_the_checkpoints(one) else None for one in failures}
    if len(resumed) == 1 and (step := resumed.pop()) is not None and (earlier := [one for one in steps if one < step]):
        return (
            f"Every attempt to resume from step {step} crashed. If that checkpoint is at fault, go back with: "
            f"{launch_of(run.folder, option('--from', max(earlier)))} (recovery.fall_back does that by itself)\n"
            f"Otherwise fix the cause, and go on with: {retry}"
        )
    return f"To go on from its newest checkpoint: {retry}" if steps else f"To start it again: {retry}"


def _may_be_the_checkpoints(failure: Attempt) -> bool:
    is_out_of_memory = failure.culprit and failure.culprit.cause is Cause.OUT_OF_MEMORY
    return failure.outcome is Outcome.CRASHED and not is_out_of_memory


def take_back_futile(run: Run, status: Status) -> None:
    """A run that failed from its earlier checkpoints too had some other fault. It tries its newest again."""
    scanner = run.scanner()
    since = max((attempt.number for attempt in status.attempts if attempt.made_progress), default=0)
    for record in sorted(scanner.aside.set_aside().values(), key=lambda record: record.step):
        if since < record.attempt <= len(status.attempts):
            log.info("%s: %s is no longer set aside, since falling back did not help", run.name, record.name)
            take_back(scanner, record)


def refuse(status: Status, detail: str) -> None:
    """End a series that is between two jobs, in a way that `status` and every flow can read."""
    assert status.submission
    numbers, now = (len(status.attempts) + 1, status.submission.number, status.submission.series), time.time()
    if status.folder.last("submission") == status.submissions:
        status.folder.add_attempt(Attempt(*numbers, "", now, ended=now, outcome=Outcome.REFUSED, detail=detail))


def _other_weights(run: Run) -> list[Path]:
    """Places that hold weights, and not the trainer's checkpoints."""
    convert, init = run.experiment.checkpoints.convert, read_init(run)
    store = Path((run.experiment.store.url or "").removeprefix("file://"))
    places = [store, store / run.name, convert and convert.assets, init and init.path and Path(init.path)]
    return [place for place in places if place and place.is_relative_to(run.experiment.checkpoint_dir)]


def _nodes(resources: Resources, recovery: Recovery) -> Nodes:
    if executor_of(resources) == "local":
        return Nodes()
    return Nodes(
        count=resources.node_count,
        spares=recovery.spare_nodes,
        exclude=resource_flags(resources).get("exclude", ""),
        bad_expiry=recovery.bad_node_expiry,
        most_bad=recovery.max_bad_nodes,
        gpus=dict(least_gpus(resources).by_type),
    )


def _where(resources: Resources) -> Where:
    flags = resource_flags(resources)
    flags |= {flag: os.environ.get(variable) for flag, variable in site_defaults(flags).items()}
    return Where(
        partitions=flags.get("partition"),
        reservations=flags.get("reservation"),
        constraint=flags.get("constraint"),
        exclude=flags.get("exclude"),
        nodelist=flags.get("nodelist"),
        cluster=flags.get("clusters"),
    )


def _limits(recovery: Recovery, counts_from: int) -> Limits:
    return Limits(
        in_place=recovery.in_place,
        final_statuses=list(recovery.final_exit_statuses),
        requeues_in_a_row=not recovery.counts_all_requeues,
        least_hang_timeout=LEAST_HANG_TIMEOUT if recovery.hang_timeout is None else None,
        fall_back=recovery.fall_back,
        counts_from=counts_from,
        max_rollbacks=recovery.max_rollbacks if recovery.on_divergence == "rollback" else 0,
        max_failures=recovery.max_failures,
        max_requeues=recovery.max_requeues,
        signal=recovery.signal,
        grace=recovery.grace,
        save_signal=recovery.save_signal,
        dependents=recovery.dependents,
        hang_timeout=recovery.hang_timeout or None,
        startup_timeout=recovery.startup_timeout,
        health_check=list(recovery.health_check) if recovery.health_check else None,
    )
