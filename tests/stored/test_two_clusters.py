"""The real trainer, on one cluster and then on another, with only a bucket in common."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import services
from tests.support.project import Project
from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.jobs.watch import Phase
from trainflow.records import write_atomically
from trainflow.store.run_store import RunStore
from trainflow.stored.stored_run import StoredRun

pytestmark = pytest.mark.usefixtures("prefect_server")
CHECKOUT = Path(__file__).parents[2]
SETTINGS = [
    *("trainer.params.width=32", "trainer.params.layers=1", "data.seq_len=64", "data.checkpoints=3"),
    *("resources={executor: slurm, nodes: 2}", 'trainer.command=["{python}", drill_trainer.py]'),
    *("trainer.params.log_every=1", "store.logs.interval=2s"),
]


def test_run_that_loses_its_scratch_ends_on_another_cluster_with_the_same_weights(
    tmp_path, slurm, minio, trainflow_cli, monkeypatch
):
    root = f"s3://{minio.new_bucket()}/runs"
    url, flags = f"{root}/starter", [f"--set={one}" for one in (*SETTINGS, f"store.url={root}")]
    first, second = (starter.create(tmp_path / site / "starter") for site in ("first", "second"))
    for config in first, second:
        shutil.copy(CHECKOUT / "benchmarks" / "drill_trainer.py", config.parent)

    def shown(*arguments):
        done = trainflow_cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["runs"][0]

    def is_stored():
        run = StoredRun.of(RunStore(url))
        if not run or run.summary.state is not Phase.RUNNING or "step-64" not in run.summary.metrics:
            return False
        return "exports/step-64" in run.store.published() and run.checkpoints and run.logged_attempts

    write_atomically(tmp_path / "first/control/starter/order.json", b'{"step": 100, "in_save": false}')
    site = Project(tmp_path / "launcher")
    site.config = first
    site.start(*flags)
    try:
        wait_for(is_stored, "the first checkpoint, with its score", 400)
        refusal = trainflow_cli("pretrain", second, "--take-over", *flags)
        assert refusal.returncode == 2 and "signs of life" in refusal.stderr
    finally:
        site.close()
    slurm.clear()
    shutil.rmtree(tmp_path / "first")
    log, score = RunStore(url).backend.read("logs/attempt-1/rank-0.log"), shown("ls", url)["checkpoints"][0]["metrics"]

    with services.slurm_cluster() as other:
        monkeypatch.setenv("SLURM_CONF", other.conf)
        monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "second" / "home"))
        moved = shown("pretrain", second, "--take-over", *flags)
        calm = shown("pretrain", second, *flags, "--set=name=calm")
        assert other.run("sacct", "-nX", "-o", "jobname%60").count("starter-") == 1

    weights = [RunStore(run["store"]).backend.read("exports/step-192/model.safetensors") for run in (moved, calm)]
    assert weights[0] == weights[1] and trainflow_cli("verify", url, "--deep").returncode == 0
    whole = shown("status", url)
    assert [(one["outcome"], one["resume_step"]) for one in whole["attempts"]] == [("lost", None), ("finished", 64)]
    assert [row["metrics"] for row in whole["checkpoints"]] == [row["metrics"] for row in calm["checkpoints"]]
    assert score.items() <= whole["checkpoints"][0]["metrics"].items() and "changes" not in whole
    assert trainflow_cli("logs", url).stdout.startswith(log.decode()) and whole["state"] == "finished"
