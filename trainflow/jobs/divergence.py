"""A loss that went wrong for good."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class GoodCheckpoint:
    name: str
    step: int


@dataclass(frozen=True)
class Divergence:
    """Its steps are those that the trainer logs."""

    attempt: int
    """The one in which it was found."""
    what: str
    """Such as `the loss has been NaN since step 72`."""
    last_good: int
    first_bad: int
    found_at: int
    action: str = "notify"
    """What `recovery.on_divergence` was."""
    checkpoint: GoodCheckpoint | None = None
    """The last from before it. None where there is none, or none is known."""
    earlier: GoodCheckpoint | None = None
    """The one before that, if no good loss has been logged after `checkpoint`."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        named = {key: fields[key] and GoodCheckpoint(**fields[key]) for key in ("checkpoint", "earlier")}
        return cls(**{**fields, **named})
