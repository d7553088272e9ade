"""What a shell asks of Slurm: a run's resources, cut down to one task."""

import os

from trainflow.config.resources import Resources
from trainflow.drill.shrinking import shrunk
from trainflow.jobs.slurm_request import resource_flags, site_defaults
from trainflow.jobs.work import executor_of

MINUTES = 60

# These would have it wait for a whole node, or are flags of `sbatch` that `srun` lacks.
_LEFT_OUT = {"exclusive", "batch", "get-user-env", "ignore-pbs", "kill-on-invalid-dep", "wait-all-nodes", "mail-user"}


def for_one_rank(resources: Resources, minutes: int | None) -> Resources:
    """One task, with one GPU if the run has any, and with that rank's share of a node's memory and CPUs."""
    if executor_of(resources) == "local":
        return resources
    small, ranks = shrunk(resources, most=1), resources.world_size // (resources.node_count or resources.world_size)
    ranks_of_a_task = resources.world_size // resources.tasks
    changes = {
        "time": minutes or min(resources.time or MINUTES, MINUTES),
        "mem": resources.mem // ranks if resources.mem else None,
        "cpus_per_task": resources.cpus_per_task and max(1, resources.cpus_per_task // ranks_of_a_task),
        "sbatch": {flag: value for flag, value in small.further_flags.items() if flag not in _LEFT_OUT},
    }
    return small.model_copy(update=changes)


def srun_flags(resources: Resources) -> list[str]:
    flags = resource_flags(resources)
    flags |= {flag: os.environ[name] for flag, name in site_defaults(flags).items() if os.environ.get(name)}
    return [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items()]
