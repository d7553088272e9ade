import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.runs.test_code import freeze, git, write
from tests.support.known_secrets import no_known_secrets  # noqa: F401
from trainflow.config import load_experiments
from trainflow.records import read_record
from trainflow.runs.code import Freezer
from trainflow.runs.code_archive import pack

KEY = "0a1b2c3d4e5f60718293a4b5c6d7e8f9"


@pytest.fixture
def root():
    """With a change that is not committed. Not under `tmp_path`, which only its owner can enter."""
    top, umask = Path(tempfile.mkdtemp(dir="/tmp")), os.umask(0o022)
    top.chmod(0o755)
    root = top / "project"
    write(root, {"e.yaml": "name: a\ntrainer: {command: [python, train.py]}\n", "train.py": "1", "src/a.py": ""})
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "first")
    write(root, {"train.py": "2"})
    yield root
    os.umask(umask)
    shutil.rmtree(top)


def modes(copy):
    return [path.stat().st_mode & 0o777 for path in (copy, copy / "src", copy / "train.py", copy.with_suffix(".diff"))]


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        (".", 0o755, [0o755, 0o755, 0o644, 0o644]),
        (".", 0o750, [0o750, 0o755, 0o644, 0o640]),
        ("..", 0o700, [0o700, 0o755, 0o644, 0o600]),
        ("..", 0o711, [0o755, 0o755, 0o644, 0o644]),
        ("src", 0o700, [0o755, 0o700, 0o644, 0o600]),
        ("train.py", 0o640, [0o755, 0o755, 0o640, 0o640]),
    ],
)
def test_copy_and_diff_are_no_more_readable_than_the_source(root, name, mode, expected):
    (root / name).chmod(mode)
    assert modes(freeze(root)) == expected


def test_group_of_the_copy_does_not_get_what_another_group_had(root):
    others = [4242] if os.geteuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    if not others:
        pytest.skip("needs a second group")
    for path, mode in (root, 0o750), (root / "src", 0o750), (root / "train.py", 0o640):
        os.chown(path, -1, others[0])
        path.chmod(mode)
    assert modes(freeze(root)) == [0o700, 0o700, 0o600, 0o600]


def test_copy_that_is_used_again_is_closed_with_its_source(root):
    copy = freeze(root)
    root.chmod(0o700)
    assert freeze(root) == copy and modes(copy)[0] == 0o700


def test_file_with_a_secret_is_private_in_each_copy_and_does_not_make_the_archive_so(root, tmp_path):
    (root / "e.yaml").write_text(
        f"name: a\ntrainer: {{command: [a], env: {{WANDB_KEY: {KEY}}}}}\nsweep: {{trainer.params.n: [1, 2]}}\n"
    )
    freezer = Freezer(experiments := load_experiments([root / "e.yaml"]))
    first, second = map(freezer.freeze, experiments)
    assert (second / "e.yaml").stat().st_mode & 0o777 == 0o600 and modes(second) == [0o755, 0o755, 0o644, 0o600]
    assert (first / "train.py").samefile(second / "train.py")
    packed = pack(second, tmp_path / "code.tar.gz")
    assert (packed.masked, packed.mode) == (["e.yaml"], 0o755) and KEY.encode() not in packed.diff


def test_frozen_copy_as_the_root_stands_for_what_it_was_made_from(root):
    first = freeze(root)
    write(first, {"output.txt": "the trainer's"})
    changes = f"code.root={first}", "code.require_clean=true"
    assert freeze(root, *changes) == first
    other = freeze(root, *changes, "name=b")
    records = [read_record(copy.with_suffix(".json")) for copy in (first, other)]
    assert all(records[0][key] == records[1][key] for key in ("commit", "digest", "files"))
    assert records[1]["files"] == ["e.yaml", "src/a.py", "train.py"] and not (other / "output.txt").exists()
    assert other.with_suffix(".diff").read_bytes() == first.with_suffix(".diff").read_bytes()
