"""Plan the data of the whole run."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from tasks.artifacts import Artifacts
from tasks.policy.retries import with_backoff
from trainflow.config.data import Data
from trainflow.shards import make_plan
from trainflow.shards.tables import plan_tables

_MAX_SEGMENTS = 500


# Never cached: the manifests may have changed, and the run folder keeps the plan that a run was launched with.
@task(name="plan_shards", task_run_name="plan shards", cache_policy=NO_CACHE, persist_result=False, **with_backoff(3))
def plan_shards(data: Data, world_size: int) -> dict[str, Any]:
    """Return the plan as `trainflow plan --json` prints it, and show it in the UI."""
    plan = make_plan(data, world_size).to_json()
    for warning in plan["warnings"]:
        get_run_logger().warning("%s", warning)
    show_plan(plan)
    return plan


def show_plan(plan: Mapping[str, Any]) -> None:
    """Show a plan as an artifact of this flow run."""
    Artifacts("").markdown("shard-plan", _markdown(plan), "Which data each checkpoint trains on.")


def _markdown(plan: Mapping[str, Any]) -> str:
    blocks = [f"> **Warning:** {_text(warning)}" for warning in plan["warnings"]]
    for table in plan_tables(plan, _MAX_SEGMENTS):
        lines = [_row(table.header), "|" + " ---: |" * len(table.header), *map(_row, table.rows)]
        blocks += [f"### {table.title}", "\n".join(lines)]
    return "\n\n".join(blocks)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """A path stays text, whatever Markdown or HTML it looks like."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", text.replace("\n", " "))
