"""Score checkpoints. Like a submission it is never cached: each pair is a job, which is adopted if it exists."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from prefect import allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from tasks.background import log, pause
from tasks.jobs import run_jobs, watcher
from tasks.upload import Outcome
from trainflow.errors import InputError, TrainflowError
from trainflow.evaluations.metrics import headline, show
from trainflow.evaluations.pairs import Pair
from trainflow.evaluations.reports import write_scores
from trainflow.evaluations.scores import Score, in_order, read_scores, score_of
from trainflow.jobs.watch import Status
from trainflow.jobs.work import executor_of
from trainflow.runs.run import Run


class Scoreboard:
    """The scores of a flow's runs, kept up to date by its `evaluate` tasks."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._scores = {
            folder: {(score.evaluation, score.subject.name): score for score in scores}
            for folder, scores in read_scores(runs).items()
        }

    def of(self, run: Run) -> list[Score]:
        return in_order(self._scores[run.folder].copy().values())

    def get(self, pair: Pair) -> Score | None:
        return self._scores[pair.run.folder].get((pair.evaluation.name, pair.subject.name))

    def is_done(self, pair: Pair) -> bool:
        score = self.get(pair)
        return bool(score and score.state == "done")

    def add(self, pair: Pair, score: Score) -> None:
        self._scores[pair.run.folder][pair.evaluation.name, pair.subject.name] = score

    def lose(self, pair: Pair) -> None:
        log.warning("%r has no result, since the checkpoint was deleted first", pair)
        self.add(pair, Score(pair.run.name, pair.evaluation.name, pair.subject, "gone"))

    def fail(self, pair: Pair, problem: str) -> None:
        log.error("%r was not run: %s", pair, problem)
        self.add(pair, Score(pair.run.name, pair.evaluation.name, pair.subject, "failed", problem=problem))


class Assignment:
    """The pairs of one checkpoint. Their model is a folder, or what a conversion is still making."""

    def __init__(self, pairs: Sequence[Pair], checkpoint: Path, model: Path | PrefectFuture[Outcome] | None) -> None:
        self.pairs, self.checkpoint, self.model = pairs, checkpoint, model or checkpoint


class EvaluationFailed(TrainflowError):
    """Its task run shows as failed. The scoreboard has the details."""


@task(name="evaluate", cache_policy=NO_CACHE, persist_result=False)
def _evaluate(assignments: Sequence[Assignment], scoreboard: Scoreboard, force: bool) -> None:
    ready = [
        (pair, one.checkpoint, model) for one in assignments if (model := _model(one, scoreboard)) for pair in one.pairs
    ]
    ready.sort(key=lambda row: -row[0].subject.step)
    is_local = [not (wants := pair.evaluation.resources) or executor_of(wants) == "local" for pair, _, _ in ready]
    with _this_machine(ready[0][0].subject.step) if ready and all(is_local) else nullcontext():
        _run(ready, scoreboard, force)
    pairs = [pair for assignment in assignments for pair in assignment.pairs]
    runs = list(dict.fromkeys(pair.run for pair in pairs))
    for run, scores in zip(runs, read_scores(runs).values(), strict=True):
        write_scores(run, scores)
    if failed := [pair for pair in pairs if (score := scoreboard.get(pair)) and score.state == "failed"]:
        raise EvaluationFailed(f"Failed: {', '.join(map(repr, failed))}")


def evaluate(assignments: Sequence[Assignment], scoreboard: Scoreboard, *, force: bool = False) -> PrefectFuture[None]:
    """Submit one task for all these pairs, so that those with equal resources go as one array, newest first."""
    pairs = [pair for assignment in assignments for pair in assignment.pairs]
    name = (
        f"{pairs[0].run.name}/{pairs[0].subject.name}" if len(assignments) == 1 else f"{len(assignments)} checkpoints"
    )
    conversions: Any = [allow_failure(one.model) for one in assignments if not isinstance(one.model, Path)]
    named = _evaluate.with_options(task_run_name=lambda: f"evaluate {name}")
    return named.submit(assignments, scoreboard, force, return_state=False, wait_for=conversions)


def _model(assignment: Assignment, scoreboard: Scoreboard) -> Path | None:
    if isinstance(assignment.model, Path):
        return assignment.model
    outcome: Any = assignment.model.result(raise_on_failure=False)
    if isinstance(outcome, dict) and outcome["status"] == "done":
        return Path(outcome["path"])
    pause()
    for pair in assignment.pairs:
        if isinstance(outcome, dict):
            scoreboard.lose(pair)
        else:
            scoreboard.fail(pair, f"it has no export. {outcome}")
    return None


def _run(ready: Sequence[tuple[Pair, Path, Path]], scoreboard: Scoreboard, force: bool) -> None:
    pairs = {pair.folder.path: pair for pair, _, _ in ready}
    seen = dict(zip(pairs, watcher.poll([pair.folder for pair in pairs.values()], now=True), strict=True))
    works = [pair.work(seen[pair.folder.path], checkpoint, model) for pair, checkpoint, model in ready]

    def again(status: Status) -> bool:
        """Unless another flow has run it since we looked."""
        before, score = seen[status.folder.path], score_of(pairs[status.folder.path].run, status)
        is_stale = before.phase.is_over and before.submissions == status.submissions
        return is_stale and (force or not score or score.state == "failed")

    for pair in pairs.values():
        scoreboard.add(pair, Score(pair.run.name, pair.evaluation.name, pair.subject, "running"))
    for work, ending in run_jobs(works, again=again):
        pair = pairs[work.folder.path]
        if isinstance(ending, InputError):
            scoreboard.fail(pair, str(ending))
        elif score := score_of(pair.run, ending):
            scoreboard.add(pair, score)
            if score.state == "done":
                shown = headline(score.named_metrics)
                log.info(
                    "%r: %s",
                    pair,
                    ", ".join(f"{name.partition('/')[2]} {show(score.named_metrics[name])}" for name in shown),
                )
            elif not Path(work.spec.values["model"]).exists():
                scoreboard.lose(pair)
            else:
                log.error("%r failed: %s", pair, score.problem)


_machine, _waiting = threading.Lock(), list[int]()


@contextmanager
def _this_machine(step: int) -> Iterator[None]:
    """One task at a time evaluates beside the flow, and of those that wait, the one with the newest checkpoint."""
    _waiting.append(step)
    try:
        while step < max(_waiting) or not _machine.acquire(blocking=False):
            pause(0.2)
    finally:
        _waiting.remove(step)
    try:
        yield
    finally:
        _machine.release()
