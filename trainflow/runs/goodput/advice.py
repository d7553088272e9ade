"""What would cut each of a run's losses of time, going by what happened and by what is set already."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from trainflow.config.fields import format_duration
from trainflow.config.metrics import Metrics
from trainflow.config.recovery import Recovery
from trainflow.jobs.attempts import FAILURES, Attempt, Outcome
from trainflow.runs.goodput.totals import Goodput, Remedy
from trainflow.runs.goodput.uses import Use

_SHOWN, _LEAST_SHARE = 3, 0.001
_LEAST_PATIENCE = 10
_WORTH_CHANGING = 1.25
"""A figure is advised only if it is at least this factor from the one in use."""
_SILENCE_MARGIN, _SHORTEST_HANG_TIMEOUT = 3, 60
_EARLY_WARNING = 90
"""Seconds. Slurm may warn of the time limit this much sooner than it was asked to."""


@dataclass(frozen=True)
class InUse:
    """The settings that advice is about."""

    recovery: Recovery = field(default_factory=Recovery)
    metrics: Metrics = field(default_factory=Metrics)
    node_local: bool = False
    time_limit: float | None = None
    on_slurm: bool = True


class _Advice(NamedTuple):
    setting: str | None
    text: str


class _End(Enum):
    """Why an attempt ended, as far as advice goes."""

    BAD_NODE = auto()
    FAILURE = auto()
    TIME_LIMIT = auto()
    PREEMPTION = auto()
    DIVERGENCE = auto()
    OTHER = auto()


def largest_losses(goodput: Goodput, in_use: InUse) -> list[Remedy]:
    """Largest first. One that would show as no share of the wall time is left out."""
    uses = [use for use in _ADVISERS if goodput.seconds(use) > _LEAST_SHARE * goodput.wall]
    largest = sorted(uses, key=goodput.seconds, reverse=True)[:_SHOWN]
    return [Remedy(use, goodput.seconds(use), *_ADVISERS[use](goodput, in_use)) for use in largest]


def _queued(goodput: Goodput, in_use: InUse) -> _Advice:
    if not in_use.on_slurm:
        return _Advice(None, "This is the local executor's own wait, which no setting cuts.")
    end, spares = _costliest_end(goodput, in_use, Use.QUEUED, earlier=1), in_use.recovery.spare_nodes
    if end in {_End.BAD_NODE, _End.FAILURE} and not in_use.recovery.in_place:
        return _Advice("recovery.in_place", "Set recovery.in_place: true, so that a failure keeps the nodes.")
    if end is _End.BAD_NODE and not _mostly_follows_a_first_node(goodput):
        text = f"Set recovery.spare_nodes: {2 * spares or 1}, so that a bad node costs no new wait for nodes."
        return _Advice("recovery.spare_nodes", text)
    if end is _End.TIME_LIMIT:
        return _longer_jobs(in_use)
    if end is _End.PREEMPTION:
        return _Advice("resources.qos", "Choose a resources.qos or resources.partition that is preempted less.")
    return _Advice("resources.partition", "Try a less busy resources.partition, or a resources.qos that comes first.")


def _mostly_follows_a_first_node(goodput: Goodput) -> bool:
    """The loss of a job's first node costs a requeue, however many spares it has."""
    queued = goodput.seconds_by_attempt(Use.QUEUED)
    lost = [attempt for attempt in goodput.attempts if "first node" in attempt.detail]
    return 2 * sum(queued.get(attempt.number + 1, 0) for attempt in lost) > goodput.seconds(Use.QUEUED)


def _starting(goodput: Goodput, in_use: InUse) -> _Advice:
    end = _costliest_end(goodput, in_use, Use.STARTING, earlier=1)
    if end is _End.TIME_LIMIT:
        return _longer_jobs(in_use)
    if end is _End.BAD_NODE and not in_use.recovery.health_check:
        return _HEALTH_CHECK
    if not in_use.node_local and any(len(attempt.nodes) > 1 for attempt in goodput.attempts):
        return _Advice("code.node_local", "Set code.node_local: true, so that each node imports from its own disk.")
    check = ", and keep recovery.health_check short" if in_use.recovery.health_check else ""
    return _Advice(None, f"Have the trainer keep what it compiles and indexes between attempts{check}.")


def _saving(goodput: Goodput, in_use: InUse) -> _Advice:
    # With no failure yet, the time between two is at least all that the run has had.
    best = goodput.best_interval or math.sqrt(2 * (goodput.save_seconds or 0) * goodput.running)
    if goodput.interval and best > _WORTH_CHANGING * goodput.interval:
        return _Advice(None, f"{_save_every(best, goodput).text} An evaluation just before a save counts here too.")
    return _IN_THE_BACKGROUND


def _slow(goodput: Goodput, in_use: InUse) -> _Advice:
    lasting = {number: timing.lasting_seconds for number, timing in goodput.timings.items()}
    if 2 * sum(lasting.values()) < goodput.seconds(Use.SLOW):
        return _Advice(None, "Most of it is pauses. Have the trainer read its data ahead, and not stop to evaluate.")
    worst = max(goodput.attempts, key=lambda attempt: lasting.get(attempt.number, 0))
    others = [attempt for attempt in goodput.attempts if attempt.number in lasting and not lasting[attempt.number]]
    suspects = sorted(set(worst.nodes).difference(*(attempt.nodes for attempt in others)))
    where = f"Most of it is a lasting fall in speed, above all in attempt {worst.number}."
    if in_use.on_slurm and 0 < len(suspects) < len(worst.nodes):
        text = f"{where} No attempt at full speed had {', '.join(suspects)}, so try them in resources.exclude."
        return _Advice("resources.exclude", text)
    if in_use.recovery.health_check:
        return _Advice(None, f"{where} Have the health check time each node's GPUs and network too.")
    return _Advice("recovery.health_check", f"{where} Set a recovery.health_check that times each node's GPUs.")


def _lost(goodput: Goodput, in_use: InUse) -> _Advice:
    end, recovery = _costliest_end(goodput, in_use, Use.LOST), in_use.recovery
    if end in {_End.TIME_LIMIT, _End.PREEMPTION}:
        grace = format_duration(recovery.grace)
        text = f"Have the trainer save on recovery.signal ({recovery.signal}), or raise recovery.grace from {grace}."
        return _Advice("recovery.grace", text)
    if (best := goodput.best_interval) and _WORTH_CHANGING * best < (goodput.interval or math.inf):
        return _save_every(best, goodput)
    if end is _End.BAD_NODE and not recovery.health_check:
        return _HEALTH_CHECK
    return _Advice(None, "Have the trainer save in the background, and then more often.")


def _rolled_back(goodput: Goodput, in_use: InUse) -> _Advice:
    if not (found := [attempt.divergence for attempt in goodput.attempts if attempt.divergence]):
        return _Advice(None, "Have the trainer save more often, so that going back by a checkpoint costs less.")
    noticing = sum(one.found_at - one.last_good for one in found)
    if 2 * noticing >= goodput.steps(Use.ROLLED_BACK) and in_use.metrics.patience > _LEAST_PATIENCE:
        patience = max(in_use.metrics.patience // 2, _LEAST_PATIENCE)
        text = f"Set metrics.patience: {patience}, or log more often. Noticing the divergence took {noticing} steps."
        return _Advice("metrics.patience", text)
    good = max(goodput.steps(Use.ROLLED_BACK) - noticing, 0)
    return _Advice(None, f"Have the trainer save and log more often. {good} of these steps were good ones.")


def _hung(goodput: Goodput, in_use: InUse) -> _Advice:
    if sooner := _sooner_hang_timeout(goodput, in_use, Use.HUNG):
        return sooner
    if not in_use.recovery.health_check:
        return _HEALTH_CHECK
    return _Advice(None, "No shorter timeout is safe. `trainflow status` has the stacks of the last hang.")


def _ending(goodput: Goodput, in_use: InUse) -> _Advice:
    if _costliest_end(goodput, in_use, Use.ENDING) in {_End.BAD_NODE, _End.FAILURE}:
        unavoidable = _Advice(None, "This is the time to notice a failure and end the ranks, which no setting cuts.")
        return _sooner_hang_timeout(goodput, in_use, Use.ENDING) or unavoidable
    return _Advice(None, "Have the trainer exit soon after its last save.")


def _no_job(goodput: Goodput, in_use: InUse) -> _Advice:
    end, recovery = _costliest_end_before_no_job(goodput, in_use), in_use.recovery
    if end is _End.DIVERGENCE and recovery.on_divergence != "rollback":
        return _Advice("recovery.on_divergence", "Set recovery.on_divergence: rollback, which waits for nobody.")
    if end is _End.DIVERGENCE:
        return _raise("recovery.max_rollbacks", recovery.max_rollbacks)
    if end in {_End.BAD_NODE, _End.FAILURE} and not recovery.in_place:
        return _Advice("recovery.in_place", "Set recovery.in_place: true, so that a restart needs no flow.")
    if end in {_End.BAD_NODE, _End.FAILURE}:
        return _raise("recovery.max_failures", recovery.max_failures)
    if end in {_End.TIME_LIMIT, _End.PREEMPTION} and recovery.counts_all_requeues:
        return _raise("recovery.max_requeues", recovery.max_requeues)
    return _Advice(None, "The run waited to be launched again, which no setting cuts.")


_ADVISERS: Mapping[Use, Callable[[Goodput, InUse], _Advice]] = {
    Use.QUEUED: _queued,
    Use.STARTING: _starting,
    Use.SAVING: _saving,
    Use.SLOW: _slow,
    Use.LOST: _lost,
    Use.ROLLED_BACK: _rolled_back,
    Use.HUNG: _hung,
    Use.ENDING: _ending,
    Use.NO_JOB: _no_job,
}
_HEALTH_CHECK = _Advice("recovery.health_check", "Set recovery.health_check, so that no attempt starts on a bad node.")
_IN_THE_BACKGROUND = _Advice(
    None, "Saving less often would lose more in failures. Make a save quicker, or asynchronous."
)


def _raise(key: str, value: int) -> _Advice:
    return _Advice(key, f"Set {key}: {2 * value or 1}, so that the run waits for a person less often.")


def _longer_jobs(in_use: InUse) -> _Advice:
    now = f" from {format_duration(in_use.time_limit)}" if in_use.time_limit else ""
    return _Advice("resources.time", f"Raise resources.time{now}, so that fewer jobs end at their time limit.")


def _save_every(seconds: float, goodput: Goodput) -> _Advice:
    steps = f" ({math.ceil(seconds / goodput.step_seconds)} steps)" if goodput.step_seconds else ""
    now = f", and not every {_rounded(goodput.interval)}" if goodput.interval else ""
    return _Advice(None, f"Have the trainer save every {_rounded(seconds)}{steps}{now}.")


def _sooner_hang_timeout(goodput: Goodput, in_use: InUse, use: Use) -> _Advice | None:
    silence = max(attempt.longest_silence for attempt in goodput.attempts)
    safe = 60 * math.ceil(max(_SILENCE_MARGIN * silence, _SHORTEST_HANG_TIMEOUT) / 60)
    waited = min(max(goodput.seconds_by_attempt(use).values()), in_use.recovery.hang_timeout or math.inf)
    # With hang detection off, no silence has been timed.
    if not silence or _WORTH_CHANGING * safe > waited:
        return None
    text = (
        f"Set recovery.hang_timeout: {format_duration(safe)}. Training was never silent for over {_rounded(silence)}."
    )
    return _Advice("recovery.hang_timeout", text)


def _rounded(seconds: float) -> str:
    return format_duration(math.ceil(seconds) if seconds < 300 else 60 * round(seconds / 60))


def _costliest_end(goodput: Goodput, in_use: InUse, use: Use, earlier: int = 0) -> _End:
    """The kind of end that most of this time came with, or with `earlier`, came after."""
    by_attempt = {number - earlier: seconds for number, seconds in goodput.seconds_by_attempt(use).items()}
    return _costliest(by_attempt, goodput, in_use)


def _costliest_end_before_no_job(goodput: Goodput, in_use: InUse) -> _End:
    by_attempt, last = defaultdict[int, float](float), 0
    for stretch in goodput.stretches:
        last = stretch.attempt or last
        if stretch.use is Use.NO_JOB:
            by_attempt[last] += stretch.end - stretch.start
    return _costliest(by_attempt, goodput, in_use)


def _costliest(by_attempt: Mapping[int, float], goodput: Goodput, in_use: InUse) -> _End:
    ends, job_began = {}, 0.0
    for attempt in goodput.attempts:
        job_began = job_began if attempt.began_in_place else attempt.started
        ends[attempt.number] = _end_of(attempt, job_began, in_use)
    costs = defaultdict[_End, float](float)
    for number, seconds in by_attempt.items():
        costs[ends.get(number, _End.OTHER)] += seconds
    return max(costs, key=costs.__getitem__)


def _end_of(attempt: Attempt, job_began: float, in_use: InUse) -> _End:
    if attempt.outcome is Outcome.DIVERGED:
        return _End.DIVERGENCE
    if attempt.bad_nodes or attempt.outcome is Outcome.LOST:
        return _End.BAD_NODE
    if attempt.outcome in FAILURES:
        return _End.FAILURE
    if attempt.outcome is not Outcome.INTERRUPTED:
        return _End.OTHER
    # Slurm gives one warning for both.
    limit = in_use.time_limit or math.inf
    is_late = (attempt.ended or attempt.started) - job_began >= limit - in_use.recovery.grace - _EARLY_WARNING
    return _End.TIME_LIMIT if is_late or attempt.detail == "the time limit" else _End.PREEMPTION
