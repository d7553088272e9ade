"""What to do about a flow that left its record behind."""

import time
from collections.abc import Collection
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from uuid import UUID

from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, StateType
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from tasks.background import log
from tasks.notify import Notice, notify
from tasks.oversight import was_cancelled
from trainflow.errors import InputError
from trainflow.jobs.folder import JobFolder, Wish
from trainflow.jobs.watch import Phase, observe
from trainflow.runs.charges import Charge
from trainflow.runs.run import Run, read_identity

_PENDING_SECONDS = 120
_REST_SECONDS = 240
"""After a flow that ended with an error, which the next may well meet too."""


class Verdict(StrEnum):
    LEAVE = "leave"
    CANCEL = "cancel"
    REPLACE = "replace"
    FORGET = "forget"


def verdict(*, started: bool, alive: bool | None, state: StateType | None, age: float, cancelled: bool) -> Verdict:
    """`alive` is None where its process is not on this host. `state` is None where this server does not know it."""
    if cancelled or (state is StateType.CANCELLED and not started):
        return Verdict.CANCEL
    if alive or state is StateType.SCHEDULED or (state is StateType.PENDING and age < _PENDING_SECONDS):
        return Verdict.LEAVE
    if state is StateType.FAILED and not started:
        return Verdict.FORGET  # It was refused, and so would the next be.
    if state is StateType.FAILED and age < _REST_SECONDS:
        return Verdict.LEAVE
    if alive is None and state in {None, StateType.RUNNING, StateType.PAUSED}:
        return Verdict.LEAVE  # If it has died, the automation will mark it as crashed.
    return Verdict.REPLACE


def examine(charge: Charge) -> Verdict:
    process, state = charge.process, _state(charge)
    return verdict(
        started=bool(process),
        alive=process.is_alive() if process and process.is_here else None,
        state=state.type if state else None,
        age=time.time() - state.timestamp.timestamp() if state else 0,
        cancelled=bool(state) and was_cancelled(charge.flow_run),
    )


@task(name="cancel_jobs", task_run_name="cancel the jobs of {charge.flow_run}", cache_policy=NO_CACHE)
def cancel_jobs(charge: Charge) -> None:
    ended = charge.cancel()
    log.warning("Flow run %s was cancelled. Ended %d job(s).", charge.flow_run, len(ended))
    _close(charge, Cancelled(message="Its jobs were cancelled by reconcile."))


@task(name="replace_flow", task_run_name="replace {charge.flow_run}", cache_policy=NO_CACHE)
def replace_flow(charge: Charge, covered: Collection[str], pool: str) -> list[str]:
    """Start a flow for those of its runs that no other flow looks after, and that the user has not let go."""
    folders = [Path(folder) for folder in charge.runs if folder not in covered and read_identity(Path(folder))]
    statuses = observe([JobFolder(folder) for folder in folders])
    wanted = [one for one in statuses if one.wish in {Wish.RUN, Wish.STOP} and one.phase is not Phase.CANCELLED]
    if runs := [str(status.folder.path) for status in wanted]:
        with get_client(sync_client=True) as client:
            try:
                deployment = client.read_deployment_by_name(f"pretrain/{pool}")
            except ObjectNotFound:
                raise InputError(f"There is no deployment pretrain/{pool}. Run `trainflow deploy`.") from None
            parameters, key = {"config": runs, "mode": "attach"}, f"replaces-{charge.flow_run}"
            new = client.create_flow_run_from_deployment(deployment.id, parameters=parameters, idempotency_key=key)
        Charge(str(new.id), runs, process=None).write(unless_there=True)
        log.warning("Flow run %s died. %s takes over %s", charge.flow_run, new.id, ", ".join(runs))
        # One notice for the flow, however many runs it had.
        run = Run.open(Path(runs[0]))
        text = f"The flow of {run.name}{' and others' * (len(runs) > 1)} died, and another is taking over."
        recurring = (state := _state(charge)) and state.is_failed()
        for told in notify(run, Notice("flow-died", time.strftime("%F") if recurring else charge.flow_run, text)):
            told.wait()
    _close(charge, Crashed(message="Its process is gone."))
    return runs


def _state(charge: Charge) -> State | None:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_flow_run(UUID(charge.flow_run)).state
    return None


def _close(charge: Charge, final: State) -> None:
    process = charge.process
    if process and process.is_alive():
        return  # It is about to do the same itself.
    if (state := _state(charge)) and not state.is_final():
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(UUID(charge.flow_run), final, force=True)
    charge.remove()
