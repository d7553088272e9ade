"""Coming back to several runs in a terminal: from `trainflow status` to each one's cause and remedy."""

import csv
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from rich.console import Console

from tests.support.project import evaluation
from tests.support.three_runs import OUT_OF_MEMORY, three_runs
from tests.support.waiting import wait_for
from trainflow.jobs.watch import Phase
from trainflow.runs.sweeps import differing_keys
from trainflow.store.run_store import RunStore


@pytest.fixture
def own_list(prefect_server, monkeypatch, tmp_path):
    """`status` lists this test's runs alone. Its flows still use the shared server."""
    monkeypatch.setenv("TRAINFLOW_SERVER_DIR", os.environ["TRAINFLOW_HOME"])
    monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "home"))


@pytest.fixture
def screen(own_list, trainflow_cli):
    def status(*arguments):
        done = trainflow_cli("status", *arguments)
        assert (done.returncode, done.stderr.count("warning")) == (0, 0), done.stderr
        return done.stdout

    return status


def as_in_a_terminal():
    """Under nohup, the tests' children would ignore a hang-up."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def entry(screen, title):
    """The indented lines under a title."""
    found = re.search(rf"^{re.escape(title)}\n((?:    .*\n)+)", screen, re.MULTILINE)
    assert found, screen
    return found[1]


def command_in(text, name):
    return shlex.split(re.search(rf"trainflow ({name} .*)", text)[1])


def row(screen, name):
    return next(line for line in screen.splitlines() if line.startswith(f"{name} "))


def test_three_runs_from_the_first_screen_to_their_causes_and_remedies(screen, trainflow_cli, slurm, tmp_path):
    with three_runs(tmp_path, slurm) as runs:
        flows = [one.start(preexec_fn=as_in_a_terminal) for one in (runs.crashed, runs.queued, runs.uploading)]
        assert flows[0].wait() == 1
        wait_for(lambda: "not uploaded" in flows[2].said(), "the upload to fail")
        wait_for(lambda: runs.queued.status().expected_start, "Slurm's guess")
        first = screen()
        assert re.findall("^[!~] .*", first, re.MULTILINE) == [
            "! long: uploads fail",
            "! large: crashed",
            "~ small: queued",
        ]

        crash = entry(first, "! large: crashed")
        assert "rank 1" in crash and OUT_OF_MEMORY in crash
        assert "rank 1 is out of luck" in trainflow_cli(*command_in(crash, "logs")).stdout
        runs.crashed.script(hold=None, crash=None)
        assert trainflow_cli(*command_in(crash, "pretrain")).returncode == 0
        assert [one["resumed"] for one in runs.crashed.starts()] == [0, 2, 2]

        wait = entry(first, "~ small: queued")
        assert "too few nodes are free" in wait and "Slurm expects it to start" in wait and "by itself" in wait
        assert re.search(r"queued .* \d+ (s|min) +in 2 h", row(first, "small"))
        assert "too few nodes are free" in wait_for(lambda: "is in the queue" in (said := flows[1].said()) and said)

        upload = entry(first, "! long: uploads fail")
        assert str(runs.blocker) in upload and "its flow tries again by itself" in upload
        assert trainflow_cli(*command_in(upload, "doctor")).returncode == 0  # The store as a whole is well.

        flows[2].send_signal(signal.SIGHUP)  # As when ssh drops.
        flows[2].wait(60)
        alone = screen()
        assert "running (no flow)" in row(alone, "long")
        runs.blocker.unlink()
        assert trainflow_cli(*command_in(entry(alone, "! long: uploads fail"), "publish")).returncode == 0
        attach = command_in(entry(later := screen(), "! long: no flow is watching"), "pretrain")
        assert "uploads fail" not in later
        runs.uploading.script(hold=None)
        assert trainflow_cli(*attach).returncode == 0
        assert re.findall("^[!~] .*", screen(), re.MULTILINE) == ["~ small: queued"]


def test_run_that_ended_with_no_flow_is_not_uploaded_until_it_is_published(screen, project, trainflow_cli):
    project.submit()
    project.await_end()
    said = entry(screen(), "! toy: not uploaded")
    assert "opt_step-3" in said and trainflow_cli(*command_in(said, "publish")).returncode == 0
    assert "!" not in screen()


def test_old_runs_fold_away_unless_they_need_something(screen, project, launch, monkeypatch):
    launch()
    project.script(crash={"step": 1})
    launch("--set", "name=broken", "--set", "recovery.max_failures=1", status=1)
    assert row(screen(), "toy")
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 8 * 86400)
    asked = []
    with monkeypatch.context() as patch:
        patch.setattr("trainflow.lifecycle.survey.RunStore", lambda url, _: asked.append(url) or RunStore(url))
        folded = screen()
    assert [url.rpartition("/")[2] for url in asked] == ["broken"]
    assert "\ntoy " not in folded and "1 more ended over 7 days ago" in folded and "8 d" in row(folded, "broken")
    assert row(screen("--all"), "toy") and row(screen("toy", "broken"), "toy")
    assert [run["name"] for run in json.loads(screen("--json"))["runs"]] == ["toy", "broken"]


def test_failed_run_that_has_a_successor_needs_nothing(screen, project, launch):
    project.script(crash={"step": 1})
    project.configure(recovery={"max_failures": 1})
    launch(status=1)
    assert "! toy: crashed" in screen()
    project.script(crash=None)
    launch("--fresh")
    assert "!" not in screen() and "failed" in row(screen(), "toy")


def test_sweep_shows_its_values_each_scores_step_and_a_common_fault_once(screen, project, launch):
    project.script(steps=3, crash={"step": 3, "error": "no such layer"})
    project.configure(
        trainer={"params": {"lr": 1}},
        sweep={"trainer.params.lr": [0.25, 0.5]},
        evaluations=[evaluation(every=2)],
        recovery={"max_failures": 1, "fall_back": 0},
    )
    launch(status=1)
    shown = screen()
    assert shown.count("no such layer") == 1 and "The same goes for toy-" in shown
    retry = re.search("trainflow pretrain (.*) --retry", shown)[1]
    named = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {retry}"], text=True).splitlines()
    assert sorted(named) == sorted(map(str, project.run_dir.parent.glob("toy-*")))
    runs = json.loads(screen("--json", "--csv", table := project.folder / "scores.csv"))["runs"]
    assert {one["lr"] for one in csv.DictReader(table.read_text().splitlines())} == {"0.25", "0.5"}
    assert sorted(run["swept"]["trainer.params.lr"] for run in runs) == [0.25, 0.5]
    for run in runs:
        assert re.match(rf"\S+ +{run['swept']['trainer.params.lr']} +failed .* @2", row(shown, run["name"]))
        assert set(run["metric_steps"].values()) == {2}


def test_evaluate_takes_a_checkpoint_by_the_name_that_its_tables_show(project, trainflow_cli, prefect_server):
    project.configure(evaluations=[evaluation()])
    project.submit()
    project.await_end()
    assert trainflow_cli("evaluate", project.config, "--checkpoint", "opt_step-2").returncode == 0
    assert [event["step"] for event in project.events("evaluate")] == [2]


def test_gpu_hours_are_those_of_the_report(own_list, on_slurm, trainflow_cli):
    on_slurm.script(crash={"step": 2, "attempts": [1]})
    on_slurm.configure(resources={"gpus_per_node": 2})
    on_slurm.submit()
    assert on_slurm.await_end().phase is Phase.FINISHED
    [run] = json.loads(trainflow_cli("status", "--json").stdout)["runs"]
    assert (
        0 < run["gpu_hours"] == pytest.approx(json.loads(trainflow_cli("report", "toy", "--json").stdout)["gpu_hours"])
    )


@pytest.mark.parametrize(
    "arguments", [["status"], ["status", "--json"], ["logs"], ["report"], ["pretrain", "--dry-run"]]
)
def test_closed_pipe_is_no_traceback(project, arguments):
    project.submit()
    project.await_end()
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "flows.cli", *arguments, project.config]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == (0 if arguments == ["logs"] else 141)
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr


def test_slow_slurm_is_said_to_be_waited_for(on_slurm, fake_command, trainflow_cli, monkeypatch):
    on_slurm.script(hold=1)
    on_slurm.submit()
    monkeypatch.setattr("trainflow.progress.SILENT_SECONDS", 0.1)
    fake_command("squeue", 'sleep 1; real "$@"')
    assert trainflow_cli("status", on_slurm.config).stderr.count("Waiting for Slurm to answer squeue") == 1


@pytest.mark.parametrize("width", [40, 80, 120])
def test_narrow_terminal_loses_columns_and_breaks_no_name(width, monkeypatch, capsys):
    from flows.cli import output

    monkeypatch.setattr(output, "out", Console(width=width, force_terminal=True, color_system=None))
    cells = {"run": "a-long-name-3f9a1c2e", "state": "running (no flow)", "job": "1234567_12", "why": "word " * 20}
    output.print_table([cells | {"extra": "x" * 30}], ["extra", "job"])
    shown = capsys.readouterr().out
    assert cells["run"] in shown and cells["state"] in shown and shown.count("word") == 20
    assert ("xxx" in shown, cells["job"] in shown, "also shows" in shown) == (width > 100, width > 100, width < 100)
    assert width == 40 or max(map(len, shown.splitlines())) <= width


def test_flow_says_which_task_it_waits_for_and_nothing_when_it_does_not_wait(project, launch, monkeypatch):
    monkeypatch.setattr("tasks.watch.SILENT_SECONDS", 0)
    project.script(steps=1)
    slow = ["sh", "-c", 'until [ -e "$0/go" ]; do sleep 0.1; done; echo \'{"loss": 1}\' >"$1/metrics.json"']
    project.configure(evaluations=[{"name": "slow", "command": [*slow, "{config_dir}", "{output_dir}"]}])
    flow = project.start()
    wait_for(lambda: "Waiting for evaluate slow of toy/opt_step-1" in flow.said(), "the message")
    (project.folder / "go").touch()
    assert flow.wait() == 0 and "last checkpoint to show" not in launch().stderr


def test_spelling_of_a_param_is_no_swept_value():
    members = [{"trainer": {"params": {"lr": lr}, "params_as_typed": {"params.lr": f"{lr:e}"}}} for lr in (1, 2)]
    assert differing_keys(members) == ["trainer.params.lr"]
