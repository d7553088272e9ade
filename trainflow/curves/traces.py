"""Each attempt's part of the curve, as its job has recorded it.

logs/attempt-N/steps.jsonl   a header, and then a list of points on each line, as `[step, time, loss, others]`
logs/attempt-N/saves.jsonl   a line for each checkpoint that no earlier attempt has recorded; of two, the last counts

Both are only appended to, so a kill costs at most their last line.
"""

import json
import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.curves.points import MOST_VALUES, Point, Save
from trainflow.errors import TrainflowError
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.folder import JobFolder
from trainflow.records import FORMAT

STEPS, SAVES = "steps.jsonl", "saves.jsonl"


@dataclass
class Trace:
    """One attempt's points, by column. Their steps rise."""

    attempt: int
    after: int
    """The logged step that it went on from."""
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[float]" = field(default_factory=lambda: array("d"))
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    others: "dict[str, array[float]]" = field(default_factory=dict)
    """NaN where a point lacks the value."""
    until: float = math.inf
    """A later attempt went back to this step, and trained those after it again."""

    @property
    def surviving(self) -> int:
        """How many of its first points are part of the run's curve."""
        return bisect_right(self.steps, self.until)

    def add(self, points: Iterable[Sequence[Any]]) -> None:
        for step, when, loss, others in points:
            for name in others.keys() - self.others.keys():
                if len(self.others) < MOST_VALUES:
                    self.others[name] = array("d", [math.nan]) * len(self.steps)
            for name, values in self.others.items():
                values.append(others.get(name, math.nan))
            self.steps.append(step)
            self.times.append(when)
            self.losses.append(loss)


@dataclass(frozen=True)
class Curve:
    """All that is recorded of a run's training."""

    traces: list[Trace]
    saves: list[Save]
    """Those that are not set aside."""
    divergences: list[Divergence]

    @property
    def others(self) -> list[str]:
        """The names of the values beside the loss."""
        return sorted({name for trace in self.traces for name in trace.others})


def path_of(folder: JobFolder, attempt: int, name: str) -> Path:
    return folder.rank_log(attempt, 0).with_name(name)


def header_line(after: int) -> str:
    return json.dumps({"format": FORMAT, "after": after}) + "\n"


def points_line(points: Sequence[Point]) -> str:
    return json.dumps(points, separators=(",", ":")) + "\n"


def save_line(save: Save) -> str:
    return json.dumps(asdict(save)) + "\n"


def read_traces(folder: JobFolder) -> list[Trace]:
    """Of each attempt that has logged a step, oldest first."""
    return list(traces_before(folder, folder.last("attempt") + 1))[::-1]


def traces_before(folder: JobFolder, attempt: int, until: float = math.inf) -> Iterator[Trace]:
    """Newest first. `until` is the step that this attempt goes on from."""
    for number in range(attempt - 1, 0, -1):
        trace = disk.patiently(_read_trace, folder, number, until)
        if trace and trace.steps:
            until = min(until, trace.after)
            yield trace


def read_saves(folder: JobFolder) -> list[Save]:
    """Every checkpoint that a job has seen beside a curve, whatever has become of it. In the order of their saving."""
    paths = (path_of(folder, number, SAVES) for number in range(1, folder.last("attempt") + 1))
    saves = {fields["name"]: Save(**fields) for path in paths for fields in disk.patiently(_all_lines, path)}
    return sorted(saves.values(), key=lambda save: (save.time, save.step))


def _read_trace(folder: JobFolder, attempt: int, until: float) -> Trace | None:
    lines = _lines(path := path_of(folder, attempt, STEPS))
    if not isinstance(header := next(lines, None), dict):
        return None
    if header["format"] != FORMAT:
        raise TrainflowError(f"{path} has format {header['format']}, and this trainflow reads {FORMAT}.")
    trace = Trace(attempt, header["after"], until=until)
    for points in lines:
        trace.add(points)
    return trace


def _all_lines(path: Path) -> list[Any]:
    return list(_lines(path))


def _lines(path: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError), disk.afresh(lambda path: path.open("rb"), path) as file:
        for line in file:
            with suppress(ValueError):  # It was cut short, by a kill or a full disk.
                yield json.loads(line)
