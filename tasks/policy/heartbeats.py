"""The heartbeats by which the automation tells a live flow run of ours from a dead one.

Prefect's own will not do. It fixes their tags and their period before a flow's first line, and a worker that is not
ours sends one in three minutes.
"""

import threading
import time
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.events import emit_event

from tasks.policy.ownership import TAG, add_tag

HEARTBEAT_SECONDS = 30

_EVENT = "prefect.flow-run.heartbeat"
_LAST_EVENT = "trainflow.flow-run.ended"
_beating: dict[UUID, FlowRun] = {}
_ended: set[UUID] = set()


def tag_this_flow_run() -> None:
    """Give the flow run our tag, and send heartbeats with that tag until it ends. It is safe to repeat."""
    context = FlowRunContext.get()
    if not context or not (run := context.flow_run):
        return
    if TAG not in run.tags:
        with get_client(sync_client=True) as client:
            add_tag(client, run)
        _beat(run)
    _ended.discard(run.id)
    is_new = run.id not in _beating
    _beating[run.id] = run  # For each retry Prefect reads the run anew, and notes states in the new copy only.
    if is_new:
        threading.Thread(target=copy_context().run, args=[_keep_beating, run.id], name="heartbeat", daemon=True).start()


def end_heartbeats() -> None:
    """Tell the automation to expect no more.

    The flow run's last state does not: a heartbeat that is still on its way, or that follows a Pause, comes after it.
    """
    if (context := FlowRunContext.get()) and (run := context.flow_run):
        _ended.add(run.id)
        _beat(run, _LAST_EVENT)


def has_heartbeat(client: SyncPrefectClient, flow_run: UUID, within: timedelta) -> bool:
    """Whether the server has had one from this flow run lately, with or without our tag."""
    now = datetime.now(UTC)
    wanted = {
        "event": {"name": [_EVENT]},
        "resource": {"id": [f"prefect.flow-run.{flow_run}"]},
        "occurred": {"since": (now - within).isoformat(), "until": (now + within).isoformat()},
    }
    return bool(client.request("POST", "/events/filter", json={"filter": wanted, "limit": 1}).json()["events"])


def _keep_beating(flow_run: UUID) -> None:
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        run = _beating[flow_run]
        # Prefect's sender then cannot start again. The main thread still counts as alive while that one stops.
        is_exiting = threading._SHUTTING_DOWN  # type: ignore[attr-defined]
        if is_exiting or flow_run in _ended or (run.state and run.state.is_final()):
            del _beating[flow_run]
            return
        _beat(run)


def _beat(run: FlowRun, event: str = _EVENT) -> None:
    resource = {"prefect.resource.id": f"prefect.flow-run.{run.id}", "prefect.resource.name": run.name}
    tag = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}
    emit_event(event, resource=resource, related=[tag])
