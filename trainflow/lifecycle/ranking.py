"""Comparing runs: by which metric, at which step, and in what order. These are pure functions."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from trainflow.config.checkpoints import Best
from trainflow.errors import InputError
from trainflow.jobs.watch import Phase

Direction = Literal["min", "max"]
TRAINING_LOSS = "training_loss"
"""No score has this name, since each has a slash."""

_LOWER = {"loss", "perplexity", "ppl", "nll", "bpb", "bpc", "bits", "error", "err", "wer", "cer", "mse", "mae", "fid"}
_HIGHER = {"acc", "accuracy", "f1", "em", "match", "bleu", "rouge", "auc", "pass", "precision", "recall", "map", "miou"}
_HIGHER |= {"top1", "top5", "mcc", "reward"}
_ENDED_SHORT = {Phase.FAILED, Phase.CANCELLED, Phase.STOPPED_EARLY, Phase.DROPPED}
_MOST_NAMED = 12


@dataclass(frozen=True)
class Criterion:
    """What ranks."""

    metric: str
    mode: Direction
    reason: str
    """Why this one."""


@dataclass(frozen=True)
class Reach:
    """The steps at which one run has the metric."""

    phase: Phase
    steps: Collection[int]


def criterion_for(
    scores: Sequence[str], has_loss: bool, best: Best | None, metric: str | None = None, mode: Direction | None = None
) -> Criterion:
    """`scores` are the names of those that any run has. `metric` and `mode` are the user's choice."""
    known = [*scores, *[TRAINING_LOSS] * has_loss]
    if not known:
        raise InputError("None of these runs has a score or a logged loss to be ranked by. See `trainflow status`.")
    configured = best and _among(best.metric, scores)
    if metric:
        chosen, reason = _asked_for(metric, known), "--metric names it"
    elif configured:
        chosen, reason = configured, "checkpoints.best names it"
    else:
        chosen = next((name for name in known if direction_of(name)), known[0])
        reason = f"no run has {best.metric} yet" if best else "checkpoints.best is not set"
    if not (direction := mode or (best.mode if best and chosen == configured else direction_of(chosen))):
        raise InputError(f"{chosen}: its name does not say whether less is better. Add --mode min or --mode max.")
    return Criterion(chosen, direction, reason)


def direction_of(metric: str) -> Direction | None:
    """Where the last part of its name leaves no doubt."""
    words = set(re.split(r"[^a-z0-9]+", metric.rpartition("/")[2].lower()))
    is_lower, is_higher = bool(words & _LOWER), bool(words & _HIGHER)
    if is_lower == is_higher or words & {"stderr", "std"}:
        return None
    return "min" if is_lower else "max"


def common_step(runs: Sequence[Reach]) -> int:
    """The latest of the steps that most of the `deciding` runs have."""
    counts = Counter(step for run in deciding(runs) for step in run.steps)
    return max(counts, key=lambda step: (counts[step], step))


def last_step_of_all(runs: Sequence[Reach]) -> int:
    """For the training loss, which a run has all the way to its last step."""
    return min(max(run.steps) for run in deciding(runs))


def deciding(runs: Sequence[Reach]) -> list[Reach]:
    """Those that the step has to suit. One that ended short, or has only just begun, would hold all the others back."""
    begun = [run for run in runs if run.steps]
    kept = [run for run in begun if run.phase is not Phase.DROPPED] or begun
    going = [run for run in kept if run.phase not in _ENDED_SHORT] or kept
    usual = median(max(run.steps) for run in going)
    return [run for run in going if run.phase is Phase.FINISHED or 2 * max(run.steps) >= usual]


def ranks(values: Sequence[float | None], mode: Direction) -> list[int | None]:
    """Equal values share the better rank. One that is missing or not finite has none."""
    sign = 1 if mode == "min" else -1
    signed = [sign * value if value is not None and math.isfinite(value) else None for value in values]
    ordered = sorted(value for value in signed if value is not None)
    return [None if value is None else bisect_left(ordered, value) + 1 for value in signed]


def _among(metric: str, scores: Collection[str]) -> str | None:
    """A stored `checkpoints.best` may name a score of the harness 0.3 by its whole path in the file."""
    return next((name for name in (metric, metric.replace("/results/", "/", 1)) if name in scores), None)


def _asked_for(metric: str, known: Sequence[str]) -> str:
    """The end of a name is enough, where only one has it."""
    found = [metric] if metric in known else [name for name in known if name.endswith(f"/{metric}")]
    if len(found) == 1:
        return found[0]
    choices = found or known
    shown = ", ".join(choices[:_MOST_NAMED]) + ", ..." * (len(choices) > _MOST_NAMED)
    cause = f"{len(found)} scores end in {metric}" if found else f"no run has {metric}"
    raise InputError(f"--metric: {cause}. Write one of {shown}.")
