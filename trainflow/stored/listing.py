"""What `ls` shows. A run takes a bounded number of requests, and one more for each thousand uploads."""

from collections.abc import Sequence
from typing import Any

from trainflow.checkpoints.checkpoint import naturally
from trainflow.errors import TrainflowError
from trainflow.store.backend import Backend
from trainflow.store.manifest import EXPORTS, escape, export_name
from trainflow.store.run_store import RunStore
from trainflow.stored.family import base_name, successor_of
from trainflow.stored.stored_run import StoredRun
from trainflow.stored.summary import UploadFacts

MOST_MANIFESTS = 6
"""Of a run whose summary lacks them, in a list of runs. The newest by name are read."""


def list_runs(backend: Backend) -> list[dict[str, Any]]:
    """By name. One that cannot be read has only its `name` and its `error`."""
    runs: dict[str, list[StoredRun]] = {}

    def describe_folder(name: str) -> dict[str, Any] | None:
        try:
            if not (run := StoredRun.of(RunStore(backend.within(name)))):
                return None
            found = describe(run, MOST_MANIFESTS)
        except TrainflowError as error:
            return {"name": name, "error": str(error)}
        runs.setdefault(base_name(run), []).append(run)
        return found

    with backend.workers() as workers:
        rows = list(filter(None, workers.files(describe_folder, sorted(backend.folders(), key=naturally))))
    later = {run.name: successor_of(run, lineage) for lineage in runs.values() for run in lineage}
    return [row | {"succeeded_by": one.name if (one := later.get(row["name"])) else None} for row in rows]


def describe(run: StoredRun, most_manifests: int | None = None) -> dict[str, Any]:
    """With its checkpoints, oldest first. Those whose manifests were not read have no step or size.

    Under `thinned` are those of which only the export is left.
    """
    summary, listing = run.summary, run.store.listing()
    tags = listing.tags
    known = {escape(one.name): one for one in summary.uploads if tags.get(escape(one.name)) == one.tag}
    unknown = sorted(tags.keys() - known.keys(), key=lambda name: naturally(name.rpartition("/")[2]), reverse=True)
    for manifest in run.store.manifests(among=unknown[:most_manifests]):
        known[escape(manifest.name)] = UploadFacts(manifest.name, "", manifest.step, manifest.size)

    def row(key: str) -> dict[str, Any]:
        facts, export = known.get(key), known.get(export_name(key))
        name = facts.name if facts else key
        step = facts.step if facts else export.step if export and key in listing.thinned else None
        return {
            "name": name,
            "step": step,
            "size": facts.size if facts else None,
            "has_export": export_name(key) in tags,
            "export_size": export.size if export else None,
            "metrics": summary.metrics.get(name, {}),
            "set_aside": name in summary.set_aside,
            "damaged": sorted(listing.damaged & {key, export_name(key)}),
            "pinned": step in listing.pins.by_hand,
            "starts_a_run": step in listing.pins.starts,
        }

    rows = [row(key) for key in tags if not key.startswith(f"{EXPORTS}/")]
    rows.sort(key=lambda one: (one["step"] is not None, one["step"] or 0, naturally(one["name"])))
    return {
        "name": run.name,
        "url": run.url,
        "owner": str(run.owner),
        "state": summary.state and str(summary.state),
        "as_of": summary.time,
        "step": _newest_step(rows),
        "final_step": summary.final_step,
        "size": sum(one.size for one in known.values()),
        "is_size_whole": known.keys() >= tags.keys(),
        "best": summary.best,
        "succeeds": summary.succeeds,
        "checkpoints": rows,
        "thinned": [row(key) for key in sorted(listing.thinned, key=naturally) if export_name(key) in tags],
    }


def _newest_step(rows: Sequence[dict[str, Any]]) -> int | None:
    return next((row["step"] for row in reversed(rows) if not row["set_aside"]), None)
