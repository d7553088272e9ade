import subprocess

import pytest

from trainflow.config import load_experiment, load_experiments
from trainflow.errors import InputError
from trainflow.records import read_record
from trainflow.runs.code import Freezer
from trainflow.runs.named_paths import path_warnings


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(root, *arguments):
    command = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def root(tmp_path):
    write(
        tmp_path / "repo" / "project", {"e.yaml": "name: a\ntrainer: {command: [python, train.py]}\n", "train.py": "1"}
    )
    return tmp_path / "repo" / "project"


def freeze(root, *overrides):
    experiment = load_experiment(root / "e.yaml", overrides)
    return Freezer([experiment]).freeze(experiment)


def names(copy):
    return {str(path.relative_to(copy)) for path in copy.rglob("*") if not path.is_dir()} - {"e.yaml", "train.py"}


def test_copy_honours_every_gitignore_and_leaves_out_what_is_never_code(root):
    write(root.parent, {".gitignore": "*.log\n"})
    kept = {".gitignore": "/data/\n*.bin\n", "src/.gitignore": "!keep.bin\n", "src/keep.bin": "", "src/data/a.py": ""}
    kept |= {"forced.bin": "", "src/core": "a script, not a dump", "sacred/run.json": "{}"}
    left = ["data/x", "a.log", "b.bin", "notes/x", "env/pyvenv.cfg", "src/__pycache__/a.pyc", "store/a/logs/x"]
    left += ["old/run/run.json", "old/run/config.yaml", "old/run/code/1/a.py", "runs/a/checkpoints/x"]
    write(root, kept | dict.fromkeys(left, ""))
    (root / "core.123").write_bytes(b"\x7fELF" + bytes(12) + b"\4\0")
    git(root.parent, "init")
    git(root, "add", "-f", "forced.bin")
    assert names(freeze(root, "code.exclude=[notes/]")) == kept.keys()


def test_project_in_a_folder_that_the_repository_ignores_is_copied_whole(root):
    write(root.parent, {".gitignore": "project/\n*.py\n"})
    git(root.parent, "init")
    assert (freeze(root) / "train.py").exists()


def test_commit_and_diff_are_recorded_and_a_clean_tree_can_be_demanded(root):
    git(root.parent, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "first")
    first = freeze(root, "code.require_clean=true")
    assert freeze(root, "code.require_clean=true") == first
    write(root, {"train.py": "changed", "new.py": ""})
    with pytest.raises(InputError, match=r"not committed: train\.py, new\.py"):
        freeze(root, "code.require_clean=true")
    second = freeze(root)
    record = read_record(second.with_suffix(".json"))
    assert (second.name, record["commit"], record["untracked"]) == ("2", git(root, "rev-parse", "HEAD"), ["new.py"])
    assert "+changed" in second.with_suffix(".diff").read_text() and (first / "train.py").read_text() == "1"


def test_large_copy_is_refused_with_the_largest_paths(root):
    write(root, {"data/a": "x" * 3000, "data/b": "x" * 3000, "model.bin": "x" * 4000})
    with pytest.raises(InputError, match=r"largest are data/ \(6.0 kB\), model.bin \(4.0 kB\)"):
        freeze(root, "code.max_size=8K")
    assert not (root / "runs").exists()


def test_links_still_lead_somewhere_and_scripts_stay_executable(root):
    write(root.parent, {"outside/x": "far"})
    (root / "near.py").symlink_to("train.py")
    (root / "far").symlink_to("../outside")
    (root / "train.py").chmod(0o755)
    copy = freeze(root)
    write(root, {"train.py": "edited later"})
    assert ((copy / "near.py").read_text(), (copy / "far" / "x").read_text()) == ("1", "far")
    assert (copy / "train.py").stat().st_mode & 0o100


def test_members_of_a_sweep_each_have_a_copy_without_the_others_folders(root):
    write(root, {"e.yaml": (root / "e.yaml").read_text() + "sweep: {trainer.params.n: [1, 2]}\n"})
    experiments = load_experiments([root / "e.yaml"])
    freezer = Freezer(experiments)
    assert [names(freezer.freeze(experiment)) for experiment in experiments] == [set(), set()]


def test_argument_that_is_not_in_the_copy_is_warned_of(root):
    write(root, {"data/x": "", "vocab.bin": "", "src/a.py": "", ".gitignore": "data\n*.bin\n"})
    changes = "trainer.command=[python, train.py, src, --data=data/x, absent]", "trainer.params.vocab=./vocab.bin"
    experiment = load_experiment(root / "e.yaml", changes)
    warnings = path_warnings(experiment, Freezer([experiment]).sources(experiment))
    assert [text.split()[0] for text in warnings] == ["data/x", "vocab.bin"] and "{config_dir}/data/x" in warnings[0]
