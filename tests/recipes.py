"""The recipes, run for real: `make recipes`. They install DeepSpeed, torchtitan and lm-eval, so CI leaves them out."""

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


# The kernel kills a process whose file grows past its limit, so the kill lands in the middle of a write. Python itself
# turns that signal off.
KILL_IN_THE_SECOND_ATTEMPTS_SAVE = """
import os, resource, signal, sys

if os.environ.get("TRAINFLOW_ATTEMPT") == "2":
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
"""


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("recipe", ["rolling", "accelerate", "torchtitan", "hf_trainer", "lightning", "deepspeed"])
def test_trainer_is_preempted_and_killed_in_a_save_and_ends_with_the_weights_of_an_undisturbed_run(
    recipe, tmp_path, slurm, minio, trainflow_cli, monkeypatch
):
    shutil.copytree(RECIPES / recipe, tmp_path / recipe)
    changes = [f"store.url=s3://{minio.new_bucket()}", "checkpoints.convert.dtype=fp32"]
    if recipe == "deepspeed":
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        monkeypatch.setenv(
            "PYTHONWARNINGS", "ignore"
        )  # One at each step would make its log the file that is too large.
    if recipe in {"deepspeed", "torchtitan"}:
        changes.append(f"resources.python={python_with(recipe)}")

    def train(name, *more):
        flags = [f"--set={one}" for one in (*changes, f"run_dir={tmp_path / name}", *more)]
        done = trainflow_cli("pretrain", tmp_path / recipe / "experiment.yaml", "--json", *flags)
        assert done.returncode == 0, done.stderr
        [run] = json.loads(done.stdout)["runs"]
        assert trainflow_cli("verify", run["store"], "--deep").returncode == 0
        assert (
            trainflow_cli("restore", run["checkpoints"][-1]["export_url"], tmp_path / f"{name}.model").returncode == 0
        )
        return run, load_file(tmp_path / f"{name}.model" / "model.safetensors")

    calm, expected = train("calm")
    first_save = Scanner(tmp_path / "calm/checkpoints").complete()[0]
    size = max(path.stat().st_size for path in first_save.files().values()) // 2 | 1
    (fault := tmp_path / "fault").mkdir()
    (fault / "sitecustomize.py").write_text(KILL_IN_THE_SECOND_ATTEMPTS_SAVE.format(size=size))

    def preempt_after_the_first_save():
        scanner = Scanner(tmp_path / "disturbed/checkpoints")
        # Nothing shows Accelerate's first save complete until a second appears, or it has lain still for a minute.
        wait_for(lambda: scanner.complete() or scanner.is_settling, seconds=400)
        slurm.preempt()

    with ThreadPoolExecutor() as pool:
        preemption = pool.submit(preempt_after_the_first_save)
        run, weights = train("disturbed", f"trainer.env.PYTHONPATH={fault}", f"trainer.env.TMPDIR={fault}")
    preemption.result()
    first, second, third = run["attempts"]
    assert [one["outcome"] for one in (first, second, third)] == ["interrupted", "crashed", "finished"]
    assert 0 < second["resume_step"] == third["resume_step"] < third["last_step"]
    # Lightning writes into TMPDIR first.
    torn = [
        path for place in (tmp_path / "disturbed", fault) for path in place.rglob("*") if path.stat().st_size == size
    ]
    assert torn and not any(path.suffix == ".log" for path in torn)
    assert [row["name"] for row in run["checkpoints"]] == [row["name"] for row in calm["checkpoints"]]
    # Had it started from nothing, it would have written its first checkpoint again.
    assert run["checkpoints"][0]["saved"] < second["started"]
    assert weights.keys() == expected.keys() and all(weights[name].equal(expected[name]) for name in expected)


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
