"""V-JEPA 2's files, with stand-ins that are called as its own programs are."""

import json
import re

import pytest

from trainflow.config import load_experiment
from trainflow.runs.launch import Request, decide

TRAINING = """
app: vjepa
folder: out/large
nodes: 2
tasks_per_node: 2
cpus_per_task: 1
mem_per_gpu: 1G
mask: [{scale: [0.15, 0.15]}]
meta: {load_checkpoint: false, read_checkpoint: null}
optimization: {final_lr: 1.0e-06}
"""
PROBE = """
eval_name: video_classification_frozen
folder: out/probes
tag: ssv2
nodes: 1
tasks_per_node: 1
cpus_per_task: 1
mem_per_gpu: 1G
resume_checkpoint: true
model_kwargs: {checkpoint: out/large/e0.pt, module_name: encoder}
"""
TRAINER = """
import json, os, shutil

def main(args, resume_preempt=False):
    with open(f"{args['folder']}/call-{os.environ['SLURM_PROCID']}.json", "w") as file:
        json.dump({"args": args, "resume_preempt": resume_preempt, "master": os.environ["HOSTNAME"]}, file)
"""
EVALUATION = """
import os

def main(args_eval, resume_preempt=False):
    folder = os.path.join(args_eval["folder"], "video_classification_frozen", args_eval["tag"])
    os.makedirs(folder)  # It fails on a folder that another checkpoint's probe has used.
    with open(f"{folder}/log_r0.csv", "a") as log:
        log.write(f"epoch,train_acc,val_acc\\n1,10.0,5.0\\n2,20.0,{args_eval['model_kwargs']['checkpoint'][-4]}\\n")
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    files = {"configs/train.yaml": TRAINING, "configs/probe.yaml": PROBE, "configs/all.yaml": "- configs/train.yaml\n"}
    files |= {"app/vjepa/train.py": TRAINER, "evals/video_classification_frozen/eval.py": EVALUATION}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_launcher_flags_reach_the_batch_script(repository, trainflow_cli, fake_command):
    fake_command("sbatch", "exit 1")
    flags = [
        "--fname",
        "configs/all.yaml",
        "--batch-launch",
        "--use_fname_as_folder",
        "--account",
        "010",
        "--qos",
        "fast",
    ]
    done = trainflow_cli(
        "pretrain", *flags, "--partition", "high", "--time", "90", "--exclude", "n[1-2]", "--dry-run", "--json"
    )
    document = json.loads(done.stdout)
    given = dict(re.findall(r"#SBATCH --([\w-]+)='?([^'\n]*)", document["scripts"][0]))
    expected = {"account": "010", "qos": "fast", "partition": "high", "time": "90", "exclude": "n[1-2]", "nodes": "2"}
    assert (expected | {"gpus-per-node": "2", "ntasks-per-node": "2", "mem-per-gpu": "1G"}).items() <= given.items()
    assert document["runs"][0]["destinations"]["folder"] == str(repository / "out/large/train")
    assert trainflow_cli("pretrain", *flags, "--folder", "elsewhere").returncode == 2
    assert "trainflow evaluate" in trainflow_cli("pretrain", "configs/probe.yaml").stderr
    assert load_experiment("configs/train.yaml").resources.time == 4300


def test_training_file_runs_as_it_is_and_gets_a_new_folder_unless_it_resumes(
    repository, trainflow_cli, slurm, prefect_server
):
    def launch():
        done = trainflow_cli("pretrain", "--fname", "configs/train.yaml", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["runs"][0]["name"]

    assert launch() == "large"
    call = json.loads((repository / "out/large/call-3.json").read_text())
    assert (call["args"]["folder"], call["resume_preempt"], call["master"]) == (
        f"{repository}/out/large",
        False,
        "127.0.0.1",
    )
    assert (call["args"]["mask"], call["args"]["optimization"]) == ([{"scale": [0.15, 0.15]}], {"final_lr": 1e-6})
    assert re.fullmatch(r"large-\d{8}-\d{6}", second := launch())
    (repository / "configs/train.yaml").write_text(TRAINING.replace("load_checkpoint: false", "load_checkpoint: true"))
    assert launch() == second


def test_run_that_is_taken_over_or_reproduced_gets_no_new_folder(repository, trainflow_cli, slurm, prefect_server):
    def launch(*arguments):
        done = trainflow_cli("pretrain", *arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["runs"][0]["name"]

    assert launch("configs/train.yaml") == "large"
    moved = ["--set=run_dir=elsewhere/large", f"--set=store.url={repository}/out/store"]
    assert launch("configs/train.yaml", "--take-over", *moved) == "large"
    assert launch(repository / "out/store/large", "--reproduce", "--set=name=twin") == "twin"
    assert json.loads((repository / "runs/twin/call-0.json").read_text())["args"]["folder"] == f"{repository}/runs/twin"


def test_only_the_folders_from_the_store_are_gone_on_with(repository):
    (repository / "out/large").mkdir(parents=True)
    for folder, is_new in ("out/large", False), ("out/other", True):
        request = Request(["configs/train.yaml"], ["resources={executor: local}"], from_store=[repository / folder])
        assert bool(decide(request).launches[0].successor) is is_new


def test_evaluation_file_runs_on_its_own_checkpoint_and_on_others_in_folders_apart(
    repository, trainflow_cli, slurm, prefect_server
):
    import torch

    (repository / "out/large").mkdir(parents=True)
    for epoch in 0, 4:
        torch.save({"epoch": epoch + 1}, repository / f"out/large/e{epoch}.pt")

    def scores(*arguments):
        done = trainflow_cli("evaluate", "--fname", "configs/probe.yaml", "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return [(score["step"], score["metrics"]["val_acc"]) for score in json.loads(done.stdout)["scores"]]

    assert scores("--qos", "fast", "--account", "lab") == [(1, 0)]
    assert scores("--checkpoint", "all") == [(1, 0), (5, 4)]
