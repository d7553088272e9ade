"""An attempt is one start of the command. The node runner and the flow both decide from the recorded ones."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from trainflow.jobs.culprit import Cause, Culprit
from trainflow.jobs.divergence import Divergence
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
    DIVERGED = "diverged"


INTERRUPTIONS = {Outcome.INTERRUPTED, Outcome.LOST}
FAILURES = {Outcome.CRASHED, Outcome.HUNG, Outcome.TIMED_OUT, Outcome.UNHEALTHY, Outcome.NOT_STARTED}
NEEDS_A_PERSON = {Outcome.REFUSED, Outcome.STARTED_OVER}
FULL_DISK = "the disk or the quota was full"
DAMAGED = "its record is damaged"
GOES_BACK = "the run goes back to"
"""Starts the detail of an attempt that leaves a rollback to a flow. Each follow-up job has one. It is no failure."""
LONGEST_BACKOFF = 60
"""Seconds. The failure budget ends a run that keeps failing, so a longer wait would only cost training time."""

# An outage of the disk or of a server raises the same exception at each start, until it is over.
# The resolver's errors are negative, and the network's run from 98 to 113.
_MAY_PASS = re.compile(
    r"\[Errno (-\d+|5|11|28|32|9[89]|10\d|11[0-36]|12[12])\]|Time(d? ?)out|Connect|HTTP|Unavailable|(URL|SSL)\w*Error|"
    r"IncompleteRead|SlowDown|PytorchStreamWriter|unexpected pos",
    re.IGNORECASE,
)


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
    culprit: Culprit | None = None
    longest_silence: float = 0
    """The longest that its trainer went without a sign of life, and then gave one."""
    began_in_place: bool = False
    """Its job had kept the nodes since the attempt before."""
    was_requeued: bool = False
    """Its job went back to the queue afterwards."""
    divergence: Divergence | None = None
    """The run has gone back to before this. One that is only notified is not recorded here."""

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
        elif attempt.outcome in FAILURES and not attempt.detail.startswith(GOES_BACK):
            failures.append(attempt)
    return failures


def backoff(failures: int) -> float:
    """Seconds before the next start, after this many failures in a row. After the first there is no wait."""
    return min(2.0 ** min(failures - 1, 20), LONGEST_BACKOFF) if failures > 1 else 0


def reason_to_give_up(attempts: Sequence[Attempt], limits: Limits) -> str | None:
    """Why no attempt may follow these, which are those of one series."""
    return (
        _reason_not_to_retry(attempts, limits)
        or _too_many_rollbacks(attempts, limits)
        or _too_many_failures(attempts, limits)
        or _too_many_interruptions(attempts, limits)
    )


def unloadable_step(attempts: Sequence[Attempt], limits: Limits) -> int | None:
    """The step of the checkpoint to fall back from, where these attempts of one series call for that."""
    failures = fruitless_failures(attempts)
    latest = [attempt for attempt in failures if attempt.number >= limits.counts_from]
    if not latest or not _too_many_failures(attempts, limits) or _reason_not_to_retry(attempts, limits):
        return None
    if any(one.outcome not in {Outcome.CRASHED, Outcome.HUNG} or one.resume_step is None for one in latest):
        return None  # A trainer that never ran, or had no checkpoint, says nothing of one.
    tried = {(attempt.resume_from, attempt.resume_step) for attempt in failures if attempt.resume_step is not None}
    is_one = len({attempt.resume_step for attempt in latest}) == 1
    return latest[-1].resume_step if is_one and len(tried) <= limits.fall_back else None


def _reason_not_to_retry(attempts: Sequence[Attempt], limits: Limits) -> str | None:
    last = attempts[-1] if attempts else None
    if last and last.outcome in NEEDS_A_PERSON:
        return str(last)
    if last and last.outcome is Outcome.CRASHED and last.culprit and last.culprit.status in limits.final_statuses:
        return f"exit status {last.culprit.status} is among recovery.final_exit_statuses; {last}"
    return None


def _too_many_rollbacks(attempts: Sequence[Attempt], limits: Limits) -> str | None:
    if not attempts or not (last := attempts[-1].divergence):
        return None
    if not limits.max_rollbacks:
        return f"it diverged, and recovery.on_divergence is stop: {last.what}"
    rollbacks, furthest = 0, -1
    for divergence in filter(None, (attempt.divergence for attempt in attempts)):
        rollbacks = 0 if divergence.last_good >= furthest else rollbacks + 1
        furthest = max(furthest, divergence.found_at)
    if rollbacks < limits.max_rollbacks:
        return None
    tries = "1 rollback has" if rollbacks == 1 else f"{rollbacks} rollbacks in a row have"
    return f"{tries} not got it past step {furthest}: {last.what}"


def _too_many_failures(attempts: Sequence[Attempt], limits: Limits) -> str | None:
    failures = [attempt for attempt in fruitless_failures(attempts) if attempt.number >= limits.counts_from]
    if len(failures) >= limits.max_failures:
        return str(failures[-1]) if len(failures) == 1 else f"failed {len(failures)} times in a row; {failures[-1]}"
    counted = [one for one in attempts if one.outcome in FAILURES and one.number >= limits.counts_from]
    if failures and len(counted) > 1 and _is_same_exception(*counted[-2:]):
        return f"the same exception at the same step twice; {counted[-1]}"
    return None


def _is_same_exception(first: Attempt, second: Attempt) -> bool:
    one, other = first.culprit, second.culprit
    if not (one and other and one.cause is other.cause is Cause.EXCEPTION) or _MAY_PASS.search(one.headline):
        return False
    if other.node in second.bad_nodes:
        return False  # It may be the node's, and the next attempt is on another.
    headlines = {re.sub(r"0x[0-9a-f]+", "", culprit.headline) for culprit in (one, other)}
    if len(headlines) > 1 or (one.step, first.last_step) != (other.step, second.last_step):
        return False
    # Where the trainer prints no step, it is the same if both got equally far from one checkpoint.
    took = [(attempt.ended or attempt.started) - attempt.started for attempt in (first, second)]
    is_as_far = first.resume_step == second.resume_step and math.isclose(*took, rel_tol=0.05, abs_tol=10)
    return one.step is not None or is_as_far


def _too_many_interruptions(attempts: Sequence[Attempt], limits: Limits) -> str | None:
    count = 0
    for attempt in attempts:
        if limits.requeues_in_a_row and attempt.made_progress:
            count = 0
        elif attempt.outcome in INTERRUPTIONS and attempt.detail != DAMAGED:
            count += 1
    if limits.requeues_in_a_row and count >= limits.max_requeues:
        return f"interrupted {count} times in a row with no new checkpoint"
    if count > limits.max_requeues:
        return f"interrupted {count} times, and recovery.max_requeues is {limits.max_requeues}"
    return None
