"""`jobs/curve/standing.json`: how a run's curve stands. Each attempt's recorder takes it over from the one before.

It has a folder of its own, since a change in `jobs/` has every node read its records, and a flow ask Slurm.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from trainflow import disk
from trainflow.curves.speed import Slowdown
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.folder import JobFolder
from trainflow.records import read_if_there, write_record

RECORD = "curve/standing.json"


@dataclass(frozen=True)
class Standing:
    """It is small, so that `status` and a flow need not read the curve."""

    attempt: int = 0
    """The last that has logged a step."""
    source: str = ""
    step: int | None = None
    loss: float | str | None = None
    """Text where it is not finite."""
    time: float | None = None
    """When that step was logged."""
    steps_per_second: float | None = None
    final_step: int | None = None
    """As the trainer has told it."""
    usual_pace: float | None = None
    """Seconds for a step, with this many `tasks`."""
    tasks: int = 0
    proven: int | None = None
    """The number of the last checkpoint that a good loss has been logged after."""
    gap: float = 0
    """Seconds from one logged step to the next, lately."""
    problem: str = ""
    """What keeps the curve from being read."""
    divergences: list[Divergence] = field(default_factory=list)
    slowdowns: list[Slowdown] = field(default_factory=list)
    outline: list[list[Any]] = field(default_factory=list)
    """See `CurveOutline`."""

    @property
    def is_left_diverged(self) -> bool:
        """Whether it has trained on after a divergence, and no checkpoint since has turned out good."""
        last = self.divergences[-1] if self.divergences else None
        if not last or last.action != "notify":
            return False
        return (self.proven or 0) <= (last.checkpoint.step if last.checkpoint else 0)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        divergences = [Divergence.from_json(one) for one in fields["divergences"]]
        return cls(
            **{**fields, "divergences": divergences, "slowdowns": [Slowdown(**one) for one in fields["slowdowns"]]}
        )


def read_standing(folder: JobFolder) -> Standing:
    return Standing.from_json(fields) if (fields := read_if_there(folder.records / RECORD)) else Standing()


def write_standing(folder: JobFolder, standing: Standing) -> None:
    disk.make_folder((path := folder.records / RECORD).parent, parents=False)
    write_record(path, asdict(standing), make_folder=False)
