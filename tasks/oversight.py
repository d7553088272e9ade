"""What the UI's Cancel, Ctrl-C and a flow's death each mean for its jobs.

Which hook fires, or which signal comes, does not tell a user's cancel from a worker that is shutting down. Only the
flow run's history on the server does, so nothing else ever ends a job.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.runtime import flow_run
from prefect.states import Running

from tasks.background import interruptible, log, meanwhile
from trainflow.errors import FlowCancelled, InputError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import observe
from trainflow.runs.charges import Charge

POLL_SECONDS = 3


@contextmanager
def in_charge(runs: Sequence[Path] = (), jobs: Sequence[Path] = ()) -> Iterator[None]:
    """While the block runs, this flow looks after these runs and jobs. If it dies, `reconcile` finds the record."""
    charge = Charge(str(flow_run.id), list(map(str, runs)), list(map(str, jobs)))
    charge.write()
    try:
        with interruptible() as stop:

            def look_for_a_cancel() -> float:
                # Nothing else tells a flow that no worker started.
                if _ends_in_a_cancel(history := _history(charge.flow_run)):
                    stop.set()
                elif history[-1] is StateType.CRASHED:
                    _come_back(charge.flow_run)
                return POLL_SECONDS

            with meanwhile(look_for_a_cancel):
                yield
    except BaseException as ending:
        if isinstance(ending, KeyboardInterrupt) and not on_a_worker():
            _detach(charge)
        elif _surely_cancelled(charge.flow_run):
            log.warning("Cancelled in Prefect. Ended %d job(s).", len(charge.cancel()))
            charge.remove()
            if isinstance(ending, Exception):
                raise FlowCancelled("The flow run was cancelled in Prefect.") from None
        elif isinstance(ending, InputError) or (isinstance(ending, Exception) and not charge.runs):
            charge.remove()  # No other flow is to follow.
        raise
    charge.remove()


def on_a_worker() -> bool:
    return "PREFECT__FLOW_RUN_ID" in os.environ


def was_cancelled(flow_run_id: str) -> bool:
    """Whether someone asked to cancel it since it last started."""
    return _ends_in_a_cancel(_history(flow_run_id))


def _history(flow_run_id: str) -> list[StateType]:
    with get_client(sync_client=True) as client:
        states = client.read_flow_run_states(UUID(flow_run_id))
    return [state.type for state in sorted(states, key=lambda state: state.timestamp)]


def _ends_in_a_cancel(history: Sequence[StateType]) -> bool:
    return [kind for kind in history if kind in {StateType.RUNNING, StateType.CANCELLING}][-1:] == [
        StateType.CANCELLING
    ]


def _come_back(flow_run_id: str) -> None:
    """A server that missed our heartbeats has marked us as crashed, and its UI offers no Cancel for that."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(UUID(flow_run_id), Running(message="It was only cut off."), force=True)


def _surely_cancelled(flow_run_id: str) -> bool:
    with suppress(Exception):
        return was_cancelled(flow_run_id)
    return False


def _detach(charge: Charge) -> None:
    charge.detach()
    charge.remove()
    if charge.runs:
        run = shlex.quote(charge.runs[0]) if len(charge.runs) == 1 else "RUN"
        log.warning(
            "Detached. Training goes on, while uploads, evaluations and restarts after a crash wait for a flow.\n"
            "  To attach again: trainflow pretrain %s\n  To end the job:  trainflow cancel %s",
            run if len(charge.runs) == 1 else "CONFIG",
            run,
        )
    elif any(status.phase.is_live for status in observe([JobFolder(Path(job)) for job in charge.jobs])):
        log.warning("Detached. The jobs go on, and the same command finds them again.")
