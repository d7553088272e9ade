"""`status` and `report` of a run that only its store has. Its records are laid out as a folder, and read as usual."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainflow.advice import command
from trainflow.evaluations.scores import Score
from trainflow.jobs.watch import Phase, Status, as_recorded
from trainflow.lifecycle.concerns import Care
from trainflow.lifecycle.contenders import Contender
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.overview import overview
from trainflow.runs.goodput import Goodput, account_for
from trainflow.runs.run import Run
from trainflow.store.manifest import export_name
from trainflow.stored.closing import fill_gaps, saves_of
from trainflow.stored.family import base_name, family, successor_of
from trainflow.stored.stored_run import StoredRun
from trainflow.stored.summary import current_scores


def stored_overview(stored: StoredRun) -> tuple[dict[str, Any], list[Score]]:
    """As its owner last told, with the checkpoints that the store has now."""
    scores = current_scores(records := stored.require_records())
    with _laid_out(stored) as (run, status):
        inventory = Inventory(CheckpointFolder.of(run), None, scores)
        inventory.scan(ended=True)
        inventory.read_store(stored.store)
        exports = stored.store.manifests(among=filter(inventory.tags.get, map(export_name, inventory.checkpoints)))
        for manifest in exports:
            inventory.checkpoints[manifest.name.removeprefix(export_name(""))].check = manifest.check
        found = overview(run, status, inventory, care=Care(is_watched=None), now=stored.summary.time)
    # Any other concern is for its own site to see, and its remedy would name a folder that is not here.
    concerns = found.pop("attention", [])
    if concerns and status.phase in {Phase.FAILED, Phase.STOPPED_EARLY}:
        go_on = command("pretrain", stored.url, "--take-over", "--retry")
        found["attention"] = [concerns[0] | {"remedy": f"To go on with it here: {go_on}"}]
    for row in found["checkpoints"]:
        row["pruned"] = None  # Only its own site knows.
    later = successor_of(stored, family(stored.store.backend.above(), base_name(stored)))
    code = [
        {"number": int(number), "commit": about["commit"], "untracked": about["untracked"]}
        | {"url": stored.store.backend.url_of(one.key), "has_diff": one.has_diff, "left_out": one.left_out}
        for number, one in sorted(records.code.items(), key=lambda item: int(item[0]))
        if (about := records.files.get(f"code/{number}.json"))
    ]
    packages = [records.files[f"jobs/packages-{number}.json"] for number in records.numbers("jobs/packages-") if number]
    return found | {
        "folder": str(stored.last_folder),
        "as_of": stored.summary.time,
        "succeeds": stored.summary.succeeds,
        "succeeded_by": later.name if later else None,
        "code": code,
        "packages": packages[-1]["packages"] if packages else None,
    }, scores


def stored_goodput(stored: StoredRun, save_seconds: float | None) -> Goodput:
    """Until its owner last wrote."""
    by_files = None
    if stored.checkpoints:
        times = [file.mtime_ns / 1e9 for file in stored.checkpoints[-1].files.values()]
        by_files = (max(times) - min(times)) or None
    with _laid_out(stored) as (run, status):
        stored.lay_out_curve(run.folder)
        attempts = [replace(one, saved=saves_of(one, stored)) if one.ended is None else one for one in status.attempts]
        return account_for(run, status, attempts, stored.summary.time or 0, save_seconds, by_files)


@contextmanager
def stored_contender(stored: StoredRun) -> Iterator[Contender]:
    """It can be ranked while the block runs."""
    with _laid_out(stored) as (run, status):
        stored.lay_out_curve(run.folder)
        yield Contender(run, status.phase, current_scores(stored.require_records()))


@contextmanager
def _laid_out(stored: StoredRun) -> Iterator[tuple[Run, Status]]:
    experiment = stored.last_experiment()
    with tempfile.TemporaryDirectory(prefix="trainflow-") as scratch:
        stored.lay_out(folder := Path(scratch, "run"))
        checkpoints = experiment.checkpoints.model_copy(update={"dir": None})
        store = experiment.store.model_copy(update={"url": stored.store_url})
        experiment = experiment.model_copy(update={"run_dir": folder, "checkpoints": checkpoints, "store": store})
        run = Run(experiment, replace(stored.identity, name=stored.name))
        stored.set_aside_in(run.scanner())
        if stored.require_records().are_pieced_together:
            yield run, Status(run.jobs, Phase.UNKNOWN, 0, detail="the store has no record of its attempts")
        else:
            fill_gaps(run.jobs, stored)
            yield run, as_recorded(run.jobs)
