"""Files that a trainer overwrites in place."""

import argparse
import errno
import io
import itertools
import json
import os
import pickle
import shutil
import threading
import time
import zipfile
from collections import namedtuple

import numpy as np
import pytest
import safetensors.numpy
from pydantic import ValidationError

from tests.checkpoints.trainers import save, torch_file, write
from tests.support.waiting import wait_for
from trainflow.checkpoints import Scanner, identify, versions
from trainflow.checkpoints.going_back import set_aside, take_back
from trainflow.checkpoints.keeper import Keeper, TrainerState
from trainflow.checkpoints.unknown import unknown_weights
from trainflow.config.checkpoints import Checkpoints
from trainflow.runs.seeding import link_init

RUNNING = TrainerState.RUNNING
times = itertools.count(1_000_000)


def overwrite(path, content):
    """Long ago, and each later than the last."""
    write(path.parent, {path.name: content})
    os.utime(path, (moment := next(times), moment))


def names(scanner, ended=False):
    return [checkpoint.name for checkpoint in scanner.complete(ended)]


def keep(scanner, name, *contents, trainer=RUNNING):
    keeper = Keeper(scanner)
    for content in contents:
        overwrite(scanner.directory / name, content)
        keeper.look(trainer)
    return names(scanner)


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


FORMATS = {
    "net.pt": (torch_file({"step": 7, "weights": "w" * 40}), 7),
    "net.pkl": (pickle.dumps({"step": 7, "weights": np.ones(3)}), 7),
    "net.json": (json.dumps({"step": 7}).encode(), 7),
    "net.safetensors": (safetensors.numpy.save({"w": np.ones(3)}, metadata={"step": "7"}), 7),
    "net.npz": (npz(w=np.ones(3)), 1),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_torn_version_is_never_kept_wherever_it_was_cut(name, tmp_path):
    content, step = FORMATS[name]
    scanner = Scanner(tmp_path, Checkpoints(layout={"rolling": name}).layout_spec)
    assert keep(scanner, name, *(content[:size] for size in range(len(content)))) == []
    assert keep(scanner, name, content) == [f"{name}@{step}"] == names(scanner, ended=True)
    assert scanner.complete()[0].files()[name].read_bytes() == content


@pytest.mark.parametrize(
    "name", ["ckpt.pt", "latest.pt", "last.ckpt", "checkpoint.pth.tar", "checkpoint_last.pt", "snapshot.pt", "last.pt"]
)
def test_auto_knows_the_usual_names(name, tmp_path):
    saves = [torch_file({"global_step": step, "epoch": 1}) for step in (0, 10, 200)]
    assert keep(scanner := Scanner(tmp_path), name, *saves) == [f"{name}@{step}" for step in (0, 10, 200)]
    assert unknown_weights(scanner) is None
    assert [identify(one.path.parent).step for one in scanner.complete()] == [0, 10, 200]


@pytest.mark.parametrize(
    ("content", "key", "step"),
    [
        ({"iter_num": 5, "optimizer": {"step": 9}}, None, 5),
        ({"epoch": 2, "train_state": argparse.Namespace(step=50)}, None, 50),
        ({"epoch": 2}, None, 2),
        ({"epoch": 2, "step": 17}, "epoch", 2),
        ({"progress": {"updates": 30}}, "progress.updates", 30),
        ({"step": True, "iter": -1}, None, 1),
        ([1, 2], None, 1),
    ],
)
def test_the_step_comes_from_the_file(content, key, step, tmp_path):
    assert keep(Scanner(tmp_path, {"rolling": "a.pt", "step": key}), "a.pt", torch_file(content)) == [f"a.pt@{step}"]


def test_versions_without_a_step_are_counted_through_pruning_and_a_restore(tmp_path):
    scanner = Scanner(tmp_path / "a")
    assert keep(scanner, "ckpt.pt", torch_file("a"), torch_file("b")) == ["ckpt.pt@1", "ckpt.pt@2"]
    scanner.delete(scanner.complete()[0])
    assert keep(scanner, "ckpt.pt", torch_file("c")) == ["ckpt.pt@2", "ckpt.pt@3"]

    other = Scanner(tmp_path / "b")
    other.install(shutil.copytree(scanner.complete()[-1].path.parent, tmp_path / "copy"), "ckpt.pt@3")
    assert (other.directory / "ckpt.pt").read_bytes() == torch_file("c")
    assert keep(other, "ckpt.pt", torch_file("d")) == ["ckpt.pt@3", "ckpt.pt@4"]


def test_a_step_that_is_saved_again_is_one_checkpoint_unless_its_bytes_differ(tmp_path):
    first, second = torch_file({"step": 5, "loss": 1}), torch_file({"step": 5, "loss": 2})
    scanner = Scanner(tmp_path)
    assert keep(scanner, "ckpt.pt", first, first) == ["ckpt.pt@5"] == names(scanner, ended=True)
    assert keep(scanner, "ckpt.pt", second) == ["ckpt.pt@5", "ckpt.pt@5~2"]
    scanner.delete(scanner.complete()[0])
    assert keep(scanner, "ckpt.pt", first) == ["ckpt.pt@5~2", "ckpt.pt@5~3"]


def test_steps_that_count_from_each_epochs_start_keep_the_versions_in_order(tmp_path, caplog):
    saves = [torch_file({"epoch": epoch, "step": step}) for epoch, step in [(0, 500), (0, 900), (1, 500), (1, 600)]]
    assert keep(Scanner(tmp_path), "ckpt.pt", *saves) == [f"ckpt.pt@{step}" for step in (500, 900, 901, 902)]
    assert "step: epoch" in caplog.text
    overwrite(tmp_path / "ckpt.pt", saves[0] + b" ")  # As from a trainer that starts over.
    assert "ckpt.pt@500~2" in names(Scanner(tmp_path), ended=True)


def test_a_trainer_that_goes_back_by_itself_is_resumed_from_where_it_went(tmp_path):
    keeper = Keeper(scanner := Scanner(tmp_path), accepts=lambda version: True)
    for step in 10, 20, 15, 30:
        overwrite(tmp_path / "ckpt.pt", torch_file({"step": step}))
        keeper.look(RUNNING)
        assert scanner.complete()[-1].path.read_bytes() == torch_file({"step": step})


def test_setting_one_without_a_marker_aside_leaves_the_one_before_it_complete(tmp_path):
    write(tmp_path, {f"it{step}/w": b"w" for step in (1, 2, 3)})
    scanner = Scanner(tmp_path, {"pattern": "it{step}"})
    scanner.aside.write_complete_up_to(3)
    set_aside(scanner, scanner.complete()[-1], "a reason", 1)
    assert names(Scanner(tmp_path, {"pattern": "it{step}"})) == ["it1", "it2"]


def test_setting_aside_a_file_that_was_not_kept_loses_neither_it_nor_the_version_before(tmp_path):
    kept, live = torch_file({"step": 1}), torch_file({"step": 2})
    keep(scanner := Scanner(tmp_path), "ckpt.pt", kept)
    overwrite(tmp_path / "ckpt.pt", live)
    set_aside(scanner, scanner.complete(ended=True)[-1], "a reason", 1)
    assert (scanner.aside.place_of("ckpt.pt@2") / "ckpt.pt").read_bytes() == live
    assert (tmp_path / "ckpt.pt").read_bytes() == kept


def test_a_kept_version_has_the_fingerprint_that_the_file_had(tmp_path):
    overwrite(tmp_path / "latest.pt", torch_file({"epoch": 3}))
    [live] = Scanner(tmp_path).complete(ended=True)
    Keeper(Scanner(tmp_path)).look(RUNNING)
    [kept] = Scanner(tmp_path).complete(ended=True)
    assert (kept.name, kept.fingerprint(), kept.trainers_path) == (live.name, live.fingerprint(), live.path)


def test_a_file_that_has_its_end_and_a_hole_is_not_kept(tmp_path):
    content = torch_file({"step": 1, "weights": "w" * 40})
    assert keep(Scanner(tmp_path), "ckpt.pt", content.replace(b"w" * 40, bytes(40))) == []


def test_a_version_that_is_overwritten_during_its_copy_is_dropped_and_one_that_is_renamed_over_is_not(
    tmp_path, monkeypatch
):
    real = shutil.copyfileobj

    def interfering(change):
        def copy(reader, writer, size):
            real(reader, writer, size)
            change()

        monkeypatch.setattr(versions.shutil, "copyfileobj", copy)

    file, other = tmp_path / "ckpt.pt", tmp_path / "other"
    interfering(lambda: overwrite(file, torch_file({"step": 2})))
    assert keep(Scanner(tmp_path), "ckpt.pt", torch_file({"step": 1})) == []
    interfering(lambda: (overwrite(other, torch_file({"step": 4})), other.replace(file)))
    assert keep(Scanner(tmp_path), "ckpt.pt", torch_file({"step": 3})) == ["ckpt.pt@3"]
    assert os.listdir(Scanner(tmp_path).versions.folder) == ["ckpt.pt@3"]  # noqa: PTH208


def test_beside_a_trainer_that_never_rests_only_whole_versions_are_kept(tmp_path):
    scanner, done = Scanner(tmp_path), threading.Event()

    def train():
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            with zipfile.ZipFile(tmp_path / "ckpt.pt", "w") as archive:
                archive.writestr("ckpt/data.pkl", pickle.dumps({"step": step}))
                archive.writestr("ckpt/data/0", bytes([step % 256]) * 2**19)
            time.sleep(step % 8 / 500)

    keeper = Keeper(scanner)
    (trainer := threading.Thread(target=train)).start()
    try:
        wait_for(lambda: [keeper.look(RUNNING) for _ in range(50)] and len(names(scanner)) >= 20)
    finally:
        done.set()
        trainer.join()
    for version in scanner.complete():
        with zipfile.ZipFile(version.path) as archive:
            assert archive.read("ckpt/data/0") == bytes([version.step % 256]) * 2**19


def test_a_format_that_does_not_show_its_end_is_trusted_only_as_far_as_its_trainer(tmp_path):
    scanner = Scanner(tmp_path, {"rolling": "net.h5"})
    write(tmp_path, {"net.h5": b"a" * 100})
    assert Keeper(scanner).look(RUNNING) and names(scanner) == []  # It has yet to lie still.
    assert keep(scanner, "net.h5", b"a" * 100, b"b" * 50) == ["net.h5@1"]
    assert keep(scanner, "net.h5", b"c" * 100, trainer=TrainerState.FAILED) == ["net.h5@1"] == names(scanner, True)
    assert keep(scanner, "net.h5", b"d" * 50, trainer=TrainerState.EXITED_WELL) == ["net.h5@1", "net.h5@2"]


def test_a_copy_never_takes_the_room_that_the_trainer_needs(tmp_path, monkeypatch, caplog):
    content = torch_file({"step": 1})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(len(content) + 1))
    assert keep(scanner := Scanner(tmp_path), "ckpt.pt", content) == [] and "no room" in caplog.text
    assert names(scanner, ended=True) == ["ckpt.pt@1"]


def test_a_last_save_that_the_quota_has_no_room_to_keep_still_counts_whatever_its_format(tmp_path, monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    scanner = Scanner(tmp_path, {"rolling": "net.h5"})
    keep(scanner, "net.h5", b"a" * 100)
    monkeypatch.setattr(shutil, "copyfileobj", over_quota)
    assert keep(scanner, "net.h5", b"b" * 100, trainer=TrainerState.EXITED_WELL) == ["net.h5@1"]
    assert scanner.complete(ended=True)[-1].path == tmp_path / "net.h5"


def test_beside_a_trainers_own_checkpoints_a_ckpt_pt_is_none(tmp_path):
    save(tmp_path, "hf", 10)
    assert keep(scanner := Scanner(tmp_path), "ckpt.pt", torch_file({"step": 99})) == ["checkpoint-10"]
    assert names(scanner, ended=True) == ["checkpoint-10"] and not scanner.versions.are_kept()


@pytest.mark.parametrize("trainer", ["deepspeed", "megatron", "open_lm", "lightning", "m4"])
def test_setting_aside_moves_the_pointer_and_taking_back_undoes_it(trainer, tmp_path):
    def contents():
        files = (path for path in tmp_path.rglob("*") if path.is_file() and ".trainflow" not in path.parts)
        return {path: path.read_bytes() for path in files if path.name != "latest_opt_step_dir"}

    save(tmp_path, trainer, 10)
    before = contents()
    save(tmp_path, trainer, 20)
    scanner, after = Scanner(tmp_path), contents()
    first, last = scanner.complete()
    set_aside(scanner, last, "a reason", 3)
    assert (scanner.complete(), contents()) == ([first], before)
    take_back(scanner, scanner.set_aside[last.name])
    assert (scanner.complete(), contents()) == ([first, last], after)


def test_a_second_checkpoint_of_a_name_keeps_its_own_name_when_restored_elsewhere(tmp_path):
    save(tmp_path / "a", "m4", 10)
    scanner = Scanner(tmp_path / "a")
    set_aside(scanner, scanner.complete()[0], "a reason", 3)
    save(tmp_path / "a", "m4", 10)
    os.utime(tmp_path / "a/opt_step-10/finished-saving", (5, 5))
    [second] = scanner.complete()
    restored = Scanner(tmp_path / "b").install(shutil.copytree(second.path, tmp_path / "copy"), second.name)
    assert [second.name] == [restored.name] == names(Scanner(tmp_path / "b")) == ["opt_step-10~2"]
    assert restored.path == tmp_path / "b/opt_step-10"


@pytest.mark.parametrize("trainer", ["deepspeed", "megatron", "open_lm", "lightning", "rolling"])
def test_what_a_stage_begins_with_is_as_its_trainer_saved_it(trainer, tmp_path):
    scanner = Scanner(tmp_path / "a")
    keep(scanner, "ckpt.pt", torch_file({"step": 10})) if trainer == "rolling" else save(tmp_path / "a", trainer, 10)
    [checkpoint] = scanner.complete()
    path = link_init(checkpoint, argparse.Namespace(folder=tmp_path / "b"))
    scanner.delete(checkpoint)
    assert path.name == checkpoint.trainers_path.name
    assert [one.step for one in Scanner(path.parent).complete(ended=True)] == [10]


@pytest.mark.parametrize(
    ("name", "reason"), [("out/ckpt.pt", "checkpoints.dir"), ("ckpt_{step}.pt", "pattern"), (".ckpt", "hidden")]
)
def test_a_name_that_cannot_work_is_refused(name, reason):
    with pytest.raises(ValidationError, match=reason):
        Checkpoints(layout={"rolling": name})
