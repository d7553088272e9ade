"""What the node runner is told about a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Limits:
    """`trainflow.config.recovery.Recovery` describes these. Times are seconds."""

    max_failures: int = 1
    max_requeues: int = 20
    signal: str = "SIGTERM"
    grace: float = 30
    save_signal: str | None = None
    dependents: int = 0
    hang_timeout: float | None = None
    startup_timeout: float | None = None
    health_check: list[str] | None = None
    timeout: float | None = None
    """An attempt that takes longer has failed, where one that meets Slurm's time limit goes on."""
    fall_back: int = 0
    counts_from: int = 0
    """The first attempt whose failure counts. Those before it resumed from a checkpoint that has been set aside."""
    in_place: bool = False
    final_statuses: list[int] = field(default_factory=list)
    requeues_in_a_row: bool = False
    """Whether `max_requeues` counts only the interruptions since the last new checkpoint."""
    least_hang_timeout: float | None = None
    """Without a `hang_timeout`, one is learned that is at least this."""
    max_rollbacks: int = 0
    """How many in a row may bring no progress. With 0, the first divergence that ends an attempt ends the run."""


@dataclass(frozen=True)
class Nodes:
    """How a job picks its nodes."""

    count: int | None = None
    """How many the command runs on. None is all that Slurm chooses."""
    spares: int = 0
    exclude: str = ""
    """Those that the user has excluded, as Slurm spells them."""
    bad_expiry: float = 0
    most_bad: int = 0
    gpus: dict[str, int] = field(default_factory=dict)
    """What each must have, by type. The empty type is any."""


@dataclass(frozen=True)
class CurveSource:
    """`trainflow.config.metrics.Metrics` describes these. With none of the first three, the usual lines are read."""

    pattern: str | None = None
    tensorboard: str | None = None
    jsonl: str | None = None
    loss: str | None = None
    step: str | None = None


@dataclass(frozen=True)
class Guarding:
    """How a trainer's curve is read, and what is done when it diverges."""

    source: CurveSource = field(default_factory=CurveSource)
    spike: float | None = 1.5
    patience: int = 40
    on_divergence: Literal["notify", "stop", "rollback"] = "notify"

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "source": CurveSource(**fields["source"])})


@dataclass(frozen=True)
class Training:
    """Where a trainer saves, which tells where it resumes and whether it got anywhere."""

    checkpoint_dir: str
    layout: str | dict[str, Any]
    final_step: int | None = None
    start_args: list[str] = field(default_factory=list)
    resume_args: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """Folders that may lie among the checkpoints, and whose weights are not the trainer's."""
    planned_from: int = 0
    """Before this step, the plan may be for other ranks or other data."""


@dataclass(frozen=True)
class Spec:
    """A job's command, and all that it is run with."""

    command: list[str]
    work_dir: str
    env: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    """Each is both a `{name}` placeholder and the variable `TRAINFLOW_NAME`. A `params.NAME` is no variable."""
    limits: Limits = field(default_factory=Limits)
    training: Training | None = None
    node_local: bool = False
    nodes: Nodes = field(default_factory=Nodes)
    guarding: Guarding | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        training = fields["training"] and Training(**fields["training"])
        limits, nodes = Limits(**fields["limits"]), Nodes(**fields.get("nodes", {}))
        guarding = fields.get("guarding") and Guarding.from_json(fields["guarding"])
        return cls(**{**fields, "limits": limits, "training": training, "nodes": nodes, "guarding": guarding})

    def arguments(self, resumes: bool) -> list[str]:
        """The whole command, with its placeholders."""
        if not self.training:
            return self.command
        return self.command + (self.training.resume_args if resumes else self.training.start_args)


def warning_seconds(grace: float, time_limit: float | None) -> float:
    """How long before its time limit a job is warned. A warning at the very start would never let it train."""
    return min(grace, time_limit / 2) if time_limit else grace
