"""An evaluation of a run's checkpoints."""

from pydantic import Field, PositiveInt

from trainflow.config.fields import Name
from trainflow.config.program import Program
from trainflow.config.recovery import Timeout
from trainflow.config.resources import Resources

_HERE = Resources(executor="local", array_parallelism=1)


class Evaluation(Program):
    """A program that scores a checkpoint, and writes `metrics.json` into `{output_dir}`."""

    name: Name
    """Names its results and its folder."""
    every: PositiveInt = 1
    """Evaluate every Nth checkpoint. The last one is always evaluated."""
    timeout: Timeout | None = None
    """An evaluation that takes longer has failed. One that meets Slurm's time limit is requeued instead."""
    resources: Resources | None = None
    """What it needs, as a job of its own. Without this it runs on the flow's machine."""
    like_trainer: bool = Field(default=False, exclude_if=lambda like: not like)
    """Run with the trainer's `env`, `resources.setup` and `resources.python`, and as a job in its container too."""

    def resources_beside(self, training: Resources) -> Resources:
        """Those that it runs with, in a run that trains with these."""
        own = self.resources or _HERE
        return own.in_environment_of(training) if self.like_trainer else own
