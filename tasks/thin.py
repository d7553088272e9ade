"""Delete from a run's store the uploads that `store.keep_last` and `store.keep_every` let go."""

import logging

from prefect import task
from prefect.cache_policies import NO_CACHE
from rich.filesize import decimal

from tasks.credentials import Destination
from tasks.policy.results import Results
from tasks.policy.retries import with_backoff
from tasks.policy.stopping import pause, transfer_progress
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.retention import read_inventory
from trainflow.lifecycle.thinning import thin_run
from trainflow.runs.run import Run

log = logging.getLogger("trainflow")


# Never cached: it asks the store afresh each time, and finishes what an earlier one left.
@task(name="thin", task_run_name="thin {run.name}", cache_policy=NO_CACHE, persist_result=False, **with_backoff(2))
def thin(run: Run, inventory: Inventory | None = None) -> list[str]:
    """Return the uploads that were deleted. A flow that keeps an inventory gives it, which saves reading one."""
    store, deleted = Destination.of(run).open(), []
    inventory = inventory or read_inventory(run, store, Results(run.folder).recall)
    for decision in thin_run(run, inventory, store, progress=transfer_progress(f"{run.name}: thinning"), pause=pause):
        name = decision.upload
        if decision.delete:
            log.info("%s: deleted from the store (%s), since %s", name, decimal(decision.size), decision.reason)
            deleted.append(name)
        elif decision.in_doubt:
            inventory.warn_once(f"{name}: left in the store, since {decision.reason}", f"thinning {name}")
    return deleted
