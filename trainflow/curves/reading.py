"""Choosing the reader for what a trainer writes."""

from collections.abc import Sequence
from pathlib import Path

from trainflow import disk
from trainflow.curves.jsonl import JsonlReader
from trainflow.curves.logs import LogReader
from trainflow.curves.points import PointReader
from trainflow.curves.tensorboard import TensorBoardReader
from trainflow.jobs.spec import CurveSource


def written_so_far(source: CurveSource) -> int:
    """For `open_reader`. Ask before the trainer starts."""
    try:
        return disk.current_stat(Path(source.jsonl)).st_size if source.jsonl else 0
    except (FileNotFoundError, NotADirectoryError):
        return 0


def open_reader(
    source: CurveSource, logs: Sequence[Path], *, began: float = 0, resume_step: int | None = None, skip: int = 0
) -> PointReader:
    """For one attempt. `source` has absolute paths, and `logs` has the log of each rank.

    What was written before the attempt `began`, and the first `skip` bytes of a JSONL file, are an earlier attempt's.
    Read in the main thread, since only there can a user's pattern be stopped.
    """
    if source.tensorboard:
        return TensorBoardReader(Path(source.tensorboard), source.loss, began)
    if source.jsonl:
        path = Path(source.jsonl)
        return JsonlReader(path, source.loss, source.step, began=began, resume_step=resume_step, skip=skip)
    return LogReader(logs, source.pattern, began, resume_step)
