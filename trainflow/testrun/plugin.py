"""A pytest plugin that tells trainflow what each process of a batch is doing, and lets it take files away.

A copy of this file runs in the tests' own environment, so it keeps to old Python (3.7) and old pytest (6).
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .selection import Selection  # The copy is in a package of another name.

if TYPE_CHECKING:
    from collections.abc import Generator

_MOST_DETAIL = 20_000


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: Any, parser: Any, args: list[str]) -> Generator[None, Any, None]:
    selection = _join_batch(early_config, args)
    if selection:
        selection.hold_back_conftests()
    outcome = yield
    if selection and not outcome.excinfo:
        selection.load_conftests_for_flags(parser, args)


def _join_batch(config: Any, args: list[str]) -> Selection | None:
    folder = os.environ.get("TRAINFLOW_TEST_BATCH")
    if not folder:
        return None
    batch = json.loads(Path(folder, "batch.json").read_text())
    files = {os.path.realpath(path): index for index, path in enumerate(batch["paths"])}
    # A pytest that one of the tests starts must not report as one more rank.
    if not any(os.path.realpath(argument) in files for argument in args):
        return None
    del os.environ["TRAINFLOW_TEST_BATCH"]
    reporter = Reporter(Path(folder), files, config)
    suite = json.loads(Path(folder).with_name("suite.json").read_text())
    selection = Selection(config, suite, batch["files"], reporter.report_ignored)
    for plugin in reporter, Batching(batch["fail_fast"]), selection:
        config.pluginmanager.register(plugin)
    return selection


class Batching:
    """Makes pytest fit to take a long list of files that have nothing to do with each other."""

    def __init__(self, fail_fast: bool) -> None:
        self.fail_fast = fail_fast
        self.listings: dict[Any, Any] = {}

    def pytest_configure(self, config: Any) -> None:
        config.option.continue_on_collection_errors = True
        if self.fail_fast:
            config.option.maxfail = 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: Any) -> Any:
        # Pytest 8 lists a folder again for each of its files that is named: a second for 50 files of 200.
        if not hasattr(pytest, "Directory") or not isinstance(collector, pytest.Directory):
            return None
        if collector not in self.listings:
            runner: Any = collector.config.pluginmanager.get_plugin("runner")
            self.listings[collector] = runner.pytest_make_collect_report(collector)
        return self.listings[collector]


class Reporter:
    def __init__(self, folder: Path, files: dict[str, int], config: Any) -> None:
        self.files = files
        self.claims = folder / "claims"
        self.config = config
        self.file_of: dict[str, int | None] = {}
        self.kept: set[int | None] = {None}
        self.running: dict[str, dict[str, Any]] = {}
        self.position = 0
        self.events = (folder / "ranks" / f"{os.getpid()}.jsonl").open("a", buffering=1)
        # This shows where a hung test stood, and tells a rank that was stopped from the one that crashed.
        self.stack = (folder / "ranks" / f"{os.getpid()}.stack").open("a")
        faulthandler.register(signal.SIGTERM, self.stack, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))

    def report_ignored(self, path: Path) -> None:
        self._emit("ignored", self.files[os.path.realpath(path)])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, Any, None]:
        file, began = self._locate(collector), _now()
        self._emit("collecting", file)
        yield
        self._emit("collected", file, seconds=_now() - began)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            case = {"name": "(collection)", "status": "error" if report.failed else "skipped", **_describe(report)}
            self._emit("uncollected", self._file(report.nodeid), case=case)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> None:
        if not self.config.pluginmanager.has_plugin("dsession"):
            tests = {} if self.config.option.collectonly else {item.nodeid: item for item in session.items}
            plan = [self._locate(item) for item in tests.values()]
            self._claim_next(session.items, 0)
            self._write({"event": "plan", "tests": plan, "divisible": True})

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for file in self.files.values():
            self._emit("collected", file, seconds=0.0)
        self._write({"event": "plan", "tests": [self._file(nodeid) for nodeid in set(ids)], "divisible": False})

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, None]:
        yield
        self.position += 1
        self._claim_next(item.session.items, self.position)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: Any, nextitem: Any) -> None:
        # Pytest keeps the fixtures that the next test needs. If that test has gone, the one after it decides.
        successor = self._claim_next(item.session.items, self.position + 1)
        if successor is not nextitem:
            self.config.pluginmanager.get_plugin("runner").pytest_runtest_teardown(item, successor)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        name = nodeid.partition("::")[2] or nodeid
        self.running[nodeid] = {"name": name, "status": "passed", "seconds": -_now()}
        self._emit("started", self._file(nodeid), name=name)

    def pytest_runtest_logreport(self, report: Any) -> None:
        case = self.running.get(report.nodeid)
        if case is None:
            return
        if case["status"] in ("passed", "skipped") and report.failed:
            case.update(_describe(report), status="failure" if report.when == "call" else "error")
        elif case["status"] == "passed" and report.skipped:
            case.update(_describe(report), status="skipped")
        if report.when not in ("setup", "call"):
            case["seconds"] += _now()
            self._emit("finished", self._file(report.nodeid), case=self.running.pop(report.nodeid))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: Any) -> None:
        # `-k` may leave one batch empty, and a launcher would take that for a failed rank.
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
        self._write({"event": "ended"})

    def _claim_next(self, items: list[Any], position: int) -> Any:
        """Drop the tests of files that were taken away, until the one at `position` is ours. Returns it."""
        while position < len(items):
            file = self._file(items[position].nodeid)
            if file in self.kept or self._claim(file):
                return items[position]
            items[position:] = [item for item in items[position:] if self._file(item.nodeid) != file]
        return None

    def _claim(self, file: int | None) -> bool:
        """Whoever makes the link first decides, so every rank and the pool agree on who runs the file."""
        claim = self.claims / str(file)
        try:
            claim.symlink_to("kept")
        except FileExistsError:
            if os.readlink(claim) != "kept":  # noqa: PTH115  (Path.readlink needs Python 3.9)
                return False
        self.kept.add(file)
        self._emit("kept", file)
        return True

    def _locate(self, node: Any) -> int | None:
        file = self.file_of[node.nodeid] = self.files.get(os.path.realpath(getattr(node, "path", None) or node.fspath))
        return file

    def _file(self, nodeid: str) -> int | None:
        if nodeid not in self.file_of:
            path = Path(str(self.config.rootdir), nodeid.partition("::")[0])
            self.file_of[nodeid] = self.files.get(os.path.realpath(path))
        return self.file_of[nodeid]

    def _emit(self, event: str, file: int | None, **fields: Any) -> None:
        if file is not None:
            self._write({"event": event, "file": file, **fields})

    def _write(self, event: dict[str, Any]) -> None:
        self.events.write(json.dumps(event) + "\n")


def _now() -> float:
    # Suites often patch the better-known clocks.
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def _describe(report: Any) -> dict[str, str]:
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        return {"message": str(reason)}
    text = report.longreprtext
    message = getattr(getattr(report.longrepr, "reprcrash", None), "message", None) or text.strip().split("\n")[-1]
    output = "".join(f"\n--- {title} ---\n{content[-_MOST_DETAIL // 4 :]}" for title, content in report.sections)
    return {"message": message[:1000], "detail": text[-_MOST_DETAIL:] + output}
