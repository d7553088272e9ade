"""An export that transformers cannot load says so, and keeps the config that its own library may need."""

import argparse
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.convert.exports import assert_same_bits, load_export
from trainflow.checkpoints import identify
from trainflow.config.checkpoints import Convert
from trainflow.convert import make_export
from trainflow.export_check import Check

WEIGHTS = {"embed.weight": torch.ones(2), "head.weight": torch.zeros(2)}
COPY = ["cp", "{checkpoint}/model.safetensors", "{output_dir}"]


def export(source, dest, **settings):
    return make_export(identify(source), dest, Convert(**settings))


def saved(folder, config=None):
    folder.mkdir()
    save_file(WEIGHTS, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("settings", [{}, {"check_model": False}, {"command": COPY}])
@pytest.mark.parametrize("config", [None, {"lr": 0.1, "model": {"layers": 2}}])
def test_without_a_config_of_transformers_it_is_plain_weights(config, settings, tmp_path):
    made = export(saved(tmp_path / "in", config), tmp_path / "out", **settings)
    assert str(made.check).startswith("plain weights that transformers cannot load: ")
    assert all(f"convert.{key}" in made.check.reason for key in ("assets", "rename", "command"))
    assert {file.name for file in made.path.iterdir()} == {file.name for file in (tmp_path / "in").iterdir()}
    assert "Hugging Face" not in made.kind


@pytest.mark.slow
def test_a_model_type_that_transformers_does_not_know_is_plain_weights_with_their_config(tmp_path):
    made = export(saved(tmp_path / "in", {"model_type": "my_gpt", "lr": 0.1}), tmp_path / "out")
    assert made.check.plain and "has no model type my_gpt" in made.check.reason
    assert (made.path / "config.json").exists()


@pytest.mark.parametrize(
    ("config", "name"), [({"lr": 1}, "trainer_config.json"), ({"model_type": "gla"}, "config.json")]
)
def test_beside_a_trainers_own_file_only_a_config_with_a_model_type_keeps_its_name(config, name, tmp_path):
    source = saved(tmp_path / "in", config)
    (source / "model.safetensors").rename(source / "weights.safetensors")
    made = export(source, tmp_path / "out", check_model=False)
    assert {file.name for file in made.path.iterdir()} == {"model.safetensors", name} and not made.check.model
    assert json.loads((made.path / name).read_text()) == config


def test_a_config_that_the_user_gave_or_that_another_loader_needs_stays(tmp_path):
    source = saved(tmp_path / "in", {"width": 2})
    given = export(source, tmp_path / "given", assets=source)
    (source / "README.md").write_text("tags:\n- pytorch_model_hub_mixin\n")
    for made in given, export(source, tmp_path / "mixin"):
        assert made.check.plain and (made.path / "config.json").exists()


def test_a_model_without_the_code_that_it_names_cannot_be_loaded(tmp_path):
    made = export(saved(tmp_path / "in", {"auto_map": {"AutoModel": "net.Net"}}), tmp_path / "out")
    assert made.check.plain and "names net.py, which is not there" in made.check.reason


def test_a_converter_that_writes_another_format_makes_no_model(tmp_path):
    command = ["cp", "{checkpoint}/model.safetensors", "{output_dir}/model.onnx"]
    assert export(saved(tmp_path / "in"), tmp_path / "out", command=command).check.plain


@pytest.mark.parametrize(
    ("check", "label"),
    [(Check("Net"), "checked"), (Check(reason="why"), "unchecked"), (Check(reason="why", plain=True), "plain weights")],
)
def test_a_check_is_read_as_it_was_recorded(check, label):
    assert Check.from_json(json.loads(json.dumps(check.to_json()))) == check and check.label == label


def test_nanogpts_file_converts_with_its_tied_weights(tmp_path, caplog):
    table = torch.randn(5, 2)
    weights = {"transformer.wte.weight": table, "transformer.ln_f.weight": torch.ones(2), "lm_head.weight": table}
    optimizer = torch.optim.AdamW([parameter := torch.nn.Parameter(table.clone())])
    parameter.sum().backward()
    optimizer.step()
    checkpoint = {
        "model": {f"_orig_mod.{name}": tensor for name, tensor in weights.items()},
        "optimizer": optimizer.state_dict(),
        "model_args": {"n_layer": 0, "bias": False},
        "iter_num": 2000,
        "best_val_loss": torch.tensor(1.5),
        "config": {"out_dir": "out", "learning_rate": 6e-4},
    }
    torch.save(checkpoint, tmp_path / "ckpt.pt")
    made = export(tmp_path / "ckpt.pt", tmp_path / "out")
    assert_same_bits(load_export(made.path), weights)
    assert made.check.plain and not caplog.messages


@pytest.mark.parametrize("protocol", [2, 5])
def test_arguments_and_random_states_beside_the_weights_are_passed_over(protocol, tmp_path):
    states = [random.getstate(), random.Random(0), np.random.get_state(), torch.get_rng_state(), torch.Generator()]
    generators = [np.random.RandomState(0), np.random.default_rng(0), np.random.default_rng(0).bit_generator.state]
    checkpoint = {"model": WEIGHTS, "args": argparse.Namespace(lr=np.float32(1)), "random": states, "own": generators}
    torch.save(checkpoint, tmp_path / "latest.pt", pickle_protocol=protocol)
    assert_same_bits(load_export(export(tmp_path / "latest.pt", tmp_path / "out").path), WEIGHTS)
