import hashlib
import json
import shutil

import pytest

from tests.support.known_secrets import no_known_secrets, readable_files_with  # noqa: F401
from tests.support.project import evaluation
from trainflow import secret_values
from trainflow.config import load_experiment, load_experiments
from trainflow.config.document import dump_document
from trainflow.config.markers import hidden_override
from trainflow.config.signature import differences, signature
from trainflow.errors import InputError
from trainflow.evaluations.pairs import Pair, define_new, definition_folder
from trainflow.evaluations.scores import CheckpointId
from trainflow.records import read_record, write_record
from trainflow.runs.changing import changes_of, commit
from trainflow.runs.launch import Request, decide
from trainflow.runs.preparing import prepare
from trainflow.runs.run import Run
from trainflow.runs.training import training_work
from trainflow.secret_values import known

KEY, OTHER = "0a1b2c3d4e5f60718293a4b5c6d7e8f9", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


def prepared(config, *overrides):
    decision = decide(Request([config], overrides))
    for launch in decision.launches:
        prepare(launch, None, decision.freezer)
        define_new(launch.run, decision.freezer)
    return decision.launches[0].run


def as_a_new_process():
    secret_values._remembered.clear()


@pytest.fixture
def run(project):
    project.configure(trainer={"env": {"WANDB_KEY": KEY}}, evaluations=[evaluation(env={"WANDB_KEY": OTHER})])
    run = prepared(project.config)
    as_a_new_process()
    return run


def test_folder_alone_gives_the_true_values(run):
    assert not readable_files_with(run.folder, KEY, OTHER)
    assert Run.open(run.folder).experiment == run.experiment and {KEY, OTHER} <= set(known().values())


def test_marker_that_is_left_can_be_read_and_not_run_until_it_is_exported(run, project, trainflow_cli, monkeypatch):
    (run.folder / "secrets.json").unlink()
    opened = Run.open(run.folder)
    assert trainflow_cli("status", run.folder).returncode == 0 and not changes_of(opened)
    with pytest.raises(InputError, match="Export WANDB_KEY in"):
        training_work(opened, run.folder / "code" / "1")
    with pytest.raises(InputError, match="Export WANDB_KEY_2 in"):
        Pair(opened, opened.experiment.evaluations[0], CheckpointId("a", 1)).work(project.status(), None, None)
    monkeypatch.setenv("WANDB_KEY", "exported")
    assert training_work(Run.open(run.folder), run.folder / "code" / "1").secrets == {"WANDB_KEY": "exported"}


def test_another_value_is_no_change_and_no_new_form_and_the_old_one_stays_known(run, project):
    changes = "trainer.env.WANDB_KEY=new-one", "evaluations.0.env.WANDB_KEY=new-two"
    later = prepared(project.config, *changes)
    assert len(list(run.folder.glob("evaluations/score/*"))) == 1 and not changes_of(later)
    as_a_new_process()
    assert Run.open(run.folder).experiment == later.experiment and KEY in known().values()


def test_signature_and_evaluation_key_follow_the_true_values(run):
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]

    [score], command = run.experiment.evaluations, json.dumps(run.experiment.trainer.command)
    assert signature(run.experiment) == digest({"trainer.command": command, "trainer.env.WANDB_KEY": f'"{KEY}"'})
    assert definition_folder(run, score).name == digest({"command": score.command, "env": score.env})


def test_form_whose_paths_were_rewritten_is_found(run):
    [score] = run.experiment.evaluations
    path = definition_folder(run, score) / "definition.json"
    moved = score.model_copy(update={"params": {1: "/elsewhere"}})
    assert definition_folder(run, moved) != path.parent
    record = read_record(path)
    write_record(path, record | {"settings": record["settings"] | {"params": {1: "/elsewhere"}}})
    assert definition_folder(run, moved) == path.parent


def test_changed_settings_are_listed_and_recorded_without_values(run, project):
    new = load_experiment(project.config, ["trainer.command=[a, --hf-token, abc123]", "trainer.env.DB_PASS=letmein"])
    lines = differences(run.experiment, new)
    assert lines[0].endswith('-> ["a", "--hf-token", "<secret>"]') and lines[1].endswith('(not set) -> "<secret>"')
    commit(changed := Run(new, run.identity), changes_of(changed), 0, 0)
    assert not readable_files_with(run.folder, "abc123", "letmein") and not changes_of(Run.open(run.folder))


@pytest.mark.parametrize(
    "override",
    [
        "trainer.env.DB_PASS=987654",
        "trainer.env.DB_PASS= a 987654, b",
        "trainer.env.DB_PASS='it''s 987654'",
        "trainer.env={DB_PASS: 987654, VERSION: 1.10, USER: ''}",
        "trainer.params={wandb: {key: a987654}, lr: 1e-3, 1: [.inf, ~]}",
        "trainer.command=[a, --hf-token, a987654, 1.10]",
        "resources.setup=['export DB_PASS=987654; ls']",
        "evaluations.0.env.WANDB_KEY=a987654",
    ],
)
def test_override_with_markers_means_the_same_for_a_run_that_had_it(project, override):
    project.configure(evaluations=[evaluation()])
    overrides = [override, f"trainer.env.WANDB_KEY={KEY}"]
    shown = list(map(hidden_override, overrides))
    first = prepared(project.config, *overrides)
    as_a_new_process()
    assert "987654" not in shown[0] and KEY not in shown[1]
    assert load_experiment(project.config, shown) == first.experiment == Run.open(first.folder, shown).experiment


def test_member_of_a_sweep_keeps_its_folder(project):
    project.configure(sweep={"trainer.params.n": [1, 2]})
    first = load_experiments([project.config], [f"trainer.env.WANDB_KEY={KEY}"])
    prepared(project.config, f"trainer.env.WANDB_KEY={KEY}")
    as_a_new_process()
    assert [one.run_dir.name for one in first] == [f"toy-{signature(one)}" for one in first]
    assert load_experiments([project.config], ["trainer.env.WANDB_KEY=<secret:WANDB_KEY>"]) == first
    again = load_experiments([project.config], [f"trainer.env.WANDB_KEY={OTHER}"])
    assert [one.run_dir for one in again] == [one.run_dir for one in first]
    project.configure(sweep={"trainer.env.WANDB_KEY": [KEY, OTHER]})
    assert len(load_experiments([project.config])) == 4


def with_secrets_everywhere(project):
    command = ["sh", "-c", 'echo "$2 $FROM_SETUP_TOKEN"; cat "$3"; "$0" -S toy_trainer.py', "{python}"]
    trainer = {"command": [*command, "--hf-token", "in-command1", "{params}"], "params": {"wandb_key": "in-params1"}}
    project.configure(trainer=trainer | {"env": {"DB_PASS": "in-env1"}})
    project.configure(resources={"setup": ["export FROM_SETUP_TOKEN=in-setup1"]})
    (project.folder / ".gitignore").write_text("*.json\n*.jsonl\n*.lock\n*.log\n")
    return "in-command1", "in-params1", "in-setup1", "in-env1"


def test_job_gets_every_value_and_no_one_else_can_read_one(anywhere, trainflow_cli):
    values = with_secrets_everywhere(anywhere)
    for flags in [], ["--json"]:
        shown = trainflow_cli("pretrain", anywhere.config, "--dry-run", *flags).stdout
        assert "export FROM_SETUP_TOKEN=<secret:" in shown and not any(value in shown for value in values)
    anywhere.submit()
    assert anywhere.await_end().phase == "finished" and anywhere.starts()[0]["env"]["DB_PASS"] == "in-env1"
    assert "in-command1 in-setup1\nwandb_key: in-params1" in anywhere.jobs.rank_log(1, 0).read_text()
    assert readable_files_with(anywhere.run_dir, *values) == ["logs/attempt-1/rank-0.log"]
    assert not [path for path in anywhere.jobs.records.iterdir() if path.name.startswith(".")]


def test_error_of_a_crash_quotes_no_value(project):
    values = with_secrets_everywhere(project)
    project.script(crash={"step": 1, "error": " ".join(values)})
    project.configure(recovery={"max_failures": 1})
    project.submit()
    assert "$DB_PASS" in project.await_end().attempts[0].culprit.headline
    assert not readable_files_with(project.jobs.records, *values)


def test_files_of_an_older_run_become_private_at_its_next_launch(project):
    values = with_secrets_everywhere(project)
    [run] = project.submit()
    project.await_end()
    shutil.rmtree(run.folder / "logs")
    (run.folder / "secrets.json").unlink()
    for path in run.folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    settings = dump_document(run.experiment.model_dump(mode="json"))
    (run.folder / "config.yaml").write_text(settings)
    write_record(run.folder / "run.json", read_record(run.folder / "run.json") | {"settings": settings})
    write_record(run.folder / "evaluations/old/a/definition.json", {"settings": {"env": {"A_PASS": "in-old-form"}}})
    assert len(readable_files_with(run.folder, *values, "in-old-form")) == 7
    as_a_new_process()
    assert prepared(run.folder).experiment == run.experiment
    assert not readable_files_with(run.folder, *values, "in-old-form")
    assert (run.folder / "code" / "1" / "toy_trainer.py").stat().st_mode & 0o777 == 0o644
