"""Delete the local checkpoints that the retention settings let go."""

import logging

from prefect import task
from prefect.cache_policies import NO_CACHE
from rich.filesize import decimal

from tasks.credentials import Destination
from tasks.policy.results import Results
from tasks.policy.retries import with_backoff
from tasks.policy.stopping import pause
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.retention import prune_run, read_inventory
from trainflow.runs.run import Run

log = logging.getLogger("trainflow")


# Never cached: it asks the store afresh each time, and what it keeps in doubt it looks at again next time.
@task(name="prune", task_run_name="prune {run.name}", cache_policy=NO_CACHE, persist_result=False, **with_backoff(2))
def prune(run: Run, inventory: Inventory | None = None) -> list[str]:
    """Return the names that were deleted. A flow that keeps an inventory gives it, which saves reading one."""
    store = Destination.of(run).open()
    inventory = inventory or read_inventory(run, store, Results(run.folder).recall)
    decisions = prune_run(run, inventory, store, pause=pause)
    for decision in decisions:
        name = decision.checkpoint
        if decision.delete:
            log.info("%s: deleted here (%s), since %s", name, decimal(decision.size), decision.reason)
        elif decision.in_doubt:
            # Once while it waits for its upload, and once more if the store then cannot vouch for it.
            about = f"pruning {name} {inventory.checkpoints[name].uploaded}"
            inventory.warn_once(f"{name}: not deleted, since {decision.reason}", about)
    return [decision.checkpoint for decision in decisions if decision.delete]
