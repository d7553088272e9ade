"""Delete the local checkpoints that the retention settings let go."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from prefect import allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from rich.filesize import decimal

from tasks.background import log
from tasks.credentials import Destination
from tasks.ledger import Arrival
from tasks.publishing import Publishing
from trainflow.runs.retention import prune_run
from trainflow.runs.run import Run

_one_at_a_time = threading.Lock()


# Never cached or retried: it asks the store afresh each time, and what it keeps in doubt it looks at again next time.
@task(name="prune", task_run_name="prune {run.name}", cache_policy=NO_CACHE, persist_result=False)
def prune(run: Run) -> list[str]:
    """Return the names that were deleted."""
    with _one_at_a_time:
        decisions = prune_run(run, Destination.of(run).open())
    for decision in decisions:
        if decision.delete:
            log.info("%s: deleted here (%s), since the store has it whole", decision.checkpoint, decimal(decision.size))
        elif decision.in_doubt:
            log.warning("%s: not deleted, since %s", decision.checkpoint, decision.reason)
    return [decision.checkpoint for decision in decisions if decision.delete]


def prune_after(
    published: Mapping[Arrival, Publishing], scoring: Sequence[PrefectFuture[None]]
) -> list[PrefectFuture[list[str]]]:
    """Submit a `prune` for each run that asks for it, to follow this work whether that succeeds or not."""
    before: dict[Run, list[PrefectFuture[Any]]] = {}
    for arrival, publishing in published.items():
        if (settings := arrival.run.experiment.checkpoints).keep_last or settings.keep_every:
            before.setdefault(arrival.run, [*scoring]).extend(publishing.futures)
    waits: dict[Run, Any] = {run: [*map(allow_failure, futures)] for run, futures in before.items()}
    return [prune.submit(run, return_state=False, wait_for=futures) for run, futures in waits.items()]
