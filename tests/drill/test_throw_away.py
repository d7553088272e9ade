"""What the drill makes of a user's experiment, and of what the ranks say of their GPUs."""

import pytest

from trainflow.config import load_experiment
from trainflow.config.params import param_values
from trainflow.config.resources import Resources
from trainflow.drill import trainer
from trainflow.drill.gpus import RankView, judge_gpus
from trainflow.drill.shrinking import shrunk
from trainflow.drill.throw_away import DrillRun
from trainflow.jobs.conflicts import check_consistent, check_flags
from trainflow.jobs.slurm_request import resource_flags

FOUR_TASKS = {"nodes": 2, "ntasks-per-node": 2}
ONE_TASK_EACH = {"nodes": 2, "ntasks-per-node": 1}


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({}, {"nodes": 1, "ntasks-per-node": 1}),
        ({"nodes": 64, "tasks_per_node": 8, "time": "2-00:00:00"}, FOUR_TASKS),
        ({"time": "5m"}, {"nodes": 1, "ntasks-per-node": 1, "time": 5}),
        ({"nodes": 64, "gpus_per_node": "h100:8"}, FOUR_TASKS | {"gpus-per-node": "h100:2"}),
        ({"nodes": 4, "gpus_per_node": 8, "tasks_per_node": 1}, ONE_TASK_EACH | {"gpus-per-node": "1"}),
        ({"nodes": 4, "gpus_per_node": 1, "tasks_per_node": 4}, ONE_TASK_EACH | {"gpus-per-node": "1"}),
        (
            {"gpus": 64, "gpus_per_node": 8, "mem_per_gpu": "9G"},
            FOUR_TASKS | {"gpus-per-node": "2", "mem-per-gpu": "9G"},
        ),
        ({"gpus": "a100:64"}, {"ntasks": 2, "gpus-per-task": "a100:1"}),
        ({"gpus": 16, "sbatch": {"gres": "gpu:8"}}, {"ntasks": 2, "gpus-per-task": "1", "gres": "gpu:2"}),
        (
            {"nodes": 8, "tasks_per_node": 8, "sbatch": {"gres": "nvme:100,gpu:a100:8"}},
            FOUR_TASKS | {"gres": "nvme:100,gpu:a100:2"},
        ),
        ({"nodes": 8, "tasks_per_node": 4, "sbatch": {"gpus": 32}}, FOUR_TASKS | {"gpus": "4", "gpus-per-node": "2"}),
        ({"nodes": 8, "tasks_per_node": 4, "sbatch": {"gpus-per-task": 2}}, FOUR_TASKS | {"gpus-per-task": "2"}),
        ({"nodes": 8, "gpus_per_node": "a100:2,v100:2"}, FOUR_TASKS | {"gpus-per-node": "a100:2,v100:2"}),
        (
            {"nodes": 8, "sbatch": {"reservation": "ours", "begin": "now+1day", "time-min": "60", "mail-type": "END"}},
            ONE_TASK_EACH | {"reservation": "ours"},
        ),
    ],
    ids=str,
)
def test_resources_shrink_and_keep_their_way_of_asking(given, flags):
    small = shrunk(Resources.model_validate(given))
    assert resource_flags(small) == {"export": "ALL", "time": 10} | flags
    check_consistent(small)
    check_flags(small)


def test_where_a_job_goes_stays_and_sruns_counts_follow_the_size(fake_command):
    fake_command("scontrol", "printf 'n%s\\n' 1 2 3 4")
    place = {"account": "lab", "partition": "a,b", "qos": "fast", "constraint": "ib", "cluster": "c", "exclude": "n9"}
    srun = ["-N", "4", "--ntasks=32", "--gres", "gpu:8", "-l", "--mpi", "pmix", "./wrap", "--nodes=4"]
    small = shrunk(Resources(nodes=4, gpus_per_node=8, nodelist="n[1-4]", srun_args=srun, **place))
    assert place.items() <= small.model_dump().items() and small.nodelist == "n1,n2"
    assert small.srun_args == ("--gres=gpu:2", "-l", "--mpi", "pmix", "./wrap", "--nodes=4")


def test_drill_lies_on_the_users_file_systems_and_has_only_what_srun_needs_of_their_code(project, tmp_path):
    for name in "disk$A/toy", "scratch":
        (tmp_path / name).mkdir(parents=True)
    project.run_dir.mkdir(parents=True)
    (project.run_dir / "checkpoints").symlink_to(tmp_path / "disk$A/toy")
    project.configure(resources={"srun_args": ["--container-image=./version.txt"]}, notify=["slack-webhook/team"])
    drill = DrillRun(load_experiment(project.config), tmp_path / "scratch")
    drill.write()
    made = load_experiment(drill.config)
    assert made.run_dir.parent == project.run_dir.parent and made.checkpoint_dir.parent == tmp_path / "disk$A"
    assert sorted(path.name for path in made.code.root.iterdir()) == ["drill_trainer.py", "version.txt"]
    assert made.config_dir == project.folder and not made.notify


@pytest.mark.parametrize(
    ("seen", "grade", "text"),
    [
        (["0,1", "0,1", "0,1", "0,1"], "ok", "each has its own GPU"),
        (["0,1", "0,1", "0", "0"], "FAILED", "Ranks 2 and 3 on node1 share GPU 0"),
        (["0,1", "", "0,1", "0,1"], "FAILED", "Rank 1 on node0 sees no GPU"),
        (["0", "1", "0", "1"], "warning", "set_device(LOCAL_RANK) fails on rank 1"),
    ],
)
def test_each_rank_needs_a_gpu_of_its_own(seen, grade, text):
    gpus = [listed.split(",") if listed else [] for listed in seen]
    result = judge_gpus([RankView(rank, f"node{rank // 2}", rank % 2, gpus[rank]) for rank in range(4)])
    assert result.grade == grade and text in result.text


def test_gpus_are_told_apart_by_uuid_where_nvidia_smi_gives_one(fake_command, monkeypatch):
    fake_command("nvidia-smi", "echo GPU-aa; echo GPU-bb")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert trainer.visible_gpus() == ["GPU-bb"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert trainer.visible_gpus() == ["GPU-aa", "GPU-bb"]


def test_variable_that_names_a_param_has_its_value_in_the_drill(project, tmp_path):
    project.configure(trainer={"env": {"NCCL_SOCKET_IFNAME": "{params.link}"}, "params": {"link": "ib0"}})
    drill = DrillRun(load_experiment(project.config), tmp_path)
    assert param_values(drill.run.experiment.trainer, {}) == {"params.link": "ib0"}
