"""Carry out cancels, and replace flows that have died: `python -m flows.reconcile --help`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "reconcile")
    runpy.run_module("flows.cli", run_name="__main__")

from prefect import get_client
from prefect.context import FlowRunContext

from flows.base import DEFAULT_POOL, flow
from tasks.policy.leases import remove_abandoned_limits
from tasks.reconcile import Verdict, cancel_jobs, examine_all, remove_idle_rounds, replace_flow
from trainflow.errors import FlowFailed


@flow(name="reconcile", flow_run_name="reconcile")
def reconcile(pool: str | None = None) -> dict[str, str]:
    """Look at each flow of this user that has jobs. End those of one that was cancelled, and replace one that died
    or that ended owing uploads.

    Args:
        pool: The work pool whose `pretrain` deployment takes over. The default is the one that runs this.
    """
    context = FlowRunContext.get()
    pool = pool or (context and context.flow_run and context.flow_run.work_pool_name) or DEFAULT_POOL
    found = examine_all()
    at_work = [record for record, verdict in found if verdict is Verdict.LEAVE and not record.ended]
    covered = {run for record in at_work for run in record.runs}
    problems = []
    # Cancels first, so that no flow is started for a run that is about to be cancelled.
    for record, verdict in sorted(found, key=lambda pair: pair[1] is not Verdict.CANCEL):
        try:
            if verdict is Verdict.CANCEL:
                cancel_jobs(record)
            elif verdict is Verdict.REPLACE:
                covered |= set(replace_flow(record, covered, pool))
            elif verdict is Verdict.FORGET:
                record.remove()
        except Exception as error:  # One run's trouble must not leave the others without a flow.
            problems.append(f"Flow run {record.flow_run}: {error}")
    remove_idle_rounds(is_idle=all(verdict is Verdict.LEAVE for _, verdict in found))
    with get_client(sync_client=True) as client:
        remove_abandoned_limits(client)
    summary = {record.flow_run: str(verdict) for record, verdict in found}
    if problems:
        raise FlowFailed("\n".join(problems), summary)
    return summary
