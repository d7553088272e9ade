import csv
import io
import json

import pytest

from tests.support.known_secrets import no_known_secrets  # noqa: F401
from trainflow.config.document import dump_document
from trainflow.errors import InputError
from trainflow.evaluations.scores import CheckpointId, Score, as_csv
from trainflow.runs.launch import Mode, Request, decide
from trainflow.runs.preparing import prepare
from trainflow.runs.registry import find_all, find_runs
from trainflow.runs.run import Run
from trainflow.runs.sweeps import SWEEP, column_names, differing_keys, labels, swept_values

KEY, OTHER = "0a1b2c3d4e5f60718293a4b5c6d7e8f9", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"
LR, WIDTH = "trainer.params.lr", "trainer.params.width"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "home"))


def prepared(path, *arguments, **options):
    decision = decide(Request([path], *arguments, **options))
    for launch in decision.launches:
        prepare(launch, None, decision.freezer)
    return [launch.run.folder for launch in decision.launches]


def values(folders):
    return [swept_values(Run.open(folder)) for folder in folders]


def listing(project, **files):
    for name, params in files.items():
        settings = project.settings | {"name": name, "trainer": project.settings["trainer"] | {"params": params}}
        (project.folder / f"{name}.yaml").write_text(dump_document(settings))
    (path := project.folder / "all.yaml").write_text(dump_document([f"{name}.yaml" for name in files]))
    return path


def test_member_knows_its_values_from_its_folder_alone_as_the_sweep_grows(project, tmp_path):
    assert values(prepared(project.config)) == [{}]
    project.configure(trainer={"params": {"width": 8}}, sweep={LR: [1e-3]})
    [first] = prepared(project.config)
    assert values([first]) == [{LR: 1e-3}]
    project.configure(sweep={WIDTH: [8, 16]})
    assert prepared(project.config)[0] == first
    project.config.unlink()
    assert values([first.rename(tmp_path / "moved")]) == [{LR: 1e-3, WIDTH: 8}]


def test_values_are_as_written_fit_for_json_and_without_secrets(project):
    sweep = {"trainer.env.WANDB_KEY": [KEY, OTHER], "resources.time": ["2h"], LR: [float("inf")], WIDTH: [{1: None}]}
    project.configure(sweep=sweep | {"trainer.env.V": ["TEXT"]})
    project.config.write_text(project.config.read_text().replace("TEXT", "1.10"))
    folder, _ = prepared(project.config)
    [found] = values([folder])
    assert found.pop("trainer.env.WANDB_KEY").startswith("<secret:") and KEY not in (folder / SWEEP).read_text()
    assert found == {"resources.time": "2h", LR: "inf", WIDTH: {"1": None}, "trainer.env.V": "1.10"}
    json.dumps(found, allow_nan=False)


def test_values_follow_an_override_and_pass_to_a_successor(project):
    project.configure(sweep={LR: [1, 2], WIDTH: [8]})
    assert values(prepared(project.config, [f"{LR}=5"])) == [{LR: 5, WIDTH: 8}]
    first, _ = prepared(project.config)
    assert values(prepared(first, [f"{WIDTH}=9"], Mode.FRESH)) == [{LR: 1, WIDTH: 9}]
    assert swept_values(Run.open(first, [f"{LR}=7"])) == {LR: 7, WIDTH: 8}


@pytest.mark.parametrize("has_records", [True, False])
def test_members_of_a_list_and_of_an_earlier_release_are_told_apart_by_their_settings(project, has_records):
    listed = prepared(listing(project, a={"lr": 1, "seed": 0}, b={"lr": 2, "seed": 0, "width": 8}))
    project.configure(sweep={LR: [3, 4]})
    swept = prepared(project.config)
    for folder in [] if has_records else [*listed, *swept]:
        (folder / SWEEP).unlink()
    assert values([*listed, *swept]) == [{LR: 1, WIDTH: None}, {LR: 2, WIDTH: 8}, {LR: 3}, {LR: 4}]


@pytest.mark.parametrize(
    ("trainers", "keys"),
    [
        ([{"command": ["a", "1"]}, {"command": ["a", "2"]}], ["trainer.command.1"]),
        ([{"command": ["a"]}, {"command": ["a", "2"]}], ["trainer.command"]),
        ([{"params": {"a.b": 1}}, {"params": {"a.b": 2}}], ["trainer.params"]),
        ([{"params": {"a": 1}}, {"params": {"a": True}}], ["trainer.params.a"]),
        ([{"params": {"a": float("nan")}}] * 2, []),
        ([{"params": {}}, {"params": dict.fromkeys(range(13), 1)}], []),
    ],
)
def test_keys_in_which_settings_differ(trainers, keys):
    assert differing_keys([{"trainer": one, "name": str(n)} for n, one in enumerate(trainers)]) == keys


@pytest.mark.parametrize(
    "names",
    [
        {LR: "lr", WIDTH: "width"},
        {"trainer.params.a.lr": "a.lr", "trainer.params.b.lr": "b.lr", LR: "params.lr"},
        {"trainer.command.4": "command.4", "data.sources.0.weight": "weight"},
        {"trainer.params.step": "params.step", "name": "sweep.name"},
        {"data.seed": "data.seed", "trainer.params.data.seed": "params.data.seed"},
    ],
)
def test_column_names_are_short_and_distinct(names):
    assert column_names(names, taken=["step", "name"]) == names


def test_legend_names_only_the_runs_that_their_values_do_not_tell_apart():
    swept = {"a": {LR: 1e-3, WIDTH: 8}, "b": {LR: 2}, "c": {LR: 2}}
    assert labels(swept) == {"a": "lr=0.001, width=8", "b": "lr=2 (b)", "c": "lr=2 (c)"}


def test_csv_has_the_values_after_its_own_columns_and_runs_no_formula():
    scores = [Score(run, "val", CheckpointId("step-1", 1), "done", {"loss": 2.0}) for run in "abc"]
    swept = {"a": {LR: -1e-5, "trainer.params.step": "=1+1"}, "b": {LR: 1}}
    assert [row[5:] for row in csv.reader(io.StringIO(as_csv(scores, swept)))] == [
        ["value", "lr", "params.step"],
        ["2.0", "-1e-05", "'=1+1"],
        ["2.0", "1", ""],
        ["2.0", "", ""],
    ]


def test_members_are_found_by_their_values_and_each_run_once(project):
    project.configure(sweep={LR: [1e-3, 1], WIDTH: [8, 16]})
    folders = prepared(project.config)

    def found(*texts):
        return [folders.index(run.folder) for run in find_all(texts)]

    assert found(f"{project.config}:lr=1e-3") == [0, 1] and found("toy:params.lr=1.0,width=16") == [3]
    assert found(folders[2].name, str(project.config), "toy") == [2, 0, 1, 3]
    for text, error in ("lr=true", "They have 0.001, 1."), ("rate=1", "Write one of lr, width"):
        with pytest.raises(InputError, match=error):
            find_runs(f"toy:{text}")
    with pytest.raises(InputError, match="job id tyo"):
        find_all(["toy", "tyo"])
