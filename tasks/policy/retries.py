"""Which errors a task is tried again after, how often, and how soon."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from prefect.context import TaskRunContext

from tasks.policy.stopping import is_stopping
from trainflow import disk
from trainflow.errors import TrainflowError, TransientError

_FIRST_DELAY, _LONGEST_DELAY = 2, 300
_MOST = 50
"""What `store.retries` may be at most, and how many delays Prefect takes."""


class Retries(TypedDict):
    """Options for `@task`."""

    retries: int
    retry_delay_seconds: list[float]
    retry_jitter_factor: float
    retry_condition_fn: Any


def can_pass(error: object) -> bool:
    """Whether another try may end otherwise. A bare `OSError` is one that no code of ours has judged."""
    is_unjudged = isinstance(error, OSError) and not isinstance(error, TrainflowError)
    return isinstance(error, TransientError) or is_unjudged or disk.is_passing(error)


def most_retries(task: Any, arguments: Mapping[str, Any]) -> int:
    """How often a task is tried again with these arguments."""
    times = getattr(task.retry_condition_fn, "times", None)
    return int(times(arguments) if callable(times) and task.retries == _MOST else task.retries)


def with_backoff(times: int | Callable[[Mapping[str, Any]], int]) -> Retries:
    """Retries with capped, jittered backoff, after an error that can pass.

    `times` may be a function of the task's arguments, for a number that the config gives. Prefect has one number
    for all of a task's runs, so that is then the most that a config may give. `with_options(retries=N)` overrules both.
    """

    def is_worth_it(task: Any, task_run: Any, state: Any) -> bool:
        context = TaskRunContext.get()
        if callable(times) and context and task_run.run_count > most_retries(task, context.parameters):
            return False
        return not is_stopping() and can_pass(state.result(raise_on_failure=False))

    is_worth_it.times = times  # type: ignore[attr-defined]
    return Retries(
        retries=_MOST if callable(times) else times,
        retry_delay_seconds=[min(_FIRST_DELAY * 2**n, _LONGEST_DELAY) for n in range(9)],  # Prefect repeats the last.
        retry_jitter_factor=0.5,
        retry_condition_fn=is_worth_it,
    )
