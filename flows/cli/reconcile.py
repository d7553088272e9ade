"""`trainflow reconcile`."""

from flows.cli.deploy import PoolFlag
from flows.cli.output import JsonFlag, print_table, run_flow


def reconcile(*, pool: PoolFlag = "trainflow", json: JsonFlag = False) -> None:
    """Carry out cancels, and replace flows that have died. A worker does this each minute."""
    from flows.reconcile import reconcile as flow

    def show(verdicts: dict[str, str]) -> None:
        print_table([{"flow run": flow_run, "verdict": verdict} for flow_run, verdict in verdicts.items()])

    run_flow(lambda: flow(pool), show, json)
