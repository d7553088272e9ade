import fcntl
import json
import shutil
import subprocess

import pytest

from tests.release.freeze import HERE, ROOT, unpack_source

UNCHECKED = {"model": None, "reason": "no check of it was recorded"}


def with_checks(said):
    """The one key that `status` has gained. The release checked no export, and none may be shown as checked."""
    for run in said["status"]:
        for row in run["checkpoints"]:
            row["check"] = UNCHECKED if row["converted"] == "yes" else None
    return said


@pytest.fixture
def released():
    """What release d90eef9 stored, where it stored it. Gives what its `status` and `report` said of each run."""
    with ROOT.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir()
        subprocess.run(["tar", "-xf", HERE / "format-1.tar.xz", "-C", ROOT, "--no-same-owner"], check=True)
        yield with_checks(json.loads((ROOT / "said.json").read_text()))
        shutil.rmtree(ROOT)


@pytest.fixture(scope="session")
def old_code(tmp_path_factory):
    """The environment of a process that runs release d90eef9."""
    folder = tmp_path_factory.mktemp("release") / "source"
    unpack_source(folder)
    return {"PYTHONPATH": str(folder)}
