import json
import re
import tarfile

import pytest

from trainflow.config import load_experiment
from trainflow.shards import make_plan
from trainflow.shards.indexing import count_samples, find_shards
from trainflow.starter import create


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return create(tmp_path_factory.mktemp("starter") / "new" / "project")


def samples(*shards):
    found = []
    for shard in shards:
        with tarfile.open(shard) as tar:
            found += [tar.extractfile(member).read() for member in tar]
    return found


def numbered_lines(count):
    return "".join(f"línea {number}\n" for number in range(count))


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_default_run_plans_four_checkpoints_in_one_pass_with_no_warning(config, world_size):
    plan = make_plan(load_experiment(config).data, world_size)
    assert [segment.step for segment in plan.segments] == [64, 128, 192, 256]
    assert plan.sources[0].passes <= 1
    assert plan.warnings == []


def test_project_does_not_import_trainflow(config):
    sources = {path.name: path.read_text() for path in config.parent.glob("*.py")}
    assert sorted(sources) == ["checkpoint.py", "evaluate.py", "model.py", "shards.py", "train.py"]
    assert not re.search(r"(import|from) (trainflow|transformers)", "".join(sources.values()))


def test_own_text_is_packed_in_order_and_held_out_text_is_not_trained_on(tmp_path, trainflow_cli):
    text = tmp_path / "text"
    (text / "sub").mkdir(parents=True)
    (text / "a.txt").write_text("first\r\n", encoding="utf-8-sig")
    (text / "sub" / "b.md").write_text(numbered_lines(4000))
    (text / "image.png").write_bytes(b"\x89PNG\0")
    (text / ".env").write_text("PASSWORD=1")

    result = trainflow_cli("init", tmp_path / "project", "--text", text, "--json")

    assert json.loads(result.stdout) == {"experiment": str(tmp_path / "project" / "experiment.yaml")}
    assert "image.png" in result.stderr
    shards = find_shards(tmp_path / "project/data/train")
    rows = (tmp_path / "project/data/train/manifest.jsonl").read_text().splitlines()
    assert [json.loads(row)["num_sequences"] for row in rows] == list(count_samples(shards)) == [64, 64]
    whole = ("first\n\0" + numbered_lines(4000)).encode()
    pieces = [whole[start : start + 257] for start in range(0, len(whole) - 256, 257)]
    held_out = samples(tmp_path / "project/data/held-out.tar")
    assert held_out == pieces[::32]
    assert samples(*shards) == [piece for piece in pieces if piece not in held_out][:128]


def test_init_replaces_no_file(tmp_path, trainflow_cli):
    (tmp_path / "train.py").write_text("mine")
    result = trainflow_cli("init", tmp_path)
    assert (result.returncode, "already has train.py" in result.stderr) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.py": "mine"}


def test_init_keeps_the_gitignore_of_an_existing_repository(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    (tmp_path / "book.txt").write_text(numbered_lines(2000))
    assert create(tmp_path, tmp_path / "book.txt").exists()
    assert (tmp_path / ".gitignore").read_text() == "mine"


@pytest.mark.parametrize(
    ("directory", "text", "message"),
    [
        ("a/b", "short.txt", "too little"),
        ("a/b", "missing", "does not exist"),
        ("short.txt", "short.txt", "Cannot write"),
        ("short.txt/b", "short.txt", "Cannot write"),
    ],
)
def test_refused_init_leaves_nothing(tmp_path, trainflow_cli, directory, text, message):
    (tmp_path / "short.txt").write_text("hello")
    result = trainflow_cli("init", tmp_path / directory, "--text", tmp_path / text)
    assert result.returncode == 2
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]
