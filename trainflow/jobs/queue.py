"""What an executor is asked about jobs that were submitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from trainflow.jobs.folder import Claim, JobFolder, Receipt, Submission


class Presence(Enum):
    QUEUED = auto()
    RUNNING = auto()
    ENDED = auto()
    ABSENT = auto()
    """Neither in the queue nor in the accounts."""
    UNACCOUNTED = auto()
    """Not in the queue, and the accounts cannot be read just now."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class JobState:
    presence: Presence
    state: str = ""
    """The executor's own word, such as PENDING or OUT_OF_MEMORY."""
    job_id: str | None = None
    reason: str = ""
    expected_start: float | None = None
    """Of one that is queued, where the executor has a guess."""


@dataclass(frozen=True)
class Job:
    folder: JobFolder
    submission: Submission
    receipt: Receipt | None
    """As it was before the executor is asked: a job that had a receipt then, and is missing, is gone for good."""


class Queue(Protocol):
    def states(self, jobs: Sequence[Job]) -> list[JobState]:
        """One query for all."""

    def cancel(self, jobs: Sequence[Job]) -> None: ...

    def has_ended(self, job: Job, claim: Claim) -> bool:
        """Whether the holder of a claim has provably ended."""
