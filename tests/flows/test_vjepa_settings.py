"""The paths and GPUs of V-JEPA 2's files."""

import pytest

from trainflow.config import load_experiment
from trainflow.config.vjepa import launcher_overrides, named_checkpoint
from trainflow.errors import InputError
from trainflow.jobs.slurm_request import resource_flags
from trainflow.jobs.submit import check_resources


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))

    def load(text, *overrides):
        (tmp_path / "config.yaml").write_text(text)
        return load_experiment("config.yaml", overrides)

    return load


def test_folder_and_checkpoint_expand(load, tmp_path):
    probe = load("{eval_name: probe, folder: $SCRATCH/probes, model_kwargs: {checkpoint: $SCRATCH/e0.pt}}")
    assert (probe.run_dir, named_checkpoint(probe)) == (tmp_path / "scratch/probes", str(tmp_path / "scratch/e0.pt"))
    with pytest.raises(InputError, match=r"config.yaml:1: folder: \$NO_SUCH_VARIABLE is not set"):
        load("{app: vjepa, folder: $NO_SUCH_VARIABLE/large}")


def test_folder_that_was_made_unexpanded_is_still_the_run(load, tmp_path):
    (tmp_path / "$SCRATCH/large").mkdir(parents=True)
    assert load("{app: vjepa, folder: $SCRATCH/large}").run_dir == tmp_path / "$SCRATCH/large"


def test_folder_of_the_flag_is_read_once(load, tmp_path):
    (folder := tmp_path / "$SCRATCH/run #2").mkdir(parents=True)
    assert load("{app: vjepa, folder: large}", *launcher_overrides("resources", folder, False)).run_dir == folder


@pytest.mark.parametrize("override", ["gpus_per_node=a100:4", "gpus=a100:8", "sbatch.gres=gpu:a100:4"])
def test_gpus_are_given_a_type_and_asked_for_once(load, fake_command, override):
    fake_command("sbatch", "exit 1")
    resources = load("{app: vjepa, folder: large, nodes: 2, tasks_per_node: 4}", f"resources.{override}").resources
    check_resources(resources)
    flags = resource_flags(resources)
    [asked] = [flags[flag] for flag in ("gres", "gpus", "gpus-per-node") if flag in flags]
    assert asked.endswith("a100:4") and resources.world_size == 8
