"""From a checkpoint of any format, under any wrappers, to an export with the bare model's names and bits."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.convert.exports import assert_same_bits, converted
from trainflow.convert import Unconvertible

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ONE = torch.ones(2)
NAMES = ["embed.weight", "layers.0.module.weight", "layers.0.bias", "layers.10.model.weight", "module_list.é", "scale"]
KINDS = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool]
OUTER = ["module.", "_orig_mod.", "_fsdp_wrapped_module.", "_forward_module."]
INNER = ["_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."]


def save_as(format, weights, folder):
    if format == "dcp":
        dcp.save({"model": weights, "optimizer": {"moment": ONE}}, checkpoint_id=folder, no_dist=True)
    elif format == "torch":
        torch.save({"state_dict": weights, "optimizer": {"moment": ONE}, "epoch": 3}, folder / "saved.pt")
    elif format.endswith(".bin"):
        torch.save(weights, folder / format)
    else:
        save_file(weights, folder / format)
    return folder


@st.composite
def models(draw):
    names = ["head.weight", *draw(st.lists(st.sampled_from(NAMES), unique=True))]
    numbers = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    shapes = st.lists(st.integers(1, 5), max_size=3)
    return {name: (9 * torch.randn(draw(shapes), generator=numbers)).to(draw(st.sampled_from(KINDS))) for name in names}


@settings(max_examples=120)
@given(
    model=models(),
    outer=st.lists(st.sampled_from(OUTER), max_size=3),
    inner=st.lists(st.sampled_from(INNER), max_size=2),
    averaged=st.booleans(),
    source=st.sampled_from(["dcp", "torch", "pytorch_model.bin", "model.safetensors", "other.safetensors"]),
    choices=st.fixed_dictionaries(
        {"format": st.sampled_from(["safetensors", "bin"])},
        optional={"dtype": st.sampled_from(["fp32", "bf16"]), "max_shard_size": st.sampled_from(["1B", "64B"])},
    ),
)
def test_any_checkpoint_exports_the_bare_model(tmp_path_factory, model, outer, inner, averaged, source, choices):
    folder = tmp_path_factory.mktemp("saved")
    wrapped = {"".join(outer) + name.replace(".0.", ".0." + "".join(inner)): one for name, one in model.items()}
    if averaged:
        wrapped = {f"module.{name}": one for name, one in wrapped.items()} | {"n_averaged": torch.tensor(7)}
    kind = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(choices.get("dtype"))
    expected = {name: one.to(kind) if kind and one.is_floating_point() else one for name, one in model.items()}

    actual = converted(save_as(source, wrapped, folder), tmp_path_factory.mktemp("export"), **choices)

    assert_same_bits(actual, expected)


def test_torchs_own_wrappers_come_off(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    expected = model.state_dict()
    model[0] = checkpoint_wrapper(model[0])
    wrapped = torch.optim.swa_utils.AveragedModel(torch.nn.DataParallel(model))
    weights = dict(wrapped.named_parameters()) | dict(wrapped.named_buffers())
    assert_same_bits(converted(save_as("torch", weights, tmp_path), tmp_path / "out"), expected)


@pytest.mark.parametrize("names", [["module.weight", "head.weight"], ["model.weight"], ["step", "ema_model.weight"]])
def test_what_may_be_a_part_of_the_model_stays(names, tmp_path):
    weights = dict.fromkeys(names, ONE)
    assert_same_bits(converted(save_as("torch", weights, tmp_path), tmp_path / "out"), weights)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["_orig_mod.w", "w"], "differ only by a wrapper"), (["_fsdp_wrapped_module._flat_param"], "FSDP's flat form")],
)
def test_what_cannot_be_unwrapped_is_refused(names, message, tmp_path):
    with pytest.raises(Unconvertible, match=message):
        converted(save_as("torch", dict.fromkeys(names, ONE), tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_averaged_weights_beside_the_model_are_named_and_their_key_works(tmp_path, caplog):
    average = {"ema_model.w": 2 * ONE, "initted": torch.tensor(True), "step": torch.tensor(3)}
    torch.save({"model": {"w": ONE}, "ema": average}, tmp_path / "in.pt")
    assert_same_bits(converted(tmp_path / "in.pt", tmp_path / "plain"), {"w": ONE})
    assert "set convert.key (--key) to ema" in caplog.text
    assert_same_bits(converted(tmp_path / "in.pt", tmp_path / "averaged", key="ema"), {"w": 2 * ONE})


def test_a_cast_leaves_quantised_weights_and_what_they_are_read_with(tmp_path):
    scale, byte = torch.tensor([1.0001]), torch.ones(2, dtype=torch.uint8)
    stay = {"fp8.weight": ONE.to(torch.float8_e4m3fn), "fp8.weight_scale_inv": scale, "attention.k_scale": scale}
    stay |= {"gptq.qweight": ONE.int(), "gptq.scales": scale.half(), "nf4.weight": byte, "nf4.weight.absmax": scale}
    cast = {"norm.weight": scale, "fp8.bias": scale}
    saved = save_as("model.safetensors", {name: one.clone() for name, one in (stay | cast).items()}, tmp_path)
    expected = stay | {name: one.bfloat16() for name, one in cast.items()}
    assert_same_bits(converted(saved, tmp_path / "out", dtype="bf16"), expected)


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["model.a.weight"], "state_dict.model."),
        (["net.a.weight", "criterion.weight"], "state_dict.net."),
        (["ema_model.a.weight", "online_model.a.weight", "step"], "state_dict.ema_model or state_dict.online_model."),
        (["model.layers.0.weight", "lm_head.weight"], None),
        (["first.weight", "second.weight"], None),
    ],
)
def test_where_nothing_can_be_checked_a_likely_wrappers_key_is_named(names, keys, tmp_path, caplog):
    converted(save_as("torch", dict.fromkeys(names, ONE), tmp_path), tmp_path / "out")
    assert caplog.text.partition("(--key) to ")[2].strip() == (keys or "")


def test_a_cast_leaves_the_scales_of_quanto(tmp_path):
    weights = {"l.weight._data": ONE.to(torch.int8), "l.weight._scale": ONE / 3, "l.input_scale": ONE / 7}
    assert_same_bits(converted(save_as("torch", weights, tmp_path), tmp_path / "out", dtype="bf16"), weights)
