"""`convert.rename`."""

import pytest
import torch
from safetensors.torch import save_file

from tests.convert.exports import assert_same_bits, convert, converted, load_export
from trainflow.config import load_experiment
from trainflow.config.checkpoints import Convert
from trainflow.convert import Unconvertible
from trainflow.errors import InputError
from trainflow.lifecycle.keys import made_with

Q, K, HEAD = (torch.full((2,), number) for number in (1.0, 2.0, 3.0))
WEIGHTS = {"blocks.0.q.weight": Q, "blocks.10.k.weight": K, "head.weight": HEAD}


@pytest.fixture
def source(tmp_path):
    """A Hugging Face folder, which would otherwise be copied as it is."""
    (tmp_path / "in").mkdir()
    save_file(WEIGHTS, tmp_path / "in/model.safetensors")
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        (["head.weight -> out"], ["blocks.0.q.weight", "blocks.10.k.weight", "out"]),
        (["* -> m.*"], ["m.blocks.0.q.weight", "m.blocks.10.k.weight", "m.head.weight"]),
        (["blocks.*.* -> h*_*"], ["h0_q.weight", "h10_k.weight", "head.weight"]),
        (["blocks.* -> h.*", "h.*.q.weight->q*"], ["q0", "h.10.k.weight", "head.weight"]),
        (["drop blocks.1*"], ["blocks.0.q.weight", None, "head.weight"]),
        (
            ["head.weight -> _", "blocks.0.q.weight -> head.weight", "_ -> blocks.0.q.weight"],
            ["head.weight", "blocks.10.k.weight", "blocks.0.q.weight"],
        ),
    ],
)
def test_rules_apply_in_order_to_whole_names(rules, names, source, tmp_path):
    expected = {name: tensor for name, tensor in zip(names, WEIGHTS.values(), strict=True) if name}
    assert_same_bits(converted(source, tmp_path / "out", rename=rules), expected)


def test_rules_see_the_names_without_key_and_wrappers(tmp_path):
    torch.save({"ema": {"module._orig_mod.head.weight": HEAD}}, tmp_path / "a.pt")
    assert_same_bits(
        converted(tmp_path / "a.pt", tmp_path / "out", key="ema", rename=["head.* -> *"]), {"weight": HEAD}
    )


def test_a_model_inside_the_checkpoint_is_not_used_in_place(source, tmp_path):
    (tmp_path / "step").mkdir()
    source.rename(tmp_path / "step/unwrapped_model")
    export = convert(tmp_path / "step", tmp_path / "out", rename=["drop blocks.*"])
    assert export == tmp_path / "out"
    assert_same_bits(load_export(export), {"head.weight": HEAD})


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["head -> out"], r"`head -> out` matches no tensor.*such as head\.weight"),
        (["blocks.* -> h.*", "drop blocks.0.*"], r"`drop blocks\.0\.\*` matches no tensor.*h\.0\.q\.weight"),
        (["blocks.0.q.* -> head.*"], r"names both blocks\.0\.q\.weight and head\.weight head\.weight"),
        (["drop *"], "leaves no tensor"),
        (["head.weight* -> *"], r"leaves head\.weight with no name"),
    ],
)
def test_rules_that_miss_or_collide_make_no_export(rules, message, source, tmp_path):
    with pytest.raises(Unconvertible, match=message):
        convert(source, tmp_path / "out", rename=rules)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("a b", "is not a rule"),
        ("a ->", "is not a rule"),
        ("a -> b -> c", "is not a rule"),
        (r"h\.(\d+) -> x", "the only special sign"),
        ("h.{n} -> x.{n}", "the only special sign"),
        ("a.** -> b.**", "Write one"),
        ("a.* -> b", "1 `*` on the left and 0 on the right"),
    ],
)
def test_a_bad_rule_is_refused_with_its_line(rule, message, tmp_path):
    lines = ["name: a", "trainer: {command: [x]}", "checkpoints:", "  convert:", "    rename:", "    - a -> b"]
    (file := tmp_path / "experiment.yaml").write_text("\n".join([*lines, f"    - '{rule}'"]))
    with pytest.raises(InputError) as refusal:
        load_experiment(file)
    assert "experiment.yaml:7: checkpoints.convert.rename" in str(refusal.value) and message in str(refusal.value)


def test_rules_are_a_list_and_not_for_a_converter_of_your_own():
    with pytest.raises(ValueError, match="a list of rules"):
        Convert(rename={"a": "b"})
    with pytest.raises(ValueError, match="rename has no effect on your own command"):
        Convert(rename=["a -> b"], command=["x"])


def test_only_rules_that_differ_make_other_settings():
    assert made_with(Convert()) == made_with(Convert(rename=[])) == "6306b3a5e2c5"
    assert made_with(Convert(rename=["a->b"])) == made_with(Convert(rename=[" a  -> b"])) != made_with(Convert())


def test_llamas_rotary_order_is_warned_of(tmp_path, caplog):
    torch.save({"layers.0.attention.wq.weight": Q}, tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "out", rename=["*.wq.* -> *.q_proj.*"])
    assert "order the rows of layers.0.attention.wq.weight otherwise" in caplog.text
