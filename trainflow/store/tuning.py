"""How many requests to keep in flight: twice as many for as long as that pays, and half when the store objects."""

from dataclasses import dataclass, replace

FIRST, FIRST_IF_SMALL = 16, 64
FIRST_BYTES = 2**28
"""Smaller requests spend more of their time on the round trip, so more of them begin."""
WORTHWHILE = 1.15
"""What doubling has to multiply the throughput by."""
SHORTEST_REST, LONGEST_REST = 0.25, 30.0
LONGEST_MEASUREMENT = 3.0


@dataclass(frozen=True)
class Tuning:
    """The number in flight, and what the next measurement means."""

    limit: int
    most: int
    before: tuple[int, float] | None = None
    """While a higher limit is on trial: the one before it, and its bytes a second."""
    rest: float = 0
    """The seconds that pass before this limit is measured. They grow with each trial that fails in a row."""

    @classmethod
    def up_to(cls, most: int, request_size: int = FIRST_BYTES) -> "Tuning":
        return cls(min(max(FIRST, FIRST_BYTES // max(request_size, 1)), FIRST_IF_SMALL, most), most)

    def measured(self, rate: float) -> "Tuning":
        """What follows from this limit's bytes a second."""
        if self.before and rate < self.before[1] * WORTHWHILE:
            return self._back_to(self.before[0])
        if self.limit == self.most:
            return Tuning(self.limit, self.most, rest=LONGEST_REST)
        rest = 0 if self.before else self.rest
        return Tuning(min(2 * self.limit, self.most), self.most, (self.limit, rate), rest)

    def unmeasurable(self) -> "Tuning":
        """Too many requests cost little, and too few cost most of the link."""
        return Tuning(self.most, self.most, rest=LONGEST_REST)

    def throttled(self) -> "Tuning":
        return self._back_to(max(self.limit // 2, 1))

    @property
    def wait(self) -> float:
        """A trial is measured at once."""
        return 0 if self.before else self.rest

    @property
    def seconds(self) -> float:
        """How long to measure. Where doubling has failed before, a lucky moment is not to decide."""
        return min(4 * self.rest, LONGEST_MEASUREMENT)

    def _back_to(self, limit: int) -> "Tuning":
        # One measurement may have been unlucky, so the first rests are short.
        return replace(self, limit=limit, before=None, rest=min(max(2 * self.rest, SHORTEST_REST), LONGEST_REST))
