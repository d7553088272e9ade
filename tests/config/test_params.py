"""`{params.NAME}` in a command and an environment."""

import json

import pytest

from trainflow.config import load_experiment, load_experiments
from trainflow.config.document import dump_document, parse_document
from trainflow.config.params import param_values
from trainflow.config.signature import identity
from trainflow.errors import InputError
from trainflow.jobs.watch import Phase
from trainflow.placeholders import fill
from trainflow.runs.run import stored_experiment

NOTE = "import json, os, sys; json.dump([sys.argv[2:], os.environ['NOTE']], open(sys.argv[1], 'w'))"


def load(tmp_path, params, word="{params.x}", *overrides):
    (tmp_path / "e.yaml").write_text(f"name: a\ntrainer:\n  command: [t, '{word}']\n  params:\n    {params}\n")
    return load_experiment(tmp_path / "e.yaml", overrides)


def argument(experiment):
    return fill(experiment.trainer.command[1], {"rank": "0"} | param_values(experiment.trainer, {"run_dir": "/r"}))


def reopened(experiment, *overrides):
    return stored_experiment(parse_document(dump_document(experiment.resolved()), "stored"), overrides)


@pytest.mark.parametrize(
    ("params", "word", "given"),
    [
        *((f"x: {text}", "{params.x}", text) for text in ("1e-3", "0.10", "1e-5", "1_000", "true", "False", "null")),
        ("x:", "{params.x}", "null"),
        ("x: ''", "-{params.x}-", "--"),
        ("x: {lr: 3e-4}", "optim.lr={params.x.lr}", "optim.lr=3e-4"),
        ("x.lr: 3e-4", "{params.x.lr}", "3e-4"),
        ("x: [0.90, 0.95]", "{params.x.0}", "0.90"),
        ("x: [1e-3, a b, True, 1_000]", "{params.x}", '[1e-3,"a b",true,1000]'),
        ("x: {a: {1: é}}", "{params.x}", '{"a":{"1":"é"}}'),
        ("x: '{rank} {params.x} {0..9}'", "{params.x} {rank}", "{rank} {params.x} {0..9} 0"),
        ("x: '{run_dir}/out'", "{params.x}", "/r/out"),
        ("x: 1", "${params.x} {params.x}", "${params.x} 1"),
    ],
)
def test_value_is_given_as_typed_also_from_the_stored_settings(tmp_path, params, word, given):
    experiment = load(tmp_path, params, word)
    assert argument(experiment) == given
    assert reopened(experiment) == experiment and argument(reopened(experiment)) == given


@pytest.mark.parametrize("text", ["0.001", "1.0e-3", "2e-3", "fast"])
def test_override_of_a_stored_run_beats_the_spelling_that_it_had(tmp_path, text):
    assert argument(reopened(load(tmp_path, "x: 1e-3"), f"trainer.params.x={text}")) == text


def test_spelling_is_no_part_of_the_signature_and_is_stored_only_where_it_is_used(tmp_path):
    counted = identity(load(tmp_path, "x: 1e-3"))
    assert counted == {
        "trainer.command": '["t", "{params.x}"]',
        "trainer.params.x": "0.001",
    }
    assert "params_as_typed" not in load(tmp_path, "x: 1e-3", "{params}").resolved()["trainer"]


def test_sweep_varies_the_command_and_drops_no_member(tmp_path):
    config = tmp_path / "e.yaml"
    config.write_text("name: a\ntrainer: {command: [t, 'lr={params.lr}']}\nsweep: {trainer.params.lr: [1e-3, 0.10]}")
    assert list(map(argument, load_experiments([config]))) == ["lr=1e-3", "lr=0.10"]
    config.write_text(config.read_text().replace("1e-3", "0.1"))
    with pytest.raises(InputError, match="two runs would share"):
        load_experiments([config])


def test_job_gets_the_values_and_no_record_gets_a_secret_one(anywhere):
    params = {"lr": 0.5, "db": {"password": 'hun"ter2'}, "text": "{rank} $(id)"}
    command = ["{python}", "-c", NOTE, "{config_dir}/given.json", "{params.text}", "--password={params.db.password}"]
    trainer = {"command": command, "params": params, "start_args": ["--lr={params.lr}", "{params.db}"]}
    anywhere.configure(trainer=trainer | {"env": {"NOTE": "{params.db.password}/{params.lr}"}})
    anywhere.submit()
    assert anywhere.await_end().phase is Phase.FINISHED
    arguments = ["{rank} $(id)", '--password=hun"ter2', "--lr=0.5", '{"password":"hun\\"ter2"}']
    assert json.loads((anywhere.folder / "given.json").read_text()) == [arguments, 'hun"ter2/0.5']
    holders = [path for path in anywhere.run_dir.rglob("*") if path.is_file() and b"ter2" in path.read_bytes()]
    assert {(path.name, path.stat().st_mode & 0o77) for path in holders} == {("secrets.json", 0), ("params.yaml", 0)}
    assert "--password={params.db.password}" in (anywhere.run_dir / "config.yaml").read_text()
