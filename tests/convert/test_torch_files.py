import argparse
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.convert.exports import assert_same_bits, convert, converted, cut_short
from trainflow.convert import Unconvertible
from trainflow.errors import TrainflowError

WEIGHTS = {"a.weight": torch.arange(12.0).view(3, 4), "a.count": torch.tensor(3)}
OTHER = {"a.weight": torch.zeros(3, 4)}
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3, 4)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
SETTINGS = {
    "args": argparse.Namespace(out=Path("x")),
    "best": np.float64(1),
    "rng": np.random.RandomState(0).get_state(),
}


class MyConfig:
    def __init__(self):
        self.lr = 0.1


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in WEIGHTS.items()}


@pytest.fixture
def saved(tmp_path):
    def save(value, name="in.pt", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "value",
    [
        WEIGHTS,
        WEIGHTS | {"a._extra_state": {"scale": None}},
        {"a.weight": torch.nn.Parameter(WEIGHTS["a.weight"]), "a.count": WEIGHTS["a.count"]},
        {"state_dict": prefixed("module._orig_mod."), "epoch": 1, **SETTINGS},
        {"model": prefixed("_orig_mod.module."), "optimizer": OPTIMIZER},
        {"model_state_dict": WEIGHTS, "loss": torch.tensor(1.0)},
        {"state": {"model": WEIGHTS, "optimizers": OPTIMIZER}},
        {"encoder": OTHER, "predictor": OTHER, "target_encoder": prefixed("module."), "opt": OPTIMIZER},
        {"model": {name.replace("a.", "a._checkpoint_wrapped_module."): tensor for name, tensor in WEIGHTS.items()}},
    ],
    ids=["bare", "extra", "parameters", "open_lm", "nanogpt", "tutorial", "composer", "vjepa", "recomputed"],
)
def test_state_dict_is_found_under_the_usual_keys(value, saved, tmp_path):
    assert_same_bits(converted(saved(value), tmp_path / "out"), WEIGHTS)


def test_a_layer_that_is_called_module_keeps_its_name(saved, tmp_path):
    weights = {"module.weight": torch.ones(1), "my_orig_mod.weight": torch.ones(2)}
    assert_same_bits(converted(saved(weights), tmp_path / "out"), weights)


def test_several_networks_need_a_key(saved, tmp_path):
    file = saved({"generator": WEIGHTS, "critic": OTHER, "noise": torch.ones(1)})
    with pytest.raises(Unconvertible, match=r"Set convert\.key.*critic, generator"):
        convert(file, tmp_path / "out")
    with pytest.raises(Unconvertible, match="no weights under generater"):
        convert(file, tmp_path / "out", key="generater")
    assert_same_bits(converted(file, tmp_path / "out", key="generator"), WEIGHTS)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"epoch": 3}, "holds no state dict"),
        (torch.ones(3), "holds no state dict"),
        ({"w": torch.ones(1), "_orig_mod.w": torch.ones(1)}, "differ only by a wrapper's prefix"),
        ({"w": torch.ones(2, 2).to_sparse()}, "sparse"),
        ({"w": torch.ones(2, dtype=torch.complex64).conj()}, "conjugated"),
        ({"a.weight": torch.empty(0), "mask": torch.ones(2)}, "ZeRO-3's empty placeholders"),
        (torch.nn.Linear(1, 1), r"torch\.nn\.modules\.linear\.Linear, which is not on the allow-list"),
    ],
)
def test_what_is_no_plain_state_dict_is_refused(value, reason, saved, tmp_path):
    with pytest.raises(Unconvertible, match=reason):
        convert(saved(value), tmp_path / "out")


@pytest.mark.parametrize("skip", [(), ("posix.mkdir",)], ids=["refused", "skipped"])
def test_pickle_never_runs(skip, saved, tmp_path):
    file = saved({"model": WEIGHTS, "hook": Calls(os.mkdir, (str(tmp_path / "ran"),))}, "last.ckpt")
    if skip:
        assert_same_bits(converted(file, tmp_path / "out", skip_classes=skip), WEIGHTS)
    else:
        with pytest.raises(Unconvertible, match=r"asks for posix\.mkdir"):
            convert(file, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_skipped_class_is_passed_over_beside_the_weights_but_not_among_them(saved, tmp_path):
    skip = [f"{MyConfig.__module__}.MyConfig"]
    assert_same_bits(
        converted(saved({"model": WEIGHTS, "config": MyConfig()}), tmp_path / "a", skip_classes=skip), WEIGHTS
    )
    with pytest.raises(Unconvertible, match="w is among the weights"):
        convert(saved({"model": WEIGHTS | {"w": MyConfig()}}), tmp_path / "b", skip_classes=skip)


def rezip(file, compression=zipfile.ZIP_STORED, **changed):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, changed.get(name.partition("/")[2], content))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (cut_short, "is truncated"),
        (lambda file: file.write_bytes(b""), "is truncated"),
        (lambda file: file.write_text("hello"), "not written by torch.save"),
        (lambda file: file.write_bytes(pickle.dumps({})), "bare pickle"),
        (lambda file: rezip(file, zipfile.ZIP_DEFLATED), "compressed"),
        (lambda file: rezip(file, byteorder=b"big"), "big-endian"),
        (lambda file: rezip(file, **{"data/0": b"1234"}), "larger than its storage"),
    ],
)
def test_file_that_cannot_be_read_in_place_is_refused(damage, reason, saved, tmp_path):
    damage(file := saved(WEIGHTS))
    with pytest.raises(Unconvertible, match=reason):
        convert(file, tmp_path / "out")


def test_a_flipped_byte_outside_the_values_gives_the_right_weights_or_a_message(saved, tmp_path):
    weights = {"weight": torch.arange(1.0, 9.0), "bias": torch.arange(10.0, 18.0)}
    content = (file := saved(weights)).read_bytes()
    values = {content.index(tensor.numpy().tobytes()) + byte for tensor in weights.values() for byte in range(32)}
    refused = 0
    for position in random.Random(0).sample(sorted(set(range(len(content))) - values), 150):
        file.write_bytes(content[:position] + bytes([content[position] ^ 0x04]) + content[position + 1 :])
        try:
            assert_same_bits(converted(file, tmp_path / "out"), weights)
        except TrainflowError:
            refused += 1
    assert refused > 10


def test_megatron_converts_only_without_model_parallelism(saved, tmp_path):
    def rank(number, degree):
        model = {"model": {"language_model": WEIGHTS}, "args": argparse.Namespace(tensor_model_parallel_size=degree)}
        return saved(model, f"iter_0000010/mp_rank_0{number}/model_optim_rng.pt").parents[1]

    assert_same_bits(converted(rank(0, 1), tmp_path / "out"), prefixed("language_model."))
    for number in 0, 1:
        with pytest.raises(Unconvertible, match="tensor-parallel"):
            convert(rank(number, 2), tmp_path / "out")


def test_folder_with_one_weights_file_converts_and_one_with_a_file_per_rank_does_not(saved, tmp_path):
    saved(OPTIMIZER, "in/optimizer.pt")
    assert_same_bits(converted(saved(WEIGHTS, "in/rank0.pt").parent, tmp_path / "out"), WEIGHTS)
    with pytest.raises(Unconvertible, match=r"several weights files \(rank0\.pt, rank1\.pt\)"):
        convert(saved(WEIGHTS, "in/rank1.pt").parent, tmp_path / "out")


def test_folder_of_checkpoints_converts_its_newest_complete_one(saved, tmp_path):
    for epoch, weights in (9, OTHER), (10, WEIGHTS), (11, OTHER):
        saved({"state_dict": weights}, f"run/epoch_{epoch}.pt")
        stats = saved({"step": epoch * 100}, f"run/stats_{epoch}.pt")
    cut_short(stats)
    assert_same_bits(converted(tmp_path / "run", tmp_path / "out"), WEIGHTS)
