"""How a run's training goes, for its overview and in words. All of it is from the small record of its curve."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from trainflow.advice import launch_of, option
from trainflow.curves.speed import Slowdown
from trainflow.curves.standing import Standing
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.watch import Phase, Status
from trainflow.runs.run import Run

_MOST_NODES = 8


def training_of(run: Run, status: Status, standing: Standing) -> dict[str, Any] | None:
    """None for a run whose trainer has logged nothing that is read. Speed and time left are for a running one."""
    if standing.step is None and not standing.problem:
        return None
    is_running = status.phase is Phase.RUNNING
    final_step, speed = standing.final_step or run.final_step, standing.steps_per_second if is_running else None
    left = (final_step - standing.step) / speed if final_step and speed and standing.step is not None else None
    return {
        "step": standing.step,
        "final_step": final_step,
        "loss": json.dumps(float(standing.loss)) if isinstance(standing.loss, str) else standing.loss,
        "logged": standing.time,
        "steps_per_second": speed,
        "seconds_left": left if left is None or left >= 0 else None,
        "source": standing.source,
        "problem": standing.problem,
        "rollbacks": sum(one.divergence is not None for one in status.attempts),
        "divergences": [asdict(one) | {"text": tell_divergence(run, one)} for one in standing.divergences],
        "slowdowns": [asdict(one) | {"text": tell_slowdown(one, status.attempts)} for one in standing.slowdowns],
        "curve": [[step, loss] for step, loss, _ in standing.outline],
    }


def tell_divergence(run: Run, divergence: Divergence) -> str:
    """What was seen, what was done, and what is left to do."""
    seen, good = f"In attempt {divergence.attempt}, {divergence.what}.", divergence.checkpoint
    if divergence.action != "notify":
        done = "It was rolled back" if divergence.action == "rollback" else "It was stopped, and taken back"
        if not good:
            return f"{seen} {done}, and all its checkpoints are set aside, since none is known from before that."
        return f"{seen} {done} to {good.name}, and the later checkpoints are set aside."
    if not good:
        return f"{seen} It was not stopped, and no checkpoint from before that is known."
    go_back = launch_of(run.folder, option("--from", good.step))
    kept = f"{good.name} is from before that, and is kept"
    return f"{seen} It was not stopped. {kept}. To go back there, once it has no job: {go_back}"


def tell_slowdown(slowdown: Slowdown, attempts: Sequence[Attempt]) -> str:
    """With the nodes on which it began, and those of them that are new."""
    nodes: Mapping[int, list[str]] = {attempt.number: attempt.nodes for attempt in attempts}
    own, before = nodes.get(slowdown.attempt, []), set(nodes.get(slowdown.attempt - 1, []))
    new = [node for node in own if node not in before]
    where = f"in attempt {slowdown.attempt}" + (f", on {_listed(own)}" if own else "")
    where += f" (new there: {_listed(new)})" if before and 0 < len(new) < len(own) else ""
    took = f"a step has taken {slowdown.after:.3g} s, where it took {slowdown.before:.3g} s"
    return f"Since step {slowdown.step}, {took}. That began {where}."


def _listed(nodes: Sequence[str]) -> str:
    others = len(nodes) - _MOST_NODES
    return ", ".join(nodes[:_MOST_NODES]) + (f" and {others} more" if others > 0 else "")
