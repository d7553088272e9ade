"""Delete the local checkpoints that the retention settings let go."""

import logging
from collections.abc import Collection
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE
from rich.filesize import decimal

from tasks.credentials import Destination
from trainflow.checkpoints import Scanner
from trainflow.config.checkpoints import Checkpoints
from trainflow.store import retention

log = logging.getLogger("trainflow.publish")


# Never cached or retried: it asks the store afresh each time, and what it keeps in doubt it looks at again next time.
@task(name="prune", task_run_name="prune {destination.name}", cache_policy=NO_CACHE, persist_result=False)
def prune(
    destination: Destination, folder: Path, checkpoint_dir: Path, settings: Checkpoints, needed: Collection[str]
) -> list[str]:
    """Return the names that were deleted. `needed` are those that a conversion or an evaluation has yet to read."""
    decisions = retention.prune(
        Scanner(checkpoint_dir, settings.layout_spec),
        destination.open(),
        keep_last=settings.keep_last,
        keep_every=settings.keep_every,
        needed=needed,
        exports=folder / "exports",
    )
    for decision in decisions:
        if decision.delete:
            log.info("%s: deleted here (%s), since the store has it whole", decision.checkpoint, decimal(decision.size))
        elif decision.in_doubt:
            log.warning("%s: not deleted, since %s", decision.checkpoint, decision.reason)
    return [decision.checkpoint for decision in decisions if decision.delete]
