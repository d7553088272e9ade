"""The two ways in which a conversion fails for good."""

from trainflow.errors import InputError, TrainflowError


class Unconvertible(InputError):
    """The checkpoint is damaged, unsafe to read, or of a kind that we would turn into wrong weights."""


class ExportRejected(TrainflowError):
    """The weights are not finite, or the user's converter or validation failed."""
