"""The part of the pytest plugin that decides which of a batch's files run.

Pytest runs any file that it is given by name. So a file that a glob matched stays only if pytest would find it when
given the glob's folder. A copy of this file runs beside `plugin`, and keeps to the same old Python and pytest.
"""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_VERSION = int(pytest.__version__.partition(".")[0])
_TAKE_A_FILE = ("--ignore", "--ignore-glob", "--deselect")


class SearchStart(NamedTuple):
    """Where pytest would begin to look for a file. For one that was named, that is the file itself."""

    path: Path
    takes_any_name: bool


class Selection:
    def __init__(self, config: Any, suite: dict[str, Any], files: list[str], report: Callable[[Path], None]) -> None:
        """`report` is told each of the batch's `files` that pytest ignores."""
        self.config, self.report = config, report
        self.working_dir = os.path.realpath(suite["working_dir"])
        self.starts: dict[Path, list[SearchStart]] = {self._path(file): [] for file in files}
        self.by_real_path = {os.path.realpath(file): file for file in self.starts}
        self.of_other_batches: set[Path] = set()
        for folder, matches in suite["searches"] or [(file, [file]) for file in files]:
            self._add_search(self._path(folder), [self._path(match) for match in matches])

    def hold_back_conftests(self) -> None:
        """Keep pytest from importing the conftest of a folder that it may be about to ignore."""
        options = self.config.known_args_namespace
        options.file_or_dir = [anchor for argument in options.file_or_dir for anchor in self._anchors(argument)]

    def load_conftests_for_flags(self, parser: Any, args: list[str]) -> None:
        """A conftest that was held back may be the one that declares a flag of the command."""
        for file in {file.parent: file for file in self.starts}.values():
            if not any(unknown.startswith("-") for unknown in parser.parse_known_and_unknown_args(args)[1]):
                return
            self.config.known_args_namespace.file_or_dir = [str(file)]
            with contextlib.suppress(Exception, pytest.skip.Exception):  # Collection reports it, if it matters.
                self.config.pytest_load_initial_conftests(self.config)

    def pytest_sessionstart(self, session: Any) -> None:
        walk = Walk(session)
        ignored = [file for file, starts in self.starts.items() if not any(walk.finds(file, one) for one in starts)]
        for file in ignored:
            self.report(file)
        if ignored:
            self._leave_out(set(ignored))
        if _VERSION >= 7:
            self._ignore_other_batches()
            self._reach_odd_names()

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        # Before pytest 8, a file that is named and is also in a folder that is named would run twice.
        if _VERSION < 8 and not all(map(self._file, self.config.args)):
            items[:] = {item.nodeid: item for item in items}.values()

    def _add_search(self, folder: Path, files: list[Path]) -> None:
        """A glob that has nothing in `testpaths`, or nothing that `python_files` fits, means what it says."""
        tops = set(self._testpaths(folder))
        if not any(_starts(file, tops) for file in files):
            tops = {folder}
        takes_any_name = not any(_fits(file, self.config.getini("python_files")) for file in files)
        for file in files:
            if file not in self.starts:
                self.of_other_batches.add(file)
            elif folder in file.parents:
                self.starts[file] += [SearchStart(top, takes_any_name) for top in _starts(file, tops)]
            else:
                self.starts[file].append(SearchStart(file, takes_any_name=True))

    def _testpaths(self, folder: Path) -> Iterable[Path]:
        root = getattr(self.config, "rootpath", None) or Path(self.config.rootdir)
        if folder == root == Path.cwd():
            for pattern in self.config.getini("testpaths"):
                yield from map(self._path, glob.glob(pattern, recursive=True))  # noqa: PTH207

    def _anchors(self, argument: str) -> list[str]:
        """Files that make pytest load the conftests that it starts with: a start's own, and that of `test*` in it."""
        file = self._file(argument)
        if not file:
            return [argument]
        anchors = [os.devnull]  # Given none, pytest would start at the current folder.
        for start in self.starts[file]:
            folders = [start.path, *start.path.parents]
            folders += [each for each in file.parents if each.parent == start.path and each.name.startswith("test")]
            anchors += [str(each / "conftest.py") for each in folders if (each / "conftest.py").is_file()]
        return anchors

    def _leave_out(self, files: set[Path]) -> None:
        config, call = self.config, self.config.invocation_params
        config.args[:] = [argument for argument in config.args if self._file(argument) not in files]
        if config.pluginmanager.has_plugin("dsession"):
            if not config.args:
                pytest.exit("pytest ignores all of these files", returncode=0)
            # The workers of xdist read the command line anew.
            arguments = tuple(
                argument
                for before, argument in zip(("", *call.args), call.args)  # noqa: B905  (`strict` needs Python 3.10)
                if before in _TAKE_A_FILE or self._file(argument) not in files
            )
            config.invocation_params = type(call)(args=arguments, plugins=call.plugins, dir=call.dir)

    def _ignore_other_batches(self) -> None:
        """The command or `addopts` may name a folder as well, all of which every batch would run."""
        if not all(map(self._file, self.config.args)):
            self.config.pluginmanager.register(Ignoring(lambda path: path in self.of_other_batches or None))

    def _reach_odd_names(self) -> None:
        """Pytest reads `[` and `::` in an argument as the name of a test, but finds such a file in a folder."""
        arguments = self.config.args
        files = filter(None, map(self._file, arguments))
        wanted = {os.path.realpath(path) for file in files for path in (file, *file.parents)}
        for index, argument in enumerate(arguments):
            if _names_a_test(argument) and self._file(argument):
                arguments[index] = next(str(each) for each in Path(argument).parents if not _names_a_test(str(each)))
                self.config.pluginmanager.register(Ignoring(lambda path: os.path.realpath(path) not in wanted))

    def _file(self, argument: str) -> Path | None:
        return self.by_real_path.get(os.path.realpath(argument))

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(Path(self.working_dir, name)))


class Walk:
    """Asks pytest's own hooks about each step from a start down to a file."""

    def __init__(self, session: Any) -> None:
        self.session, self.config = session, session.config
        self.ignored: dict[Path, bool] = {}
        self.hooks: dict[Path, Any] = {}

    def finds(self, file: Path, start: SearchStart) -> bool:
        if file == start.path:
            return True
        steps = [path for path in (*reversed(file.parents), file) if start.path in path.parents]
        try:
            return not any(map(self._ignores, steps)) and (start.takes_any_name or self._collects(file))
        except pytest.skip.Exception:
            return False
        except Exception:
            return True  # A conftest is broken, which collection will report.

    def _ignores(self, path: Path) -> bool:
        if path not in self.ignored:
            ignored = self._hooks(path.parent).pytest_ignore_collect(config=self.config, **self._as("collection", path))
            if ignored is None and _VERSION < 8 and path.is_dir():
                ignored = _fits(path, self.config.getini("norecursedirs"))
            self.ignored[path] = bool(ignored)
        return self.ignored[path]

    def _collects(self, file: Path) -> bool:
        return bool(self._hooks(file.parent).pytest_collect_file(parent=self.session, **self._as("file", file)))

    def _hooks(self, folder: Path) -> Any:
        """Those that count in a folder, with its conftest loaded. Before pytest 8, asking for them does that."""
        if folder not in self.hooks:
            if _VERSION >= 8:
                collector = pytest.Dir.from_parent(self.session, path=folder)
                report = self.config.pluginmanager.get_plugin("runner").pytest_make_collect_report(collector)
                if not report.passed:
                    raise report.call.excinfo.value
            self.hooks[folder] = self.session.gethookproxy(folder if _VERSION >= 7 else self._old_path(folder))
        return self.hooks[folder]

    def _as(self, kind: str, path: Path) -> dict[str, Any]:
        """A hook's argument."""
        return {f"{kind}_path": path} if _VERSION >= 7 else {"path": self._old_path(path)}

    def _old_path(self, path: Path) -> Any:
        return type(self.config.rootdir)(path)


class Ignoring:
    """A plugin whose answer comes first: True ignores a path, False keeps it, and None leaves it to the others."""

    def __init__(self, answer: Callable[[Path], bool | None]) -> None:
        self.answer = answer

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return self.answer(collection_path)


def _starts(file: Path, tops: set[Path]) -> list[Path]:
    return [path for path in (file, *file.parents) if path in tops] if tops else []


def _fits(path: Path, patterns: Iterable[str]) -> bool:
    """As pytest reads `python_files` and `norecursedirs`."""
    return any(
        fnmatch.fnmatch(str(path), os.path.join("*", pattern))  # noqa: PTH118
        if os.sep in pattern
        else fnmatch.fnmatch(path.name, pattern)
        for pattern in patterns
    )


def _names_a_test(argument: str) -> bool:
    return "[" in argument or "::" in argument
