import gzip
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from prefect import get_client, task
from prefect.flow_engine import run_flow
from prefect.states import Pending

from flows.base import flow
from flows.pretrain import pretrain
from tests.store.samples import tree
from tests.support.known_secrets import no_known_secrets, readable_files_with  # noqa: F401
from tests.support.project import evaluation
from tests.support.waiting import wait_for


def new_secret():
    return f"k3y{os.urandom(12).hex()}"


def rows_with(*texts):
    """The rows of the server's database, in any table, that hold one of these."""
    [path] = Path(os.environ["TRAINFLOW_TEST_HOME"]).rglob("prefect.db")
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True, timeout=60)) as database:
        tables = [name for (name,) in database.execute("select name from sqlite_master where type = 'table'")]
        rows = [(table, str(row)) for table in tables for row in database.execute(f'select * from "{table}"')]
    return [(table, row) for table, row in rows if any(text in row for text in texts)]


def await_rows(text, *tables):
    wait_for(lambda: set(tables) <= {table for table, _ in rows_with(text)}, f"{text} in {tables}")


def printing(variables, then):
    return ["sh", "-c", f'echo "it has {variables}"; {then}', "{python}"]


def test_launch_gives_the_values_to_its_jobs_alone(project, launch, inbox, trainflow_cli):
    in_file, in_evaluation, in_flag = values = new_secret(), new_secret(), new_secret()
    command = printing("$WANDB_KEY $DB_PASS", '"$0" -S toy_trainer.py')
    project.configure(trainer={"command": command, "env": {"WANDB_KEY": in_file}}, notify=[inbox.block])
    failing = evaluation(command=printing("$NEPTUNE_TOKEN", "exit 4"), env={"NEPTUNE_TOKEN": in_evaluation})
    project.configure(evaluations=[failing])
    project.script(steps=1)
    project.configure(store={"logs": {"include": ["*.json"]}})
    (project.folder / ".gitignore").write_text("*.json\n*.jsonl\n")
    (project.folder / ".env").write_text(f"ANYTHING={in_flag}")
    said = launch("--set", f"trainer.env.DB_PASS={in_flag}", status=1).stderr

    assert f"it has {in_file} {in_flag}" in project.jobs.rank_log(1, 0).read_text()
    [log] = project.run_dir.glob("evaluations/score/*/*/logs/attempt-1/rank-0.log")
    assert f"it has {in_evaluation}" in log.read_text()
    assert {Path(name).name for name in readable_files_with(project.run_dir, *values)} <= {"rank-0.log"}
    stored = tree(project.folder / "store")
    stored |= {name: gzip.decompress(content) for name, content in stored.items() if name.endswith(".gz")}
    assert not [name for name, content in stored.items() if any(value.encode() in content for value in values)]
    assert b"it has " + b"*" * len(in_file) in stored["toy/logs/attempt-1/rank-0.log"]
    assert "may hold secrets: .env" in said and "masked in the stored copy of: experiment.yaml" in said
    assert "<secret:DB_PASS>" in (project.folder / "store" / "toy" / "config.yaml").read_text()
    await_rows("trainer.env.DB_PASS=<secret:DB_PASS>", "flow_run")
    await_rows("it has <secret:WANDB_KEY> <secret:DB_PASS>", "artifact")
    await_rows("it has <secret:NEPTUNE_TOKEN>", "log")
    assert not rows_with(*values)
    assert inbox.posted and not any(value in json.dumps(inbox.posted) for value in values)


def test_parameters_from_a_form_are_overwritten_and_still_serve_a_retry(project, prefect_server):
    value = new_secret()
    project.script(steps=1)
    with get_client(sync_client=True) as client:
        parameters = {"config": str(project.config), "overrides": [f"trainer.env.DB_PASS={value}"]}
        run = client.create_flow_run(pretrain, parameters=parameters, state=Pending())
        run_flow(pretrain, run, parameters)
        stored = client.read_flow_run(run.id).parameters
    assert stored["overrides"] == ["trainer.env.DB_PASS=<secret:DB_PASS>"] and not rows_with(value)
    pretrain(**stored, mode="fresh")
    assert [start["env"]["DB_PASS"] for start in project.starts()] == [value, value]


def test_error_of_a_task_or_a_flow_is_masked_in_states_and_logs(prefect_server, monkeypatch):
    monkeypatch.setenv("WANDB_KEY", value := new_secret())
    word = os.urandom(4).hex()

    @task
    def log_in():
        raise RuntimeError(f"{word} refused {value}")

    @flow
    def own():
        log_in()

    with pytest.raises(RuntimeError):
        own()
    await_rows(f"{word} refused <secret:WANDB_KEY>", "flow_run_state", "task_run_state", "log", "events")
    assert not rows_with(value)
