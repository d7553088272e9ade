"""A user's resources, made small. All that says where a job goes, and how it asks for GPUs, stays as it is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from trainflow.config.gpus import Gpus, Per, gpu_request
from trainflow.config.resources import Resources
from trainflow.config.slurm_flags import Value, split_arguments
from trainflow.jobs.slurm_queue import SlurmUnavailable, slurm

MINUTES = 10

_MOST = 2
"""Nodes, and tasks on each."""
_COUNTS = {"nodes", "ntasks", "ntasks-per-node"}
# These hold a job back, send mail, or fit only its full size.
_LEFT_OUT = {"begin", "deadline", "dependency", "hold", "mail-type", "nodefile", "segment", "time-min"}


def brief(resources: Resources) -> Resources:
    """With a short time limit, and nothing that holds the job back."""
    sbatch = {flag: value for flag, value in resources.further_flags.items() if flag not in _LEFT_OUT}
    return resources.model_copy(update={"time": min(resources.time or MINUTES, MINUTES), "sbatch": sbatch})


def shrunk(resources: Resources, most: int = _MOST) -> Resources:
    """At `most` so many nodes with as many tasks each, and a GPU for each task if the user asks for GPUs."""
    nodes = min(resources.node_count or most, most)
    tasks = min(resources.tasks // (resources.node_count or 1), resources.visible_gpus or most, most)
    gpus = _gpus_on_a_node(resources, tasks)
    changes: dict[str, object]
    if resources.node_count:
        on_a_node = str(resources.keyed_gpus.resized(gpus)) if resources.keyed_gpus.count else resources.gpus_per_node
        changes = {"nodes": nodes, "tasks_per_node": tasks, "gpus": None, "gpus_per_node": on_a_node}
    else:  # Slurm chooses the nodes, and gives each task one GPU. So `tasks` and `gpus` count the whole job.
        nodes, changes = 1, {"gpus": str(resources.keyed_gpus.resized(tasks))}
    sbatch: dict[str, Value] = {}
    for flag, value in brief(resources).further_flags.items():
        sbatch[flag] = _resized(flag, value, gpus, nodes) if isinstance(value, str) else value
    if "nodelist" in sbatch:
        sbatch["nodelist"] = _first_nodes(str(sbatch["nodelist"]), nodes)
    changes |= {
        "sbatch": sbatch,
        "srun_args": tuple(_srun_args(resources.srun_args, gpus, nodes)),
        "nodelist": resources.nodelist and _first_nodes(resources.nodelist, nodes),
    }
    return Resources.model_validate(brief(resources).model_copy(update=changes).model_dump(mode="json"))


def _gpus_on_a_node(resources: Resources, tasks: int) -> int:
    requests = [*resources.sbatch_gpus, *resources.srun_gpus]
    asked = [resources.keyed_gpus, *(request.gpus for request in requests)]
    if any(len(gpus.by_type) > 1 for gpus in asked) or any(request.per is Per.SOCKET for request in requests):
        return resources.node_gpus  # There is no telling which to leave out.
    for_each_task = max((request.gpus.count for request in requests if request.per is Per.TASK), default=1)
    return min(resources.node_gpus, tasks * for_each_task)


def _resized(flag: str, value: str, gpus: int, nodes: int) -> str:
    """The flag's value, for this many GPUs on each node. One that counts by the task shrinks by itself."""
    request = gpu_request(flag, value)
    if not request or request.per not in {Per.JOB, Per.NODE} or len(request.gpus.by_type) > 1:
        return value
    wanted: Gpus = request.gpus.resized(min(request.gpus.count, gpus * nodes if request.per is Per.JOB else gpus))
    if flag != "gres":
        return str(wanted)
    return ",".join(f"gpu:{wanted}" if gpu_request(flag, part) else part for part in value.split(","))


def _srun_args(arguments: Sequence[str], gpus: int, nodes: int) -> Iterator[str]:
    flags, rest = split_arguments(arguments)
    for flag, value, written in flags:
        if (resized := _resized(flag, value, gpus, nodes)) != value:
            yield f"--{flag}={resized}"
        elif flag not in _COUNTS:
            yield from written
    yield from rest


def _first_nodes(nodelist: str, count: int) -> str:
    """Before 23.02, Slurm gives a job every node that it lists."""
    with suppress(SlurmUnavailable):
        return ",".join(slurm("scontrol", "show", "hostnames", nodelist).split()[:count])
    return nodelist
