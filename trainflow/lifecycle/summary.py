"""How `pretrain` and `evaluate` end: with a summary, which is raised with the problems if there are any."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainflow.errors import FlowCancelled, FlowFailed, TrainflowError
from trainflow.evaluations.scores import best_of
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.lifecycle.due import Failure, Need, TaskName
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.overview import overview
from trainflow.lifecycle.training_jobs import TrainingJob
from trainflow.lifecycle.unseen import saved_astray
from trainflow.runs.training import remedy

log = logging.getLogger(__name__)

_MOST_PROBLEMS = 20
_FAILED = {
    TaskName.NOTIFY: "a notification was not sent",
    TaskName.LIST_PUBLISHED: "its store was not read",
    TaskName.UPLOAD: "not uploaded",
    TaskName.CONVERT: "not converted",
    TaskName.UPLOAD_EXPORT: "its export was not uploaded",
    TaskName.PRUNE: "pruning failed",
    TaskName.THIN: "its store was not thinned",
    TaskName.WRITE_REPORT: "its report was not written",
    TaskName.SYNC_LOGS: "the logs were not synced",
}


def describe_failure(inventory: Inventory, need: Need, problem: str) -> str:
    """One failure, with its run and checkpoint."""
    place = f"{inventory.folder.name}/{need.checkpoint}".removesuffix("/")
    return f"{place}: {_FAILED.get(need.task, f'{need.name} failed')}. {problem}".strip()


def problems_of(inventory: Inventory, failures: Mapping[Need, Failure], *, cancelled: bool = False) -> list[str]:
    """The work of one folder that failed. A cancel ends evaluations, which is no fault of theirs."""
    return [
        describe_failure(inventory, need, failure.problem)
        for need, failure in sorted(failures.items(), key=lambda item: item[0].step)
        if need.folder == inventory.folder.path and failure.problem
        if not (cancelled and need.task is TaskName.EVALUATE)
    ]


def summarize_training(
    jobs: Mapping[Path, TrainingJob], inventories: Mapping[Path, Inventory], failures: Mapping[Need, Failure]
) -> dict[str, Any]:
    """What `pretrain` returns. Raises `FlowFailed` with it, or `FlowCancelled` where a cancel is all that is wrong."""
    problems, cancelled, runs = list[str](), list[str](), []
    failed = {need: "failed" for need, failure in failures.items() if failure.problem}
    # A dropped run's checkpoints are still to reach the store. Nobody waits for their exports.
    of_keeping = {need: failure for need, failure in failures.items() if need.task is not TaskName.CONVERT}
    for folder, job in jobs.items():
        if job.status.phase is not Phase.DROPPED and _is_dropped(job):  # A run that is over is not looked at again.
            job.update(observe([job.run.jobs])[0])
        run, phase, inventory = job.run, job.status.phase, inventories[folder]
        runs.append(overview(run, job.status, inventory, failed))
        if phase is Phase.DROPPED:
            problems += problems_of(inventory, of_keeping, cancelled=True)
            continue
        if job.problem:
            problems.append(f"{run.name}: {job.problem}")
        elif phase is Phase.STOPPED:
            log.info("%s", _ending(job, inventory))
        elif phase is Phase.CANCELLED:
            cancelled.append(_ending(job, inventory))
        elif phase is not Phase.FINISHED:
            problems.append(_ending(job, inventory))
        else:
            problems += _passed_over(inventory, job.status)
        if inventory.knows_store and job.last_step > inventory.newest_step:
            where = f"neither in {inventory.scanner.directory} nor in its store"
            problems.append(f"{run.name}: its job saved step {job.last_step}, which is {where}.")
        problems += problems_of(inventory, failures, cancelled=job.is_cancelled)
    summary = {"runs": runs, "problems": problems + cancelled}
    if problems or cancelled:
        raise (FlowFailed if problems else FlowCancelled)(_shortened(problems + cancelled), summary)
    return summary


def summarize_evaluations(inventories: Sequence[Inventory], failures: Mapping[Need, Failure]) -> dict[str, Any]:
    """What `evaluate` returns. Raises `FlowFailed` with it."""
    problems, scores, best = [], [], {}
    closing = {need: one for need, one in failures.items() if not need.checkpoint}
    for inventory in inventories:
        name, run, own = inventory.folder.name, inventory.folder.run, inventory.all_scores()
        assert run
        for state in inventory.all():
            for evaluation in run.experiment.evaluations:
                score = inventory.scores.get((evaluation.name, state.name))
                if not score or score.state != "done":
                    reason = (score and score.problem.partition("\n")[0]) or "Its checkpoint is gone."
                    problems.append(f"{evaluation.name} of {name}/{state.name} failed. {reason}")
        problems += problems_of(inventory, closing)
        scores += [score.to_json() for score in own]
        if found := best_of(own, run.experiment.checkpoints.best, inventory.scanner.set_aside):
            best[name] = found.name
    summary = {"scores": scores, "best": best, "problems": problems}
    if problems:
        raise FlowFailed(_shortened(problems), summary)
    return summary


def _is_dropped(job: TrainingJob) -> bool:
    with suppress(TrainflowError, OSError):
        return job.run.jobs.is_dropped()
    return False


def _passed_over(inventory: Inventory, status: Status) -> list[str]:
    """Of a run that has finished. It is a problem if it saved weights, and none were taken for a checkpoint."""
    name, scanner = inventory.folder.name, inventory.scanner
    unknown = inventory.folder.unknown_weights(scanner, ended=True)
    if unknown and inventory.checkpoints:
        log.warning("%s: %s They are not uploaded.", name, unknown)
    elif unknown:
        way_out = unknown.remedy("checkpoints.dir", "checkpoints.layout")
        return [f"{name} finished, and nothing of it is uploaded. {unknown} {way_out}"]
    elif not inventory.checkpoints and (astray := saved_astray(inventory, status)):
        return [f"{name} finished, and nothing of it is uploaded. {astray}"]
    elif not inventory.checkpoints:
        where = f"{scanner.directory} has {scanner.describe()}"
        log.warning("%s finished, but %s. See checkpoints.dir and checkpoints.layout.", name, where)
    return []


def _shortened(problems: Sequence[str]) -> str:
    shown, others = problems[:_MOST_PROBLEMS], problems[_MOST_PROBLEMS:]
    return "\n".join([*shown, f"... and {len(others)} more"] if others else shown)


def _ending(job: TrainingJob, inventory: Inventory) -> str:
    steps = [state.id.step for state in inventory.resumable()]
    return f"{job.run.name} {job.status}\n{remedy(job.run, job.status, steps)}"
