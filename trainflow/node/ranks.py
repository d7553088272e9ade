"""A task's place in its job, in the variables that trainers read."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from trainflow.jobs.folder import Submission
from trainflow.placeholders import SECRET_PARAMS, fill


@dataclass(frozen=True)
class Place:
    rank: int
    local_rank: int
    node_rank: int
    local_world_size: int

    @classmethod
    def of_this_task(cls, submission: Submission) -> Self:
        if submission.executor == "local":
            return cls(int(os.environ["RANK"]), int(os.environ["RANK"]), 0, submission.tasks)
        rank, local_rank, node_rank = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "NODEID"))
        return cls(rank, local_rank, node_rank, len(os.environ["SLURM_GTIDS"].split(",")))


def values_of(shared: Mapping[str, str], place: Place, heartbeat: Path) -> dict[str, str]:
    """All that one rank's placeholders stand for."""
    own = {name: str(number) for name, number in asdict(place).items()}
    return {**shared, **own, "heartbeat": str(heartbeat), **json.loads(os.environ.get(SECRET_PARAMS, "{}"))}


def environment_of(
    values: Mapping[str, str], submission: Submission, work_dir: Path, error_file: Path
) -> dict[str, str]:
    """That of one rank's command."""
    environment = {**default_variables(values, submission), **os.environ, "PWD": str(work_dir)}
    environment |= {f"TRAINFLOW_{name.upper()}": value for name, value in values.items() if "." not in name}
    environment |= torchrun_variables(values, submission) | step_as_job(submission)
    environment["TORCHELASTIC_ERROR_FILE"] = str(error_file)
    return environment | {name: fill(value, values) for name, value in submission.spec.env.items()}


def torchrun_variables(values: Mapping[str, str], submission: Submission) -> dict[str, str]:
    """What torchrun gives its workers.

    TORCHELASTIC_RUN_ID is left out. It tells Lightning that torchrun's agent is there, so that it drops its handling
    of Slurm's signals, and refuses unequal nodes even with the user's own sampler.
    """
    same = "rank", "local_rank", "world_size", "local_world_size", "master_addr", "master_port"
    return {name.upper(): values[name] for name in same} | {
        "GROUP_RANK": values["node_rank"],
        "GROUP_WORLD_SIZE": values["node_count"],
        "ROLE_NAME": "default",
        "ROLE_RANK": values["rank"],
        "ROLE_WORLD_SIZE": values["world_size"],
        "TORCHELASTIC_RESTART_COUNT": str(int(values["attempt"]) - 1),
        "TORCHELASTIC_MAX_RESTARTS": str(submission.spec.limits.max_requeues),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def step_as_job(submission: Submission) -> dict[str, str]:
    """Slurm's variables of the job, rewritten to leave out the spare nodes and the lost ones."""
    if not submission.spec.nodes.spares:
        return {}
    nodes, count = os.environ["SLURM_STEP_NODELIST"], os.environ["SLURM_STEP_NUM_NODES"]
    return {
        "SLURM_JOB_NODELIST": nodes,
        "SLURM_NODELIST": nodes,
        "SLURM_JOB_NUM_NODES": count,
        "SLURM_JOB_CPUS_PER_NODE": os.environ["SLURM_CPUS_ON_NODE"] + ("" if count == "1" else f"(x{count})"),
    }


def default_variables(values: Mapping[str, str], submission: Submission) -> dict[str, str]:
    """Those that the job's own environment overrules.

    Slurm sets no SLURM_NTASKS_PER_NODE where it chose the nodes, and Lightning then refuses the job. On unequal nodes
    that is right: Lightning's sampler takes every node for as large as its own, so it repeats and drops samples.
    """
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    is_even = int(values["local_world_size"]) * int(values["node_count"]) == int(values["world_size"])
    if submission.executor == "slurm" and is_even:
        defaults["SLURM_NTASKS_PER_NODE"] = values["local_world_size"]
    return defaults
