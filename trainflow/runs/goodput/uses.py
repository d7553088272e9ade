"""What wall time can go on, and how each is known."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Use(StrEnum):
    """What a stretch of wall time went on."""

    QUEUED = "queued"
    STARTING = "starting"
    PRODUCTIVE = "productive"
    SAVING = "saving"
    SLOW = "slow"
    UNSAVED = "not saved yet"
    LOST = "lost"
    ROLLED_BACK = "rolled back"
    HUNG = "hung"
    ENDING = "ending"
    NO_JOB = "no job"


RECORDED = {Use.QUEUED, Use.NO_JOB}
"""These are known as well without a curve."""

METHODS = {
    Use.QUEUED: "recorded",
    Use.STARTING: "estimate: until rank 0's first output",
    Use.PRODUCTIVE: "estimate: from then to the attempt's last checkpoint",
    Use.UNSAVED: "estimate: since the live attempt's last checkpoint",
    Use.LOST: "estimate: from the last checkpoint to the attempt's end",
    Use.ROLLED_BACK: "estimate: from the checkpoint that the run went back to",
    Use.HUNG: "estimate: from the last sign of progress",
    Use.NO_JOB: "recorded: waiting for a flow or a person",
}
"""For an attempt without a curve."""

MEASURES = {
    Use.STARTING: "until the first step began",
    Use.PRODUCTIVE: "the steps that were kept",
    Use.SAVING: "the halt at each save, with any evaluation before it",
    Use.SLOW: "the excess over the usual pace",
    Use.UNSAVED: "since the live attempt's last checkpoint",
    Use.LOST: "the steps trained twice",
    Use.ROLLED_BACK: "the steps that the run went back from",
    Use.HUNG: "from the last sign of life",
    Use.ENDING: "from the last step or save to the attempt's end",
}
"""For one with a curve."""


class Mark(NamedTuple):
    """A use, and the time that it ends. It begins where the one before it ends."""

    use: Use
    end: float


@dataclass(frozen=True)
class Stretch:
    """A time that went on one thing."""

    use: Use
    start: float
    end: float
    attempt: int | None = None
    gpus: int = 0
    is_measured: bool = False
