"""An attempt is one start of the command. The node runner and the flow both decide from the recorded ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from trainflow.jobs.spec import Limits


class Outcome(StrEnum):
    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    LOST = "lost"
    """It ended without a word, as when its node fails."""
    CRASHED = "crashed"
    HUNG = "hung"
    TIMED_OUT = "timed out"
    UNHEALTHY = "unhealthy"
    NOT_STARTED = "failed to start"
    REFUSED = "refused"
    """It was not started, and no other would be."""
    STARTED_OVER = "started over"
    """Its trainer did not resume from the checkpoint that it was given."""


INTERRUPTIONS = {Outcome.INTERRUPTED, Outcome.LOST}
FAILURES = {Outcome.CRASHED, Outcome.HUNG, Outcome.TIMED_OUT, Outcome.UNHEALTHY, Outcome.NOT_STARTED}
NEEDS_A_PERSON = {Outcome.REFUSED, Outcome.STARTED_OVER}
FULL_DISK = "the disk or the quota was full"
DAMAGED = "its record is damaged"


@dataclass(frozen=True)
class Attempt:
    """Times are seconds since the epoch."""

    number: int
    submission: int
    series: int
    job_id: str
    started: float
    nodes: list[str] = field(default_factory=list)
    resume_from: str = ""
    resume_step: int | None = None
    first_output: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None
    """May be known before `ended`, while the trainer saves."""
    detail: str = ""
    failed_rank: int | None = None
    last_step: int | None = None
    """The step of the newest complete checkpoint when it ended."""
    saved: list[tuple[int, float]] = field(default_factory=list)
    """The step and time of each of its checkpoints that was still on disk when it ended."""
    quiet_since: float | None = None
    """For a hung attempt, its last sign of progress."""
    bad_nodes: dict[str, str] = field(default_factory=dict)
    """The evidence against each node that failed."""

    @property
    def made_progress(self) -> bool:
        return self.last_step is not None and (self.resume_step is None or self.last_step > self.resume_step)

    def __str__(self) -> str:
        return f"{self.outcome or 'running'}: {self.detail}" if self.detail else str(self.outcome or "running")


def fruitless_failures(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The failed attempts since the last new checkpoint. Interruptions do not use up the failure budget."""
    failures: list[Attempt] = []
    for attempt in attempts:
        if attempt.made_progress:
            failures = []
        elif attempt.outcome in FAILURES:
            failures.append(attempt)
    return failures


def reason_to_give_up(attempts: Sequence[Attempt], limits: Limits) -> str | None:
    """Why no attempt may follow these, which are those of one series."""
    if attempts and attempts[-1].outcome in NEEDS_A_PERSON:
        return str(attempts[-1])
    failures = [attempt for attempt in fruitless_failures(attempts) if attempt.number >= limits.counts_from]
    if len(failures) >= limits.max_failures:
        return str(failures[-1]) if len(failures) == 1 else f"failed {len(failures)} times in a row; {failures[-1]}"
    interruptions = sum(attempt.outcome in INTERRUPTIONS and attempt.detail != DAMAGED for attempt in attempts)
    if interruptions > limits.max_requeues:
        return f"interrupted {interruptions} times, and recovery.max_requeues is {limits.max_requeues}"
    return None


def unloadable_step(attempts: Sequence[Attempt], limits: Limits) -> int | None:
    """The step of the checkpoint to fall back from, where these attempts of one series call for that."""
    failures = fruitless_failures(attempts)
    latest = [attempt for attempt in failures if attempt.number >= limits.counts_from]
    if len(latest) < limits.max_failures or attempts[-1].outcome in NEEDS_A_PERSON:
        return None
    if any(one.outcome not in {Outcome.CRASHED, Outcome.HUNG} or one.resume_step is None for one in latest):
        return None  # A trainer that never ran, or had no checkpoint, says nothing of one.
    tried = {(attempt.resume_from, attempt.resume_step) for attempt in failures if attempt.resume_step is not None}
    is_one = len({attempt.resume_step for attempt in latest}) == 1
    return latest[-1].resume_step if is_one and len(tried) <= limits.fall_back else None
