"""Checkpoints as trainers really name them, and weights that no layout knows."""

import json
import os
import re

import pytest
import yaml

from tests.checkpoints.test_scanner import contents, copy_of
from tests.checkpoints.trainers import DATA, SAVES, save, torch_file, unfinished_states, write
from trainflow.checkpoints import Scanner, identify
from trainflow.checkpoints.unknown import unknown_weights
from trainflow.config.checkpoints import Checkpoints

_HEADER = json.dumps({"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
SAFETENSORS = len(_HEADER).to_bytes(8, "little") + _HEADER + b"ab"


def tag(name, step):
    model = torch_file({"global_steps": step, "dp_world_size": 1, "param_shapes": [{}]})
    return {
        f"{name}/mp_rank_00_model_states.pt": model,
        f"{name}/zero_pp_rank_0_mp_rank_00_optim_states.pt": DATA,
        "latest": name.encode(),
    }


def lightning(name, step):
    return {name: torch_file({"global_step": step})}


def found(scanner, ended=False):
    return [(checkpoint.name, checkpoint.step) for checkpoint in scanner.complete(ended)]


NAMED = {
    "step_100": (tag("step_100", 100), 100),
    "epoch-3": (tag("epoch-3", 700), 700),
    "checkpoint-5": (tag("checkpoint-5", 5), 5),
    "final@9": (tag("final", 9), 9),
    "epoch_2%2Fstate@8": (tag("epoch_2/state", 8), 8),
    "release": ({"release/mp_rank_00/model_optim_rng.pt": DATA, "latest_checkpointed_iteration.txt": b"release"}, 0),
    "epoch=1-val%2Floss=0.25.ckpt": (lightning("epoch=1-val/loss=0.25.ckpt", 40), 40),
    "epoch=3-val_0%2Floss=1.ckpt": (lightning("epoch=3-val_0/loss=1.ckpt", 42), 42),
    "val%2Floss=0.3-val%2Facc=0.9.ckpt": (lightning("val/loss=0.3-val/acc=0.9.ckpt", 41), 41),
}


@pytest.mark.parametrize("name", NAMED)
def test_it_is_found_restored_to_its_place_and_deleted(name, tmp_path):
    files, step = NAMED[name]
    write(tmp_path / "a", files)
    scanner, other = Scanner(tmp_path / "a"), Scanner(tmp_path / "b")
    assert (found(scanner), scanner.incomplete(), unknown_weights(scanner)) == ([(name, step)], [], None)
    [checkpoint] = scanner.complete()

    assert identify(copy_of(checkpoint, tmp_path / name)).step == step
    restored = other.install(tmp_path / name, name)
    assert (found(other), contents(restored)) == ([(name, step)], contents(checkpoint))
    on_disk = {str(path.relative_to(tmp_path / "b")): path for path in (tmp_path / "b").rglob("*") if path.is_file()}
    assert {name: path.read_bytes() for name, path in on_disk.items()} == files

    scanner.delete(checkpoint)
    assert all(path.name.startswith("latest") for path in (tmp_path / "a").iterdir())


def test_tags_sort_by_their_recorded_step_and_a_half_written_one_does_not_count(tmp_path):
    write(tmp_path, tag("b_2", 10) | tag("a_1", 20) | tag("c_3", 30))
    (tmp_path / "c_3/zero_pp_rank_0_mp_rank_00_optim_states.pt").unlink()
    assert (found(Scanner(tmp_path)), Scanner(tmp_path).incomplete()) == ([("b_2", 10), ("a_1", 20)], ["c_3"])


def test_a_pointer_into_one_subfolder_leads_to_the_earlier_ones(tmp_path):
    write(tmp_path, tag("other/step_1", 1) | tag("epoch_9/step_9", 9) | tag("epoch_10/step_10", 10))
    assert found(Scanner(tmp_path)) == [("epoch_9%2Fstep_9", 9), ("epoch_10%2Fstep_10", 10)]
    assert unknown_weights(Scanner(tmp_path)).names == ["other"]


def test_a_tag_that_is_saved_again_does_not_count_until_its_pointer_is_written(tmp_path):
    write(tmp_path, tag("best", 1))
    scanner = Scanner(tmp_path)
    assert found(scanner) == [("best@1", 1)]
    os.utime(tmp_path / "latest", (0, 0))
    write(tmp_path, dict([next(iter(tag("best", 2).items()))]))
    assert found(scanner) == []
    write(tmp_path, tag("best", 2))
    assert found(scanner) == [("best@2", 2)]


def test_a_link_to_a_checkpoint_in_a_subfolder_is_no_second_one(tmp_path):
    write(tmp_path, lightning("epoch=1-val/loss=1.ckpt", 4))
    (tmp_path / "last.ckpt").symlink_to("epoch=1-val/loss=1.ckpt")
    assert [step for _, step in found(Scanner(tmp_path), ended=True)] == [4]


@pytest.mark.parametrize("trainer", [name for name in SAVES if "custom" not in name])
def test_a_first_checkpoint_that_is_being_written_is_not_unknown(trainer, tmp_path):
    others = {"training_args.bin": DATA, "tmp-checkpoint-7/model.safetensors": b"", "x.ckpt.tmp": b"", "log": b""}
    for number, state in enumerate([{}, *unfinished_states(trainer, 20), SAVES[trainer](20)]):
        write(tmp_path / str(number), others | state)
        assert unknown_weights(Scanner(tmp_path / str(number))) is None, state


UNKNOWN = {
    "ckpt_{step}.pt": {"ckpt_5.pt": DATA, "ckpt_10.pt": DATA},
    "model-*-step{step}.safetensors": {f"model-0.{n}-step{n}.safetensors": SAFETENSORS for n in (5, 10)},
    "epoch_{step}": {f"epoch_{n}/weights.pth": DATA for n in (5, 10)},
    "step_{step}": {f"step_{n}/model.safetensors": SAFETENSORS for n in (5, 10)},
    "checkpoint-{step}": {f"checkpoint-{n}/unet/model.safetensors": SAFETENSORS for n in (5, 10)},
}


@pytest.mark.parametrize("pattern", UNKNOWN)
def test_the_layout_that_is_suggested_finds_them(pattern, tmp_path):
    write(tmp_path, UNKNOWN[pattern])
    unknown = unknown_weights(Scanner(tmp_path))
    assert min(UNKNOWN[pattern]) in str(unknown)
    layout = yaml.safe_load(re.search(r"Set --layout to '(.*)'", unknown.remedy("DIR", "--layout"))[1])
    scanner = Scanner(tmp_path, Checkpoints(layout=layout).layout_spec)
    assert (layout["pattern"], [step for _, step in found(scanner)], unknown_weights(scanner)) == (
        pattern,
        [5, 10],
        None,
    )


@pytest.mark.parametrize(("name", "content"), [("w1.pt", DATA), ("w1.safetensors", SAFETENSORS)])
def test_a_file_that_is_its_own_marker_counts_only_when_whole(name, content, tmp_path):
    scanner = Scanner(tmp_path, {"pattern": "w{step}.*", "complete": "{name}"})
    for size in range(len(content) + 1):
        write(tmp_path, {name: content[:size]})
        os.utime(tmp_path / name, (size, size))
        assert bool(scanner.complete()) == (size == len(content)), size


def test_the_folder_or_the_layout_that_was_meant_is_named(tmp_path):
    def remedy(folder, layout="auto"):
        return unknown_weights(Scanner(folder, layout)).remedy("DIR", "--layout")

    save(tmp_path / "a/lightning_logs/version_0/checkpoints", "lightning", 1)
    save(tmp_path / "b", "hf", 1)
    write(tmp_path / "c", {"best.pt": DATA})
    assert remedy(tmp_path / "a").endswith(f"holds the checkpoints: {tmp_path}/a/lightning_logs/version_0/checkpoints")
    assert remedy(tmp_path / "b/checkpoint-1").endswith(f"the folder that holds it, {tmp_path}/b.")
    assert "follow the layout hf" in remedy(tmp_path / "b", "m4")
    assert "needs the step in each name" in remedy(tmp_path / "c")


def test_a_checkpoint_that_will_never_be_complete_is_unknown(tmp_path):
    write(tmp_path, {"checkpoint-1/model.safetensors": SAFETENSORS})
    assert unknown_weights(Scanner(tmp_path)) is None
    assert unknown_weights(Scanner(tmp_path), ended=True).names == ["checkpoint-1"]
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    assert unknown_weights(Scanner(tmp_path)).names == ["checkpoint-1"]


def make_old(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


@pytest.mark.parametrize(
    ("stray", "own"),
    [
        (tag("global_step200.bad", 200), SAVES["deepspeed"](100)),
        (tag("keep_global_step50", 50), SAVES["deepspeed"](100)),
        (tag("pretrained", 50_000), SAVES["hf"](100) | {"latest": b""}),
        (tag("pretrained", 50_000), tag("step_100", 100)),
        (tag("step_200.bad", 200), tag("step_100", 100) | {"latest": b"step_200"}),
        (NAMED["release"][0], SAVES["megatron"](100)),
        (lightning("step50_keep/epoch=0-step=50.ckpt", 50), SAVES["lightning"](100)),
        (lightning("bert_train/epoch=0-step=500.ckpt", 500), SAVES["lightning"](100)),
    ],
)
def test_what_was_brought_in_or_set_aside_is_not_resumed_from_or_pruned(stray, own, tmp_path):
    write(tmp_path, stray)
    make_old(tmp_path)
    write(tmp_path, own)
    scanner = Scanner(tmp_path)
    assert [step for _, step in found(scanner, ended=True)] == [100]
    assert unknown_weights(scanner).names == [next(iter(stray)).partition("/")[0]]


def test_other_tags_of_the_trainer_count_whichever_its_pointer_names(tmp_path):
    write(tmp_path / "a", tag("best", 50) | tag("step_100", 100))
    make_old(tmp_path)
    write(tmp_path / "a", {name: one for name, one in tag("final", 120).items() if name != "latest"})
    write(tmp_path / "b", SAVES["deepspeed"](100))
    write(tmp_path / "b", tag("final", 120))
    assert found(Scanner(tmp_path / "a"), ended=True) == [("best@50", 50), ("step_100", 100), ("final@120", 120)]
    assert found(Scanner(tmp_path / "b")) == [("global_step100", 100), ("final@120", 120)]


def test_with_no_pointer_a_tag_needs_all_its_files_of_one_save(tmp_path):
    write(tmp_path, tag("best", 1) | {"step_2/mp_rank_00_model_states.pt": torch_file({"mp_world_size": 2})})
    (tmp_path / "latest").unlink()
    assert found(Scanner(tmp_path)) == [("best@1", 1)]
    os.utime(tmp_path / "best/zero_pp_rank_0_mp_rank_00_optim_states.pt", (0, 0))
    assert found(Scanner(tmp_path)) == []


@pytest.mark.parametrize(
    "name",
    [
        "step100/train/state.pt",
        "save_100/arrays.zarr/0.0",
        "step_500/unet/diffusion_pytorch_model.safetensors",
        "1000/default/manifest.ocdbt",
        "checkpoint_1000",
        "checkpoint_1000/checkpoint",
        "network-snapshot-000200.pkl",
        "best.h5",
    ],
)
def test_one_save_of_another_trainer_is_unknown_at_once(name, tmp_path):
    write(tmp_path, {name: DATA})
    assert unknown_weights(Scanner(tmp_path)).files == [tmp_path / name]


@pytest.mark.parametrize("name", ["step-100/__0_0.distcp", "step100/model_and_optim/__0_0.distcp", "tmp_run/model.pt"])
def test_what_is_being_written_is_unknown_once_it_has_lain_still(name, tmp_path):
    write(tmp_path, {name: DATA})
    assert unknown_weights(Scanner(tmp_path)) is None
    make_old(tmp_path)
    assert unknown_weights(Scanner(tmp_path)).files == [tmp_path / name]
