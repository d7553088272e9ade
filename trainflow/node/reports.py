"""What the leader of a job and its tasks tell each other, through the attempt's folder."""

import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainflow.jobs.folder import JobFolder, read_if_there
from trainflow.records import read_record, write_record

BEAT_SECONDS = 2


@dataclass(frozen=True)
class Start:
    work_dir: str
    values: dict[str, str]


@dataclass(frozen=True)
class Ending:
    """How the tasks are to end their commands when SIGUSR2 comes."""

    grace: float
    dump_stacks: bool = False


@dataclass(frozen=True)
class Exit:
    rank: int
    node: str
    status: int
    """Negative for a signal."""
    interrupted: bool
    time: float


class Reports:
    def __init__(self, folder: JobFolder, attempt: int) -> None:
        self.path = folder.reports(attempt)
        self.heartbeat = self.path / "heartbeat"

    def write_start(self, start: Start) -> None:
        self._write("start.json", asdict(start))

    def start(self) -> Start:
        return Start(**read_record(self.path / "start.json"))

    def write_ending(self, ending: Ending) -> None:
        self._write("ending.json", asdict(ending))

    def ending(self) -> Ending | None:
        return Ending(**fields) if (fields := read_if_there(self.path / "ending.json")) else None

    def write_exit(self, report: Exit) -> None:
        self._write(f"exit-{report.rank}.json", asdict(report))
        (self.path / f"alive-{report.rank}").unlink(missing_ok=True)

    def exits(self) -> list[Exit]:
        """The earliest first."""
        return sorted((Exit(**read_record(path)) for path in self.path.glob("exit-*.json")), key=lambda one: one.time)

    def write_unhealthy(self, rank: int, node: str, evidence: str) -> None:
        self._write(f"unhealthy-{rank}.json", {"node": node, "evidence": evidence})

    def unhealthy(self) -> dict[str, str]:
        return {found["node"]: found["evidence"] for found in map(read_record, self.path.glob("unhealthy-*.json"))}

    def beat(self, rank: int) -> None:
        (self.path / f"alive-{rank}").touch()

    def await_silence(self) -> None:
        """Wait until no task shows life. It watches for change, since the nodes' clocks may differ."""
        before: list[object] = []
        while (beats := [stamp(path) for path in sorted(self.path.glob("alive-*"))]) and beats != before:
            before = [*beats]
            time.sleep(3 * BEAT_SECONDS)

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)  # Not its parents, which are gone only if the run was deleted.
        write_record(self.path / name, fields, make_folder=False)


def stamp(path: Path) -> tuple[int, int] | None:
    """A file's size and time. It is opened, because NFS answers a bare `stat` from its cache."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns
    return None
