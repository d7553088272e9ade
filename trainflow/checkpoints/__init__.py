"""Which checkpoints are in a folder, and which are complete. Standard library only: the node runner imports it."""

from trainflow.checkpoints.checkpoint import Checkpoint, CheckpointGone
from trainflow.checkpoints.scanner import Scanner, identify

__all__ = ["Checkpoint", "CheckpointGone", "Scanner", "identify"]
