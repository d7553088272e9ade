"""What a job asks of Slurm, or of this machine."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    field_validator,
    model_validator,
)

from trainflow.config.fields import Section, Size, parse_duration

# trainflow finds, requeues and reads a job through these, and the rest have a key of their own.
_OUR_FLAGS = {"array", "chdir", "error", "export", "export-file", "job-name", "open-mode", "output", "signal", "wrap"}
_OUR_FLAGS |= {"clusters", "no-requeue", "parsable", "requeue", "test-only", "wait"}
_KEYED_FLAGS = {"nodes": "nodes", "ntasks": "tasks_per_node", "ntasks-per-node": "tasks_per_node", "time": "time"}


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


Line = Annotated[str, AfterValidator(_one_line)]
NodeList = Annotated[Line, BeforeValidator(_comma_separated)]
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
    """Processes on each node. The default is one per GPU, or one without GPUs. Write 1 for torchrun."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each node."""
    gpus: NonNegativeInt | None = None
    """GPUs in all, one task each. Slurm spreads them over nodes of any size, unless `gpus_per_node` gives the size."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for each task."""
    cpus_per_gpu: PositiveInt | None = None
    """CPUs for each GPU."""
    mem: Size | None = None
    """Memory on each node."""
    mem_per_gpu: Size | None = None
    """Memory for each GPU."""
    time: TimeLimit | None = None
    """The time limit of one attempt, as Slurm spells it (a bare number is minutes) or with a unit."""
    account: Line | None = None
    """The account to charge."""
    partition: NodeList | None = None
    """The partition, or several."""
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
    python: Line | None = None
    """The job's interpreter, Python 3.11 or newer. It need not have trainflow. The default is the one that launches."""
    srun_args: tuple[Line, ...] = ()
    """Further arguments for `srun`. `{work_dir}` is the folder that the command starts in, for a container."""
    sbatch: dict[str, Line | bool] = Field(default_factory=dict)
    """Any further sbatch flags, without their dashes: `{exclusive: true, mail-type: FAIL}`."""
    array_parallelism: PositiveInt = 256
    """How many members of a job array may run at once."""

    @field_validator("sbatch")
    @classmethod
    def _free_flags(cls, flags: dict[str, str | bool]) -> dict[str, str | bool]:
        flags = {flag.lstrip("-").replace("_", "-"): value for flag, value in flags.items()}
        for flag in flags:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", flag):
                raise ValueError(f"{flag!r} is not the long name of an sbatch flag.")
            if flag in _KEYED_FLAGS:
                raise ValueError(f"set --{flag} with the key `{_KEYED_FLAGS[flag]}`, so that trainflow knows of it.")
            if flag in _OUR_FLAGS:
                raise ValueError(f"trainflow needs --{flag} for itself. Remove it.")
        return flags

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for one, other in ("cpus_per_task", "cpus_per_gpu"), ("mem", "mem_per_gpu"):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"Slurm takes {one} or {other}, not both. Remove one.")
        for key in "cpus_per_gpu", "mem_per_gpu":
            if getattr(self, key) is not None and not self.total_gpus:
                raise ValueError(f"{key} needs GPUs. Set gpus or gpus_per_node.")
        if self.gpus:
            if self.gpus % (self.node_count or 1) or self.total_gpus != self.gpus:
                raise ValueError(f"{self.gpus} gpus do not fill whole nodes of that size. Change gpus, or the size.")
            if self.tasks_per_node and self.node_count is None:
                raise ValueError("tasks_per_node with gpus needs the size of a node. Set gpus_per_node or nodes.")
        return self

    @property
    def node_count(self) -> int | None:
        """How many nodes, or None where Slurm chooses."""
        if self.nodes or not self.gpus:
            return self.nodes or 1
        return math.ceil(self.gpus / self.gpus_per_node) if self.gpus_per_node else None

    @property
    def node_gpus(self) -> int:
        """GPUs on each node. Where Slurm chooses the nodes, all of them."""
        if self.gpus and self.gpus_per_node:
            return min(self.gpus, self.gpus_per_node)
        return self.gpus_per_node or (self.gpus or 0) // (self.node_count or 1)

    @property
    def total_gpus(self) -> int:
        return self.node_gpus * (self.node_count or 1)

    @property
    def tasks(self) -> int:
        """How many copies of the command are started."""
        return (self.tasks_per_node or self.node_gpus or 1) * (self.node_count or 1)

    @property
    def world_size(self) -> int:
        """How many ranks read data. One task on a node of several GPUs is a launcher that starts a rank for each."""
        return max(self.total_gpus, self.tasks) if self.tasks_per_node == 1 else self.tasks
