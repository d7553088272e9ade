"""Resources of which a part would be lost on the way to a job.

What cannot run as it is written is refused at a launch, so that a stored run still opens. The rest gets a warning.
"""

import os
import re
from collections.abc import Iterator

from trainflow.config.gpus import GpuRequest, Per, gpu_request
from trainflow.config.paths import expand, naming
from trainflow.config.resources import Resources, require_free
from trainflow.config.slurm_flags import Value, exports_all, flags_among, full_name, meaning, takes_a_value
from trainflow.errors import InputError
from trainflow.jobs.slurm_request import keyed_flags, resource_flags

_SUBMIT_NOTHING = {"help", "usage", "version"}
_EITHER_OR = ("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu")
_FOR_A_SHELL = re.compile(r"\$[A-Za-z_]\w*|\$\{\w+\}|(?<![^,:])~(?=/)")
_COUNT_TASKS = "set the number of tasks with the keys `nodes` and `tasks_per_node`, so that trainflow knows of it."


def check_consistent(resources: Resources) -> None:
    """What matters on any executor."""
    if resources.python and not os.path.lexists(resources.python):
        with naming("resources.python"):
            expand(resources.python)
    for flag, value in resources.further_flags.items():
        with naming(f"resources.sbatch.{flag}"):
            if isinstance(value, str) and (request := gpu_request(flag, value)):
                _check_job_gpus(resources, request)
    for flag, value in flags_among(resources.srun_args):
        with naming(f"resources.srun_args: --{flag}"):
            if request := gpu_request(flag, value):
                _check_step_gpus(resources, request)


def check_flags(resources: Resources) -> None:
    """What matters to Slurm alone."""
    for flag, value in resources.further_flags.items():
        with naming(f"resources.sbatch.{flag}"):
            _check_sbatch_flag(flag, value)
    given = resource_flags(resources)
    for flags in _EITHER_OR:
        if len(both := [f"--{flag}" for flag in flags if flag in given]) > 1:
            raise InputError(f"resources.sbatch: Slurm takes {both[0]} or {both[1]}, not both. Remove one.")
    for flag, value in flags_among(resources.srun_args):
        counts = flag in {"nodes", "ntasks", "ntasks-per-node"}
        wanted = resources.tasks if flag == "ntasks" else given.get(flag, value)
        if counts and value != str(wanted):
            raise InputError(f"resources.srun_args: --{flag}: {_COUNT_TASKS}")


def doubts(resources: Resources) -> Iterator[str]:
    """A warning for each setting that Slurm will not get, or that may not mean what it seems to."""
    yield from _left_out(resources)
    for flag, value in resources.further_flags.items():
        yield from _misread(f"resources.sbatch.{flag}", flag, value)
    for flag, value in flags_among(resources.srun_args):
        yield from _misread(f"resources.srun_args: --{flag}", flag, value)
    if not resources.tasks_per_node and resources.world_size != resources.tasks:
        flag, gpus = (*resources.sbatch_gpus, *resources.srun_gpus)[0].flag, resources.visible_gpus
        yield (
            f"resources: --{flag} asks for {gpus} GPUs on each node, where one task starts and counts as {gpus} ranks. "
            f"Write tasks_per_node: 1 if it starts them, as torchrun does, or gpus_per_node: {gpus} for a task on each."
        )


def _left_out(resources: Resources) -> Iterator[str]:
    flags = resource_flags(resources)
    for flag, value in keyed_flags(resources).items():
        if flag != "exclude" and str(flags[flag]) != str(value):
            yield f"resources.sbatch.{flag}: {flags[flag]} replaces {value}, which a key asks for. Remove one."
    for spelling, value in resources.sbatch.items():
        flag = full_name(spelling)
        if value in (None, "") and not meaning(flag, value):
            yield f"resources.sbatch.{spelling} has no value, and is left out. Write one, or true, or false."
        elif meaning(flag, value) != resources.further_flags.get(flag, False):
            yield f"resources.sbatch.{spelling} is left out, since --{flag} is given under two names. Remove one."
    if any(re.search(r"^\s*#SBATCH\b", lines, re.MULTILINE) for lines in resources.setup):
        yield "resources.setup: Slurm reads no #SBATCH line here. Put its flag under `sbatch`."


def _misread(place: str, flag: str, value: Value) -> Iterator[str]:
    if for_a_shell := _FOR_A_SHELL.search(str(value)):
        yield f"{place}: no shell reads this, so Slurm gets {for_a_shell[0]} as it stands. Write it out."
    if flag == "export" and not exports_all(value):
        yield f"{place}: the tasks get no other variable, nor those of `setup`. Start the list with ALL."


def _check_sbatch_flag(flag: str, value: Value) -> None:
    require_free(flag, value)
    if flag in _SUBMIT_NOTHING:
        raise ValueError(f"with --{flag}, sbatch submits nothing. Remove it.")
    if flag == "ntasks-per-gpu":
        raise ValueError(_COUNT_TASKS)
    if value is True and takes_a_value(flag):
        raise ValueError(f"--{flag} needs a value, and would take the next flag for it. Write one in place of true.")


def _check_job_gpus(resources: Resources, request: GpuRequest) -> None:
    _require_countable(resources, request)
    count, wanted = resources.on_each_node(request), resources.node_gpus
    if resources.keyed_gpus.count == 0 and 0 in (resources.gpus, resources.gpus_per_node):
        wanted = 0
    # Where Slurm chooses the nodes, a flag may still say how large they are.
    sizes_the_nodes = not resources.node_count and request.per in {Per.NODE, Per.SOCKET}
    if count != wanted and not (sizes_the_nodes and count and wanted % count == 0):
        raise ValueError(_disagreement(resources, count, wanted))
    for other in resources.keyed_gpus, *(one.gpus for one in resources.sbatch_gpus):
        # A flag without a type would stand in for the key, or be the one that Slurm goes by.
        if other.types and other.resized(1) != request.gpus.resized(1):
            raise ValueError(f"this asks for {request.gpus}, and another setting for {other}. Ask for GPUs once.")


def _check_step_gpus(resources: Resources, request: GpuRequest) -> None:
    _require_countable(resources, request)
    if (count := resources.on_each_node(request)) > resources.node_gpus:
        raise ValueError(_disagreement(resources, count, resources.node_gpus))


def _require_countable(resources: Resources, request: GpuRequest) -> None:
    count, nodes = request.gpus.count, resources.node_count or 1
    if request.per is Per.JOB and count % nodes:
        raise ValueError(f"{count} GPUs do not divide among {nodes} nodes. Write gpus_per_node instead.")
    if request.per is Per.SOCKET and count and not resources.on_each_node(request):
        raise ValueError("these GPUs cannot be counted without sockets-per-node. Write gpus_per_node instead.")
    if len(request.gpus.by_type) > 1 and request.per is not Per.NODE:
        raise ValueError("GPUs of several types are counted by the node. Write gpus_per_node instead.")


def _disagreement(resources: Resources, count: int, wanted: int) -> str:
    where = "on each node" if resources.node_count else "in all"
    return (
        f"this comes to {count} GPUs {where}, and another setting to {wanted}. "
        "Ask for them once, with gpus or gpus_per_node, which take a type as in a100:4."
    )
