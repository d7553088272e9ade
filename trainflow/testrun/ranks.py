"""Reads what `plugin` writes: the progress of each pytest process in a batch."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from trainflow.records import write_atomically
from trainflow.testrun.results import Case


def install_plugin(folder: Path) -> None:
    """Lay the plugin out as a package for PYTHONPATH.

    Pytest finds it by its entry point. Unlike `-p`, that does no harm where a command replaces PYTHONPATH.
    """
    for name in "__init__.py", "plugin.py", "selection.py":
        write_atomically(folder / "trainflow_reporter" / name, Path(__file__).with_name(name).read_bytes())
    info = folder / "trainflow_reporter-1.dist-info"
    write_atomically(info / "METADATA", b"Metadata-Version: 2.1\nName: trainflow-reporter\nVersion: 1\n")
    write_atomically(info / "entry_points.txt", b"[pytest11]\ntrainflow_reporter = trainflow_reporter.plugin\n")


class Rank:
    """One pytest process. A file is its position in the batch."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._plan: Counter[int] | None = None
        self._collected: set[int] = set()
        self.cases: defaultdict[int, dict[str, Case]] = defaultdict(dict)
        self.seconds: defaultdict[int, float] = defaultdict(float)
        self.open: dict[tuple[int, str], None] = {}
        """The file and the test that are under way. An empty name is the file's import."""
        self.current: int | None = None
        self.broken: set[int] = set()
        self.ignored: set[int] = set()
        self.kept: set[int] = set()
        self.divisible = False
        self.ended = False

    def refresh(self) -> bool:
        """Read what is new. Returns whether the process moved on to another file."""
        with self._path.open("rb") as stream:
            stream.seek(self._offset)
            lines = stream.read().split(b"\n")[:-1]
        moved = False
        for line in lines:
            self._offset += len(line) + 1
            try:
                event = json.loads(line)
            except ValueError:
                continue  # Torn by a full disk or a lost node. Its file stays unfinished.
            before = self.current
            self._apply(event)
            moved |= self.current != before
        return moved

    def finished(self, file: int) -> bool:
        if file in self.broken or file in self.ignored:
            return True
        return self._plan is not None and file in self._collected and self._ran(file) >= self._plan[file]

    def failed(self, file: int) -> bool:
        return any(case.failed for case in self.cases[file].values())

    def stack(self) -> str:
        """Where the process stood when it got SIGTERM. Empty if it never did."""
        path = self._path.with_suffix(".stack")
        return path.read_text(errors="replace") if path.exists() else ""

    def _ran(self, file: int) -> int:
        return len(self.cases[file].keys() - {"(collection)"})

    def _apply(self, event: dict[str, Any]) -> None:
        file = event.get("file", -1)
        match event["event"]:
            case "collecting" | "started":
                self.current = file
                self.open[file, event.get("name", "")] = None
            case "collected":
                self.open.pop((file, ""), None)
                # The first import brings in torch, which is start-up and not that file's own time.
                self.seconds[file] += event["seconds"] if self._collected else 0.0
                self._collected.add(file)
            case "uncollected" | "finished":
                case = Case(**event["case"])
                self.open.pop((file, case.name), None)
                self.seconds[file] += case.seconds
                if not (earlier := self.cases[file].get(case.name)) or not earlier.failed:
                    self.cases[file][case.name] = case
                if event["event"] == "uncollected" and case.failed:
                    self.broken.add(file)
            case "plan":
                self._plan, self.divisible, self.current = Counter(event["tests"]), event["divisible"], None
            case "ignored":
                self.ignored.add(file)
            case "kept":
                self.kept.add(file)
            case "ended":
                self.ended, self.current = True, None
