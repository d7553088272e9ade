"""What happens when a job is interrupted, crashes or hangs."""

import signal
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from trainflow.config.fields import Command, Duration, Section


def _signal(name: str) -> str:
    name = "SIG" + name.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in {"SIGKILL", "SIGSTOP"}:
        raise ValueError(f"a trainer cannot handle {name}. Write a signal's name, such as SIGTERM or SIGUSR1.")
    return name


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("must be longer than zero. Leave it out to turn it off.")
    return seconds


Signal = Annotated[str, AfterValidator(_signal)]
Timeout = Annotated[Duration, AfterValidator(_positive)]


class Recovery(Section):
    """How a job gets over interruptions, crashes, hangs and bad nodes."""

    max_failures: PositiveInt = 3
    """Give up once this many failed attempts in a row have brought no new checkpoint."""
    fall_back: NonNegativeInt = 0
    """When all of those resumed from one checkpoint, set it aside and try the one before. At most this many times."""
    max_requeues: NonNegativeInt = 20
    """How often the job may go on after a time limit, a preemption or a lost node. `--retry` starts the count anew."""
    signal: Signal = "SIGTERM"
    """What tells the trainer to save and exit."""
    grace: Duration = 120
    """How long the trainer gets for that. The signal comes this long before the time limit, or halfway if sooner."""
    save_signal: Signal | None = None
    """What tells the trainer to save and go on. `trainflow save` needs it."""
    dependents: NonNegativeInt = 0
    """Queue this many follow-up jobs in place of requeueing, for sites that forbid it."""
    hang_timeout: Timeout | None = None
    """Restart an attempt that prints nothing, writes no checkpoint and does not touch `{heartbeat}` for this long."""
    startup_timeout: Timeout | None = None
    """No attempt counts as hung this soon after its start. The default is twice `hang_timeout`."""
    health_check: Command | None = None
    """Runs on each node before the trainer. A node where it fails is left out of the run's later jobs."""
    bad_node_expiry: Duration = 86400
    """How long a bad node stays out."""
    max_bad_nodes: NonNegativeInt = 16
    """Leave out at most this many bad nodes, and never so many that the job no longer fits its partition."""
