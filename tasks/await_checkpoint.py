"""Wait until there is work due. Polling is plain code: there is one task run for each return."""

import time

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

from tasks.due_work import DueWork
from tasks.policy.retries import with_backoff
from tasks.take_up import take_up_evaluations
from tasks.watch import Watch

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 3


@task(
    name="await_checkpoint",
    task_run_name="await a checkpoint of {watch.name}",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(12),
)
def await_checkpoint(watch: Watch) -> DueWork | None:
    """Return the work that is due, or None once every run is over and all its work has ended."""
    seconds = _SHORTEST_PAUSE if watch.running else 0
    while True:
        watch.wait(seconds)
        began = time.monotonic()
        take_up_evaluations(watch)
        if (due := watch.poll()) or watch.is_over:
            return due
        if task_run.run_count > 1:  # Retries are for errors in a row, and one task run could last for days.
            return DueWork()
        # A large sweep is looked at less often.
        seconds = min(max(_SHORTEST_PAUSE, 10 * (time.monotonic() - began)), _LONGEST_PAUSE)
