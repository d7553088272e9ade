"""What real trainers wrote is detected, converted and loaded back equal."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.convert.exports import assert_same_bits, convert, load_export
from trainflow.checkpoints import Scanner
from trainflow.config.checkpoints import Convert
from trainflow.convert import Unconvertible, existing_export, export_checkpoint

pytestmark = pytest.mark.slow


def train(trainer, folder, ranks=1):
    folder.mkdir()
    command = [sys.executable, Path(__file__).with_name("trainers.py"), trainer, folder]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    ranks = [{"RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
    processes = [subprocess.Popen(command, env=environment | rank, cwd=folder) for rank in ranks]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return torch.load(folder / "live.pt")


def test_hugging_face_trainer(tmp_path):
    from transformers import AutoModelForCausalLM

    live = train("hugging_face", tmp_path / "run")
    checkpoints = Scanner(tmp_path / "run").complete()
    assert [(checkpoint.layout, checkpoint.step) for checkpoint in checkpoints] == [("hf", 4), ("hf", 8), ("hf", 10)]
    last = checkpoints[-1]
    assert existing_export(last) == last.path

    export = export_checkpoint(last, tmp_path / "same", Convert())
    assert {file.name for file in export.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    assert (export / "model.safetensors").read_bytes() == (last.path / "model.safetensors").read_bytes()
    assert_same_bits(AutoModelForCausalLM.from_pretrained(export).state_dict(), live)

    for format in "safetensors", "bin":
        export = export_checkpoint(last, tmp_path / format, Convert(dtype="bf16", format=format, max_shard_size="2K"))
        assert len(list(export.glob(f"*-of-*.{format}"))) > 1
        loaded = AutoModelForCausalLM.from_pretrained(export).state_dict()
        assert_same_bits(loaded, {name: tensor.bfloat16() for name, tensor in live.items()})

    (last.path / "rng_state.pth").unlink()
    os.utime(last.path / "trainer_state.json")
    assert Scanner(tmp_path / "run").incomplete() == ["checkpoint-10"]


def test_lightning(tmp_path):
    live = train("lightning", tmp_path / "run")
    scanner = Scanner(tmp_path / "run")
    assert [checkpoint.step for checkpoint in scanner.complete()] == [4, 8, 12]

    *_, numbered, rolling = scanner.complete(ended=True)
    assert (numbered.name, rolling.name, rolling.layout) == ("epoch=2-step=12.ckpt", "last.ckpt@12", "lightning")
    assert_same_bits(load_export(export_checkpoint(numbered, tmp_path / "whole", Convert())), live)
    inner = load_export(export_checkpoint(rolling, tmp_path / "inner", Convert(key="state_dict.model")))
    assert_same_bits(inner, {name.removeprefix("model."): tensor for name, tensor in live.items()})


def test_two_ranks_of_sharded_dcp(tmp_path):
    live = train("sharded_dcp", tmp_path / "run", ranks=2)
    for file in (tmp_path / "run/step-9").iterdir():
        os.utime(file, (0, 0))  # A save without collectives counts once its ranks have been quiet for a while.
    checkpoints = Scanner(tmp_path / "run").complete()
    assert [(checkpoint.layout, checkpoint.step) for checkpoint in checkpoints] == [("dcp", 9), ("dcp", 10)]
    for checkpoint in checkpoints:
        assert_same_bits(load_export(export_checkpoint(checkpoint, tmp_path / checkpoint.name, Convert())), live)

    shutil.copytree(tmp_path / "run/step-9", tmp_path / "one-rank", ignore=shutil.ignore_patterns("__1*"))
    with pytest.raises(Unconvertible, match="A rank's part is missing"):
        convert(tmp_path / "one-rank", tmp_path / "out")
