"""How runs stand just now, from Slurm, their folders and their stores, with no flow."""

import getpass
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.config.connection import Connection
from trainflow.errors import TrainflowError
from trainflow.evaluations.scores import Score
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.lifecycle.concerns import Care
from trainflow.lifecycle.failing import FailedWork, read_failing, still_failing
from trainflow.lifecycle.inventory import Extent, Inventory
from trainflow.lifecycle.keys import upload_key
from trainflow.lifecycle.overview import ended_at, overview
from trainflow.lifecycle.triage import is_old
from trainflow.lifecycle.unseen import unseen_saves
from trainflow.progress import waiting_for
from trainflow.runs.flow_records import watched_runs
from trainflow.runs.lineage import current_folder
from trainflow.runs.ownership import original_of
from trainflow.runs.run import Run
from trainflow.store.backend import Access
from trainflow.store.run_store import RunStore


@dataclass(frozen=True)
class Seen:
    """One run."""

    overview: dict[str, Any]
    scores: list[Score]
    warnings: list[str]

    def score_warnings(self) -> list[str]:
        """Of each evaluation, those of the last score that has any. Its earlier ones mostly say the same."""
        last = {score.evaluation: score for score in self.scores if score.warnings}
        return [f"{name} of {one.checkpoint.name}: {text}" for name, one in last.items() for text in one.warnings]


def survey(runs: Sequence[Run], keys: Mapping[Connection, Access], in_full: bool, folding: bool = False) -> list[Seen]:
    """`keys` has each run's connection. Unless `in_full`, only the newest upload of each run is looked at.

    With `folding`, a run that is plainly old news is left out, and its store is not asked.
    """
    # Before the jobs, or a flow that ends in between would seem to have left a running one.
    watched = {folder.path.resolve() for folder in watched_runs()}
    statuses, inventories = observe([run.jobs for run in runs]), Inventory.of_runs(runs)

    def look_at(run: Run, status: Status, inventory: Inventory) -> Seen | None:
        failed = _failed_work(run)
        if folding and not failed and _is_long_done(run, status, inventory):
            return None
        extent = Extent.ALL if in_full else Extent.LOCAL if failed else Extent.NEWEST_UPLOADED
        error = _read_checkpoints(inventory, status, keys[run.experiment.store.connection], extent)
        original = None if status.error else original_of(run)
        is_mine = not original and (not status.submission or status.submission.user == getpass.getuser())
        care = Care(
            is_watched=run.folder.resolve() in watched if is_mine else None,
            failed=still_failing(failed, inventory),
            store_error=error,
            is_superseded=_is_superseded(run),
            unseen=_unseen(inventory, status) if in_full or not inventory.checkpoints else "",
        )
        found = overview(run, status, inventory, care=care) | ({"store_error": error} if error else {})
        warnings = [f"it is a copy of {original}, and shows that run's job"] if original else []
        return Seen(found, inventory.all_scores(), warnings)

    with waiting_for("the checkpoint folders and the stores to be read"), ThreadPoolExecutor(16) as pool:
        each = zip(runs, statuses, inventories, strict=True)
        looks = [pool.submit(copy_context().run, look_at, run, status, found) for run, status, found in each]
        return [seen for look in looks if (seen := look.result())]


def _read_checkpoints(inventory: Inventory, status: Status, keys: Access | None, extent: Extent) -> str:
    """Fill it from the disk and the store, and return what kept either from answering."""
    try:
        inventory.scan(ended=status.phase.is_over)
        store = RunStore(inventory.folder.url, keys)
        store.require_free_for(inventory.folder.owner)
        inventory.read_store(store, extent)
    except (TrainflowError, OSError) as error:
        return str(error)
    return ""


def _is_long_done(run: Run, status: Status, inventory: Inventory) -> bool:
    """Whether it finished long ago, and a task's result says that its newest checkpoint was uploaded."""
    if status.phase is not Phase.FINISHED or not is_old(ended_at(run, status), time.time()):
        return False
    with suppress(TrainflowError, OSError):
        inventory.scan(ended=True)
        newest = [state.local for state in inventory.local()[-1:] if state.local]
        keys = [upload_key(inventory.folder.url, one.name, one.fingerprint()) for one in newest]
        return all(disk.exists(run.folder / "results" / key) for key in keys)
    return False


def _failed_work(run: Run) -> list[FailedWork]:
    with suppress(TrainflowError, OSError):
        return read_failing(run.folder)
    return []


def _is_superseded(run: Run) -> bool:
    """A run that has been moved has another name than its base, and no successor."""
    with suppress(TrainflowError, OSError):
        base = Path(run.identity.base)
        return current_folder(base) not in {base, run.folder}
    return False


def _unseen(inventory: Inventory, status: Status) -> str:
    with suppress(TrainflowError, OSError):
        return " ".join(unseen_saves(inventory, status).values()) if status.phase.is_live and status.attempts else ""
    return ""
