"""What the real libraries saved converts to the weights of the model that they were training."""

import json
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from tests.checkpoints.real_saves import unpack
from tests.convert.exports import assert_same_bits, convert, converted, load_export
from trainflow.convert import Unconvertible
from trainflow.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

NEWEST = {
    "accelerate-automatic": "checkpoint_1",
    "accelerate-steps": "step_20",
    "accelerate-fsdp": "step_20",
    "accelerate-fsdp-full": "step_20",
    "olmo": "step20",
    "torchtitan": "step-20",
    "torchtitan-model-only": "step-20",
    "megatron-0.13": "iter_0000020",
    "megatron-0.15": "iter_0000020",
    "megatron-0.16": "iter_0000020",
}
OLMO_TO_TRANSFORMERS = [
    "embeddings.* -> model.embed_tokens.*",
    "lm_head.norm.* -> model.norm.*",
    "lm_head.w_out.* -> lm_head.*",
    "blocks.* -> model.layers.*",
    "*.attention.w_out.* -> *.self_attn.o_proj.*",
    "*.attention.w_*.* -> *.self_attn.*_proj.*",
    "*.attention.* -> *.self_attn.*",
    "*.attention_norm.* -> *.post_attention_layernorm.*",
    "*.feed_forward_norm.* -> *.post_feedforward_layernorm.*",
    "*.feed_forward.w1.* -> *.mlp.gate_proj.*",
    "*.feed_forward.w2.* -> *.mlp.down_proj.*",
    "*.feed_forward.w3.* -> *.mlp.up_proj.*",
]


def true_weights(case, folder):
    live = load_file(folder / "live.safetensors")
    if case == "accelerate-steps":  # Accelerate saves a tied weight once.
        assert live.pop("lm_head.weight").equal(live["model.embed_tokens.weight"])
    if case.startswith("megatron"):  # It saves each norm under the name that Transformer Engine's layers give it.
        for own, saved in ("input_layernorm.", "self_attention.linear_qkv"), ("pre_mlp_layernorm.", "mlp.linear_fc1"):
            live = {name.replace(own, f"{saved}.layer_norm_"): tensor for name, tensor in live.items()}
    return live


@pytest.mark.parametrize(("case", "newest"), NEWEST.items())
def test_a_checkpoint_and_its_folder_convert_to_the_true_weights(case, newest, tmp_path, caplog):
    checkpoints = unpack(case, tmp_path)
    for source in checkpoints / newest, checkpoints:
        export = convert(source, tmp_path / f"of-{source.name}")
        assert_same_bits(load_export(export), true_weights(case, tmp_path))
        own = ["trainer_config.json"] if case == "olmo" else []
        assert sorted(file.name for file in export.iterdir()) == ["model.safetensors", *own]
    assert all("config.json is the trainer's own" in message for message in caplog.messages)


def test_accelerates_samplers_are_not_taken_for_weights(tmp_path):
    checkpoint = unpack("accelerate-fsdp-full", tmp_path) / "step_20"
    for name in "sampler.bin", "sampler_1.bin", "dl_state_dict.bin":
        shutil.copy(checkpoint / "scheduler.bin", checkpoint / name)
    assert_same_bits(converted(checkpoint, tmp_path / "out"), load_file(tmp_path / "live.safetensors"))


def test_accelerates_second_model_is_named_as_left_behind(tmp_path, caplog):
    checkpoint = unpack("accelerate-fsdp", tmp_path) / "step_20"
    shutil.copytree(checkpoint / "pytorch_model_fsdp_0", checkpoint / "pytorch_model_fsdp_1")
    convert(checkpoint, tmp_path / "out")
    assert "not in the export: ../pytorch_model_fsdp_1\n" in caplog.text


@pytest.mark.parametrize(
    ("case", "source"), [("orbax", ""), ("orbax", "20"), ("orbax", "20/default"), ("orbax-prefix", "")]
)
def test_orbax_is_refused_with_the_ways_out(case, source, tmp_path):
    with pytest.raises(Unconvertible, match=r"is an Orbax checkpoint.*convert\.command.*`convert: false`"):
        convert(unpack(case, tmp_path) / source, tmp_path / "out")


def test_a_megatron_checkpoint_that_lacks_a_ranks_file_is_refused(tmp_path):
    checkpoint = unpack("megatron-0.15", tmp_path) / "iter_0000020"
    for file in checkpoint.glob("__1_*"):
        file.unlink()
    with pytest.raises(Unconvertible, match=r"__1_\d\.distcp is missing"):
        convert(checkpoint, tmp_path / "out")


def test_megatrons_layers_are_taken_apart_under_a_key_too(tmp_path):
    checkpoint, live = unpack("megatron-0.16", tmp_path) / "iter_0000020", true_weights("megatron", tmp_path)
    decoder = {name.removeprefix("decoder."): one for name, one in live.items() if name.startswith("decoder.")}
    assert_same_bits(converted(checkpoint, tmp_path / "out", key="decoder"), decoder)


def test_a_megatron_checkpoint_without_its_last_file_is_refused(tmp_path):
    checkpoint = unpack("megatron-0.16", tmp_path) / "iter_0000020"
    (checkpoint / "metadata.json").write_text("{")
    with pytest.raises(Unconvertible, match="its save did not finish"):
        convert(checkpoint, tmp_path / "out")
    (checkpoint / "metadata.json").unlink()
    with pytest.raises(InputError, match="not a complete megatron checkpoint"):
        convert(checkpoint, tmp_path / "out")


def test_of_accelerates_whole_state_dicts_the_first_is_taken(tmp_path, caplog):
    checkpoint = unpack("accelerate-fsdp-full", tmp_path) / "step_20"
    torch.save({"weight": torch.ones(2)}, checkpoint / "pytorch_model_fsdp_1.bin")
    assert_same_bits(converted(checkpoint, tmp_path / "out"), load_file(tmp_path / "live.safetensors"))
    assert "not in the export: ../pytorch_model_fsdp_1.bin\n" in caplog.text


def test_only_megatrons_stacks_are_taken_apart(tmp_path):
    weights = {"decoder.layers.scale": torch.ones(2, 3)}
    dcp.save(weights, checkpoint_id=tmp_path / "in", no_dist=True)
    assert_same_bits(converted(tmp_path / "in", tmp_path / "other"), weights)
    (tmp_path / "in/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    with pytest.raises(Unconvertible, match="was not saved layer by layer"):
        convert(tmp_path / "in", tmp_path / "out")


def test_an_optimizers_own_copies_are_not_exported_as_weights(tmp_path):
    state = {f"module.embeddings.weight.{part}": torch.ones(6) for part in ("main", "exp_avg", "exp_avg_sq")}
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    with pytest.raises(Unconvertible, match="only as the optimizer's own copies"):
        convert(tmp_path / "in", tmp_path / "out")


def test_the_command_says_that_olmos_export_is_no_model(tmp_path, trainflow_cli):
    checkpoint = unpack("olmo", tmp_path) / "step20"
    shown = trainflow_cli("convert", checkpoint, tmp_path / "shown")
    assert shown.returncode == 0 and shown.stdout.endswith("plain weights that transformers cannot load.\n")
    assert re.search(r"convert\.assets.*convert\.rename.*convert\.command", shown.stderr, re.DOTALL)
    answer = json.loads(trainflow_cli("convert", checkpoint, tmp_path / "out", "--json").stdout)
    assert answer["check"]["plain"] and "the trainer's own" in answer["check"]["reason"]
    assert sorted(answer["files"]) == ["model.safetensors", "trainer_config.json"]


@pytest.mark.slow
def test_the_flow_and_the_store_say_that_olmos_export_is_no_model(tmp_path, trainflow_cli, prefect_server):
    checkpoints = unpack("olmo", tmp_path)
    shutil.rmtree(checkpoints / "step10")
    done = trainflow_cli("publish", checkpoints, "--to", tmp_path / "store", "--name", "olmo")
    verified = trainflow_cli("verify", tmp_path / "store/olmo")
    assert done.returncode == verified.returncode == 0, done.stderr
    for said in done.stderr, verified.stdout:
        assert re.search(r"plain weights that transformers cannot load: .*convert\.rename", " ".join(said.split()))
    assert json.loads((tmp_path / "store/olmo/manifests/exports/step20.json").read_text())["check"]["plain"]
    stored = sorted(file.name for file in (tmp_path / "store/olmo/exports/step20").iterdir())
    assert stored == ["model.safetensors", "trainer_config.json"]


@pytest.mark.slow
def test_olmos_weights_under_transformers_names_give_olmos_logits(tmp_path, trainflow_cli):
    from transformers import AutoModelForCausalLM, Olmo2Config

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 24, "num_hidden_layers": 2}
    rope = {"rope_type": "default", "rope_theta": 500_000}
    Olmo2Config(**sizes, num_attention_heads=2, rope_parameters=rope, eos_token_id=2).save_pretrained(tmp_path / "hf")
    checkpoint = unpack("olmo", tmp_path) / "step20"
    rules = [f"--rename={rule}" for rule in OLMO_TO_TRANSFORMERS]

    done = trainflow_cli("convert", checkpoint, tmp_path / "out", "--assets", tmp_path / "hf", *rules)

    assert (done.returncode, done.stderr) == (0, "") and done.stdout.endswith("checked against Olmo2ForCausalLM.\n")
    truth = load_file(tmp_path / "logits.safetensors")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(truth["tokens"]).logits
    torch.testing.assert_close(logits, truth["logits"], rtol=0, atol=1e-6)
