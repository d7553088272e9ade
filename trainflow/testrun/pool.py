"""Keeps the slots of one machine busy until every file has a result."""

import os
import selectors
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainflow.records import write_record
from trainflow.testrun import command
from trainflow.testrun.batch import BatchFolder, FileBatch
from trainflow.testrun.history import Timings
from trainflow.testrun.output import say
from trainflow.testrun.ranks import install_plugin
from trainflow.testrun.results import Result, printable
from trainflow.testrun.schedule import FileQueue, order
from trainflow.testrun.slots import Slot, make_slots, random_port
from trainflow.testrun.suite import Suite

_TICK = 0.1
_NO_PLUGIN = (
    "warning: pytest did not load trainflow's plugin, so it runs files that it would ignore too. "
    "Keep PYTHONPATH, and where plugins do not load by themselves, add -p trainflow_reporter."
)


class Pool:
    """Runs files on this machine, with a folder for each batch under `folder`, which other pools may share."""

    def __init__(self, suite: Suite, files: Sequence[str], folder: Path, name: str = "") -> None:
        self._suite, self._folder, self._name = suite, folder, name
        self._slots, _ = make_slots(suite.layout, os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._timings = Timings(dict(suite.timings.durations), suite.timings.startup)
        batch_size = suite.batch_size or (1 if command.takes_one_file(suite.command) else None)
        self._queue = FileQueue(order(files, suite.timings, suite.seed), self._timings, batch_size, suite.timeout)
        self._divisible = command.runs_pytest(suite.command)
        self._running: dict[Slot, FileBatch] = {}
        self._selector = selectors.DefaultSelector()
        self._started = 0
        self._passed: dict[str, Result] = {}
        self._unclear: list[tuple[FileBatch, list[str]]] = []
        self._failed_fast = False
        self.interrupted = False
        """Set this, from a signal handler too, to stop the commands and blame no file for it."""

    def run(self) -> None:
        install_plugin(self._folder / "plugin")
        found = {"working_dir": self._suite.working_dir, "searches": self._suite.searches}
        write_record(self._folder / "suite.json", found)
        try:
            self._watch()
            while self._fill():
                self._pump(until=time.monotonic() + _TICK)
                self._watch()
        finally:
            self.interrupted |= bool(self._running)
            for batch in self._running.values():
                batch.stop()
            for batch in list(self._running.values()):
                while batch.pump():
                    pass
                self._finish(batch)
            self._selector.close()
            self._blame_combinations()

    def _fill(self) -> bool:
        """Start a batch on each free slot that has use for one. Returns whether there is anything to wait for."""
        for slot in self._slots:
            if slot not in self._running and not self._failed_fast and not self.interrupted:
                if not (files := self._next_files(slot)):
                    break
                self._start(slot, files)
        return bool(self._running) and not self.interrupted

    def _next_files(self, slot: Slot) -> list[str]:
        busy_for = {other: batch.busy_for(self._timings) for other, batch in self._running.items()}
        if self._queue:
            others = [busy_for.get(other, 0.0) for other in self._slots if other != slot]
            return self._queue.take(others, self._divisible)
        for other in sorted(busy_for, key=busy_for.__getitem__, reverse=True):
            batch = self._running[other]
            if files := batch.hand_over(self._queue.take_over(batch.waiting(), busy_for[other])):
                return files
        return []

    def _start(self, slot: Slot, files: Sequence[str]) -> None:
        self._started += 1
        taken = {*self._suite.layout.ports, *(batch.port for batch in self._running.values())}
        label = f"{self._name} " if self._name else ""
        path = self._folder / f"{label}batch {self._started}".replace(" ", "-")
        batch = self._running[slot] = FileBatch(self._suite, files, slot, slot.port or random_port(taken), path, label)
        self._selector.register(batch.output, selectors.EVENT_READ, batch)

    def _pump(self, until: float) -> None:
        """Pass output on until the time is up or a slot is free."""
        while (left := until - time.monotonic()) > 0:
            for key, _ in self._selector.select(left):
                if not key.data.pump():
                    self._selector.unregister(key.fd)
                    self._finish(key.data)
                    until = 0

    def _watch(self) -> None:
        for batch in self._running.values():
            batch.watch()
            self._timings.durations.update(batch.measured())
            if batch.folder.ranks:
                self._divisible = self._divisible or batch.folder.ranks[0].divisible
        if self._suite.fail_fast:
            self._fail_fast()

    def _fail_fast(self) -> None:
        """After any failure, here or in another pool, stop every batch but the failing one, which ends by itself."""
        failing = [batch for batch in self._running.values() if batch.has_failed()]
        if failing:
            (self._folder / "stop").touch()
        if (self._folder / "stop").exists():
            self._failed_fast = True
            for batch in self._running.values():
                if batch not in failing:
                    batch.stop()

    def _finish(self, batch: FileBatch) -> None:
        del self._running[batch.slot]
        verdict = batch.finish(self._timings, self.interrupted)
        for result in verdict.results:
            if result.outcome.ok:
                self._passed[result.file] = result
            else:
                say(batch.prefix + printable(f"{result.outcome.upper()} {result.file}: {result.reason[:200]}"))
                if self._suite.fail_fast:
                    (self._folder / "stop").touch()
        if verdict.results and not batch.folder.ranks:
            if self._divisible:
                say(batch.prefix + _NO_PLUGIN)
            self._divisible = False
        self._queue.put_back(verdict.again)
        if verdict.unclear:
            say(f"{batch.prefix}{batch.ending}, and no file is to blame yet: running them in smaller batches")
            self._queue.split(verdict.unclear)
            # A silent command may simply have had too many files for the timeout.
            if batch.folder.ranks or batch.ending.timeout is None:
                self._unclear.append((batch, verdict.unclear))

    def _blame_combinations(self) -> None:
        """A batch that failed stays a failure, even if its parts then pass."""
        for batch, files in reversed(self._unclear):
            if all(file in self._passed for file in files):
                reason = f"{batch.ending} in a batch of {len(files)} files, which passed when run apart"
                outcome, log = batch.ending.outcome, str(batch.folder.log)
                blamed = [replace(self._passed.pop(file), outcome=outcome, reason=reason, log=log) for file in files]
                batch.folder.write_results(blamed, None)


def read_results(folder: Path) -> tuple[dict[str, Result], float | None]:
    """What the pools that share `folder` have found, by file, and the command's start-up time."""
    results: dict[str, Result] = {}
    startups = []
    for record in sorted(folder.glob("*/batch.json")):
        found, startup = BatchFolder(record.parent).read_results()
        startups += [startup] if startup is not None else []
        for result in found:
            if result.file not in results or results[result.file].outcome.ok:
                results[result.file] = result
    return results, statistics.median(startups) if startups else None
