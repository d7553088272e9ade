"""An error of the file system is never taken for an answer, on any Python."""

import ast
import errno
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from trainflow import disk, records
from trainflow.jobs.folder import JobFolder

ROOT = Path(__file__).parents[1]
SHARED = "checkpoints", "convert", "curves", "evaluations", "jobs", "lifecycle", "node", "runs", "store"
# These read the installed package, /proc, or what only a warning is made of.
EXEMPT = {"jobs/batch.py", "node/family.py", "checkpoints/unknown.py", "store/filesystem.py"}


def failing(monkeypatch, name, times, *, after_doing_it=False):
    real, left = getattr(os, name), [times]

    def call(*arguments, **options):
        if (fails := left[0] > 0) and not after_doing_it:
            left[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        result = real(*arguments, **options)
        if fails:
            left[0] -= 1
            raise OSError(errno.ESTALE, "Stale file handle")
        return result

    monkeypatch.setattr(os, name, call)


def test_no_code_on_the_shared_disk_asks_pathlib_what_is_there():
    files = [path for part in SHARED for path in (ROOT / "trainflow" / part).rglob("*.py")]
    files = [path for path in files if str(path.relative_to(ROOT / "trainflow")) not in EXEMPT]
    found = [
        f"{path}:{node.lineno}"
        for path in [*files, *(ROOT / "tasks").rglob("*.py")]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in {"exists", "is_dir", "is_file", "glob", "rglob"}
        if ast.unparse(node.value) not in {"disk", "entry", "os.path"}
    ]
    assert not found, "Use trainflow.disk."


def test_job_does_not_take_an_error_for_its_folders_deletion(tmp_path, monkeypatch):
    (folder := JobFolder(tmp_path)).inputs("token").mkdir(parents=True)
    monkeypatch.setattr(Path, "exists", lambda path: os.path.exists(path))  # noqa: PTH110  As in Python 3.14.
    monkeypatch.setattr(disk, "_PAUSES", [0])
    failing(monkeypatch, "stat", 3)
    with pytest.raises(OSError, match="Input/output"):
        folder.exit_if_deleted("token")
    folder.exit_if_deleted("token")


def test_link_whose_reply_is_lost_is_still_ours(tmp_path, monkeypatch):
    failing(monkeypatch, "link", 1, after_doing_it=True)
    assert [records.create_record(tmp_path / "claim.json", {"by": by}) for by in "ab"] == [True, False]
    assert [path.name for path in tmp_path.iterdir()] == ["claim.json"]


@pytest.mark.parametrize("pattern", ["*", "*/", "*/*.json", "a/*", "**/*", "**/*.json", "[a-b]*/", "none/*"])
def test_glob_finds_what_pathlibs_does(tmp_path, pattern):
    for name in "a/b/c.json", "a/.d.json", "e.json", "b":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert disk.glob(tmp_path, pattern) == sorted(tmp_path.glob(pattern))


def test_clock_is_read_on_a_server_that_deletes_no_open_file(tmp_path, monkeypatch):
    def busy(**_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    behind = time.time() - 600
    monkeypatch.setattr(disk, "_leads", {})
    monkeypatch.setattr(disk.tempfile, "TemporaryFile", busy)
    monkeypatch.setattr(disk, "time", SimpleNamespace(time=lambda: behind, monotonic=time.monotonic))
    assert disk.sure_lead(tmp_path) == pytest.approx(600, abs=60) and not list(tmp_path.iterdir())
