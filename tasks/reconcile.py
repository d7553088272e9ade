"""What to do about a flow that left its record behind."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

from tasks.artifacts import Artifacts
from tasks.naming import GIVEN_NAME, drop_notes
from tasks.notify import notify
from tasks.policy.heartbeats import has_heartbeat
from tasks.policy.history import Occasion, history, start_after
from tasks.policy.ownership import TAG, add_tag, is_our_deployment
from tasks.supervision import was_cancelled
from trainflow.errors import InputError
from trainflow.jobs.folder import JobFolder, Wish
from trainflow.jobs.watch import Phase, observe
from trainflow.lifecycle.due import rest_after
from trainflow.lifecycle.notices import Notice
from trainflow.runs.flow_records import FlowRecord, flow_record, flow_records
from trainflow.runs.pausing import pause_runs
from trainflow.runs.run import Run, read_identity

log = logging.getLogger("trainflow")

_PENDING_SECONDS = 120
_IDLE = "reconcile (idle)"
_SILENCE = timedelta(minutes=7)
"""More than two heartbeats at Prefect's default period."""


class Verdict(StrEnum):
    """What `reconcile` does about a flow's record."""

    LEAVE = "leave"
    CANCEL = "cancel"
    REPLACE = "replace"
    FORGET = "forget"


def verdict(
    *, started: bool, alive: bool | None, state: StateType | None, age: float, cancelled: bool, resting: bool = False
) -> Verdict:
    """`alive` is None where its process is not on this host. `state` is None where this server does not know it.

    A flow that ended with work undone is `resting` for a while, since the next may well meet the same trouble.
    """
    if cancelled or (state is StateType.CANCELLED and not started):
        return Verdict.CANCEL
    if alive or resting or state is StateType.SCHEDULED or (state is StateType.PENDING and age < _PENDING_SECONDS):
        return Verdict.LEAVE
    if state is StateType.FAILED and not started:
        return Verdict.FORGET  # It was refused, and so would the next be.
    if state is StateType.PAUSED and not started:
        return Verdict.REPLACE
    if alive is None and state in {None, StateType.RUNNING, StateType.PAUSED}:
        return Verdict.LEAVE  # If it has died, the automation will mark it as crashed.
    return Verdict.REPLACE


def examine(record: FlowRecord) -> Verdict:
    """Gather what `verdict` goes by."""
    run, alive = _flow_run(record), record.is_alive
    state = run.state if run else None
    if alive is None and run and _died_untagged(run):
        alive = False
    if state and _has_started_again(record, state):
        alive = None  # It has yet to write its new record.
    return verdict(
        started=bool(record.process),
        alive=alive,
        state=state.type if state else None,
        age=time.time() - state.timestamp.timestamp() if state else 0,
        cancelled=bool(state) and was_cancelled(record.flow_run),
        resting=record.ended is not None and time.time() < record.ended + rest_after(record.failures),
    )


def examine_all() -> list[tuple[FlowRecord, Verdict]]:
    """Each record of this user's flows, with its verdict."""
    found = []
    for record in flow_records():
        judged = examine(record)
        # A flow that has ended meanwhile looks dead. By then it has removed its record, or written another.
        if present := flow_record(record.flow_run):
            found.append((present, judged if present == record else Verdict.LEAVE))
    return found


@task(name="cancel_jobs", task_run_name="cancel the jobs of {record.flow_run}", cache_policy=NO_CACHE)
def cancel_jobs(record: FlowRecord) -> None:
    """Carry out the cancel of a flow that can no longer do so itself."""
    ended = record.cancel()
    log.warning("Flow run %s was cancelled. Ended %d job(s).", record.flow_run, len(ended))
    _close(record, Cancelled(message="Its jobs were cancelled by reconcile."))


@task(name="replace_flow", task_run_name="replace {record.flow_run}", cache_policy=NO_CACHE)
def replace_flow(record: FlowRecord, covered: Collection[str], pool: str) -> list[str]:
    """Start a flow for those of its runs that no other flow looks after, and that the user has not cancelled."""
    folders = [Path(folder) for folder in record.runs if folder not in covered and read_identity(Path(folder))]
    if not record.ended and _is_paused(record):  # It died before it could carry that out.
        pause_runs(record.flow_run, list(map(str, folders)))
    statuses = observe([JobFolder(folder) for folder in folders])
    cancelled = [one for one in statuses if one.wish is Wish.CANCEL or one.phase is Phase.CANCELLED]
    if runs := [str(one.folder.path) for one in statuses if record.owes_uploads or one not in cancelled]:
        with get_client(sync_client=True) as client:
            new = client.create_flow_run_from_deployment(
                _pretrain_deployment(client, pool),
                parameters={"config": runs, "mode": "attach"},
                tags=[TAG],
                labels={GIVEN_NAME: ""},
                idempotency_key=f"replaces-{record.flow_run}-{_ending_of(record)}",
            )
        replace(record, flow_run=str(new.id), runs=runs, process=None, ended=None).write(unless_there=True)
        if record.ended and record.owes_uploads:
            log.info(
                "Flow run %s takes up the uploads that %s still owed: %s", new.id, record.flow_run, ", ".join(runs)
            )
        else:
            log.warning("Flow run %s died. %s takes over %s", record.flow_run, new.id, ", ".join(runs))
            _tell_of_death(record, runs)
    _close(record, Crashed(message="Its process is gone."))
    return runs


def remove_idle_rounds(is_idle: bool) -> None:
    """Delete the flow runs of earlier rounds that did nothing, of which there is one a minute, and mark this one."""
    rounds = FlowFilter.model_validate({"name": {"any_": ["reconcile"]}})
    idle = FlowRunFilter.model_validate(
        {"name": {"any_": [_IDLE]}, "tags": {"all_": [TAG]}, "state": {"type": {"any_": ["COMPLETED"]}}}
    )
    with get_client(sync_client=True) as client:
        for found in client.read_flow_runs(flow_filter=rounds, flow_run_filter=idle, limit=20):
            with suppress(ObjectNotFound):
                client.delete_flow_run(found.id)
        if is_idle:
            client.set_flow_run_name(UUID(flow_run.id), _IDLE)


def _tell_of_death(record: FlowRecord, runs: Sequence[str]) -> None:
    """One notice for the flow, however many runs it had, and one a day for a flow that keeps failing."""
    run = Run.open(Path(runs[0]))
    text = f"The flow of {run.name}{' and others' if runs[1:] else ''} died, and another is taking over."
    notice = Notice("flow-died", time.strftime("%F") if record.ended else record.flow_run, text)
    for told in [notify.submit(run, notice, block) for block in (None, *run.experiment.notify)]:
        told.wait()


def _pretrain_deployment(client: SyncPrefectClient, pool: str) -> UUID:
    try:
        deployment = client.read_deployment_by_name(f"pretrain/{pool}")
    except ObjectNotFound:
        raise InputError(f"There is no deployment pretrain/{pool}. Run `trainflow deploy`.") from None
    if not is_our_deployment(deployment):
        raise InputError(f"The deployment pretrain/{pool} is not trainflow's. Deploy with another --pool.")
    return deployment.id


def _flow_run(record: FlowRecord) -> FlowRun | None:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_flow_run(UUID(record.flow_run))
    return None


def _died_untagged(run: FlowRun) -> bool:
    """The first release set no tag, so the automation does not watch the flows that it started."""
    if TAG in run.tags or not run.state or not run.state.is_running():
        return False
    if datetime.now(UTC) - run.state.timestamp < _SILENCE:
        return False
    with get_client(sync_client=True) as client:
        return not has_heartbeat(client, run.id, within=_SILENCE)


def _close(record: FlowRecord, final: State) -> None:
    if record.is_alive:
        return  # It is about to do the same itself.
    run = _flow_run(record)
    if run and not record.ended:
        _outdate(run, record)
    if run and run.state and not run.state.is_final() and not run.state.is_paused() and not _may_go_on(record):
        with get_client(sync_client=True) as client:
            add_tag(client, run)  # Its record shows that one of the first release is ours too.
            client.set_flow_run_state(run.id, final, force=True)
    record.remove()


def _has_started_again(record: FlowRecord, state: State) -> bool:
    """By a Retry or a Resume. A user's own flow may be Running still, and the time alone does not tell those apart."""
    is_later = record.ended and state.is_running() and state.timestamp.timestamp() > record.ended
    return bool(is_later) and start_after(history(record.flow_run)) is not Occasion.FIRST


def _ending_of(record: FlowRecord) -> str:
    """Tells one end of a flow run from the next. It keeps its id through a Retry or a Resume."""
    return f"{record.process.pid}-{record.process.born}-{record.ended}" if record.process else "unstarted"


def _is_paused(record: FlowRecord) -> bool:
    return bool((run := _flow_run(record)) and run.state and run.state.is_paused())


def _outdate(run: FlowRun, record: FlowRecord) -> None:
    """The name and the artifacts of a flow that was killed still tell of its last moment."""
    with suppress(httpx.HTTPError):
        drop_notes(run)
        Artifacts("", run.id).outdate(observe([JobFolder(Path(folder)) for folder in record.runs]))


def _may_go_on(record: FlowRecord) -> bool:
    """A user's own flow may have more to do after `train`. If it dies then, the automation sees to it."""
    if not record.ended or not record.process:
        return False
    return record.process.is_alive() or not record.process.is_here
