"""What the leader of a job and its tasks tell each other, through the attempt's folder."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.jobs.folder import JobFolder
from trainflow.records import read_if_there, read_record, write_record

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
    """By the file server's clock, since those of the nodes may differ."""


class Reports:
    def __init__(self, folder: JobFolder, attempt: int) -> None:
        self.path = folder.reports(attempt)
        self.heartbeat = self.path / "heartbeat"

    def write_start(self, start: Start) -> None:
        self._write("start.json", asdict(start))

    def start(self) -> Start:
        return Start(**read_record(self.path / "start.json"))

    def has_start(self) -> bool:
        return disk.exists(self.path / "start.json")

    def write_ending(self, ending: Ending) -> None:
        self._write("ending.json", asdict(ending))

    def ending(self) -> Ending | None:
        return Ending(**fields) if (fields := read_if_there(self.path / "ending.json")) else None

    def write_exit(self, report: Exit) -> None:
        self._write(f"exit-{report.rank}.json", asdict(report))
        with suppress(OSError):  # It then falls silent, which takes the next attempt a moment to see.
            (self.path / f"alive-{report.rank}").unlink()

    def exits(self) -> list[Exit]:
        """The earliest first."""
        return sorted((Exit(**fields) for fields in self._all("exit")), key=lambda one: one.time)

    def exited_well(self, tasks: int) -> bool:
        """Whether every task's command has exited with 0, of its own accord or when it was told to."""
        exits = self.exits()
        return len(exits) == tasks and not any(report.status for report in exits)

    def write_unhealthy(self, rank: int, node: str, evidence: str) -> None:
        self._write(f"unhealthy-{rank}.json", {"node": node, "evidence": evidence})

    def unhealthy(self) -> dict[str, str]:
        return {found["node"]: found["evidence"] for found in self._all("unhealthy")}

    def beat(self, rank: int) -> None:
        disk.patiently((self.path / f"alive-{rank}").touch)

    def await_silence(self) -> None:
        """Wait until no task shows life. It watches for change, since the nodes' clocks may differ."""
        before: list[object] = []
        while (beats := [stamp(path) for path in disk.glob(self.path, "alive-*")]) and beats != before:
            before = [*beats]
            time.sleep(3 * BEAT_SECONDS)

    def _all(self, kind: str) -> list[dict[str, Any]]:
        return list(filter(None, map(read_if_there, disk.glob(self.path, f"{kind}-*.json"))))

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        disk.make_folder(self.path, parents=False)  # Not its parents, which are gone only if the run was deleted.
        write_record(self.path / name, fields, make_folder=False)


def stamp(path: Path) -> tuple[int, int] | None:
    """A file's size and time, as the file server has them now."""
    with suppress(OSError):
        status = disk.current_stat(path)
        return status.st_size, status.st_mtime_ns
    return None
