"""How a run stands, as the plain document that `status --json` prints, a flow returns, and the tables are made from."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from trainflow import disk
from trainflow.curves.standing import Standing, read_standing
from trainflow.errors import TrainflowError
from trainflow.evaluations.metrics import strict
from trainflow.evaluations.scores import Score, best_of
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.folder import Wish
from trainflow.jobs.packages import package_changes
from trainflow.jobs.watch import Status
from trainflow.lifecycle.concerns import Care, concerns
from trainflow.lifecycle.due import Need, TaskName
from trainflow.lifecycle.inventory import CheckpointState, InStore, Inventory
from trainflow.lifecycle.queueing import queued_since
from trainflow.lifecycle.training_view import training_of
from trainflow.runs.moves import read_moves
from trainflow.runs.run import Run
from trainflow.runs.stages import ancestors
from trainflow.runs.sweeps import swept_values
from trainflow.store.manifest import export_name


def overview(
    run: Run,
    status: Status,
    inventory: Inventory,
    activity: Mapping[Need, str] | None = None,
    care: Care | None = None,
    now: float | None = None,
) -> dict[str, Any]:
    """`activity` says of a flow's own needs which are `running`, and which have `failed`.

    With `care`, it has what needs `attention`. `now` is for records that are not of this moment.
    """
    scores, rows = inventory.all_scores(), [_row(inventory, state, activity or {}) for state in inventory.all()]
    scored: dict[str, list[Score]] = defaultdict(list)
    for score in scores:
        scored[score.checkpoint.name].append(score)
    for row in rows:
        row["evaluations"] = {score.evaluation: score.state for score in scored[row["name"]]}
        row["metrics"] = _metrics(scored[row["name"]])
    in_use = [row for row in rows if "set_aside" not in row]
    uploaded = [row for row in in_use if row["uploaded"] == "yes"]
    set_aside = inventory.scanner.set_aside
    done = [one for one in scores if one.state == "done" and one.checkpoint.name not in set_aside]
    latest = {one.evaluation: one for one in done if not one.checkpoint.origin}
    best = best_of(done, run.experiment.checkpoints.best)
    changes = [{"time": one.time, "step": one.step, "differences": one.differences} for one in run.changes]
    history: dict[str, Any] = {"lineage": list(ancestors(run)), "changes": changes}
    history["moves"] = [asdict(move) | {"text": str(move)} for move in read_moves(run.folder)]
    history["package_changes"] = [asdict(one) | {"text": str(one)} for one in package_changes(run.jobs)]
    standing = read_standing(run.jobs) if status.attempts else Standing()
    history["training"] = training_of(run, status, standing)
    if since := queued_since(status):
        history["queue"] = {"since": since, "expected_start": status.expected_start}
    watched = {"watched": care.is_watched} if care and not status.phase.is_over else {}
    if care:
        history["attention"] = [one.to_json() for one in concerns(run, status, inventory, standing, care)]
    return {
        "name": run.name,
        "folder": str(run.folder),
        "signature": run.identity.signature,
        "state": str(status.phase),
        "detail": status.detail,
        "detached": status.phase.is_live and status.wish is Wish.DETACH,
        "executor": status.submission and status.submission.executor,
        "job_id": status.job_id,
        "step": in_use[-1]["step"] if in_use else None,
        "final_step": run.final_step,
        "store": run.store_url,
        "last_upload": {"checkpoint": uploaded[-1]["name"], "step": uploaded[-1]["step"]} if uploaded else None,
        "metrics": _metrics(list(latest.values())),
        "metric_steps": {name: one.checkpoint.step for one in latest.values() for name in one.named_metrics},
        "best": best and best.name,
        "swept": swept_values(run),
        "created": run.identity.created,
        "ended": ended_at(run, status),
        "gpu_hours": _gpu_hours(status, now or time.time()),
        **watched,
        **{name: found for name, found in history.items() if found},
        "attempts": [_attempt(attempt) for attempt in status.attempts],
        "checkpoints": rows,
    }


def ended_at(run: Run, status: Status) -> float | None:
    if not status.phase.is_over:
        return None
    submitted = status.submission.created if status.submission else run.identity.created
    return max(submitted, (status.attempts[-1].ended or 0) if status.attempts else 0)


def _gpu_hours(status: Status, now: float) -> float | None:
    """As `report` counts them. None where its records cannot be read just now."""
    known = {status.submission.number: status.submission} if status.submission else {}
    try:
        others = {attempt.submission for attempt in status.attempts} - known.keys()
        known |= {number: status.folder.submission(number) for number in others}
    except (TrainflowError, OSError):
        return None
    gpu_seconds, last_end = 0.0, 0.0
    for attempt in status.attempts:
        start = last_end if attempt.began_in_place and last_end else max(attempt.started, last_end)
        last_end = max(attempt.ended or now, start)
        gpu_seconds += (last_end - start) * known[attempt.submission].gpus
    return gpu_seconds / 3600


def _row(inventory: Inventory, state: CheckpointState, activity: Mapping[Need, str]) -> dict[str, Any]:
    """`converted` and `uploaded` are `yes`, `no`, `running`, `failed`, `changed` (since the upload), `damaged`,
    `thinned` or `unknown`."""
    folder, name = inventory.folder, state.name
    set_aside = inventory.scanner.set_aside.get(name)
    converted, uploaded = state.export_uploaded, str(state.uploaded)
    if (state.export and converted is not InStore.DAMAGED) or (
        converted is InStore.NO and state.local and disk.is_dir(state.work_dir / "exports" / name)
    ):
        converted = InStore.YES
    if state.uploaded is InStore.NO and not inventory.knows_store:
        uploaded = "unknown"
    return {
        "name": name,
        "step": state.id.step,
        "saved": state.saved,
        "converted": activity.get(Need(TaskName.CONVERT, folder.path, name), str(converted)),
        "check": None if converted is InStore.NO else inventory.check_of(state).to_json(),
        "uploaded": activity.get(Need(TaskName.UPLOAD, folder.path, name), uploaded),
        "url": None if state.uploaded in {InStore.NO, InStore.THINNED} else inventory.url_of(name),
        "export_url": inventory.url_of(export_name(name)) if inventory.export_tag(name) else None,
        "pruned": not state.local and not set_aside,
        **({"pinned": True} if state.id.step in inventory.pins.by_hand else {}),
        **({"starts_a_run": True} if state.id.step in inventory.pins.starts else {}),
        **({"set_aside": set_aside.reason} if set_aside else {}),
    }


def _metrics(scores: Sequence[Score]) -> dict[str, float | str]:
    return strict({name: value for score in scores for name, value in score.named_metrics.items()})


def _attempt(attempt: Attempt) -> dict[str, Any]:
    shown = "number", "job_id", "nodes", "started", "ended", "resume_step", "last_step", "detail", "bad_nodes"
    found = {**{name: getattr(attempt, name) for name in shown}, "outcome": attempt.outcome and str(attempt.outcome)}
    if culprit := attempt.culprit:
        found["culprit"] = asdict(culprit) | {"cause": str(culprit.cause)}
    return found
