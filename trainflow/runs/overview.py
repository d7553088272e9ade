"""How a run stands, as the plain document that `status --json` prints, a flow returns, and the tables are made from."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.evaluations.metrics import strict
from trainflow.evaluations.scores import Score, best_of
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.folder import Wish
from trainflow.jobs.watch import Status
from trainflow.runs.run import Run
from trainflow.store.manifest import Manifest, escape, export_name
from trainflow.store.run_store import RunStore


@dataclass
class Row:
    """One checkpoint. A state is `yes`, `no`, `running`, `failed`, `changed` (since its upload) or `unknown`."""

    name: str
    step: int
    saved: float | None = None
    converted: str = "no"
    uploaded: str = "no"
    url: str | None = None
    export_url: str | None = None
    pruned: bool = False
    """It is no longer on the local disk."""


def saved_at(checkpoint: Checkpoint) -> float | None:
    with suppress(OSError):
        return (checkpoint.path.parent / (checkpoint.marker or checkpoint.path.name)).stat().st_mtime_ns / 1e9
    return None


def stored_row(store: RunStore, manifest: Manifest, published: Mapping[str, str]) -> Row:
    """The row of a checkpoint that only the store has."""
    name, saved = manifest.name, max((file.mtime_ns / 1e9 for file in manifest.files.values()), default=None)
    export = store.url_of(export_name(name)) if escape(export_name(name)) in published else None
    return Row(name, manifest.step, saved, "yes" if export else "no", "yes", store.url_of(name), export, pruned=True)


def read_rows(run: Run, status: Status, store: RunStore | None, *, brief: bool = False) -> list[Row]:
    """From the disk and the store, as they are now. `brief` stops at the newest checkpoint that is uploaded."""
    published, rows = store.published() if store else {}, dict[str, Row]()
    for checkpoint in reversed(run.scanner().complete(ended=status.phase.is_over)):
        name = checkpoint.name
        row = Row(name, checkpoint.step, saved_at(checkpoint), uploaded="no" if store else "unknown")
        if store and escape(name) in published and (manifest := store.manifest(name)):
            row = stored_row(store, manifest, published)
            row.uploaded, row.pruned = "yes" if _holds(manifest, checkpoint) else "changed", False
        if (run.folder / "exports" / name).is_dir():
            row.converted = "yes"
        rows[name] = row
        if brief and row.uploaded == "yes":
            return list(rows.values())
    return [*rows.values(), *(stored_rows(store, published, rows) if store else ())]


def stored_rows(store: RunStore, published: Mapping[str, str], local: Collection[str]) -> list[Row]:
    names = published.keys() - set(map(escape, local))
    manifests = store.manifests(exports=False, among=names)
    return [stored_row(store, manifest, published) for manifest in manifests]


def overview(run: Run, status: Status, rows: Sequence[Row], scores: Sequence[Score]) -> dict[str, Any]:
    rows, best = sorted(rows, key=lambda row: (row.step, row.name)), best_of(scores, run.experiment.checkpoints.best)
    scored: dict[str, list[Score]] = {row.name: [] for row in rows}
    for score in scores:
        scored.setdefault(score.subject.name, []).append(score)
    uploaded = [row for row in rows if row.uploaded == "yes"]
    latest = {one.evaluation: one for one in scores if one.state == "done" and not one.subject.origin}
    return {
        "name": run.name,
        "folder": str(run.folder),
        "signature": run.identity.signature,
        "state": str(status.phase),
        "detail": status.detail,
        "detached": status.phase.is_live and status.wish is Wish.DETACH,
        "executor": status.submission and status.submission.executor,
        "job_id": status.job_id,
        "step": rows[-1].step if rows else None,
        "final_step": run.final_step,
        "store": run.store_url,
        "last_upload": {"checkpoint": uploaded[-1].name, "step": uploaded[-1].step} if uploaded else None,
        "metrics": _metrics(list(latest.values())),
        "best": best and best.name,
        "attempts": [_attempt(attempt) for attempt in status.attempts],
        "checkpoints": [
            {
                **asdict(row),
                "evaluations": {score.evaluation: score.state for score in scored[row.name]},
                "metrics": _metrics(scored[row.name]),
            }
            for row in rows
        ],
    }


def _metrics(scores: Sequence[Score]) -> dict[str, float | str]:
    return strict({name: value for score in scores for name, value in score.named_metrics.items()})


def _attempt(attempt: Attempt) -> dict[str, Any]:
    shown = "number", "job_id", "nodes", "started", "ended", "resume_step", "last_step", "detail", "bad_nodes"
    return {**{name: getattr(attempt, name) for name in shown}, "outcome": attempt.outcome and str(attempt.outcome)}


def _holds(manifest: Manifest, checkpoint: Checkpoint) -> bool:
    try:
        stats = {name: path.stat() for name, path in checkpoint.files().items()}
    except (CheckpointGone, OSError):
        return True  # It is being deleted here, and the store's copy stands.
    stored = {name: (file.digest.size, file.mtime_ns) for name, file in manifest.files.items()}
    return all(stored.get(name) == (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
