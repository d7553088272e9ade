"""What happens when a job is interrupted, crashes or hangs."""

import signal
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from trainflow.config.fields import Command, Duration, Section, format_duration, parse_duration


def _signal(name: str) -> str:
    name = "SIG" + name.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in {"SIGKILL", "SIGSTOP"}:
        raise ValueError(f"a trainer cannot handle {name}. Write a signal's name, such as SIGTERM or SIGUSR1.")
    return name


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("must be longer than zero. Leave it out for the default.")
    return seconds


def _timeout_or_off(value: object) -> float | Literal[False]:
    try:
        return False if value is False else _positive(parse_duration(value))
    except ValueError as error:
        raise ValueError(f"{error} To turn it off, write false.") from None


Signal = Annotated[str, AfterValidator(_signal)]
Timeout = Annotated[Duration, AfterValidator(_positive)]
TimeoutOrOff = Annotated[
    float | Literal[False],
    PlainValidator(_timeout_or_off, json_schema_input_type=str | Literal[False]),
    PlainSerializer(lambda seconds: seconds and format_duration(seconds), return_type=str | Literal[False]),
]


class Recovery(Section):
    """How a job gets over interruptions, crashes, hangs and bad nodes."""

    max_failures: PositiveInt = 3
    """Give up once this many failed attempts in a row have brought no new checkpoint."""
    fall_back: NonNegativeInt = 0
    """When all of those resumed from one checkpoint, set it aside and try the one before. At most this many times."""
    on_divergence: Literal["notify", "stop", "rollback"] = "notify"
    """What follows a loss that stays NaN, or a spike that does not come back.

    `rollback` sets the later checkpoints aside and restarts from the last one before it. `stop` does not restart.
    """
    max_rollbacks: PositiveInt = 3
    """Give up once this many rollbacks in a row have not got the run past its divergence."""
    max_requeues: NonNegativeInt = 20
    """How often the job may go on after a time limit, a preemption or a lost node. `--retry` starts the count anew.

    Unless you write a value, only those in a row that bring no new checkpoint count.
    """
    in_place: bool = True
    """Restart in the same allocation after a crash or a hang. Otherwise those take a new job, or a requeue."""
    spare_nodes: NonNegativeInt = 0
    """Ask Slurm for this many more nodes than the trainer uses, to take the place of those that fail."""
    final_exit_statuses: tuple[Annotated[int, Field(ge=1, le=255)], ...] = ()
    """A trainer that exits with one of these is not started again."""
    signal: Signal = "SIGTERM"
    """What tells the trainer to save and exit."""
    grace: Duration = 120
    """How long the trainer gets for that. The signal comes this long before the time limit, or halfway if sooner."""
    save_signal: Signal | None = None
    """What tells the trainer to save and go on. `trainflow save` needs it."""
    dependents: NonNegativeInt = 0
    """Queue this many follow-up jobs in place of requeueing, for sites that forbid it."""
    hang_timeout: TimeoutOrOff | None = None
    """Restart an attempt that prints nothing, writes no checkpoint and does not touch `{heartbeat}` for this long.

    The default is learned from the run, and is at least 15 minutes. `false` turns hang detection off.
    """
    startup_timeout: Timeout | None = None
    """No attempt counts as hung this soon after its start. The default is twice the hang timeout."""
    health_check: Command | None = None
    """Runs on each node before the trainer. A node where it fails is swapped for a spare, or left out."""
    bad_node_expiry: Duration = 86400
    """How long a bad node stays out."""
    max_bad_nodes: NonNegativeInt = 16
    """Leave out at most this many bad nodes, and never so many that the job no longer fits its partition."""

    @property
    def counts_all_requeues(self) -> bool:
        """Whether the user wrote `max_requeues`."""
        return "max_requeues" in self.model_fields_set

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Read back, the default of `max_requeues` must not pass for a value that the user wrote."""
        return {key: value for key, value in dump(self).items() if key != "max_requeues" or self.counts_all_requeues}
