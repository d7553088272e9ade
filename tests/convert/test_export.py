import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.convert.exports import ZERO, assert_same_bits, convert, converted, copy_zero, cut_short, load_export
from trainflow.checkpoints import Checkpoint, CheckpointGone, Scanner, identify
from trainflow.config.checkpoints import Convert
from trainflow.convert import ExportRejected, Unconvertible, existing_export, export_checkpoint, write_export
from trainflow.convert.staging import staged
from trainflow.errors import InputError, TransientError

WEIGHTS = {f"layer{number}.weight": torch.full((64,), float(number)) for number in range(5)}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def python(code, *arguments):
    return ["{python}", "-S", "-c", f"import os, shutil, sys; {code}", *arguments]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    torch.save({"model": WEIGHTS}, folder / "weights.pt")
    return folder


@pytest.fixture
def m4(tmp_path):
    step = tmp_path / "run/opt_step-3"
    copy_zero("stage3-ws2-bf16-m4tag", step / "accelerator_state")
    (step / "unwrapped_model").mkdir()
    (step / "unwrapped_model/config.json").write_text("{}")
    (step / "finished-saving").touch()
    return Scanner(step.parent).complete()[0]


def save_parts(folder):
    weight_map = {name: f"model-0000{number + 1}-of-00005.safetensors" for number, name in enumerate(WEIGHTS)}
    for name, file in weight_map.items():
        save_file({name: WEIGHTS[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder / file


def save_safetensors(folder):
    save_file(WEIGHTS, folder / "model.safetensors")
    return folder / "model.safetensors"


def save_bin(folder):
    torch.save(WEIGHTS, folder / "pytorch_model.bin")
    return folder / "pytorch_model.bin"


@pytest.mark.parametrize(("format", "stem"), [("safetensors", "model"), ("bin", "pytorch_model")])
def test_weights_are_split_at_a_size_with_an_index(format, stem, source, tmp_path):
    export = convert(source, tmp_path / "out", format=format, max_shard_size="512B")

    parts = [f"{stem}-0000{number}-of-00003.{format}" for number in (1, 2, 3)]
    assert names(export) == [*parts, f"{stem}.{format}.index.json"]
    assert json.loads((export / f"{stem}.{format}.index.json").read_text()) == {
        "metadata": {"total_size": 1280},
        "weight_map": {name: parts[number // 2] for number, name in enumerate(WEIGHTS)},
    }
    assert_same_bits(load_export(export), WEIGHTS)


@pytest.mark.parametrize("format", ["safetensors", "bin"])
def test_converting_again_gives_the_same_bytes(format, source, tmp_path):
    [first], [second] = (convert(source, tmp_path / name, format=format).iterdir() for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_config_and_tokenizer_come_along_and_the_config_follows_the_cast(source, tmp_path):
    (tmp_path / "assets").mkdir()
    (source / "config.json").write_text('{"dtype": "float32", "architectures": ["Net"]}')
    for file in source / "tokenizer.json", source / "merges.txt", source / "notes.json", tmp_path / "assets/merges.txt":
        file.write_text(file.parent.name)

    export = convert(source, tmp_path / "out", dtype="bfloat16", assets=tmp_path / "assets")

    assert names(export) == ["config.json", "merges.txt", "model.safetensors", "tokenizer.json"]
    assert json.loads((export / "config.json").read_text()) == {"dtype": "bfloat16", "architectures": ["Net"]}
    assert (export / "merges.txt").read_text() == "assets"


@pytest.mark.parametrize(("config", "copied"), [('{"model_type": "llama"}', True), ('{"lr": 0.1}', False)])
def test_config_beside_the_checkpoint_comes_along_if_it_is_a_models(config, copied, source, tmp_path):
    (source / "config.json").write_text(config)
    assert (convert(source / "weights.pt", tmp_path / "out", check_model=False) / "config.json").exists() == copied


@pytest.mark.parametrize("save", [save_parts, save_safetensors, save_bin])
def test_m4s_converted_model_is_used_as_it_is_but_only_when_whole(save, m4, tmp_path):
    assert existing_export(m4) is None
    file = save(own := m4.path / "unwrapped_model")
    assert existing_export(m4) == own
    assert export_checkpoint(m4, tmp_path / "out", Convert(dtype="fp32")) == own
    assert not (tmp_path / "out").exists()

    for damage in cut_short, os.unlink:
        damage(file)
        assert existing_export(m4) is None
        assert "embed.weight" in load_export(export_checkpoint(m4, tmp_path / "out", Convert()))


def test_m4s_converted_model_is_cast_on_request_and_passes_the_same_gates(m4, tmp_path):
    save_safetensors(m4.path / "unwrapped_model")
    fingerprint = m4.fingerprint()
    export = export_checkpoint(m4, tmp_path / "out", Convert(dtype="bf16"))
    assert_same_bits(load_export(export), {name: tensor.bfloat16() for name, tensor in WEIGHTS.items()})
    assert m4.fingerprint() == fingerprint
    with pytest.raises(ExportRejected, match="status 1"):
        export_checkpoint(m4, tmp_path / "out", Convert(validate_command=["false"]))
    save_file({"weight": torch.tensor([torch.nan])}, m4.path / "unwrapped_model/model.safetensors")
    with pytest.raises(ExportRejected, match="NaN"):
        export_checkpoint(m4, tmp_path / "out", Convert())


@pytest.mark.parametrize("save", [save_parts, save_safetensors, save_bin])
def test_hugging_face_weights_are_copied_without_the_optimizer(save, tmp_path):
    (source := tmp_path / "in").mkdir()
    save(source)
    weights = {name: (source / name).read_bytes() for name in names(source)}
    torch.save({"state": WEIGHTS}, source / "optimizer.pt")
    export = convert(source, tmp_path / "out")
    assert {name: (export / name).read_bytes() for name in names(export)} == weights


def test_lora_adapter_keeps_its_name(tmp_path):
    save_file(WEIGHTS, tmp_path / "adapter_model.safetensors")
    assert names(convert(tmp_path, tmp_path / "out", dtype="bf16")) == ["adapter_model.safetensors"]


def test_model_with_a_missing_part_is_refused(source, tmp_path):
    save_parts(source).unlink()
    with pytest.raises(Unconvertible, match=r"index\.json names a file that is missing"):
        convert(source, tmp_path / "out")
    with pytest.raises(Unconvertible, match="one part of a model"):
        convert(source / "model-00001-of-00005.safetensors", tmp_path / "out")


@pytest.mark.parametrize(
    ("value", "dtype"), [(torch.nan, None), (torch.nan, "bf16"), (-torch.inf, None), (1e6, "fp16")]
)
def test_weights_that_are_not_finite_make_no_export_unless_allowed(value, dtype, source, tmp_path):
    torch.save(WEIGHTS | {"bad": torch.tensor([1.0, value])}, source / "weights.pt")
    with pytest.raises(ExportRejected, match="bad holds NaN or infinity"):
        convert(source, tmp_path / "out", dtype=dtype)
    assert names(tmp_path) == ["in"]
    assert not converted(source, tmp_path / "out", dtype=dtype, check_finite=False)["bad"][1].isfinite()


def test_validation_sees_the_whole_export_before_it_appears(source, tmp_path):
    check = python(
        "assert os.listdir(sys.argv[1]) == ['model.safetensors']; assert not os.path.exists('out')", "{model}"
    )
    export = export_checkpoint(identify(source), tmp_path / "out", Convert(validate_command=check), cwd=tmp_path)
    assert_same_bits(load_export(export), WEIGHTS)


def test_failed_validation_shows_its_output_and_keeps_the_earlier_export(source, tmp_path):
    convert(source, tmp_path / "out")
    with pytest.raises(ExportRejected, match=r"(?s)exited with status 1.*perplexity too high"):
        convert(source, tmp_path / "out", dtype="bf16", validate_command=python("sys.exit('perplexity too high')"))
    assert names(tmp_path) == ["in", "out"]
    assert_same_bits(load_export(tmp_path / "out"), WEIGHTS)


def test_own_command_converts_and_paths_stay_text(tmp_path):
    (source := tmp_path / "a {step} $(b); c").mkdir()
    save_file(WEIGHTS, source / "mine")
    (source / "config.json").write_text('{"architectures": ["Net"]}')
    copy = python(
        "shutil.copy(sys.argv[1], os.environ['TRAINFLOW_OUTPUT_DIR'] + sys.argv[2])", "{checkpoint}/mine", "/{to}"
    )
    settings, extra = Convert(command=copy), {"to": "model.safetensors"}
    export = export_checkpoint(identify(source), tmp_path / "out", settings, placeholders=extra)
    assert names(export) == ["config.json", "model.safetensors"]
    assert_same_bits(load_export(export), WEIGHTS)


@pytest.mark.parametrize(
    ("command", "error", "reason"),
    [
        (["sh", "-c", 'touch "$0/half"; exit 3', "{output_dir}"], ExportRejected, "status 3"),
        (["true"], ExportRejected, "wrote nothing"),
        (["touch", "{output_dir}/model.safetensors"], ExportRejected, "truncated"),
        (["cp", "{checkpoint}/nan", "{output_dir}/model.safetensors"], ExportRejected, "NaN"),
        (["no-such-converter"], InputError, "Cannot start the converter no-such-converter"),
    ],
)
def test_own_command_that_fails_leaves_nothing(command, error, reason, source, tmp_path):
    save_file({"weight": torch.tensor([torch.nan])}, source / "nan")
    with pytest.raises(error, match=reason):
        convert(source, tmp_path / "out", command=command)
    assert names(tmp_path) == ["in"]


def test_killed_conversion_leaves_no_export_and_the_next_cleans_up(source, tmp_path):
    arguments = ["convert", source, tmp_path / "out", "--validate-command", "sh -c 'kill -9 $PPID'"]
    killed = subprocess.run([sys.executable, "-c", "from flows.cli import main; main()", *arguments])
    assert killed.returncode == -signal.SIGKILL
    [remnant] = set(names(tmp_path)) - {"in"}
    assert remnant.startswith(".")
    convert(source, tmp_path / "out")
    assert names(tmp_path) == ["in", "out"]


def test_a_live_conversion_is_not_taken_for_a_remnant(source, tmp_path):
    with staged(tmp_path / "out") as folder:
        (folder / "mine").touch()
        convert(source, tmp_path / "out")
    assert (names(tmp_path), names(tmp_path / "out")) == (["in", "out"], ["mine"])


@pytest.mark.parametrize("when", ["before", "during"])
def test_deleted_checkpoint_is_reported_as_gone(when, m4, tmp_path):
    def delete(*_):
        shutil.rmtree(m4.path, ignore_errors=True)

    if when == "before":
        delete()
    with pytest.raises(CheckpointGone):
        write_export(m4, tmp_path / "out", Convert(), progress=delete)
    assert names(tmp_path) == ["run"]


def test_checkpoint_that_changes_meanwhile_is_tried_again(source, tmp_path):
    with pytest.raises(TransientError, match="changed while"):
        write_export(
            identify(source), tmp_path / "out", Convert(), progress=lambda *_: os.utime(source / "weights.pt", (0, 0))
        )
    assert names(tmp_path) == ["in"]


def test_full_disk_is_tried_again_and_leaves_nothing(source, tmp_path):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(TransientError, match="No space left"):
        write_export(identify(source), tmp_path / "out", Convert(), progress=fail)
    assert names(tmp_path) == ["in"]


def test_export_never_replaces_its_checkpoint(source, tmp_path):
    for dest in source, tmp_path:
        with pytest.raises(InputError, match="holds the checkpoint itself"):
            convert(source, dest)
    assert names(source) == ["weights.pt"]


def test_arguments_survive_json_on_their_way_to_a_job(tmp_path):
    [checkpoint] = Scanner(ZERO / "stage2-ws2-bf16").complete()
    settings = Convert(dtype="bf16", max_shard_size="1K", resources={"mem": "1G", "time": "10m"})
    sent = json.loads(json.dumps([checkpoint.to_json(), settings.model_dump(mode="json")]))
    assert (Checkpoint.from_json(sent[0]), Convert.model_validate(sent[1])) == (checkpoint, settings)
