"""A run's stretches, added up."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.divergence import Divergence
from trainflow.runs.goodput.timing import Timing
from trainflow.runs.goodput.uses import MEASURES, METHODS, RECORDED, Stretch, Use

_ALWAYS = {Use.QUEUED, Use.STARTING, Use.PRODUCTIVE, Use.UNSAVED, Use.LOST, Use.HUNG, Use.NO_JOB}
"""The parts that a run without a curve has too."""
_OF_STEPS = {Use.PRODUCTIVE, Use.UNSAVED, Use.LOST, Use.ROLLED_BACK}


@dataclass(frozen=True)
class Remedy:
    """One of a run's largest losses of time, and what would cut it."""

    use: Use
    seconds: float
    setting: str | None
    """A key of the config. None where it is the trainer's, or nobody's."""
    advice: str


@dataclass(frozen=True)
class Goodput:
    """All of a run's wall time, by what it went on."""

    stretches: list[Stretch]
    attempts: list[Attempt]
    save_seconds: float | None
    timings: Mapping[int, Timing] = field(default_factory=dict)
    """Of the attempts that were measured."""
    remedies: list[Remedy] = field(default_factory=list)
    trained_on_after: Divergence | None = None
    """The first divergence that the run did not go back from."""

    @property
    def wall(self) -> float:
        return self.seconds(*Use)

    @property
    def running(self) -> float:
        return self.wall - self.seconds(Use.QUEUED, Use.NO_JOB)

    @property
    def failures(self) -> int:
        return sum(map(is_unplanned, self.attempts))

    @property
    def between_failures(self) -> float | None:
        return self.running / self.failures if self.failures else None

    @property
    def best_interval(self) -> float | None:
        """Young's approximation: saving costs `save / interval`, and a failure costs half an interval.

        It is never shorter than a save in the background takes.
        """
        if self.between_failures is None or self.save_seconds is None:
            return None
        writing = next((one.writing_seconds for _, one in sorted(self.timings.items())[::-1] if one.writing_seconds), 0)
        return max(math.sqrt(2 * self.save_seconds * self.between_failures), writing)

    @property
    def interval(self) -> float | None:
        """The usual time from one save to the next, in the last attempt that has two."""
        for attempt in reversed(self.attempts):
            if gaps := [later - earlier for earlier, later in pairwise(self.save_times(attempt))]:
                return statistics.median(gaps)
        return None

    @property
    def step_seconds(self) -> float | None:
        """The usual pace of the last attempt that was measured."""
        return self.timings[max(self.timings)].step_seconds if self.timings else None

    @property
    def measured_save_seconds(self) -> float | None:
        """The mean time for which a save held training up."""
        count = sum(len({save.logged_step for save in timing.saves}) for timing in self.timings.values())
        return self.seconds(Use.SAVING) / count if count else None

    def save_times(self, attempt: Attempt) -> list[float]:
        if timing := self.timings.get(attempt.number):
            return [save.time for save in timing.saves]
        return [when for _, when in attempt.saved]

    def seconds(self, *uses: Use) -> float:
        return sum(one.end - one.start for one in self._of(*uses))

    def seconds_by_attempt(self, use: Use) -> dict[int, float]:
        found: dict[int, float] = defaultdict(float)
        for one in self._of(use):
            found[one.attempt or 0] += one.end - one.start
        return dict(found)

    def estimated_seconds(self, *uses: Use) -> float:
        return sum(one.end - one.start for one in self._of(*uses) if not one.is_measured and one.use not in RECORDED)

    def gpu_hours(self, *uses: Use) -> float:
        return sum((one.end - one.start) * one.gpus for one in self._of(*uses)) / 3600

    def steps(self, use: Use) -> int:
        """Of the attempts that were measured."""
        return sum(timing.steps.get(use, 0) for timing in self.timings.values())

    def method(self, use: Use) -> str:
        """How that part is known."""
        estimated, seconds = self.estimated_seconds(use), self.seconds(use)
        if use in METHODS and (use in RECORDED or not self.timings or 0 < estimated == seconds):
            return METHODS[use]
        if estimated:
            return f"measured, but {min(max(estimated / seconds, 0.01), 0.99):.0%} is an estimate: {MEASURES[use]}"
        return f"measured: {MEASURES[use]}"

    def to_json(self) -> dict[str, Any]:
        """A run with nothing measured has none of the keys for that."""
        uses = [use for use in Use if self.timings or use in _ALWAYS or self.seconds(use)]
        document: dict[str, Any] = {
            "wall_seconds": self.wall,
            "goodput": self.seconds(Use.PRODUCTIVE) / self.wall if self.wall else None,
            "parts": {str(use): self._part(use) for use in uses},
            "gpu_hours": self.gpu_hours(*Use),
            "failures": self.failures,
            "seconds_between_failures": self.between_failures,
            "save_seconds": self.save_seconds,
            "best_interval_seconds": self.best_interval,
        }
        if self.timings:
            document["measured_attempts"] = sorted(self.timings)
            document["step_seconds"] = self.step_seconds
            document["largest_losses"] = [asdict(remedy) for remedy in self.remedies]
        return document

    def _part(self, use: Use) -> dict[str, Any]:
        part = {"seconds": self.seconds(use), "gpu_hours": self.gpu_hours(use), "method": self.method(use)}
        if self.timings:
            part["estimated_seconds"] = self.estimated_seconds(use)
            part["steps"] = self.steps(use) if use in _OF_STEPS else None
        return part

    def _of(self, *uses: Use) -> list[Stretch]:
        return self._by_use[uses[0]] if len(uses) == 1 else [one for one in self.stretches if one.use in uses]

    @cached_property
    def _by_use(self) -> dict[Use, list[Stretch]]:
        return {use: [one for one in self.stretches if one.use is use] for use in Use}


def is_unplanned(attempt: Attempt) -> bool:
    """A failure that left the trainer no time to save."""
    return attempt.outcome in {Outcome.CRASHED, Outcome.HUNG, Outcome.LOST} or (
        attempt.outcome is Outcome.INTERRUPTED and bool(attempt.bad_nodes)
    )
