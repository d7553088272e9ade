"""An export is checked against its config by the real transformers, or is recorded as unchecked."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.convert.exports import assert_same_bits, convert, load_export
from trainflow.checkpoints import Scanner, identify
from trainflow.config.checkpoints import Convert
from trainflow.convert import Checker, ExportRejected, make_export
from trainflow.export_check import Check

CHECKED = Check("LlamaForCausalLM")
ONE = torch.ones(2)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder with the config, and its weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=11, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder, model.state_dict()


def export(source, dest, checker=None, **settings):
    return make_export(identify(source), dest, Convert(**settings), checker=checker)


def saved(folder, weights, config, **files):
    folder.mkdir()
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    for name, text in ({"config.json": json.dumps(config)} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def config_of(llama):
    return json.loads((llama[0] / "config.json").read_text())


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.slow
def test_a_lightning_modules_attribute_comes_off_and_the_export_loads(llama, tmp_path):
    from transformers import AutoModelForCausalLM

    torch.save({"state_dict": under("model._orig_mod.", llama[1])}, tmp_path / "last.ckpt")
    made = export(tmp_path / "last.ckpt", tmp_path / "out", assets=llama[0])
    assert made.check == CHECKED
    assert_same_bits(load_export(made.path), llama[1])
    assert_same_bits(AutoModelForCausalLM.from_pretrained(made.path).state_dict(), llama[1])


@pytest.mark.slow
def test_of_two_models_neither_is_guessed_and_the_key_is_named(llama, tmp_path):
    torch.save({"state_dict": under("student.", llama[1]) | under("teacher.", llama[1])}, tmp_path / "last.ckpt")
    with pytest.raises(ExportRejected, match=r"\(--key\) to state_dict\.student or state_dict\.teacher"):
        export(tmp_path / "last.ckpt", tmp_path / "out", assets=llama[0])
    assert export(tmp_path / "last.ckpt", tmp_path / "out", assets=llama[0], key="state_dict.teacher").check == CHECKED


@pytest.mark.slow
def test_a_mismatch_is_no_export_and_shows_the_first_differences(llama, tmp_path):
    weights = {name: tensor for name, tensor in llama[1].items() if name != "model.norm.weight"}
    source = saved(tmp_path / "in", weights, config_of(llama) | {"vocab_size": 12, "num_hidden_layers": 1})
    with pytest.raises(ExportRejected) as refusal:
        export(source, tmp_path / "out")
    assert "lm_head.weight has the shape [11, 8], and the model's is [12, 8]" in str(refusal.value)
    assert "model.norm.weight is missing" in str(refusal.value)
    assert "model.layers.1.input_layernorm.weight is not in the model" in str(refusal.value)
    assert not (tmp_path / "out").exists()
    assert export(source, tmp_path / "out", check_model=False).check == Check(reason="convert.check_model is false")


@pytest.mark.slow
def test_the_model_is_built_once_for_each_set_of_names_and_shapes(llama, tmp_path):
    count = ["sh", "-c", f'echo >> "{tmp_path}/starts"; exec "$@"', "sh", sys.executable]
    checker = Checker(count, tmp_path / "memory")
    for step in 1, 2:
        source = saved(tmp_path / f"in{step}", {name: step * one for name, one in llama[1].items()}, config_of(llama))
        assert export(source, tmp_path / f"out{step}", checker).check == CHECKED
    assert (tmp_path / "starts").read_text() == "\n"
    with pytest.raises(ExportRejected, match=r"lm_head\.weight has the shape"):
        export(saved(tmp_path / "in3", llama[1] | {"lm_head.weight": ONE}, config_of(llama)), tmp_path / "out", checker)


@pytest.mark.slow
def test_a_converter_is_held_to_the_same_check(llama, tmp_path):
    wrong = saved(tmp_path / "wrong", under("net.", llama[1]), config_of(llama))
    command = ["cp", "-rT", "{checkpoint}", "{output_dir}"]
    with pytest.raises(ExportRejected, match=r"must write the names without `net\.`"):
        export(wrong, tmp_path / "out", command=command)
    assert export(llama[0], tmp_path / "out", command=command).check == CHECKED


@pytest.mark.parametrize(
    ("python", "reason"),
    [([sys.executable, "-S"], "has no transformers"), (["/no/python"], "does not start"), (["false"], "does not run")],
)
def test_without_transformers_the_export_is_made_and_unchecked(python, reason, tmp_path):
    source = saved(tmp_path / "in", {"w": ONE}, {"model_type": "llama"})
    made = export(source, tmp_path / "out", Checker(python, tmp_path / "memory"))
    assert made.check.model is None and reason in made.check.reason
    assert_same_bits(load_export(made.path), {"w": ONE})
    assert not list(tmp_path.glob("memory/*"))


def test_custom_code_goes_with_the_model_and_is_never_run(tmp_path, trainflow_cli):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    code = {
        "net.py": f"{trap}from .blocks.attention import Attention\nfrom . import sizes\nTABLE = 'table.csv'\n",
        "sizes.py": trap,
        "blocks/attention.py": f"{trap}from ..rotary import turn\n",
        "rotary.py": trap,
        "table.csv": "1",
        "transformers.py": trap,
        "train.py": trap,
    }
    config = {"model_type": "llama", "auto_map": {"AutoModel": "net.Net", "AutoConfig": "sizes.Sizes"}}
    done = trainflow_cli("convert", saved(tmp_path / "in", {"w": ONE}, config, **code), tmp_path / "out", "--json")
    answer = json.loads(done.stdout)
    assert answer["files"].keys() == {"config.json", "model.safetensors", *code} - {"train.py", "transformers.py"}
    assert answer["check"] == {"model": None, "reason": "its own code would have to run"}
    assert "unchecked" in done.stderr and not (tmp_path / "ran").exists()


def test_code_that_a_config_names_and_that_is_not_there_is_warned_of(tmp_path, caplog):
    convert(saved(tmp_path / "in", {"w": ONE}, {"auto_map": {"AutoModel": "net.Net"}}), tmp_path / "out")
    assert "names net.py, which is not there" in caplog.text


def index(**parts):
    return json.dumps({"weight_map": parts})


FIRST, SECOND, INDEX = (
    f"model{end}" for end in ("-1-of-2.safetensors", "-2-of-2.safetensors", ".safetensors.index.json")
)
NOT_WHOLE = {
    "part missing": ({FIRST: {"a": ONE}, INDEX: index(a=FIRST, b=SECOND)}, "names a file that is missing"),
    "tensor missing": ({FIRST: {"a": ONE}, INDEX: index(a=FIRST, b=FIRST)}, "names b, which is in none"),
    "no index": ({FIRST: {"a": ONE}}, "has no index"),
    "empty file": ({"model.safetensors": ""}, "truncated"),
    "empty torch file": ({"pytorch_model.bin": ""}, "truncated"),
    "wrapped": ({"model.safetensors": {"_orig_mod.a": ONE}}, "has a wrapper in its name"),
    "no weights": ({"config.json": "{}"}, "holds no weights"),
    "only a log": ({"config.json": '{"model_type": "x"}', "convert.log": ""}, "holds no weights"),
    "subfolder": ({"config.json": '{"model_type": "x"}', "hf/model.safetensors": {"a": ONE}}, "not beside config"),
    "diverged": ({"model.safetensors": {"a": ONE / 0}}, "NaN or infinity"),
}


@pytest.mark.parametrize(("files", "message"), NOT_WHOLE.values(), ids=NOT_WHOLE)
def test_a_converters_output_has_to_be_whole(files, message, tmp_path):
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (tmp_path / "in" / name).write_text(content)
        else:
            save_file(content, tmp_path / "in" / name)
    with pytest.raises(ExportRejected, match=message):
        convert(tmp_path / "in", tmp_path / "out", command=["cp", "-rT", "{checkpoint}", "{output_dir}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_checks_in_its_trainers_python_and_shows_the_answer(
    llama, project, launch, trainflow_cli, prefect_server
):
    shutil.copytree(llama[0], project.folder / "model")
    (project.folder / "bare").mkdir()
    (project.folder / "bare/transformers.py").write_text("raise ModuleNotFoundError(name='transformers')")
    save = 'cp -r model "$0/ckpt_1" && touch "$0/ckpt_1/DONE"'
    trainer = {"command": ["sh", "-c", save, "{checkpoint_dir}", "{python}"]}
    layout = {"pattern": "ckpt_{step}", "complete": "DONE"}
    (project.folder / ".gitignore").write_text("*.yaml\n")
    project.configure(trainer=trainer, checkpoints={"convert": True, "layout": layout})
    unchecked = Check(reason="the trainer's Python has no transformers")

    for name, variables, check in ("toy", {}, CHECKED), ("other", {"PYTHONPATH": "bare"}, unchecked):
        project.configure(name=name, trainer={"env": variables})
        launch()
        shown = json.loads(trainflow_cli("status", project.config, "--json").stdout)
        assert [row["check"] for row in shown["runs"][0]["checkpoints"]] == [check.to_json()]
        assert str(check) in " ".join(trainflow_cli("verify", project.folder / "store" / name).stdout.split())
        assert ("unchecked" in trainflow_cli("status", project.config).stdout) == (check == unchecked)


@pytest.mark.slow
def test_a_second_head_and_old_constants_are_no_mismatch_but_a_flat_weight_of_a_subclass_is(llama, tmp_path, caplog):
    more = {"value_head.0.weight": ONE, "model.layers.0.self_attn.masked_bias": ONE}
    assert export(saved(tmp_path / "a", llama[1] | more, config_of(llama)), tmp_path / "out").check == CHECKED
    assert "will not load" in caplog.text and "value_head.0.weight" in caplog.text
    flat = llama[1] | {"lm_head.weight": llama[1]["lm_head.weight"].flatten()}
    with pytest.raises(ExportRejected, match=r"lm_head\.weight has the shape \[88\]"):
        export(saved(tmp_path / "b", flat, config_of(llama) | {"architectures": ["MyLlama"]}), tmp_path / "out")


def test_other_weights_of_the_folder_are_named_and_an_adapters_config_stays_with_them(tmp_path, caplog):
    others = dict.fromkeys(["adapter_model.bin", "model_1.safetensors", "second/adapter_model.safetensors"], "")
    no_loss = dict.fromkeys(["optimizer.pt", "pytorch_model.bin", "adapter_config.json", "q_tokenizer/vocab.txt"], "")
    made = convert(
        saved(tmp_path / "in", {"w": ONE}, {"architectures": ["Net"]}, **others, **no_loss), tmp_path / "out"
    )
    assert f"not in the export: {', '.join(others)}\n" in caplog.text
    assert {path.name for path in made.iterdir()} == {"config.json", "model.safetensors", "q_tokenizer"}


@pytest.mark.parametrize("settings", [{}, {"dtype": "bf16"}])
def test_a_diffusers_model_keeps_its_file_name(settings, tmp_path):
    source = saved(tmp_path / "unet", {"w": ONE}, {"_class_name": "UNet2DModel"})
    (source / "model.safetensors").rename(source / "diffusion_pytorch_model.safetensors")
    made = convert(source, tmp_path / "out", **settings)
    assert {path.name for path in made.iterdir()} == {"config.json", "diffusion_pytorch_model.safetensors"}


def test_a_checkpoint_in_a_subfolder_gets_the_config_that_is_beside_the_others(tmp_path):
    saved(tmp_path / "run", {}, {"model_type": "own", "auto_map": {"AutoModel": "a--b.C"}})
    (tmp_path / "run/epoch=1-val").mkdir()
    torch.save({"state_dict": {"w": ONE}}, tmp_path / "run/epoch=1-val/loss=1.ckpt")
    [checkpoint] = Scanner(tmp_path / "run").complete()
    assert (make_export(checkpoint, tmp_path / "out", Convert()).path / "config.json").exists()
