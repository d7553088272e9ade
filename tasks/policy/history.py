"""What a flow run's states on the server say that its user has asked for. No signal or hook tells that."""

import os
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import TERMINAL_STATES, StateType
from prefect.context import FlowRunContext
from prefect.runtime import flow_run


class Occasion(Enum):
    """Why a flow's body is running."""

    FIRST = auto()
    RETRIED = auto()
    """It had ended, and someone pressed Retry."""
    RESUMED = auto()
    """It was paused, and someone pressed Resume."""
    REPEATED = auto()
    """Prefect runs it again unasked, as for a flow of a user's own that has `retries`."""


def on_a_worker() -> bool:
    """Whether a worker started this flow, and not a person at a terminal."""
    return "PREFECT__FLOW_RUN_ID" in os.environ


def history(flow_run_id: str) -> list[StateType]:
    """Oldest first."""
    with get_client(sync_client=True) as client:
        states = client.read_flow_run_states(UUID(flow_run_id))
    return [state.type for state in sorted(states, key=lambda state: state.timestamp)]


def may_have_run_before() -> bool:
    """Without asking the server. Prefect does not count a resume as another run."""
    return bool(flow_run.id) and (flow_run.run_count > 1 or on_a_worker())


def this_start() -> Occasion:
    """Ask before the flow does anything else."""
    return start_after(history(flow_run.id)) if may_have_run_before() else Occasion.FIRST


def first_began() -> float:
    """When this flow run first started."""
    context = FlowRunContext.get()
    began = context.flow_run.start_time if context and context.flow_run else None
    return began.timestamp() if began else 0


def start_after(states: Sequence[StateType]) -> Occasion:
    """A flow that was only cut off, or that waited for an approval, is Running again with no new start."""
    starts = [
        place
        for place, (before, state) in enumerate(pairwise(states), 1)
        if state is StateType.RUNNING and before in {StateType.SCHEDULED, StateType.PENDING}
    ]
    if len(starts) < 2:
        return Occasion.FIRST
    last_running = max(place for place in range(starts[-1]) if states[place] is StateType.RUNNING)
    between = set(states[last_running : starts[-1]])
    if between & TERMINAL_STATES:
        return Occasion.RETRIED
    return Occasion.RESUMED if StateType.PAUSED in between else Occasion.REPEATED


def ends_in(wish: StateType, states: Sequence[StateType]) -> bool:
    """Whether the flow run has had this state since it last started."""
    return [state for state in states if state in {StateType.RUNNING, wish}][-1:] == [wish]
