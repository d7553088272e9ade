"""One call of the flow: its checked request, its folder, and the rounds that it has run."""

import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainflow.advice import is_for_a_form, option
from trainflow.config.paths import existing_path, local_path, naming
from trainflow.config.resources import Resources
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.conflicts import check_consistent
from trainflow.jobs.submit import check_resources
from trainflow.testrun import junit
from trainflow.testrun.command import check_program
from trainflow.testrun.history import History
from trainflow.testrun.pool import read_results
from trainflow.testrun.results import FileOutcome, Result
from trainflow.testrun.settings import Settings
from trainflow.testrun.slots import Slot, SlotLayout, make_slots
from trainflow.testrun.suite import Suite, digest, files_of, search
from trainflow.testrun.summary import Summary

log = logging.getLogger(__name__)

_KEPT_SESSIONS = 20


@dataclass
class Session:
    """One `trainflow test`, through all its rounds."""

    suite: Suite
    settings: Settings
    resources: Resources | None
    folder: Path
    junit: Path
    runs: dict[str, list[Result]]
    """The results of each file, oldest first."""
    notes: list[tuple[int, str]]
    """What to log at the start, each with its level."""
    rounds: int = 0
    began: float = field(default_factory=time.monotonic)
    _current: Path | None = None

    def open(self) -> None:
        """Make the folder, and delete those of old sessions."""
        state_dir = self.folder.parent
        if not state_dir.exists():
            state_dir.mkdir(parents=True, exist_ok=True)
            (state_dir / ".gitignore").write_text("*\n")
        ended = [path.parent for path in state_dir.glob("*/summary.json")]
        for old in sorted(path for path in ended if re.fullmatch(r"\d{8}-\d{6}-\w{4}", path.name))[:-_KEPT_SESSIONS]:
            shutil.rmtree(old, ignore_errors=True)
        self.folder.mkdir()
        # If we are killed, CI must not find the report of an earlier run.
        self.junit.unlink(missing_ok=True)
        for level, note in self.notes:
            log.log(level, "%s", note)

    @property
    def is_over(self) -> bool:
        """Whether it has run all that it was going to."""
        return not self.pending()

    def so_far(self) -> Summary:
        """With what the round that is under way has found. Another thread may ask."""
        results = {file: own[-1] if own else Result(file, FileOutcome.NOT_RUN) for file, own in self.runs.items()}
        if folder := self._current:
            results |= read_results(folder)[0]
        return Summary(list(results.values()), time.monotonic() - self.began, self.suite.seed, self.junit, self.folder)

    def pending(self) -> list[str]:
        """The files of the next round: those never run, and failures that have retries left."""
        last = {file: results[-1].outcome for file, results in self.runs.items() if results}
        failed = [file for file, outcome in last.items() if outcome.is_failure]
        again = [file for file in failed if len(self.runs[file]) <= self.settings.retries]
        if FileOutcome.LOST_NODE in last.values() or (self.settings.fail_fast and again != failed):
            return []
        return again + [file for file in self.runs if file not in last]

    @contextmanager
    def round(self) -> Iterator[Path]:
        """A folder for one pass over some files. The results in it count even if the pass is interrupted."""
        self.rounds += 1
        folder = self._current = self.folder / f"round-{self.rounds}"
        try:
            yield folder
        finally:
            self._collect(folder)
            self._current = None

    def lose(self, files: Mapping[str, str]) -> None:
        """Record files whose nodes were lost, each with the reason."""
        for file, reason in files.items():
            self.runs[file].append(Result(file, FileOutcome.LOST_NODE, reason=reason))

    def _collect(self, folder: Path) -> None:
        results, startup = read_results(folder)
        for result in results.values():
            earlier = self.runs[result.file]
            if earlier and result.outcome.ok:
                first = earlier[0]
                reason = f"passed on retry {len(earlier)} after: {first.outcome}, {first.reason}"
                result = replace(result, outcome=FileOutcome.FLAKY, reason=reason, log=first.log)
            earlier.append(result)
        if startup is not None:
            self.suite.timings.startup = startup

    def close(self) -> Summary:
        """Write the JUnit file, the summary and the history, however far the session got."""
        runs = {file: results or [Result(file, FileOutcome.NOT_RUN)] for file, results in self.runs.items()}
        final = [results[-1] for results in runs.values()]
        junit.write_merged(self.junit, runs)
        summary = Summary(final, time.monotonic() - self.began, self.suite.seed, self.junit, self.folder)
        summary.write()
        # Read afresh, since another session may have ended in the meantime.
        history, _ = _read_history(self.folder.parent)
        history.learn(final, self.suite.timings.startup)
        history.write(self.folder.parent / "history.json")
        return summary


def plan_session(
    patterns: Sequence[str],
    command: Sequence[str],
    working_dir: Path,
    settings: Settings,
    resources: Resources | None = None,
) -> Session:
    """Check the request, and write nothing."""
    if is_for_a_form() and working_dir == Path():
        raise InputError(f"{option('--working-dir')}: fill in the absolute path of the folder that the tests run in.")
    with naming(option("--working-dir")):
        working_dir = existing_path(working_dir)
    if not patterns:
        example = option("--files", "'tests/**/test_*.py'")
        raise InputError(f"{option('--files')} is missing. Write, for example, {example}.")
    if not command or any("\0" in argument for argument in command):
        in_a_form = "Give `command` an item for each word, such as pytest and {files}."
        way = in_a_form if is_for_a_form() else "Write it last, after --, for example: -- pytest {files}"
        raise InputError(f"The test command is missing. {way}")
    if not working_dir.is_dir():
        raise InputError(
            f"{option('--working-dir')}: {working_dir} is not a folder. Name the one that the tests run in."
        )
    searches = search(patterns, working_dir)
    files = files_of(searches)
    with naming(option("--state-dir")):
        state_dir = local_path(settings.state_dir, working_dir)
    folder = state_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    with naming(option("--junit")):
        report = local_path(settings.junit, working_dir) if settings.junit else folder / "junit.xml"
    _check_writable(option("--state-dir"), folder)
    _check_writable(option("--junit"), report)
    history, warnings = _read_history(state_dir)
    notes = [f"The hash of these {len(files)} files is {digest(files)}."] if settings.verbose else []
    if settings.last_failed:
        if failed := [file for file in files if file in history.failed]:
            files = failed
        else:
            notes.append("None of these files failed last time, so all of them run.")
    seed = secrets.randbelow(10**9) if settings.shuffle and settings.seed is None else settings.seed
    if seed is not None:
        notes.append(f"Shuffled. Replay this order with {option('--seed', seed)}.")
    layout = SlotLayout(
        settings.devices,
        settings.group_size,
        settings.slots,
        settings.share,
        settings.master_ports,
        settings.set_devices,
    )
    if resources:
        slots, about_slots = _slots_of_a_node(layout, resources)
    else:
        check_program(command, working_dir)
        slots, about_slots = make_slots(layout, os.environ.get("CUDA_VISIBLE_DEVICES"))
    where = f" on each of {resources.node_count} nodes" if resources else ""
    new = sum(file not in history.timings.durations for file in files)
    notes.append(f"Files: {len(files)}, of which {new} were never timed. Slots: {len(slots)}{where}.")
    suite = Suite(
        command=tuple(command),
        working_dir=str(working_dir),
        layout=layout,
        timings=history.timings,
        batch_size=settings.batch_size,
        timeout=settings.timeout,
        fail_fast=settings.fail_fast,
        seed=seed,
        verbose=settings.verbose,
        searches=searches,
    )
    logged = [(logging.WARNING, text) for text in warnings + about_slots] + [(logging.INFO, text) for text in notes]
    return Session(suite, settings, resources, folder, report, {file: [] for file in files}, logged)


def _slots_of_a_node(layout: SlotLayout, resources: Resources) -> tuple[list[Slot], list[str]]:
    if not resources.node_count or resources.tasks_per_node not in (None, 1):
        way = "Give nodes and gpus_per_node, and no tasks."
        raise InputError(f"{option('--resources')}: each node runs one pool of slots. {way}")
    check_consistent(resources.model_copy(update={"tasks_per_node": 1}))
    check_resources(node := resources.for_one_node())
    return make_slots(layout, ",".join(map(str, range(node.visible_gpus))))


def _read_history(state_dir: Path) -> tuple[History, list[str]]:
    try:
        return History.read(state_dir / "history.json"), []
    except TrainflowError as error:
        return History(), [f"Going on without the durations of earlier runs. {error}"]


def _check_writable(flag: str, path: Path) -> None:
    parent = next(parent for parent in path.parents if os.path.lexists(parent))
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"{flag}: {parent} is not a folder that you can write to. Name another place.")
    if path.exists() and not path.is_file():
        raise InputError(f"{flag}: {path} is not a plain file. Name a file, such as report.xml.")
