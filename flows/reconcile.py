"""Carry out cancels, and replace flows that have died: `python -m flows.reconcile --help`."""

import sys

if __name__ == "__main__":
    from flows.cli import main

    sys.exit(main(["reconcile", *sys.argv[1:]]))

from prefect.context import FlowRunContext

from flows.base import DEFAULT_POOL, flow
from tasks.reconcile import Verdict, cancel_jobs, examine, replace_flow
from trainflow.errors import FlowFailed
from trainflow.runs.charges import charges


@flow(name="reconcile", flow_run_name="reconcile")
def reconcile(pool: str | None = None) -> dict[str, str]:
    """Look at each flow of this user that has jobs. End those of one that was cancelled, and replace one that died.

    Args:
        pool: The work pool whose `pretrain` deployment takes over. The default is the one that runs this.
    """
    context = FlowRunContext.get()
    pool = pool or (context and context.flow_run and context.flow_run.work_pool_name) or DEFAULT_POOL
    found = [(charge, examine(charge)) for charge in charges()]
    covered = {run for charge, verdict in found if verdict is Verdict.LEAVE for run in charge.runs}
    problems = []
    # Cancels first, so that no flow is started for a run that is about to be cancelled.
    for charge, verdict in sorted(found, key=lambda pair: pair[1] is not Verdict.CANCEL):
        try:
            if verdict is Verdict.CANCEL:
                cancel_jobs(charge)
            elif verdict is Verdict.REPLACE:
                covered |= set(replace_flow(charge, covered, pool))
            elif verdict is Verdict.FORGET:
                charge.remove()
        except Exception as error:  # One run's trouble must not leave the others without a flow.
            problems.append(f"Flow run {charge.flow_run}: {error}")
    summary = {charge.flow_run: str(verdict) for charge, verdict in found}
    if problems:
        raise FlowFailed("\n".join(problems), summary)
    return summary
