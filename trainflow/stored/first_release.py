"""What a store without records tells of its run. The first release left its settings, plan, logs and scores there."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from trainflow.config.checkpoints import Best
from trainflow.config.document import Value, dump_document, parse_document
from trainflow.config.experiment import Experiment
from trainflow.errors import InputError
from trainflow.evaluations.pairs import settings_of
from trainflow.evaluations.scores import DEFINITION, SCORE, CheckpointId, Score
from trainflow.records import FORMAT
from trainflow.runs.run import CONFIG, PLAN, RECORD, Identity, Run, stored_experiment
from trainflow.store.errors import NotFound
from trainflow.store.owner import Owner
from trainflow.store.run_store import SYNCED, RunStore
from trainflow.stored.records import Records
from trainflow.stored.summary import StoredSummary


def pieced_together(store: RunStore, owner: Owner, experiment: Experiment | None = None) -> Records | None:
    """None where nothing tells its settings. A launch's own `experiment` stands in if it has the run's signature."""
    if not (experiment := _experiment(store) or experiment):
        return None
    identity = replace(Identity.of(experiment), owner=owner.owner, name=store.url.rpartition("/")[2])
    plan = store.record(PLAN)
    steps = [segment["step"] for segment in plan["segments"]] if plan else []
    identity = replace(identity, steps=steps, created=last_write(store) or identity.created)
    files = {RECORD: asdict(identity), **dict(_evaluations(Run(experiment, identity), _scores(store)))}
    files = {path: {"format": FORMAT, **fields} for path, fields in files.items()}
    plans = {PLAN: PLAN} if plan else {}
    return Records(dump_document(experiment.resolved()), files, plans, are_pieced_together=True)


def forgotten_owner(store: RunStore) -> Owner | None:
    """That of a run whose `owner.json` was deleted, as the first release advised for a move."""
    with suppress(InputError):  # It is some trainer's own config.yaml.
        if store.backend.stat(SYNCED) and (experiment := _experiment(store)):
            return Owner(Identity.of(experiment).owner)
    return None


def pieced_summary(store: RunStore) -> StoredSummary:
    """Its name and its scores, in two requests."""
    scores, settings = _scores(store), None
    with suppress(InputError):  # It is some trainer's own config.yaml.
        settings = _settings(store)
    name, best = (settings.at(keys) if settings else None for keys in (["name"], ["checkpoints", "best"]))
    summary = StoredSummary(is_successor=name.text != store.url.rpartition("/")[2] if name else None)
    if not scores:
        return summary
    return summary.with_scores(scores, Best.model_validate(best.plain()) if best and best.content else None)


def last_write(store: RunStore) -> float | None:
    """When a checkpoint was last published, or a log written that was synced."""
    times = [datetime.fromisoformat(manifest.published).timestamp() for manifest in store.manifests()]
    times += [file["mtime_ns"] / 1e9 for file in (store.record(SYNCED) or {"files": {}})["files"].values()]
    return max(times, default=None)


def _experiment(store: RunStore) -> Experiment | None:
    settings = _settings(store)
    return stored_experiment(settings) if settings and settings.get("run_dir") and settings.get("trainer") else None


def _settings(store: RunStore) -> Value | None:
    with suppress(NotFound):
        return parse_document(store.backend.read(CONFIG).decode(errors="replace"), store.backend.url_of(CONFIG))
    return None


def _scores(store: RunStore) -> list[Score]:
    rows = (store.record("reports/evaluations.json") or {"scores": []})["scores"]
    return [
        Score(row["run"], row["evaluation"], _checkpoint(row), "done", {n: float(v) for n, v in row["metrics"].items()})
        for row in rows
        if row["state"] == "done"
    ]


def _checkpoint(row: dict[str, Any]) -> CheckpointId:
    if "/" not in (name := row["checkpoint"]):
        return CheckpointId(name, row["step"])
    return CheckpointId(f"{Path(name).name}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}", row["step"], name)


def _evaluations(run: Run, scores: Sequence[Score]) -> Iterator[tuple[str, dict[str, Any]]]:
    settings = {one.name: settings_of(run, one) for one in run.experiment.evaluations}
    for score in scores:
        form = f"evaluations/{score.evaluation}/first"
        yield f"{form}/{DEFINITION}", {"settings": settings.get(score.evaluation, {}), "code": "1", "used": 0}
        yield f"{form}/{score.checkpoint.name}/{SCORE}", {"token": None, **score.to_record()}
