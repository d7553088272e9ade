"""How `pretrain` and `evaluate` end: with a summary, which is raised with the problems if there are any."""

from collections.abc import Mapping, Sequence
from typing import Any

from tasks.await_checkpoint import Watch
from tasks.background import log
from tasks.evaluate import Scoreboard
from tasks.fetch_model import Wanted
from tasks.ledger import Ledger
from trainflow.errors import FlowCancelled, FlowFailed
from trainflow.evaluations.pairs import Pair
from trainflow.evaluations.scores import best_of
from trainflow.jobs.watch import Phase
from trainflow.runs.run import Run
from trainflow.runs.training import remedy


def conclude(watch: Watch, other_problems: Sequence[str]) -> dict[str, Any]:
    problems, cancelled = list[str](), list[str]()
    for ledger in watch.ledgers:
        run, phase = ledger.run, ledger.status.phase
        if ledger.problem:
            problems.append(f"{run.name}: {ledger.problem}")
        elif phase is Phase.STOPPED:
            log.info("%s", _ending(ledger))
        elif phase is not Phase.FINISHED:
            (cancelled if phase is Phase.CANCELLED else problems).append(_ending(ledger))
        elif not ledger.overview()["checkpoints"]:
            where = f"{run.experiment.checkpoint_dir} has {run.scanner().describe()}"
            log.warning("%s finished, but %s. See checkpoints.dir and checkpoints.layout.", run.name, where)
        problems += ledger.problems()
    problems += other_problems
    summary = {"runs": [ledger.overview() for ledger in watch.ledgers], "problems": problems + cancelled}
    if problems or cancelled:
        raise (FlowFailed if problems else FlowCancelled)(_shortened(problems + cancelled), summary)
    return summary


def conclude_evaluation(
    runs: Sequence[Run], missing: Mapping[Wanted, Sequence[Pair]], scoreboard: Scoreboard, other_problems: Sequence[str]
) -> dict[str, Any]:
    pairs = [pair for own in missing.values() for pair in own]
    log.info("Pairs: %d were to run, %d had a result", len(pairs), sum(len(one.pairs) for one in missing) - len(pairs))
    problems = [
        f"{pair!r} failed. {((score and score.problem) or 'Its checkpoint is gone.').splitlines()[0]}"
        for pair in pairs
        if not (score := scoreboard.get(pair)) or score.state != "done"
    ]
    best = {run.name: best_of(scoreboard.of(run), run.experiment.checkpoints.best) for run in runs}
    summary = {
        "scores": [score.to_json() for run in runs for score in scoreboard.of(run)],
        "best": {name: subject.name for name, subject in best.items() if subject},
        "problems": [*problems, *other_problems],
    }
    if summary["problems"]:
        raise FlowFailed(_shortened([*problems, *other_problems]), summary)
    return summary


def _shortened(problems: Sequence[str], most: int = 20) -> str:
    return "\n".join([*problems[:most], *([f"... and {len(problems) - most} more"] if problems[most:] else [])])


def _ending(ledger: Ledger) -> str:
    steps = [row["step"] for row in ledger.overview()["checkpoints"]]
    return f"{ledger.run.name} {ledger.status}\n{remedy(ledger.run, ledger.status, steps)}"
