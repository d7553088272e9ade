"""What earlier runs left for the next: how long each file takes, and which ones failed."""

import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainflow.errors import TrainflowError
from trainflow.records import read_record, write_record
from trainflow.testrun.results import FileOutcome, Result


@dataclass
class Timings:
    """How long a suite's files took."""

    durations: dict[str, float] = field(default_factory=dict)
    """Seconds for each file, without the command's start-up."""
    startup: float | None = None
    """Seconds that the command takes besides its tests."""

    def typical(self) -> float:
        """The guess for a file that was never timed."""
        return statistics.fmean(self.durations.values()) if self.durations else 1.0


@dataclass
class History:
    """What earlier sessions of a suite have left for the next."""

    timings: Timings = field(default_factory=Timings)
    failed: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path) -> "History":
        try:
            fields = read_record(path)
            durations = {str(file): max(0.0, float(seconds)) for file, seconds in fields["durations"].items()}
            startup = None if fields["startup"] is None else float(fields["startup"])
            return cls(Timings(durations, startup), set(fields["failed"]))
        except FileNotFoundError:
            return cls()
        except (KeyError, TypeError, ValueError, AttributeError):
            raise TrainflowError(f"{path} is damaged.") from None

    def write(self, path: Path) -> None:
        write_record(path, {**asdict(self.timings), "failed": sorted(self.failed)})

    def learn(self, results: Iterable[Result], startup: float | None) -> None:
        durations = self.timings.durations
        if startup is not None:
            self.timings.startup = startup
        for result in results:
            if result.outcome.ok:
                self.failed.discard(result.file)
                durations[result.file] = result.seconds
            else:
                # A file that was not run counts too: a rerun of the failures must not turn green without it.
                self.failed.add(result.file)
                if result.outcome in (FileOutcome.FAILED, FileOutcome.TIMED_OUT):
                    # It may have stopped at its first failure.
                    durations[result.file] = max(result.seconds, durations.get(result.file, 0.0))
