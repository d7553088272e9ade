"""The real trainer, end to end."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.jobs.folder import JobFolder
from trainflow.records import write_atomically
from trainflow.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("prefect_server")
CHECKOUT = Path(__file__).parents[2]
SMALL = ["trainer.params.width=32", "trainer.params.layers=1", "data.seq_len=64", "data.checkpoints=3"]


def test_on_two_nodes_into_minio_a_preemption_and_a_time_limit_change_no_weight(tmp_path, slurm, minio, trainflow_cli):
    config, url = starter.create(tmp_path / "starter"), f"s3://{minio.new_bucket()}/runs"
    changes = [*SMALL, "resources={executor: slurm, nodes: 2}", f"store.url={url}", "trainer.params.log_every=1"]

    # The same trainer, but it waits where it is told to, so that it cannot finish before its faults.
    shutil.copy(CHECKOUT / "benchmarks" / "drill_trainer.py", config.parent)
    paced, control = 'trainer.command=["{python}", drill_trainer.py]', tmp_path / "control" / "disturbed"

    def wait_at(step):
        write_atomically(control / "order.json", json.dumps({"step": step, "in_save": False} if step else {}).encode())

    def await_waiting(step):
        told = [control / f"rank-{rank}.json" for rank in range(2)]
        wait_for(lambda: all(one.exists() and f'"step": {step},' in one.read_text() for one in told), "training", 400)

    def train(*more):
        done = trainflow_cli("pretrain", config, "--json", *(f"--set={change}" for change in [*changes, *more]))
        assert done.returncode == 0, done.stderr
        [run] = json.loads(done.stdout)["runs"]
        return run, RunStore(run["store"]).backend.read("exports/step-192/model.safetensors")

    def disturb():
        jobs = JobFolder(config.parent / "runs" / "disturbed")
        await_waiting(10)
        slurm.preempt()
        wait_for(lambda: jobs.last("attempt") == 2, "the next attempt", 400)
        wait_at(100)
        await_waiting(100)
        slurm.run("scancel", "--batch", "--signal=USR2", jobs.attempt(2).job_id)  # What Slurm sends before the limit.
        wait_for(lambda: jobs.attempt(2).ended, "its save")

    calm, expected = train()
    perplexities = [row["metrics"]["perplexity/perplexity"] for row in calm["checkpoints"]]
    assert len(perplexities) == 3 and perplexities == sorted(set(perplexities), reverse=True)
    assert len(calm["attempts"][0]["nodes"]) == 2 and trainflow_cli("verify", calm["store"], "--deep").returncode == 0

    with ThreadPoolExecutor() as pool:
        wait_at(10)
        faults = pool.submit(disturb)
        faults.add_done_callback(lambda _: wait_at(None))
        disturbed, weights = train("name=disturbed", "evaluations=[]", paced)
    faults.result()
    assert [attempt["outcome"] for attempt in disturbed["attempts"]] == ["interrupted", "interrupted", "finished"]
    assert weights == expected


POISON = """
import math, os, train

batches, losses, step = train.batches, train.next_byte_loss, 0

def counted(*arguments, **options):
    global step
    for step, batch in batches(*arguments, **options):
        yield step, batch

train.batches, train.next_byte_loss = counted, lambda *given: losses(*given) * (math.nan if step in (100, 110) else 1)
train.main()
os._exit(0)
"""


def test_batch_that_gives_nan_is_rolled_back_and_skipped_with_no_flow_alive(project, trainflow_cli):
    project.config = starter.create(project.folder / "starter")
    (project.config.parent / "poisoned.py").write_text(POISON)
    project.jobs = JobFolder(project.config.parent / "runs" / "starter")
    changes = [f"--set={change}" for change in [*SMALL, 'trainer.command=["{python}", poisoned.py]']]
    flow = project.start(*changes)
    wait_for(lambda: project.jobs.last("attempt"), "the job", 400)
    flow.kill()
    wait_for(lambda: project.status().phase.is_over, "its end", 400)
    assert project.outcomes() == ["diverged", "diverged", "finished"] and project.jobs.attempt(3).resume_step == 64
    assert all(f"skipped the batch of step {step}" in project.jobs.rank_log(3, 0).read_text() for step in (100, 110))

    done = trainflow_cli("pretrain", project.config, *changes)
    assert done.returncode == 0 and "step 192/192, loss" in done.stdout and "rolled back to step-64" in done.stdout
    [run] = json.loads(trainflow_cli("status", project.jobs.path, "--json").stdout)["runs"]
    published = [row for row in run["checkpoints"] if row["uploaded"] == "yes"]
    assert [row["step"] for row in published] == [64, 128, 192]
    assert all(row["metrics"]["perplexity/perplexity"] < 256 for row in published)


def test_wheel_runs_the_demo_and_holds_its_deployments_away_from_the_checkout(tmp_path):
    """It borrows this environment's other packages, so it needs no index."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    venv.create(tmp_path / "env")
    [packages], python = (tmp_path / "env").glob("lib/*/site-packages"), tmp_path / "env" / "bin" / "python"
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), packages, "zip")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    (empty := tmp_path / "empty").mkdir()

    def run(*arguments):
        return subprocess.run([python, *arguments], cwd=empty, stdout=subprocess.PIPE, text=True, check=True).stdout

    done = json.loads(run("-m", "flows.pretrain", "--demo", "--json", *(f"--set={change}" for change in SMALL)))
    rows = done["runs"][0]["checkpoints"]
    assert len(rows) == 3 and all(Path(row["export_url"]).is_relative_to(empty / "trainflow-demo") for row in rows)
    shipped = Path(run("-c", "from flows.deploying import shipped; print(shipped('prefect.yaml'))").strip())
    assert shipped.is_relative_to(packages) and shipped.exists()
