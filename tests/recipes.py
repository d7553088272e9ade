"""The recipes, run for real: `make recipes`. They install DeepSpeed and lm-eval, so CI leaves them out."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from benchmarks.peers import python_with
from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.checkpoints import Scanner

RECIPES = Path(__file__).parents[1] / "recipes"
pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.mark.parametrize("recipe", ["hf_trainer", "lightning", "deepspeed"])
def test_trainer_is_preempted_resumes_and_is_converted_and_uploaded(
    recipe, tmp_path, slurm, minio, trainflow_cli, monkeypatch
):
    shutil.copytree(RECIPES / recipe, tmp_path / recipe)
    changes = [f"store.url=s3://{minio.new_bucket()}", f"run_dir={tmp_path}/run"]
    if recipe == "deepspeed":
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        changes.append(f"resources.python={python_with('deepspeed')}")

    with ThreadPoolExecutor() as pool:
        fault = pool.submit(
            lambda: (wait_for(Scanner(tmp_path / "run/checkpoints").complete, seconds=240), slurm.preempt())
        )
        done = trainflow_cli(
            "pretrain", tmp_path / recipe / "experiment.yaml", "--json", *(f"--set={one}" for one in changes)
        )
    assert done.returncode == 0, done.stderr
    fault.result()
    [run] = json.loads(done.stdout)["runs"]
    first, second = run["attempts"]
    assert (first["outcome"], second["outcome"]) == ("interrupted", "finished")
    assert 0 < second["resume_step"] < second["last_step"]
    # Had it started from nothing, it would have written its first checkpoint again.
    assert run["checkpoints"][0]["saved"] < second["started"] and len(run["checkpoints"]) == 3
    assert trainflow_cli("verify", run["store"], "--deep").returncode == 0
    assert trainflow_cli("restore", run["checkpoints"][-1]["export_url"], tmp_path / "model").returncode == 0
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "model" / "model.safetensors").values())


def test_lm_evaluation_harness_scores_the_starters_export(tmp_path, trainflow_cli, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    config = starter.create(tmp_path / "starter")
    shutil.copytree(RECIPES / "lm_eval" / "tasks", config.parent / "tasks")
    [evaluation] = yaml.safe_load((RECIPES / "lm_eval" / "evaluations.yaml").read_text())["evaluations"]
    evaluation["command"][0] = str(python_with("lm_eval"))
    done = trainflow_cli(
        "pretrain", config, "--json", "--set=data.checkpoints=1", f"--set=evaluations={json.dumps([evaluation])}"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["runs"][0]["metrics"]["harness/python_keywords/acc"] >= 0.75
