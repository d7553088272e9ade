"""What the bytes that pass a link's sockets say about it. Times are `time.monotonic()`."""

from dataclasses import dataclass

SHORTEST = 0.2
"""The seconds of the first measurements."""
LARGE = 2**20
"""A request of so many bytes can fill a buffer."""


@dataclass
class Sample:
    """What has moved under one limit."""

    begins: float
    least_seconds: float = SHORTEST
    size: int = 0
    pieces: int = 0

    def add(self, size: int, now: float) -> None:
        if now >= self.begins:
            self.size, self.pieces = self.size + size, self.pieces + 1

    def rate(self, limit: int, now: float) -> float | None:
        """The bytes a second, once each request has had the time to show in them."""
        seconds = now - self.begins
        return (
            self.size / seconds if seconds >= max(self.least_seconds, SHORTEST) and self.pieces >= 2 * limit else None
        )


@dataclass
class Opening:
    """The time until the first large request is answered."""

    looked_at: float
    unanswered: int = 0
    """The bytes of the requests in flight."""
    _then: int = 0
    _fastest: float = 0

    def is_buffered(self, in_flight: int, now: float) -> bool:
        """Whether megabytes have left at once, and then little: a proxy holds them, and hides their speed."""
        if (seconds := now - self.looked_at) < SHORTEST:
            return False
        rate = (self.unanswered - self._then) / seconds
        self.looked_at, self._then, self._fastest = now, self.unanswered, max(self._fastest, rate)
        return self.unanswered >= max(in_flight, 1) * LARGE and rate < self._fastest / 4
