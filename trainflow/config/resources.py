"""What a job asks of Slurm, or of this machine.

A run's stored config is read by this model, so it must go on taking all that it ever took. What is refused at a launch
only is in `trainflow.jobs.conflicts`.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PositiveInt,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trainflow.config.fields import Section, Size, parse_duration
from trainflow.config.gpus import GpuCount, GpuRequest, Gpus, Per, gpu_request
from trainflow.config.paths import expand
from trainflow.config.slurm_flags import (
    Value,
    exports_all,
    flags_among,
    full_name,
    is_container_flag,
    meaning,
    split_arguments,
)

# trainflow finds, requeues and reads a job through these, and the rest have a key of their own.
_OUR_FLAGS = {"array", "chdir", "error", "export-file", "job-name", "open-mode", "output", "signal", "wrap"}
_OUR_FLAGS |= {"no-requeue", "parsable", "requeue", "test-only", "wait"}
_KEYED_FLAGS = {"nodes": "nodes", "ntasks": "tasks_per_node", "ntasks-per-node": "tasks_per_node", "time": "time"}
_KEYED_FLAGS |= {"clusters": "cluster"}


def _minutes(value: object) -> int:
    """Read a time limit as Slurm does, or with a unit."""
    text = str(value).strip()
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)):
        try:
            return math.ceil(parse_duration(text) / 60)
        except ValueError:
            raise ValueError(f"{text!r} is not a time limit. Write 12:00:00, 2-00:00:00, 90m, or minutes.") from None
    days, *clock = match.groups()
    parts = [int(part) for part in clock if part is not None]
    hours, minutes, seconds = [*parts, 0, 0][:3] if days or len(parts) == 3 else [0, *parts, 0][:3]
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


def _one_line(text: str) -> str:
    if re.search(r"[\0\r\n\\]", text):
        raise ValueError("sbatch cannot take a line break or a backslash here. Remove it.")
    return text


def _comma_separated(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _flag_value(value: object, info: ValidationInfo) -> object:
    """In a file, a number is refused here and then read again as it was typed, since `1.10` is not `1.1`."""
    if isinstance(value, list | tuple) and all(type(item) in (str, int) for item in value):
        return ",".join(map(str, value))
    if isinstance(value, list | tuple | dict):
        raise ValueError("a flag takes text, true, false or a list of words. Write it as Slurm spells it, in quotes.")
    if type(value) in (int, float) and not info.context:
        return str(value)
    return value


def _zero_needs_no_unit(value: object) -> object:
    return "0G" if str(value).strip() == "0" else value


def _expanded_if_possible(path: str) -> str:
    with suppress(ValueError):
        return expand(path)
    return path


def require_free(flag: str, value: Value | None) -> None:
    """Refuse an sbatch flag that trainflow sets itself."""
    if flag in _KEYED_FLAGS:
        raise ValueError(f"set --{flag} with the key `{_KEYED_FLAGS[flag]}`, so that trainflow knows of it.")
    if flag in _OUR_FLAGS:
        raise ValueError(f"trainflow needs --{flag} for itself. Remove it.")
    if flag == "export" and not exports_all(value):
        raise ValueError("a job gets the whole environment, so --export starts with ALL. Set variables under `env`.")


def _gpu_requests(flags: Iterable[tuple[str, Value]]) -> list[GpuRequest]:
    requests = []
    for flag, value in flags:
        with suppress(ValueError):  # A launch refuses it.
            if isinstance(value, str) and (request := gpu_request(flag, value)):
                requests.append(request)
    return requests


Line = Annotated[str, AfterValidator(_one_line)]
NodeList = Annotated[Line, BeforeValidator(_comma_separated)]
FlagValue = Annotated[Line | StrictBool | None, BeforeValidator(_flag_value)]
Memory = Annotated[Size, BeforeValidator(_zero_needs_no_unit, json_schema_input_type=str)]
Interpreter = Annotated[Line, AfterValidator(_expanded_if_possible)]
TimeLimit = Annotated[
    PositiveInt,
    BeforeValidator(_minutes, json_schema_input_type=str),
    PlainSerializer(lambda minutes: f"{minutes // 60}:{minutes % 60:02}:00", return_type=str),
]


class Resources(Section):
    """What a job needs. Whatever is left out is not passed to Slurm."""

    executor: Literal["auto", "local", "slurm"] = "auto"
    """Where the job runs. `auto` is Slurm where `sbatch` exists, else this machine."""
    nodes: PositiveInt | None = None
    """How many nodes."""
    tasks_per_node: PositiveInt | None = None
    """Processes on each node. The default is one per GPU of `gpus` or `gpus_per_node`, or one. Write 1 for torchrun."""
    gpus_per_node: GpuCount | None = None
    """GPUs on each node: `4`, or with their type, `a100:4`."""
    gpus: GpuCount | None = None
    """GPUs in all, `16` or `h100:16`, one task each. Slurm picks nodes of any size, unless `gpus_per_node` is set."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for each task."""
    cpus_per_gpu: PositiveInt | None = None
    """CPUs for each GPU."""
    mem: Memory | None = None
    """Memory on each node. 0 is all of it."""
    mem_per_gpu: Size | None = None
    """Memory for each GPU."""
    time: TimeLimit | None = None
    """The time limit of one attempt, as Slurm spells it (a bare number is minutes) or with a unit."""
    account: Line | None = None
    """The account to charge."""
    partition: NodeList | None = None
    """The partition, or several."""
    cluster: NodeList | None = None
    """At a site with several, the cluster, or those to pick the soonest from. The default is `SLURM_CLUSTERS`."""
    qos: Line | None = None
    """The quality of service."""
    constraint: Line | None = None
    """Features that the nodes must have."""
    comment: Line | None = None
    """A comment on the job."""
    exclude: NodeList | None = None
    """Nodes to avoid."""
    nodelist: NodeList | None = None
    """Nodes to use."""
    setup: tuple[str, ...] = ()
    """Shell lines that run before the tasks start, such as `module load cuda`."""
    python: Interpreter | None = None
    """The job's interpreter, Python 3.11 or newer. It need not have trainflow. The default is the one that launches."""
    srun_args: tuple[Line, ...] = ()
    """Further arguments for `srun`. `{work_dir}` is the folder that the command starts in, for a container."""
    sbatch: dict[str, FlagValue] = Field(default_factory=dict)
    """Any further sbatch flags, without their dashes: `{exclusive: true, mail-type: [END, FAIL], nice: 1}`."""
    array_parallelism: PositiveInt = 256
    """How many members of a job array may run at once."""

    @field_validator("sbatch")
    @classmethod
    def _free_flags(cls, given: dict[str, Value | None]) -> dict[str, Value | None]:
        flags: dict[str, Value | None] = {}
        for spelling, value in given.items():
            flag = spelling.lstrip("-").replace("_", "-")
            if not re.fullmatch(r"[a-z][a-z0-9-]+", flag):
                raise ValueError(f"{flag!r} is not the long name of an sbatch flag.")
            require_free(flag, value)
            if flags.setdefault(flag, value) != value:
                raise ValueError(f"--{flag} is given twice, once as {spelling}. Spell it one way.")
        return flags

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for one, other in ("cpus_per_task", "cpus_per_gpu"), ("mem", "mem_per_gpu"):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"Slurm takes {one} or {other}, not both. Remove one.")
        for key in "cpus_per_gpu", "mem_per_gpu":
            if getattr(self, key) is not None and not self.total_gpus:
                raise ValueError(f"{key} needs GPUs. Set gpus or gpus_per_node.")
        in_all, on_a_node = Gpus.parse(self.gpus), Gpus.parse(self.gpus_per_node)
        if in_all.count:
            if len(in_all.by_type) > 1 or len(on_a_node.by_type) > 1:
                raise ValueError("gpus is for GPUs of one type. Write nodes and gpus_per_node for several.")
            if len(in_all.types | on_a_node.types) > 1:
                raise ValueError("gpus and gpus_per_node name different types. Write the type once.")
            if self.total_gpus != in_all.count:
                raise ValueError(f"{self.gpus} gpus do not fill whole nodes of that size. Change gpus, or the size.")
            if self.tasks_per_node and self.node_count is None:
                raise ValueError("tasks_per_node with gpus needs the size of a node. Set gpus_per_node or nodes.")
        return self

    @property
    def further_flags(self) -> dict[str, Value]:
        """`sbatch` as Slurm is to get it, by full names, and without the flags that are switched off."""
        named = ((full_name(flag), value) for flag, value in self.sbatch.items())
        return {flag: meant for flag, value in named if (meant := meaning(flag, value)) is not False}

    @property
    def has_container(self) -> bool:
        """Or another program that `srun_args` wrap the command in, and that may show it other files."""
        flags, wrapper = split_arguments(self.srun_args)
        return bool(wrapper) or any(map(is_container_flag, [*self.further_flags, *(flag for flag, _, _ in flags)]))

    @property
    def sbatch_gpus(self) -> list[GpuRequest]:
        return _gpu_requests(self.further_flags.items())

    @property
    def srun_gpus(self) -> list[GpuRequest]:
        return _gpu_requests(flags_among(self.srun_args))

    @property
    def keyed_gpus(self) -> Gpus:
        """What `gpus` and `gpus_per_node` ask for on each node. Where Slurm chooses the nodes, all of them."""
        in_all, on_a_node = Gpus.parse(self.gpus), Gpus.parse(self.gpus_per_node)
        if not in_all.count:
            return on_a_node
        count = min(in_all.count, on_a_node.count) or in_all.count // (self.node_count or 1)
        return (on_a_node if on_a_node.types else in_all).resized(count)

    @property
    def node_count(self) -> int | None:
        """How many nodes, or None where Slurm chooses."""
        in_all, on_a_node = Gpus.parse(self.gpus).count, Gpus.parse(self.gpus_per_node).count
        if self.nodes or not in_all:
            return self.nodes or 1
        return math.ceil(in_all / on_a_node) if on_a_node else None

    @property
    def node_gpus(self) -> int:
        """GPUs on each node, however they were asked for. Where Slurm chooses the nodes, all of them."""
        by_flags = (self.on_each_node(request) for request in (*self.sbatch_gpus, *self.srun_gpus))
        return self.keyed_gpus.count or next(filter(None, by_flags), 0)

    @property
    def visible_gpus(self) -> int:
        """As `node_gpus`, less those that `srun_args` keeps from the tasks."""
        return min([self.node_gpus, *map(self.on_each_node, self.srun_gpus)])

    @property
    def total_gpus(self) -> int:
        return self.node_gpus * (self.node_count or 1)

    @property
    def tasks(self) -> int:
        """How many copies of the command are started. As in Slurm, GPUs that a flag asks for add none."""
        return (self.tasks_per_node or self.keyed_gpus.count or 1) * (self.node_count or 1)

    @property
    def world_size(self) -> int:
        """How many ranks read data. One task on a node of several GPUs is a launcher that starts a rank for each."""
        return self.tasks * max(1, self.visible_gpus) if self.tasks == self.node_count else self.tasks

    def on_each_node(self, request: GpuRequest) -> int:
        """What a flag comes to, as `node_gpus` counts."""
        count, nodes = request.gpus.count, self.node_count or 1
        match request.per:
            case Per.JOB:
                return count // nodes
            case Per.NODE:
                return count
            case Per.TASK:
                return count * self.tasks // nodes
            case Per.SOCKET:
                sockets = str(self.further_flags.get("sockets-per-node"))
                return count * int(sockets) if sockets.isdecimal() else 0

    def with_spares(self, spares: int) -> Self:
        """The whole allocation. GPUs are asked for by the node, since a step on fewer nodes inherits the request."""
        if not self.node_count:
            return self
        in_all = {request.flag for request in self.sbatch_gpus if request.per is Per.JOB}
        typed = next((one.gpus for one in self.sbatch_gpus if one.gpus.types), Gpus({}))
        gpus = self.keyed_gpus if self.keyed_gpus.count or not in_all else typed.resized(self.node_gpus)
        changes = {
            "nodes": self.node_count + spares,
            "tasks_per_node": self.tasks // self.node_count,
            "gpus": None,
            "gpus_per_node": str(gpus) if gpus.types else gpus.count or None,
            "sbatch": {flag: value for flag, value in self.further_flags.items() if flag not in in_all},
        }
        return self.model_copy(update=changes)

    def in_environment_of(self, other: "Resources") -> Self:
        """With its setup before this one's own, and with its Python and its container unless this one has them."""
        changes: dict[str, object] = {"setup": (*other.setup, *self.setup), "python": self.python or other.python}
        if not self.has_container:
            flags, wrapper = split_arguments(other.srun_args)
            container = [word for flag, _, words in flags if is_container_flag(flag) for word in words]
            sbatch = {flag: value for flag, value in other.further_flags.items() if is_container_flag(flag)}
            changes |= {"srun_args": (*self.srun_args, *container, *wrapper), "sbatch": sbatch | self.sbatch}
        return self.model_copy(update=changes)

    def for_one_node(self) -> Self:
        """One task on one of the nodes, with that node's GPUs."""
        sbatch = self.further_flags
        for request in self.sbatch_gpus:
            if request.per is Per.JOB:
                sbatch[request.flag] = str(request.gpus.resized(self.on_each_node(request)))
        gpus = str(self.keyed_gpus) if self.keyed_gpus.types else self.keyed_gpus.count or None
        changes = {"nodes": 1, "tasks_per_node": 1, "gpus": None, "gpus_per_node": gpus, "sbatch": sbatch}
        return self.model_copy(update=changes)
