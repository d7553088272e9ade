"""The errors that a user sees as a message, not as a traceback."""


class TrainflowError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(TrainflowError):
    """The request is wrong, and nothing was submitted or written. The message gives the place and the remedy."""

    exit_status = 2


class TransientError(TrainflowError):
    """A failure that can pass, so the task that met it is tried again."""
