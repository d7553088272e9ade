"""`trainflow doctor --drill`, on sites where all is well and on sites with one fault or another."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from prefect_aws import MinIOCredentials

from tests.support.services import ACCESS_KEY, SECRET_KEY
from tests.support.waiting import wait_for
from trainflow.drill import checks
from trainflow.home import home

pytestmark = pytest.mark.usefixtures("prefect_server")
DRILL = ["job", "ranks", "save", "warning signal", "requeue", "crash", "resume", "upload"]
FORBID_REQUEUE = '[ "$1" != requeue ] || { echo "Requested operation is presently disabled" >&2; exit 1; }; real "$@"'


def records_of_a_drill():
    for folder, _, names in os.walk(home()):
        for path in (Path(folder, name) for name in names if name.endswith(".json")):
            with suppress(FileNotFoundError):  # Other tests share the home, and remove theirs.
                if "trainflow-drill" in path.read_text(errors="replace"):
                    yield path


@pytest.fixture
def drill(trainflow_cli):
    def run(*arguments):
        done = trainflow_cli("doctor", *arguments, "--drill", "--json")
        document = json.loads(done.stdout)
        rows = {row["check"]: row for row in document["checks"]}
        assert done.returncode == int(not document["ok"]) and all(f"{name}: " in done.stderr for name in rows)
        assert not list(records_of_a_drill())
        return SimpleNamespace(
            passed={name: row["text"] for name, row in rows.items() if row["ok"]},
            failed={name: row["text"] for name, row in rows.items() if row["tried"] and not row["ok"]},
            skipped=[name for name, row in rows.items() if not row["tried"]],
            logs=document["logs"] and Path(document["logs"]),
        )

    return run


@pytest.fixture
def impatient_with(monkeypatch):
    def shorten(name, seconds=2):
        shorter = [replace(check, seconds=seconds) if check.name == name else check for check in checks.CHECKS]
        monkeypatch.setattr(checks, "CHECKS", shorter)

    return shorten


def files_of(project):
    return {path: path.is_file() and path.read_bytes() for path in project.folder.rglob("*")}


def assert_ended_at(name, found, setting):
    assert list(found.failed) == [name] and setting in found.failed[name], found.failed
    assert found.skipped == DRILL[DRILL.index(name) + 1 :]
    assert (found.logs / "flow.log").exists() and str(found.logs) in found.passed["clean-up"]


def test_drill_passes_beside_the_users_live_run_and_leaves_nothing(on_slurm, slurm, minio, drill, monkeypatch):
    bucket, block = minio.new_bucket(), f"drill-{os.urandom(4).hex()}"
    keys = {"minio_root_user": ACCESS_KEY, "minio_root_password": SECRET_KEY}
    MinIOCredentials(**keys, aws_client_parameters={"endpoint_url": minio.endpoint}).save(block)
    minio.client().put_object(Bucket=bucket, Key="runs/toy/theirs", Body=b"")
    on_slurm.script(hold=2)
    on_slurm.configure(
        resources={"account": "lab", "partition": "high", "qos": "fast", "time": "12h"},
        checkpoints={"dir": "saved/toy"},
        store={"url": f"s3://{bucket}/runs", "credentials": block},
        recovery={"signal": "SIGUSR1"},
    )
    on_slurm.submit()
    on_slurm.await_rest(step=2)
    paths, queue = files_of(on_slurm).keys(), slurm.queue()
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "only the block has the right one")
        found = drill(on_slurm.config, "--set=resources.nodes=2", "--set=resources.gpus_per_node=4")

    assert not found.failed and list(found.passed)[-9:] == [*DRILL, "clean-up"] and not found.logs
    assert "all 4 reach" in found.passed["ranks"] and "its own GPU" in found.passed["ranks"]
    assert "SIGUSR1" in found.passed["warning signal"] and "requeued itself" in found.passed["requeue"]
    assert f"{on_slurm.folder}/saved/trainflow-drill-" in found.passed["save"]
    job = slurm.run("scontrol", "show", "job", found.passed["job"].split()[1]).split()
    assert {"Account=lab", "Partition=high", "QOS=fast", "TimeLimit=00:10:00", "NumTasks=4", "Restarts=1"} <= set(job)
    assert slurm.queue() == queue and on_slurm.outcomes() == ["None"] and files_of(on_slurm).keys() == paths
    assert [one["Key"] for one in minio.client().list_objects_v2(Bucket=bucket)["Contents"]] == ["runs/toy/theirs"]


def test_drill_without_a_config_takes_its_settings_from_set(drill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = drill("--set=resources={executor: local, tasks_per_node: 3}", "--set=store.url=far/away")
    assert not found.failed and "all 2 reach" in found.passed["ranks"]
    assert f"{tmp_path}/far/away/trainflow-drill-" in found.passed["upload"] and not list(tmp_path.iterdir())


def test_drill_of_a_run_with_spares_asks_for_one_too(on_slurm, slurm, drill):
    on_slurm.configure(recovery={"spare_nodes": 1})
    found = drill(on_slurm.config)
    assert not found.failed and not found.skipped and not slurm.queue()
    assert "NumNodes=2" in slurm.run("scontrol", "show", "job", found.passed["job"].split()[1]).split()
    assert "training" in "".join(drill(on_slurm.config, "--set=recovery.spare_nodes=2").failed)


def test_drill_is_not_tried_after_a_plain_check_has_failed(project, drill):
    found = drill(project.config, "--set=resources.python=/no/python")
    assert list(found.failed) == ["interpreter for training"] and found.skipped == DRILL
    assert not project.run_dir.parent.exists()


def test_faults_that_do_not_end_the_run_are_each_named(on_slurm, slurm, drill, fake_command):
    fake_command("scontrol", FORBID_REQUEUE)
    # The last job changes a byte of the first upload, which keeps its size and its time.
    damage = """
        if ls runs/trainflow-drill-*/checkpoints/drill-3; then
            until ls store/*/manifests/drill-1.json; do sleep 0.1; done
            file=$(echo store/*/drill-1/rank-0.bin); touch -r "$file" time.log
            printf 0123 | dd of="$file" conv=notrunc; touch -r time.log "$file"
        fi"""
    on_slurm.configure(
        resources={"gpus_per_node": 2, "setup": [damage]},
        recovery={"in_place": False},
        trainer={"env": {"CUDA_VISIBLE_DEVICES": "0", "TRAINFLOW_RESUME_FROM": "{checkpoint_dir}/drill-1"}},
    )
    found = drill(on_slurm.config)
    assert list(found.failed) == ["ranks", "requeue", "resume", "upload"] and not found.skipped
    assert "share GPU 0" in found.failed["ranks"] and "trainer.env" in found.failed["ranks"]
    assert "set recovery.dependents" in found.failed["requeue"] and "presently disabled" in found.failed["requeue"]
    assert "was given step 1, and the newest was step 2" in found.failed["resume"]
    assert "rank-0.bin has other bytes" in found.failed["upload"] and "store.url" in found.failed["upload"]
    assert (found.logs / "logs/job.log").exists() and not (found.logs / "checkpoints").exists()
    assert not (on_slurm.folder / "store").exists() and not slurm.queue()


def test_follow_up_job_passes_where_requeueing_is_forbidden_and_a_crash_is_seen_that_srun_lets_pass(
    on_slurm, slurm, drill, fake_command
):
    fake_command("scontrol", FORBID_REQUEUE)
    resources = {"tasks_per_node": 2, "srun_args": ["--kill-on-bad-exit=0"]}
    on_slurm.configure(recovery={"dependents": 5}, resources=resources)
    found = drill(on_slurm.config)
    assert "its follow-up job" in found.passed["requeue"]
    assert not found.failed and "started its trainer again" in found.passed["crash"]
    assert not slurm.queue()


@pytest.mark.parametrize("setting", ["resources.setup", "resources.python", "run_dir", "resources.partition"])
def test_job_that_cannot_start_on_the_nodes_names_the_setting(on_slurm, slurm, drill, fake_command, setting):
    only_here = '[ -z "$SLURM_JOB_ID" ]'
    if setting == "resources.setup":
        on_slurm.configure(resources={"setup": [only_here]})
    elif setting == "resources.python":
        python = fake_command("own-python", f'{only_here} && exec {sys.executable} "$@"')
        on_slurm.configure(resources={"python": str(python)})
    elif setting == "run_dir":
        fake_command("sbatch", '[ -f "${!#}" ] && sed -i "s|/runs/|/version.txt/|" "${!#}"; real "$@"')
    else:
        fake_command("sbatch", '[ -f "${!#}" ] && { echo "sbatch: error: QOSMinNode" >&2; exit 1; }; real "$@"')
    found = drill(on_slurm.config)
    assert_ended_at("job", found, setting)
    assert setting == "run_dir" or "wrote no log" not in found.failed["job"]
    assert not slurm.queue()


def test_ranks_that_cannot_meet_fail(project, drill):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        project.configure(trainer={"env": {"MASTER_PORT": str(taken.getsockname()[1])}})
        assert_ended_at("ranks", drill(project.config), "MASTER_ADDR")


def test_save_that_this_host_cannot_see_fails(project, drill, impatient_with, tmp_path):
    impatient_with("save")
    project.configure(trainer={"env": {"TRAINFLOW_CHECKPOINT_DIR": str(tmp_path)}})  # As on a node's own disk.
    assert_ended_at("save", drill(project.config), "checkpoints.dir")
    assert (tmp_path / "drill-1/DONE").exists()


def test_grace_too_short_for_a_save_fails(project, drill):
    assert_ended_at("warning signal", drill(project.config, "--set=recovery.grace=0s"), "recovery.grace")


def test_upload_that_cannot_be_removed_is_named(project, drill, monkeypatch):
    def remove_all_but_the_store(path, **options):
        if Path(path).parent.name == "store":
            raise PermissionError(13, "Permission denied")
        remove(path, **options)

    remove = shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", remove_all_but_the_store)
    found = drill(project.config)
    [left] = (project.folder / "store").iterdir()
    assert list(found.failed) == ["clean-up"] and f"{left} is left" in found.failed["clean-up"]


def test_store_that_fails_after_the_plain_check_is_named(project, drill):
    setup = "[ ! -d runs ] || until [ -f store ]; do rm -rf store && touch store || true; done"  # The flow writes too.
    project.configure(resources={"setup": [setup]}, store={"retries": 0})
    assert_ended_at("upload", drill(project.config), "store.url")


@pytest.mark.parametrize(("number", "waits_for"), [(signal.SIGINT, "Resources"), (signal.SIGHUP, "Slurm cannot take")])
def test_interrupt_while_it_waits_cancels_the_job_and_leaves_nothing(
    on_slurm, slurm, fake_command, tmp_path, number, waits_for
):
    if waits_for == "Resources":
        slurm.run("sbatch", "-N", "2", "--exclusive", "-o", os.devnull, "--wrap", "sleep 500")
        wait_for(lambda: list(slurm.queue().values()) == ["RUNNING"], "a full cluster")
    else:
        fake_command("sbatch", 'echo "sbatch: error: AssocMaxSubmitJobLimit" >&2; exit 1')
    files, queue, log = files_of(on_slurm), slurm.queue(), tmp_path / "doctor.log"
    command = [sys.executable, "-m", "flows.cli", "doctor", on_slurm.config, "--drill"]
    options = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL), "start_new_session": True}
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as doctor:
        try:
            wait_for(lambda: f"): {waits_for}" in log.read_text() or f"waiting: {waits_for}" in log.read_text(), "why")
        finally:
            os.killpg(doctor.pid, number)
    assert doctor.returncode == 130 and "Traceback" not in log.read_text()
    assert slurm.queue() == queue and files_of(on_slurm) == files
