"""What the UI's Cancel, Ctrl-C and a flow's death each mean for its jobs.

Which hook fires, or which signal comes, does not tell a user's cancel from a worker that is shutting down. Only the
flow run's history on the server does, so nothing else ever ends a job.
"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.runtime import deployment, flow_run

from tasks.background import interruptible, log, meanwhile
from trainflow.errors import FlowCancelled, InputError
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
                if was_cancelled(charge.flow_run):
                    stop.set()
                return POLL_SECONDS

            with meanwhile(look_for_a_cancel):
                yield
    except BaseException as ending:
        if isinstance(ending, KeyboardInterrupt) and not deployment.id:
            _detach(charge)
        elif _surely_cancelled(charge.flow_run):
            log.warning("Cancelled in Prefect. Ended %d job(s).", len(charge.cancel()))
            charge.remove()
            if isinstance(ending, Exception):
                raise FlowCancelled("The flow run was cancelled in Prefect.") from None
        elif isinstance(ending, InputError):
            charge.remove()  # Another flow would only be refused again.
        raise
    charge.remove()


def was_cancelled(flow_run_id: str) -> bool:
    """Whether someone asked to cancel it since it last started."""
    with get_client(sync_client=True) as client:
        states = sorted(client.read_flow_run_states(UUID(flow_run_id)), key=lambda state: state.timestamp)
    kinds = [state.type for state in states if state.type in {StateType.RUNNING, StateType.CANCELLING}]
    return kinds[-1:] == [StateType.CANCELLING]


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
    elif charge.jobs:
        log.warning("Detached. The jobs go on, and the same command finds them again.")
