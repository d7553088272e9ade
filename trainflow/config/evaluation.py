"""An evaluation of a run's checkpoints."""

from pydantic import PositiveInt

from trainflow.config.fields import Name
from trainflow.config.program import Program
from trainflow.config.recovery import Timeout
from trainflow.config.resources import Resources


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
