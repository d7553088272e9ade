"""One run of the command on some files, and the folder that records it."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainflow.records import read_record, write_record
from trainflow.testrun import command, junit
from trainflow.testrun.history import Timings
from trainflow.testrun.output import Lines, say
from trainflow.testrun.ranks import Rank
from trainflow.testrun.results import FileOutcome, Result, printable
from trainflow.testrun.slots import Slot
from trainflow.testrun.suite import Suite
from trainflow.testrun.verdict import BatchEnding, BatchVerdict, judge_exit, judge_pytest


class BatchFolder:
    """Every path of a batch. It is enough to judge a batch whose node was lost."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "output.log"
        self.junit = path / "junit.xml"
        self._ranks: dict[Path, Rank] = {}

    def create(self, files: Sequence[str], suite: Suite) -> None:
        for name in "ranks", "claims":
            (self.path / name).mkdir(parents=True)
        paths = [str(Path(suite.working_dir, file)) for file in files]
        write_record(self.path / "batch.json", {"files": files, "paths": paths, "fail_fast": suite.fail_fast})

    @property
    def ranks(self) -> list[Rank]:
        return list(self._ranks.values())

    def refresh(self) -> bool:
        """Read the newest reports. Returns whether some rank moved on to another file."""
        for path in sorted((self.path / "ranks").glob("*.jsonl")):
            if path not in self._ranks:
                self._ranks[path] = Rank(path)
        return sum(rank.refresh() for rank in self.ranks) > 0

    def take_away(self, index: int) -> bool:
        """Take a file from the running command, unless one of its ranks has claimed it."""
        try:
            (self.path / "claims" / str(index)).symlink_to("taken")
        except FileExistsError:
            return False
        return True

    def judge(self, ending: BatchEnding) -> BatchVerdict:
        taken = {int(claim.name) for claim in (self.path / "claims").iterdir() if claim.readlink().name == "taken"}
        given = read_record(self.path / "batch.json")["files"]
        self.refresh()
        if self.ranks:
            files = {index: file for index, file in enumerate(given) if index not in taken}
            verdict = judge_pytest(files, self.ranks, ending) if files else BatchVerdict()
        else:
            verdict = judge_exit(given, junit.read_cases(self.junit, given), ending)
        verdict.results = [replace(result, log=str(self.log)) for result in verdict.results]
        return verdict

    def write_results(self, results: Sequence[Result], startup: float | None) -> None:
        write_record(self.path / "results.json", {"results": [each.to_json() for each in results], "startup": startup})

    def read_results(self) -> tuple[list[Result], float | None]:
        """The results and the start-up time. Of a batch that never ended, the files that it had finished."""
        try:
            fields = read_record(self.path / "results.json")
        except FileNotFoundError:
            return self.judge(BatchEnding(stopped=True)).results, None
        return [Result.from_json(result) for result in fields["results"]], fields["startup"]


class FileBatch:
    """A command that is running."""

    def __init__(self, suite: Suite, files: Sequence[str], slot: Slot, port: int, path: Path, label: str) -> None:
        self.slot, self.port, self.folder = slot, port, BatchFolder(path)
        self.files = dict(enumerate(files))
        self.prefix = f"[{label}{slot}] "
        self._timeout = suite.timeout
        self.ending = BatchEnding()
        self._lines = Lines(self.prefix)
        self.folder.create(files, suite)
        arguments = command.command_for(suite.command, files, port, self.folder.junit)
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        if slot.devices is not None:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(slot.devices)
        shown = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *arguments])
        say(self.prefix + printable(f"$ {shown}" if suite.verbose else f"{path.name}: {_mention(files)}"))
        variables |= {
            "PET_MASTER_PORT": str(port),  # torchrun's own default, which ignores MASTER_PORT
            "PWD": suite.working_dir,
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(path.parent / "plugin")])),
            "TRAINFLOW_TEST_BATCH": str(path),
        }
        self._log = self.folder.log.open("wb")
        self._log.write(os.fsencode(f"$ {shown}\n"))
        self._began = self._moved = time.monotonic()
        control, self._keep_alive = os.pipe()
        self.output, sink = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py")), *arguments],
                stdin=control,
                stdout=sink,
                stderr=sink,
                cwd=suite.working_dir,
                env=os.environ | variables,
                start_new_session=True,
            )
        finally:
            os.close(control)
            os.close(sink)

    def pump(self) -> bool:
        """Pass on the output that is ready. False means that every process of the batch has ended."""
        data = os.read(self.output, 1 << 16)
        self._show(data)
        return bool(data)

    def watch(self) -> None:
        """Follow the command's progress, and kill it if one file has taken longer than the timeout."""
        if self.folder.refresh():
            self._moved = time.monotonic()
        if self._timeout is not None and time.monotonic() - self._moved > self._timeout:
            self._kill(BatchEnding(timeout=self._timeout))

    def stop(self) -> None:
        self._kill(BatchEnding(stopped=True))

    def waiting(self) -> list[str]:
        """The files that another slot could still take over."""
        ranks = self.folder.ranks
        if not ranks or not all(rank.divisible for rank in ranks):
            return []
        return [
            file
            for index, file in self.files.items()
            if not any(index in rank.kept or rank.finished(index) or rank.ended for rank in ranks)
        ]

    def hand_over(self, files: Sequence[str]) -> list[str]:
        """Give up these files. Returns those that it had not begun in the meantime."""
        taken = [index for index, file in self.files.items() if file in files and self.folder.take_away(index)]
        return [self.files.pop(index) for index in taken]

    def has_failed(self) -> bool:
        return any(rank.failed(index) for rank in self.folder.ranks for index in self.files)

    def measured(self) -> dict[str, float]:
        """Seconds for each file that is done."""
        ranks = self.folder.ranks[:1]
        return {file: rank.seconds[i] for rank in ranks for i, file in self.files.items() if rank.finished(i)}

    def busy_for(self, timings: Timings) -> float:
        """A guess at the seconds until it ends."""
        typical, done, elapsed = timings.typical(), self.measured(), time.monotonic() - self._moved
        seconds = {i: timings.durations.get(file, typical) for i, file in self.files.items() if file not in done}
        rank = next(iter(self.folder.ranks), None)
        if rank and rank.divisible and rank.current in seconds:
            under_way = seconds.pop(rank.current)
        elif rank and rank.divisible:
            return sum(seconds.values())
        else:
            under_way, seconds = (timings.startup or 0.0) + sum(seconds.values()), {}
            elapsed = time.monotonic() - self._began
        # What is already late tends to be much later.
        return abs(under_way - elapsed) + sum(seconds.values())

    def finish(self, timings: Timings, interrupted: bool = False) -> BatchVerdict:
        """Judge the ended command, learn how long things take, and record both."""
        status, wall = self._process.wait(), time.monotonic() - self._began
        self._kill(self.ending)
        os.close(self.output)
        ending = replace(self.ending, status=128 - status if status < 0 else status)
        self.ending = ending = replace(ending, stopped=True) if interrupted and not ending.clean else ending
        verdict = self.folder.judge(ending)
        with self._log:
            if not all(rank.ended for rank in self.folder.ranks):
                self._show_failures(verdict.results)
        if self.folder.ranks or any(result.cases for result in verdict.results):
            if ending.timeout is None and not ending.stopped and not verdict.again and not verdict.unclear:
                timings.startup = max(0.0, wall - sum(result.seconds for result in verdict.results))
        elif verdict.results:
            verdict.results = _share_out(wall, verdict.results, timings)
        timings.durations.update((each.file, each.seconds) for each in verdict.results if each.outcome.ok)
        self.folder.write_results(verdict.results, timings.startup)
        return verdict

    def _show(self, data: bytes) -> None:
        self._log.write(data)
        self._log.flush()
        self._lines.feed(data)

    def _show_failures(self, results: Sequence[Result]) -> None:
        """Pytest prints its failures last, so one that was killed has not."""
        for result in results:
            for case in result.cases:
                if case.failed and case.detail:
                    text = f"\n___ {printable(result.file)}::{case.name} ___\n{case.detail}\n"
                    self._show(text.encode(errors="backslashreplace"))

    def _kill(self, ending: BatchEnding) -> None:
        if self._keep_alive >= 0:
            os.close(self._keep_alive)
            self._keep_alive, self.ending = -1, ending


def _share_out(wall: float, results: Sequence[Result], timings: Timings) -> list[Result]:
    """Guess each file's time, for a command that does not say. Start-up lies somewhere below its quickest run."""
    if results[0].outcome is FileOutcome.PASSED:
        timings.startup = min(wall / 2, timings.startup or wall)
    typical, work = timings.typical(), max(0.0, wall - (timings.startup or 0.0))
    weights = [timings.durations.get(result.file, typical) + 1e-3 for result in results]
    return [replace(each, seconds=work * weight / sum(weights)) for each, weight in zip(results, weights, strict=True)]


def _mention(files: Sequence[str]) -> str:
    return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
