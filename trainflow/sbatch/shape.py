"""How many nodes, tasks, GPUs and CPUs a script's flags come to."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainflow.config.gpus import Gpus, gpu_request
from trainflow.sbatch.flags import ScriptFlag
from trainflow.sbatch.notes import Fate, ScriptNotes

COUNTS = {"nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task"}
GPU_FLAGS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}
_NONE = Gpus({})


@dataclass(frozen=True)
class JobShape:
    nodes: int | None
    """None where Slurm picks nodes for one GPU a task. The numbers below are then those of the whole job."""
    tasks_per_node: int
    gpus_per_node: Gpus
    cpus_per_task: int | None

    @property
    def tasks(self) -> int:
        return self.tasks_per_node * (self.nodes or 1)

    def variables(self) -> dict[str, str]:
        """Those of Slurm's variables that follow from it."""
        numbers = {"NTASKS": self.tasks, "NPROCS": self.tasks, "CPUS_PER_TASK": self.cpus_per_task}
        if self.nodes:
            numbers |= {"NNODES": self.nodes, "JOB_NUM_NODES": self.nodes, "NTASKS_PER_NODE": self.tasks_per_node}
            numbers |= dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), self.gpus_per_node.count)
        return {f"SLURM_{name}": str(number) for name, number in numbers.items() if number}


def allocated_shape(flags: Mapping[str, ScriptFlag], notes: ScriptNotes) -> JobShape:
    """What the directives ask for."""
    nodes, tasks, per_node, per_gpu, cpus = (
        _count(flags.get(name), notes)
        for name in ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task")
    )
    gres, on_a_node, in_all, per_task = (
        _gpus(flags.get(name), notes) for name in ("gres", "gpus-per-node", "gpus", "gpus-per-task")
    )
    on_a_node = on_a_node if on_a_node.count else gres
    if not tasks and not per_node and in_all.count and per_task.count:
        tasks = math.ceil(in_all.count / per_task.count)
    if not nodes and tasks and per_node:
        nodes = math.ceil(tasks / per_node)
    elif not nodes and in_all.count and on_a_node.count:
        nodes = math.ceil(in_all.count / on_a_node.count)
    elif not nodes and tasks and tasks > 1 and not on_a_node.count and (per_task.count == 1 or in_all.count == tasks):
        return JobShape(None, tasks, (per_task if per_task.count else in_all).resized(tasks), cpus)
    elif not nodes:
        nodes = math.ceil(tasks / on_a_node.count) if tasks and on_a_node.count > 1 else 1
        if ((tasks or 1) > 1 or in_all.count > 1) and (flag := flags.get("ntasks") or flags.get("gpus")):
            notes.add(flag.line, Fate.CHECK, str(flag), f"Slurm was free to pick the nodes. The file asks for {nodes}.")
    if not on_a_node.count and in_all.count:
        on_a_node = in_all.resized(_on_each(in_all.count, nodes, flags["gpus"], notes))
    if tasks:
        per_node = _on_each(tasks, nodes, flags.get("ntasks") or flags["gpus"], notes)
    per_node = per_node or (per_gpu or 0) * on_a_node.count or 1
    if not on_a_node.count and per_task.count:
        on_a_node = per_task.resized(per_task.count * per_node)
    return JobShape(nodes, per_node, on_a_node, cpus)


def started_shape(job: JobShape, srun: Mapping[str, ScriptFlag] | None, notes: ScriptNotes) -> JobShape:
    """The same nodes, with the tasks that `srun` starts on them. Without `srun` there is one."""
    if srun is None:
        return _with_tasks(replace(job, nodes=job.nodes or 1), 1, None)
    nodes, tasks, per_node, cpus = (
        _count(srun.get(name), notes) for name in ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task")
    )
    if flag := srun.get("ntasks-per-gpu"):
        per_node = (_count(flag, notes) or 0) * job.gpus_per_node.count
    if job.nodes is None:
        if (tasks or job.tasks) != job.tasks or per_node or nodes:
            flag = next(srun[name] for name in sorted(COUNTS - {"cpus-per-task"}) if name in srun)
            notes.add(flag.line, Fate.LEFT_OUT, str(flag), "one task starts on each GPU. Set nodes and tasks_per_node.")
        return replace(job, cpus_per_task=cpus or job.cpus_per_task)
    nodes = nodes or min(job.nodes, math.ceil(tasks / (per_node or 1)) if tasks else job.nodes)
    if nodes != job.nodes:
        flag = srun.get("nodes") or srun["ntasks"]
        notes.add(flag.line, Fate.CHECK, str(flag), f"the job had {job.nodes} nodes. The file asks for srun's {nodes}.")
    if tasks:
        per_node = _on_each(tasks, nodes, srun["ntasks"], notes)
    return _with_tasks(replace(job, nodes=nodes), per_node or job.tasks_per_node, cpus)


def _with_tasks(job: JobShape, per_node: int, least_cpus: int | None) -> JobShape:
    """The tasks share out all of a node's CPUs, so that the job asks for no fewer than it did."""
    cpus = job.cpus_per_task
    if per_node != job.tasks_per_node and (cpus or per_node < job.tasks_per_node):
        cpus = math.ceil((cpus or 1) * job.tasks_per_node / per_node)
    return replace(job, tasks_per_node=per_node, cpus_per_task=max(cpus or 0, least_cpus or 0) or None)


def _on_each(count: int, nodes: int, flag: ScriptFlag, notes: ScriptNotes) -> int:
    share = math.ceil(count / nodes)
    if count % nodes:
        notes.add(flag.line, Fate.LEFT_OUT, str(flag), f"{nodes} equal nodes cannot have {count}. Each gets {share}.")
    return share


def _count(flag: ScriptFlag | None, notes: ScriptNotes) -> int | None:
    if flag is None:
        return None
    if not (match := re.fullmatch(r"0*([1-9][0-9]{0,6})(?:-([0-9]+))?", flag.value or "")):
        notes.add(flag.line, Fate.LEFT_OUT, str(flag), "this is no number. Write it under `resources`.")
        return None
    if match[2] and match[2] != match[1]:
        notes.add(flag.line, Fate.CHECK, str(flag), f"a run has one size. The file asks for {match[1]}.")
    return int(match[1])


def _gpus(flag: ScriptFlag | None, notes: ScriptNotes) -> Gpus:
    if flag is None:
        return _NONE
    try:
        request = gpu_request(flag.name, flag.value or "")
    except ValueError as error:
        notes.add(flag.line, Fate.LEFT_OUT, str(flag), str(error))
        return _NONE
    return request.gpus if request else _NONE
