"""Notifications, `doctor`, and what `reconcile` decides."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prefect.client.schemas.objects import StateType

from tasks.reconcile import verdict
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("started", "alive", "state", "cancelled", "expected"),
    [
        (True, True, "RUNNING", False, "leave"),
        (True, True, "CRASHED", False, "leave"),
        (True, False, "RUNNING", False, "replace"),
        (True, False, None, False, "replace"),
        (True, False, "CANCELLED", False, "replace"),  # By a worker that was shutting down.
        (True, False, "CRASHED", True, "cancel"),
        (True, False, "SCHEDULED", False, "leave"),  # The UI's Retry.
        (True, None, "RUNNING", False, "leave"),
        (True, None, None, False, "leave"),
        (True, None, "CRASHED", False, "replace"),
        (False, None, "SCHEDULED", False, "leave"),
        (False, None, "PENDING", False, "replace"),
        (False, None, "PAUSED", False, "replace"),
        (False, None, "FAILED", False, "forget"),
        (False, None, "CANCELLED", False, "cancel"),
    ],
)
def test_what_becomes_of_a_flow_that_left_its_record(started, alive, state, cancelled, expected):
    assert (
        verdict(started=started, alive=alive, state=state and StateType[state], age=600, cancelled=cancelled)
        == expected
    )


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"started": False, "state": "PENDING", "age": 119}, "leave"),
        ({"started": False, "state": "PENDING", "age": 121}, "replace"),
        ({"alive": False, "state": "FAILED", "resting": True}, "leave"),
        ({"alive": False, "state": "FAILED", "resting": False}, "replace"),
        ({"alive": False, "state": "COMPLETED", "resting": False}, "replace"),  # A user's flow caught the error.
        ({"alive": False, "state": "FAILED", "resting": True, "cancelled": True}, "cancel"),
    ],
)
def test_flow_that_is_about_to_start_or_has_just_failed_is_given_time(facts, expected):
    usual = {"started": True, "alive": None, "age": 0, "cancelled": False}
    assert verdict(**usual | facts | {"state": StateType[facts["state"]]}) == expected


def test_each_occasion_is_told_once_across_flows(project, trainflow_cli, inbox):
    project.configure(notify=[inbox.block], recovery={"max_failures": 1})
    project.script(crash={"step": 2})
    for _ in range(2):
        assert trainflow_cli("pretrain", project.config).returncode == 1
    assert inbox.kinds() == ["gave-up", "restarted"]
    project.script(crash=None)
    for _ in range(2):
        assert trainflow_cli("pretrain", project.config, "--retry").returncode == 0
    assert inbox.kinds() == ["finished", "gave-up", "restarted"]
    assert trainflow_cli("pretrain", project.config, "--set", "notify=[slack-webhook/absent]").returncode == 2


def test_full_disk_and_uploads_that_fall_behind_are_told_while_the_run_goes_on(
    project, trainflow_cli, inbox, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    (project.folder / "store" / "toy").mkdir(parents=True)
    (project.folder / "store" / "toy" / "opt_step-1").touch()  # A file, where the upload needs a folder.
    project.configure(notify=[inbox.block], store={"retries": 0})
    project.script(hold=2)
    with ThreadPoolExecutor() as pool:
        told = pool.submit(wait_for, lambda: inbox.kinds() == ["disk-full", "uploads-behind"], "both notices", 90)
        told.add_done_callback(lambda _: project.script(hold=None))
        assert trainflow_cli("pretrain", project.config).returncode == 1
    assert told.result() and inbox.kinds() == ["disk-full", "finished", "uploads-behind"]


def test_doctor_passes_a_good_config_and_gives_each_fault_its_remedy(
    on_slurm, slurm, minio, trainflow_cli, prefect_server
):
    def doctor(*changes):
        done = trainflow_cli("doctor", on_slurm.config, "--json", *(f"--set={change}" for change in changes))
        checks = json.loads(done.stdout)["checks"]
        assert done.returncode == int(not all(check["ok"] for check in checks))
        return [{check["check"]: check["text"] for check in checks if check["ok"] is ok} for ok in (True, False)]

    bucket = minio.new_bucket()
    passed, failed = doctor(f"store.url=s3://{bucket}/runs")
    assert not failed and "crc" in passed["store"].lower() and "keeps leases" in passed["Prefect server"]
    assert not minio.client().list_objects_v2(Bucket=bucket)["KeyCount"] and not slurm.queue()
    assert not doctor()[1] and not (on_slurm.folder / "store").exists() and not on_slurm.run_dir.exists()

    (on_slurm.folder / "manifest.jsonl").write_text('{"shard": "0", "num_sequences": 4}\n')
    data = (
        "data={sources: [manifest.jsonl], samples_per_checkpoint: 4, checkpoints: 2, global_batch_size: 4, seq_len: 1}"
    )
    faults = "resources.partition=gpu", "resources.python=/no/python", "store.url=s3://absent", "run_dir=version.txt/x"
    _, failed = doctor(*faults, data, "notify=[slack-webhook/absent]")
    assert "The partitions are: low, high" in failed["resources for training"]
    assert "resources.python" in failed["interpreter for training"] and "absent" in failed["store"]
    assert {"run folder", "data", "notify"} <= failed.keys()


def test_doctor_gives_up_on_a_setup_line_that_never_ends(on_slurm, trainflow_cli, prefect_server, monkeypatch):
    monkeypatch.setattr("trainflow.runs.checks._SETUP_SECONDS", 1)
    on_slurm.configure(resources={"setup": ["exec sleep 1000"]})
    done = trainflow_cli("doctor", on_slurm.config)
    assert done.returncode == 1 and "resources.setup did not end within 1 s" in done.stdout


def test_doctor_finds_a_server_that_keeps_leases_in_memory(trainflow_cli, prefect_server, monkeypatch):
    from prefect.client.orchestration import SyncPrefectClient

    real = SyncPrefectClient.request

    def with_the_default(self, *arguments, **options):
        settings = real(self, *arguments, **options).json()
        settings["server"]["concurrency"]["lease_storage"] = "prefect.server.concurrency.lease_storage.memory"
        return SimpleNamespace(json=lambda: settings)

    monkeypatch.setattr(SyncPrefectClient, "request", with_the_default)
    done = trainflow_cli("doctor")
    assert done.returncode == 1 and "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE=" in done.stdout
