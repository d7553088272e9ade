"""A task that waits for a slot, or for Slurm's queue, shows as waiting and not as running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefect.client.schemas.objects import State
from prefect.context import TaskRunContext
from prefect.states import Running, Scheduled
from prefect.utilities.engine import emit_task_run_state_change_event


@contextmanager
def waiting(name: str) -> Iterator[Callable[[bool], None]]:
    """Gives a switch between the state of this name and Running. After the block, the task run is Running.

    A task's states reach the server as events, and Prefect's engine has no call for a wait that a task finds out
    about itself. So this sends the event that the engine would, and leaves the engine's own state alone.
    """
    context = TaskRunContext.get()
    shown: State | None = None

    def show(is_waiting: bool) -> None:
        nonlocal shown
        if context and is_waiting != bool(shown):
            new: State = Scheduled(name=name) if is_waiting else Running()
            emit_task_run_state_change_event(context.task_run, shown or context.task_run.state, new)
            shown = new if is_waiting else None

    try:
        yield show
    finally:
        show(False)
