"""`trainflow convert`."""

import json
from unittest.mock import ANY

import pytest
import torch

from tests.convert.exports import ZERO, copy_zero, cut_short, load_export

CASE = ZERO / "stage3-ws2-bf16-m4tag"


def test_says_what_it_converted(trainflow_cli, tmp_path):
    result = trainflow_cli("convert", CASE, tmp_path / "out", "--dtype", "bf16", "--json")
    assert result.returncode == 0
    assert json.loads(result.stdout) == {
        "source": str(CASE / "pytorch_model"),
        "kind": "DeepSpeed ZeRO stage 3, 2 ranks",
        "dest": str(tmp_path / "out"),
        "check": {"model": None, "reason": ANY, "plain": True},
        "files": {"model.safetensors": (tmp_path / "out/model.safetensors").stat().st_size},
    }
    assert "has no config.json" in result.stderr
    assert load_export(tmp_path / "out")["embed.weight"].dtype == torch.bfloat16


def test_force_replaces_an_export_and_nothing_else(trainflow_cli, tmp_path):
    assert trainflow_cli("convert", CASE, tmp_path).returncode == 0
    assert "Pass --force" in trainflow_cli("convert", CASE, tmp_path).stderr
    assert trainflow_cli("convert", CASE, tmp_path, "--force", "--format", "bin").returncode == 0
    assert [file.name for file in tmp_path.iterdir()] == ["pytorch_model.bin"]

    (tmp_path / "thesis.tex").touch()
    assert trainflow_cli("convert", CASE, tmp_path, "--force").returncode == 2
    assert (tmp_path / "thesis.tex").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "out"], "does not exist"),
        (["s3://bucket/run", "out"], "trainflow restore"),
        ([".", "out"], "holds no weights"),
        ([CASE, "."], "current folder"),
        ([CASE, CASE / "latest"], "is a file"),
        ([CASE, CASE / "latest/out"], "latest"),
        ([CASE, "out", "--dtype", "int8"], "--dtype: Input should be 'fp32', 'bf16' or 'fp16'"),
        ([CASE, "out", "--max-shard-size", "5"], "--max-shard-size: 5 has no unit"),
        ([CASE, "out", "--assets", "nowhere"], "is not a folder"),
        ([CASE, "out", "--command", "'open"], "--command: No closing quotation"),
        ([CASE, "out", "--command", "true", "--dtype", "bf16"], "dtype has no effect"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, message, trainflow_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = trainflow_cli("convert", *arguments)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


def test_half_written_checkpoint_is_refused(trainflow_cli, tmp_path):
    tag = copy_zero("stage2-ws2-fp32", tmp_path / "in") / "global_step3"
    cut_short(tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt")
    result = trainflow_cli("convert", tag, tmp_path / "out")
    assert result.returncode == 2
    assert "zero_pp_rank_1_mp_rank_00_optim_states.pt is truncated" in result.stderr


def test_failed_validation_exits_with_1_and_its_output_stays_off_stdout(trainflow_cli, tmp_path):
    result = trainflow_cli("convert", CASE, tmp_path / "out", "--validate-command", "sh -c 'echo wrong; exit 1'")
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert "wrong" in result.stderr


@pytest.mark.parametrize(
    ("pointer", "text", "place"),
    [
        ("latest", "stage/best\n", "stage/best/model.pt"),
        ("last_checkpoint", "/where/it/was/model_0009.pth", "model_0009.pth"),
        ("latest_checkpointed_iteration.txt", "release", "release/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_folder_stands_for_what_its_pointer_names(pointer, text, place, tmp_path, trainflow_cli):
    for name, value in (place, 1.0), ("other/model.pt", 2.0):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": {"w": torch.tensor([value])}}, tmp_path / "run" / name)
    (tmp_path / "run" / pointer).write_text(text)
    assert trainflow_cli("convert", tmp_path / "run", tmp_path / "out").returncode == 0
    assert load_export(tmp_path / "out")["w"] == 1
    (tmp_path / "run" / pointer).write_text("gone")
    assert "names gone, which is not there" in trainflow_cli("convert", tmp_path / "run", tmp_path / "none").stderr


def test_a_folder_above_the_weights_names_them(tmp_path, trainflow_cli):
    (tmp_path / "run/saves/step_5").mkdir(parents=True)
    torch.save({"w": torch.ones(1)}, tmp_path / "run/saves/step_5/model.pt")
    done = trainflow_cli("convert", tmp_path / "run", tmp_path / "out")
    assert done.returncode == 2 and "saves/step_5/model.pt" in done.stderr
    assert trainflow_cli("convert", tmp_path / "run/saves/step_5", tmp_path / "out").returncode == 0
