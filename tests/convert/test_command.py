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
        "check": {"model": None, "reason": ANY},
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
