"""What release d90eef9 stored opens whole. `freeze.py` says how it was made."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from prefect import Task
from safetensors import safe_open

from tests.release.freeze import ROOT
from tests.store.samples import tree
from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.config.document import dump_document, read_document
from trainflow.runs.flow_records import flow_records

STORE = ROOT / "store"


def uploads_and_jobs():
    """The time of each file that is written once: uploads, manifests, exports, and the records of jobs."""
    patterns = "store/*/opt_step-*/**/*", "store/*/exports/**/*", "store/*/manifests/**/*", "**/exports/*/*"
    paths = [path for pattern in (*patterns, "**/jobs/submission-*") for path in ROOT.glob(pattern)]
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


@pytest.fixture
def submitted(monkeypatch):
    """The names of the tasks that flows in this process submit."""
    submit, names = Task.submit, set()
    monkeypatch.setattr(Task, "submit", lambda task, *a, **k: (names.add(task.name), submit(task, *a, **k))[1])
    return names


def runs_in(done):
    """Less the keys that have been added since. All others have to be just as they were."""
    added = {"attention", "created", "ended", "gpu_hours", "metric_steps", "swept"}
    return [{key: value for key, value in run.items() if key not in added} for run in json.loads(done.stdout)["runs"]]


def test_status_and_report_say_what_the_release_said(released, trainflow_cli, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(ROOT / "home"))
    assert runs_in(trainflow_cli("status", "--json")) == released["status"]
    assert {run["state"] for run in released["status"]} == {"finished", "stopped", "failed"}
    for run in released["status"]:
        report = json.loads(trainflow_cli("report", run["folder"], "--json").stdout)
        # These are estimated from when files were created, which no archive keeps.
        estimates = dict.fromkeys(["save_seconds", "best_interval_seconds"])
        assert report | estimates == released["report"][run["name"]] | estimates
    [record] = flow_records()
    assert record.runs == [str(ROOT / "orphaned/runs/orphaned")] and not record.ended


def test_store_verifies_and_restores(released, trainflow_cli, tmp_path):
    for run in STORE.iterdir():
        assert trainflow_cli("verify", run, "--deep").returncode == 0
    for name in "opt_step-1", "exports/opt_step-1":
        assert trainflow_cli("restore", STORE / "pruned" / name, tmp_path / name).returncode == 0
        assert tree(tmp_path / name) == tree(STORE / "pruned" / name) != {}


def test_launch_attaches_and_sends_nothing_twice(released, trainflow_cli, prefect_server, submitted):
    before = uploads_and_jobs()
    for name in "finished", "pruned", "sweep", "evaluated", "failed":
        done = trainflow_cli("pretrain", ROOT / name / "experiment.yaml", "--json")
        assert done.returncode == (name == "failed"), done.stderr
        assert all(run in released["status"] for run in runs_in(done))
    assert trainflow_cli("evaluate", ROOT / "evaluated/experiment.yaml").returncode == 0
    done = trainflow_cli("publish", ROOT / "foreign", "--to", STORE, "--dtype", "bf16", "--json")
    assert {row["reason"] for row in json.loads(done.stdout)["checkpoints"]} == {"already published"}
    assert uploads_and_jobs() == before
    assert submitted == {"list_published", "write_report", "sync_logs"}  # The results were read, notices' too.


def test_runs_go_on_from_where_the_release_left_them(released, trainflow_cli, prefect_server):
    before = uploads_and_jobs()
    for name, flags in ("stopped", []), ("failed", ["--retry"]), ("orphaned", []):
        (ROOT / name / "script.json").write_text('{"steps": 3}')
        done = trainflow_cli("pretrain", ROOT / name / "experiment.yaml", "--json", *flags)
        assert done.returncode == 0, done.stderr
        [run] = json.loads(done.stdout)["runs"]
        assert [row["uploaded"] for row in run["checkpoints"]] == ["yes"] * 3
        assert run["attempts"][-1]["resume_step"] == (None if name == "orphaned" else 2)
    assert before.items() < uploads_and_jobs().items()


def test_old_exports_serve_a_new_evaluation_and_give_way_to_new_settings(released, trainflow_cli, prefect_server):
    config, exports = ROOT / "finished/experiment.yaml", uploads_and_jobs()
    config.write_text(dump_document(read_document(config).plain() | {"evaluations": [evaluation(every=3)]}))
    assert trainflow_cli("pretrain", config).returncode == 0 and exports.items() < uploads_and_jobs().items()
    for dtype, stored in ("fp16", "F16"), ("bf16", "BF16"):
        assert trainflow_cli("pretrain", config, "--set", f"checkpoints.convert.dtype={dtype}").returncode == 0
        with safe_open(STORE / "finished/exports/opt_step-1/model.safetensors", "np") as weights:
            assert weights.get_slice("w").get_dtype() == stored


def test_run_that_was_moved_since_opens_too(released, trainflow_cli, prefect_server, tmp_path):
    before, moved = tree(STORE / "evaluated" / "manifests"), shutil.move(ROOT / "evaluated/runs/evaluated", tmp_path)
    done = trainflow_cli("pretrain", moved, "--json")
    assert done.returncode == 0, done.stderr
    [then] = [run for run in released["status"] if run["name"] == "evaluated"]
    assert runs_in(done) == [then | {"folder": moved}]
    assert tree(STORE / "evaluated" / "manifests") == before


def test_upgrade_under_a_live_job(on_slurm, slurm, prefect_server, old_code):
    """The old runner requeues with no flow alive, and a conversion that the old flow had queued is adopted."""
    held = {"executor": "slurm", "sbatch": {"hold": True}}
    on_slurm.configure(checkpoints={"convert": {"dtype": "bf16", "resources": held}})
    on_slurm.script(steps=2, hold=2)
    environment = os.environ | old_code
    where = subprocess.check_output([sys.executable, "-Pc", "import tasks; print(tasks.__file__)"], env=environment)
    assert where.decode().startswith(old_code["PYTHONPATH"])
    old = on_slurm.start(env=environment)
    wait_for(lambda: "opt_step-1: uploaded" in old.said() and len(slurm.queue()) == 2, "the old flow's work")
    old.send_signal(signal.SIGINT)
    old.wait()
    manifest = (on_slurm.folder / "store/toy/manifests/opt_step-1.json").stat()

    job = on_slurm.status().job_id
    on_slurm.script(steps=3, hold=2)
    slurm.run("scontrol", "requeue", job)
    on_slurm.await_hold(attempt=2)
    new = on_slurm.start()
    wait_for(lambda: "toy: running" in new.said() and "convert opt_step-1: as a job" in new.said())
    on_slurm.script(hold=None)

    def release_conversions():
        for other, state in slurm.queue().items():
            if other != job and state == "PENDING":
                subprocess.run(["scontrol", "release", other], capture_output=True)
        return new.poll() is not None

    wait_for(release_conversions, "the new flow's end", 300)
    assert new.returncode == 0 and len(on_slurm.published()) == 6
    assert {attempt.job_id for attempt in on_slurm.jobs.attempts()} == {job} and on_slurm.status().submissions == 1
    assert len(list(on_slurm.run_dir.glob("publishing/convert-opt-step-1-*/jobs/submission-*"))) == 1
    assert (on_slurm.folder / "store/toy/manifests/opt_step-1.json").stat().st_mtime_ns == manifest.st_mtime_ns


def test_store_is_read_without_the_folders(released, trainflow_cli, tmp_path):
    def said(*arguments):
        done = trainflow_cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    listed = {run["name"]: run for run in said("ls", STORE)["runs"]}
    assert listed.keys() == {path.name for path in STORE.iterdir()} and listed["foreign"]["step"] == 3
    [then] = [run for run in released["status"] if run["name"] == "evaluated"]
    [now] = said("status", STORE / "evaluated")["runs"]
    for run in now, listed["evaluated"]:
        assert [row["metrics"] for row in run["checkpoints"]] == [row["metrics"] for row in then["checkpoints"]]
        assert run["best"] == then["best"] == said("restore", STORE / "evaluated/best", tmp_path / "best")["name"]
    assert said("logs", STORE / "failed") == said("logs", ROOT / "failed/runs/failed")
    assert said("report", STORE / "failed")["parts"] == released["report"]["failed"]["parts"]
    assert "no copy of its code" in trainflow_cli("pretrain", STORE / "finished", "--reproduce").stderr
    assert "did not launch" in trainflow_cli("status", STORE / "foreign").stderr


def test_stored_runs_go_on_after_a_purge_and_elsewhere(released, trainflow_cli, prefect_server, tmp_path):
    logs = {name: tree(STORE / name / "logs") for name in ("stopped", "evaluated", "orphaned")}
    for name in logs:
        shutil.rmtree(ROOT / name / "runs")
        (ROOT / name / "script.json").write_text('{"steps": 4}')
    (STORE / "evaluated/owner.json").unlink()  # As the release advised.
    moved = shutil.move(ROOT / "evaluated", tmp_path) + "/experiment.yaml"
    assert trainflow_cli("pretrain", moved).returncode == 2
    for name, config, *flags in [
        ("stopped", ROOT / "stopped/experiment.yaml"),
        ("orphaned", ROOT / "orphaned/experiment.yaml"),
        ("evaluated", moved, "--take-over"),
    ]:
        done = trainflow_cli("pretrain", config, "--json", *flags)
        assert done.returncode == 0, done.stderr
        [run] = json.loads(done.stdout)["runs"]
        assert [row["uploaded"] for row in run["checkpoints"]] == ["yes"] * 4
        assert all(tree(STORE / name / "logs")[file].startswith(text) for file, text in logs[name].items())
    assert [bool(row["metrics"]) for row in run["checkpoints"]] == [False, True, True, True]
