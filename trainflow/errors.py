"""The errors that a user sees as a message, not as a traceback."""

from collections.abc import Mapping
from typing import Any


class TrainflowError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(TrainflowError):
    """The request is wrong, and nothing was submitted or written. The message gives the place and the remedy."""

    exit_status = 2


class TransientError(TrainflowError):
    """A failure that can pass, so the task that met it is tried again."""


class FlowFailed(TrainflowError):
    """A flow did what it could, and some of its work failed. `summary` is what it would have returned."""

    def __init__(self, message: str, summary: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.summary = summary


class FlowCancelled(FlowFailed):
    """A user ended the work. The flow run shows as cancelled, not as failed."""
