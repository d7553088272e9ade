"""What is known of each run that is to be ranked, and the ranking that comes of it."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainflow.curves.standing import read_standing
from trainflow.curves.traces import read_saves
from trainflow.errors import InputError
from trainflow.evaluations.metrics import show
from trainflow.evaluations.scores import Score, read_scores
from trainflow.jobs.watch import Phase, observe
from trainflow.lifecycle.curve_files import read_curve
from trainflow.lifecycle.ranking import (
    TRAINING_LOSS,
    Criterion,
    Direction,
    Reach,
    common_step,
    criterion_for,
    last_step_of_all,
    ranks,
)
from trainflow.runs.run import Run
from trainflow.runs.sweeps import Swept, differing_keys, keys_of, swept_values, values_at

_MOST_STEPS = 12


class LoggedLoss(NamedTuple):
    """A training loss, and the step at which it was logged."""

    step: int
    value: float


class Contender:
    """One run. Its curve is read only once the step is known, so a thousand are never in memory together."""

    def __init__(self, run: Run, phase: Phase, scores: Sequence[Score]) -> None:
        self.run, self.phase = run, phase
        self.last_logged = read_standing(run.jobs).step
        self.scores: dict[int, dict[str, float]] = defaultdict(dict)
        """By step. Only of its own checkpoints, and of none that is set aside."""
        set_aside = run.scanner().aside.set_aside()
        for score in scores:
            if score.state == "done" and not score.checkpoint.origin and score.checkpoint.name not in set_aside:
                self.scores[score.checkpoint.step] |= score.named_metrics

    def reach(self, metric: str) -> Reach:
        if metric == TRAINING_LOSS:
            return Reach(self.phase, [] if self.last_logged is None else [self.last_logged])
        return Reach(self.phase, [step for step, scores in self.scores.items() if metric in scores])

    def loss_at(self, step: int, *, is_of_a_checkpoint: bool) -> LoggedLoss | None:
        """The last that was logged until then, if it got that far. A checkpoint's number may count epochs."""
        if self.last_logged is None:
            return None
        curve = read_curve(self.run)
        save = next((one for one in reversed(curve.saves) if one.step == step), None) if is_of_a_checkpoint else None
        if not save and self.last_logged < step:
            return None
        for trace in reversed(curve.traces):
            if count := bisect_right(trace.steps, save.logged_step if save else step, hi=trace.surviving):
                return LoggedLoss(trace.steps[count - 1], trace.losses[count - 1])
        return None


@dataclass(frozen=True)
class RankedRun:
    """One row of a ranking."""

    rank: int | None
    name: str
    phase: Phase
    swept: Swept
    values: dict[str, float]
    """Its scores and its training loss, at the ranking's step."""
    loss_step: int | None
    """Where that loss was logged."""
    note: str
    """Why it has no rank."""


@dataclass(frozen=True)
class Ranking:
    """Runs at one step, the best first."""

    criterion: Criterion
    step: int
    rows: list[RankedRun]


def contenders_of(runs: Sequence[Run]) -> list[Contender]:
    scores, statuses = read_scores(runs), observe([run.jobs for run in runs])
    return [Contender(run, status.phase, scores[run.folder]) for run, status in zip(runs, statuses, strict=True)]


def rank(
    contenders: Sequence[Contender], metric: str | None = None, mode: Direction | None = None, step: int | None = None
) -> Ranking:
    """What is not given is chosen. Raises InputError where no run has that metric at that step."""
    names = keys_of(scores for one in contenders for scores in one.scores.values())
    has_loss = any(one.last_logged is not None for one in contenders)
    best = next(filter(None, (one.run.experiment.checkpoints.best for one in contenders)), None)
    criterion = criterion_for(names, has_loss, best, metric, mode)
    by_loss = criterion.metric == TRAINING_LOSS
    reaches = [one.reach(criterion.metric) for one in contenders]
    if step is None:
        step = last_step_of_all(reaches) if by_loss else common_step(reaches)
    losses = [one.loss_at(step, is_of_a_checkpoint=not by_loss) for one in contenders]
    values = [_values(one, step, loss, by_loss=by_loss) for one, loss in zip(contenders, losses, strict=True)]
    compared = [own.get(criterion.metric) for own in values]
    if all(value is None for value in compared):
        raise _none_at(step, criterion.metric, {step for reach in reaches for step in reach.steps})
    places, swept = ranks(compared, criterion.mode), _settings([one.run for one in contenders])
    rows = [
        RankedRun(
            rank=places[n],
            name=one.run.name,
            phase=one.phase,
            swept=swept[n],
            values=values[n],
            loss_step=loss.step if (loss := losses[n]) else None,
            note=_why_unranked(compared[n], criterion.metric, step, reaches[n].steps),
        )
        for n, one in enumerate(contenders)
    ]
    return Ranking(criterion, step, sorted(rows, key=lambda row: row.rank or math.inf))


def _values(one: Contender, step: int, loss: LoggedLoss | None, *, by_loss: bool) -> dict[str, float]:
    """Beside a logged step stand the scores of the checkpoint that lies there, whatever its own number."""
    number: int | None = step
    if by_loss and one.scores:
        placed = {save.step: save.logged_step for save in read_saves(one.run.jobs)}
        number = next((own for own in one.scores if placed.get(own, own) == step), None)
    scores = one.scores.get(number, {}) if number is not None else {}
    return scores | ({TRAINING_LOSS: loss.value} if loss else {})


def _settings(runs: Sequence[Run]) -> list[Swept]:
    """Their swept values, and whatever else they differ in. All have the same keys."""
    swept = list(map(swept_values, runs))
    keys = keys_of(swept)
    keys += differing_keys([run.experiment.resolved() for run in runs], beyond=keys)
    lacking = [values_at(run, [key for key in keys if key not in own]) for run, own in zip(runs, swept, strict=True)]
    return [{key: (own | rest)[key] for key in keys} for own, rest in zip(swept, lacking, strict=True)]


def _why_unranked(value: float | None, metric: str, step: int, steps: Collection[int]) -> str:
    if value is not None:
        return "" if math.isfinite(value) else f"{metric} is {show(value)}"
    if not steps:
        return f"no {metric}"
    return f"no {metric} at step {step}; its last is at step {max(steps)}"


def _none_at(step: int, metric: str, steps: Collection[int]) -> InputError:
    if metric == TRAINING_LOSS:
        return InputError(f"--step: no run has a training loss at step {step}. The furthest is at step {max(steps)}.")
    nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:_MOST_STEPS])
    return InputError(f"--step: no run has {metric} at step {step}. The nearest are {', '.join(map(str, nearest))}.")
