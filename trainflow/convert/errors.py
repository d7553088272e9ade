"""The ways in which a conversion fails for good."""

from trainflow.errors import InputError, TrainflowError


class Unconvertible(InputError):
    """The checkpoint is damaged, unsafe to read, or of a kind that we would turn into wrong weights."""


class Unreadable(Unconvertible):
    """A torch file that may well be whole, but that only torch could load."""


class ExportRejected(TrainflowError):
    """The weights are not finite or do not fit their model, or the user's converter or validation failed."""
