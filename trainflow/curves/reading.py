"""Choosing the reader for what a trainer writes."""

from collections.abc import Sequence
from pathlib import Path

from trainflow.curves.logs import LogReader
from trainflow.curves.points import PointReader
from trainflow.jobs.spec import CurveSource


def written_so_far(source: CurveSource) -> int:
    """For `open_reader`. Ask before the trainer starts."""
    return 0


def open_reader(
    source: CurveSource, logs: Sequence[Path], *, began: float = 0, resume_step: int | None = None, skip: int = 0
) -> PointReader:
    """For one attempt. `source` has absolute paths, and `logs` has the log of each rank.

    What was written before the attempt `began`, and the first `skip` bytes of a JSONL file, are an earlier attempt's.
    """
    return LogReader(logs, source.pattern, began, resume_step)
