"""What a job does after an attempt that is not its run's last."""

from dataclasses import dataclass
from enum import Enum, auto

from trainflow.jobs.attempts import FULL_DISK, Attempt, Outcome
from trainflow.jobs.spec import Limits

_EARLY_WARNING = 30
"""Slurm may warn of the time limit this much sooner than it was asked to."""
_LEAST_TRAINING = 60
_LONGEST_STARTUP = 1800
"""Where rank 0 logs to a file, its first output is its crash."""
_RESTARTED = {Outcome.CRASHED, Outcome.HUNG, Outcome.LOST, Outcome.UNHEALTHY, Outcome.INTERRUPTED, Outcome.DIVERGED}


class Move(Enum):
    RESTART = auto()
    """In the same allocation."""
    REQUEUE = auto()
    EXIT = auto()
    """The next job is the flow's to submit, or a follow-up that is already queued."""


@dataclass(frozen=True)
class Allocation:
    """What a job has left."""

    seconds: float
    """Until it is to be warned of its end."""
    lacks_nodes: bool = False
    """It has too few, or would have to use a bad one that a requeue could leave out."""


def next_move(last: Attempt, limits: Limits, has_saved: bool, allocation: Allocation | None) -> Move:
    """`allocation` is None where there is no scheduler to requeue with."""
    elsewhere = Move.REQUEUE if allocation else Move.RESTART
    is_full_disk = last.detail.startswith(FULL_DISK)
    if last.outcome is Outcome.INTERRUPTED and not (is_full_disk and limits.in_place):
        return elsewhere
    if not limits.in_place:
        return elsewhere if last.outcome in {Outcome.HUNG, Outcome.LOST, Outcome.DIVERGED} else Move.EXIT
    if last.outcome not in _RESTARTED:
        return Move.EXIT
    if has_saved and last.last_step is None:
        return Move.EXIT  # Only a flow can fetch a checkpoint from the store.
    if allocation and (allocation.lacks_nodes or allocation.seconds < _worth_starting(last)):
        return Move.REQUEUE
    return Move.RESTART


def _worth_starting(last: Attempt) -> float:
    """The seconds in which a trainer would train for at least as long as it takes to start."""
    startup = min((last.first_output or last.started) - last.started, _LONGEST_STARTUP)
    return _EARLY_WARNING + startup + max(startup, _LEAST_TRAINING)
