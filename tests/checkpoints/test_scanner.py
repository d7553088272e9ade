import argparse
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from pydantic import ValidationError

from tests.checkpoints.trainers import CUSTOM, DATA, SAVES, TWO_RANKS, save, torch_file, unfinished_states, write
from trainflow.checkpoints import Checkpoint, CheckpointGone, Scanner, identify
from trainflow.checkpoints.layouts import LAYOUTS
from trainflow.config.checkpoints import Checkpoints, LayoutName
from trainflow.errors import InputError, TrainflowError, TransientError

every_trainer = pytest.mark.parametrize("trainer", SAVES)


def scanner_for(folder, trainer):
    return Scanner(folder, Checkpoints(layout=CUSTOM.get(trainer, "auto")).layout_spec)


def steps(scanner, ended=False):
    return [checkpoint.step for checkpoint in scanner.complete(ended)]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(checkpoint):
    return {name: path.read_bytes() for name, path in checkpoint.files().items()}


def copy_of(checkpoint, folder):
    write(folder, contents(checkpoint))
    return folder


@every_trainer
def test_checkpoints_are_found_and_sort_as_numbers(trainer, tmp_path):
    save(tmp_path, trainer, 9, 10, 100)
    write(tmp_path, {"logs/out.txt": b"", "config.yaml": b"", "tb_run_1/events": b"", "tmp-checkpoint-7/x": b""})
    scanner = scanner_for(tmp_path, trainer)

    assert (steps(scanner), scanner.incomplete()) == ([9, 10, 100], [])
    assert scanner.describe() == f"3 complete checkpoints ({trainer.split()[0]})"
    for checkpoint in scanner.complete():
        assert Checkpoint.from_json(json.loads(json.dumps(checkpoint.to_json()))) == checkpoint
    if trainer not in CUSTOM:
        found = {layout.name for layout in LAYOUTS if Scanner(tmp_path, layout.name).complete()}
        assert found == {trainer}


@every_trainer
def test_half_written_checkpoint_never_counts_and_hides_no_other(trainer, tmp_path):
    for number, state in enumerate(unfinished_states(trainer, 20)):
        save(folder := tmp_path / str(number), trainer, 10)
        write(folder, state)
        scanner = scanner_for(folder, trainer)
        assert (steps(scanner, ended=True), len(scanner.incomplete())) == ([10], 1), state

        save(folder, trainer, 30)
        # Megatron's files were all whole in this state, and only the tracker was still to come.
        whole = trainer == "megatron" and state[next(iter(state))] == DATA
        assert steps(scanner) == ([10, 20, 30] if whole else [10, 30]), state

        save(folder, trainer, 20, 30)
        assert steps(scanner) == [10, 20, 30]


@every_trainer
def test_polling_opens_nothing_that_it_knows(trainer, tmp_path, monkeypatch):
    save(tmp_path, trainer, 10, 20)
    scanner = scanner_for(tmp_path, trainer)
    known, listed, scandir = scanner.complete(), [], os.scandir
    with monkeypatch.context() as patch:
        for opener in "io.open", "builtins.open", "os.listdir":
            patch.delattr(opener)
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        again = scanner.complete()
    assert (again, listed) == (known, [tmp_path])


@every_trainer
def test_deleting_removes_one_checkpoint_and_its_holder_learns_that_it_is_gone(trainer, tmp_path):
    save(tmp_path / "a", trainer, 1, 11)
    save(tmp_path / "b", trainer, 11)
    scanner = scanner_for(tmp_path / "a", trainer)
    old, new = scanner.complete()

    scanner.delete(old)
    scanner.delete(old)

    assert scanner.complete() == [new]
    assert names(tmp_path / "a") == names(tmp_path / "b")
    for ask in old.files, old.fingerprint:
        with pytest.raises(CheckpointGone, match="was deleted"):
            ask()


@every_trainer
def test_deletion_killed_after_its_first_step_leaves_nothing_that_looks_complete(trainer, tmp_path, monkeypatch):
    save(tmp_path, trainer, 10, 20)
    scanner = scanner_for(tmp_path, trainer)
    old, new = scanner.complete()

    def then_die(operation):
        def dying(*arguments, **options):
            operation(*arguments, **options)
            raise KeyboardInterrupt

        return dying

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", then_die(os.unlink))
        patch.setattr(os, "rename", then_die(os.rename))
        scanner.delete(old)
    assert scanner.complete() == scanner_for(tmp_path, trainer).complete() == [new]


@every_trainer
@pytest.mark.parametrize("in_place", [False, True], ids=["staged", "in place"])
def test_restored_copy_is_complete_again_with_its_pointer(trainer, in_place, tmp_path):
    save(tmp_path / "a", trainer, 10)
    [original] = scanner_for(tmp_path / "a", trainer).complete()
    copy = copy_of(original, tmp_path / "b" / (original.name if in_place else ".restoring"))

    restored = scanner_for(tmp_path / "b", trainer).install(copy, original.name)

    assert scanner_for(tmp_path / "b", trainer).complete() == [restored]
    assert (restored.name, restored.step, contents(restored)) == (original.name, 10, contents(original))
    pointer = {"latest_opt_step_dir": str(restored.path).encode()} if trainer == "m4" else {}
    files = {str(path.relative_to(tmp_path / "b")): path for path in (tmp_path / "b").rglob("*") if path.is_file()}
    assert {name: path.read_bytes() for name, path in files.items()} == SAVES[trainer](10) | pointer


@pytest.mark.parametrize("trainer", sorted(SAVES.keys() - CUSTOM.keys()))
def test_copy_is_identified_without_its_pointer(trainer, tmp_path):
    save(tmp_path / "a", trainer, 10)
    [original] = Scanner(tmp_path / "a").complete()
    copy = identify(copy_of(original, tmp_path / "b" / original.name))
    assert (copy.name, copy.step, copy.layout, contents(copy)) == (original.name, 10, trainer, contents(original))


def test_restoring_replaces_a_remnant_but_no_complete_checkpoint_and_no_later_pointer(tmp_path):
    save(tmp_path / "a", "deepspeed", 10)
    save(tmp_path / "b", "deepspeed", 20)
    write(tmp_path / "b", {"global_step10/half": b""})
    [original], scanner = Scanner(tmp_path / "a").complete(), Scanner(tmp_path / "b")

    assert contents(scanner.install(copy_of(original, tmp_path / "copy"), original.name)) == contents(original)
    assert (tmp_path / "b/latest").read_text() == "global_step20"
    with pytest.raises(InputError, match="exists and is complete"):
        scanner.install(copy_of(original, tmp_path / "copy"), original.name)
    write(tmp_path, {"text/notes.txt": b""})
    with pytest.raises(InputError, match="does not fit the layout"):
        scanner.install(tmp_path / "text", "notes")
    for name in "../global_step10", "..%2Fglobal_step10", "%2Ftmp%2Fglobal_step10":
        with pytest.raises(InputError, match="does not fit the layout"):
            scanner.install(tmp_path / "copy", name)


def test_restoring_sets_aside_a_whole_checkpoint_that_lacks_only_its_pointer(tmp_path):
    save(tmp_path / "a", "deepspeed", 10)
    [original] = Scanner(tmp_path / "a").complete()
    write(original.path, {"only-here": b""})
    (tmp_path / "a/latest").unlink()
    save(tmp_path / "b", "deepspeed", 10)

    restored = Scanner(tmp_path / "a").install(tmp_path / "b/global_step10", "global_step10")

    assert Scanner(tmp_path / "a").complete() == [restored]
    assert len(list(tmp_path.glob("a/global_step10.replaced-*/only-here"))) == 1


@pytest.mark.parametrize(
    ("file", "key"), [("latest.pt", "epoch"), ("epoch_latest.pt", "step"), ("last-v1.ckpt", "global_step")]
)
def test_rolling_file_counts_only_once_the_trainer_has_ended(file, key, tmp_path):
    scanner = Scanner(tmp_path / "a")
    write(tmp_path / "a", {file: torch_file({"state": {key: 1}, key: 7})})
    os.utime(tmp_path / "a" / file, (0, 0))
    assert (scanner.complete(), scanner.incomplete()) == ([], [])
    [first] = scanner.complete(ended=True)
    assert (first.name, first.step) == (f"{file}@7", 7)
    assert Scanner(tmp_path / "b").install(copy_of(first, tmp_path / "copy"), first.name).path == tmp_path / "b" / file

    write(tmp_path / "a", {file: DATA[:20]})
    assert (scanner.complete(ended=True), scanner.incomplete(ended=True)) == ([], [file])
    write(tmp_path / "a", {file: torch_file({key: 8})})
    for act in first.files, lambda: scanner.delete(first):
        with pytest.raises(CheckpointGone, match="overwritten"):
            act()
    assert steps(scanner, ended=True) == [8]


def test_open_lm_checkpoint_is_all_the_files_of_its_epoch_at_the_recorded_step(tmp_path):
    save(tmp_path, "open_lm", 1, 11)
    write(tmp_path, {"stats_1.pt": torch_file({"step": 5}), "poly_8_1.pt": DATA})
    first, _ = Scanner(tmp_path).complete()
    assert (first.step, first.path) == (5, tmp_path / "epoch_1.pt")
    assert list(first.files()) == ["epoch_1.pt", "optimizer_1.pt", "poly_8_1.pt", "stats_1.pt"]


@pytest.mark.parametrize(
    ("trainer", "pointer", "text", "expected"),
    [
        ("deepspeed", "latest", "global_step10\n", [10]),
        ("deepspeed", "latest", "final", [10, 20]),
        ("deepspeed", "latest", "", [10, 20]),
        ("megatron", "latest_checkpointed_iteration.txt", "10\n", [10]),
        ("megatron", "latest_checkpointed_iteration.txt", "", [10, 20]),
        ("megatron", "latest_checkpointed_iteration.txt", "release", []),
    ],
)
def test_pointer_decides_and_one_that_a_crash_emptied_loses_nothing(trainer, pointer, text, expected, tmp_path):
    save(tmp_path, trainer, 10, 20)
    (tmp_path / pointer).write_text(text)
    if text == "release":  # The model that the run started from, so the tracker is older than any save.
        os.utime(tmp_path / pointer, (0, 0))
    assert steps(Scanner(tmp_path)) == expected


def test_stage_3_needs_every_ranks_model_file(tmp_path):
    rank_file = "global_step1/zero_pp_rank_{}_mp_rank_00_{}_states.pt".format
    write(tmp_path, {rank_file(0, "model"): TWO_RANKS, rank_file(0, "optim"): DATA, rank_file(1, "optim"): DATA})
    (tmp_path / "latest").write_text("global_step1")
    assert steps(Scanner(tmp_path)) == []
    write(tmp_path, {rank_file(1, "model"): TWO_RANKS})
    assert steps(Scanner(tmp_path)) == [1]


def test_hf_waits_for_the_other_ranks_but_not_for_ever(tmp_path):
    arguments = torch_file(argparse.Namespace(distributed_state=argparse.Namespace(num_processes=2)))
    save(tmp_path, "hf", 1)
    write(tmp_path / "checkpoint-1", {"training_args.bin": arguments, "scheduler.pt": DATA, "rng_state_0.pth": DATA})
    assert steps(Scanner(tmp_path)) == []
    write(tmp_path / "checkpoint-1", {"rng_state_1.pth": DATA[:9]})
    assert steps(Scanner(tmp_path)) == []
    write(tmp_path / "checkpoint-1", {"rng_state_1.pth": DATA})
    assert steps(Scanner(tmp_path)) == [1]
    (tmp_path / "checkpoint-1/rng_state_1.pth").unlink()
    os.utime(tmp_path / "checkpoint-1/trainer_state.json", (0, 0))
    assert steps(Scanner(tmp_path)) == [1]


def test_torchtitans_final_export_needs_all_its_parts(tmp_path):
    write(tmp_path, {"step-5/model.safetensors.index.json": b'{"weight_map": {"w": "part"}}'})
    assert steps(Scanner(tmp_path)) == []
    write(tmp_path, {"step-5/part": b"x"})
    assert steps(Scanner(tmp_path)) == [5]


def test_lightning_folders_and_names_without_a_step(tmp_path):
    state = torch_file({"global_step": 30})
    write(tmp_path, {"step=10.ckpt/.metadata": b"", "step=10.ckpt/meta.pt": DATA, "step=15.ckpt/.metadata": b""})
    write(tmp_path, {"epoch=1.ckpt/latest": b"checkpoint", "epoch=1.ckpt/checkpoint/mp_rank_00_model_states.pt": state})
    write(tmp_path, {"epoch=02-val_loss=0.31.ckpt": torch_file({"global_step": 40})})
    (tmp_path / "last.ckpt").symlink_to("epoch=1.ckpt")
    assert (steps(Scanner(tmp_path), ended=True), Scanner(tmp_path).incomplete()) == ([10, 30, 40], ["step=15.ckpt"])


def test_reading_a_step_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, {"e0.pt": torch_file({"hook": MakesFolder(), "epoch": 1})})
    assert (steps(Scanner(tmp_path)), names(tmp_path)) == ([1], ["e0.pt"])


def test_files_leave_out_old_upload_markers_and_the_fingerprint_follows_the_rest(tmp_path):
    save(tmp_path, "m4", 1)
    [checkpoint] = Scanner(tmp_path).complete()
    before = checkpoint.fingerprint()
    write(checkpoint.path, {"started-upload-checkpoint": b"", "finished-upload-checkpoint": b"", ".nfs0001": b""})
    assert list(checkpoint.files()) == ["accelerator_state/pytorch_model/a.pt", "finished-saving"]
    assert checkpoint.fingerprint() == before
    os.utime(checkpoint.path / "accelerator_state/pytorch_model/a.pt", (0, 0))
    assert checkpoint.fingerprint() != before


def test_links_are_followed_for_reading_and_never_for_deleting(tmp_path):
    save(tmp_path / "a", "m4", 1)
    (tmp_path / "a/opt_step-1/loop").symlink_to(".")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/opt_step-1").symlink_to(tmp_path / "a/opt_step-1")
    [original], [linked] = Scanner(tmp_path / "a").complete(), Scanner(tmp_path / "b").complete()
    assert contents(linked) == contents(original)
    with pytest.raises(TrainflowError, match="is not in"):
        Scanner(tmp_path / "b").delete(original)
    Scanner(tmp_path / "b").delete(linked)
    assert (names(tmp_path / "b"), len(original.files())) == ([], 2)
    (original.path / "tokenizer").symlink_to("nowhere")
    with pytest.raises(TrainflowError, match="link to a file that is missing"):
        original.files()


@pytest.mark.parametrize("trainer", ["m4", "hf", "deepspeed", "dcp", "megatron", "open_lm"])
def test_checkpoint_that_the_trainer_is_deleting_is_gone_whichever_file_went_first(trainer, tmp_path):
    save(tmp_path / "a", trainer, 10)
    for number, name in enumerate(Scanner(tmp_path / "a").complete()[0].files()):
        [checkpoint] = Scanner(shutil.copytree(tmp_path / "a", tmp_path / str(number))).complete()
        checkpoint.files()[name].unlink()
        with pytest.raises(CheckpointGone):
            checkpoint.files()


def test_missing_folder_is_empty_and_an_unreadable_one_is_not(tmp_path, monkeypatch):
    assert Scanner(tmp_path / "later").complete() == []
    assert Scanner(tmp_path / "later", "hf").describe() == "no checkpoints (looked for hf)"
    save(tmp_path, "hf", 1)
    with pytest.raises(InputError, match="Not a directory"):
        Scanner(tmp_path / "checkpoint-1/optimizer.pt").complete()

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(TransientError, match="Input/output error"):
        Scanner(tmp_path).complete()


def test_config_offers_exactly_the_known_layouts(tmp_path):
    assert get_args(LayoutName) == ("auto", *dict.fromkeys(layout.name for layout in LAYOUTS))
    with pytest.raises(InputError, match="Choose from auto, m4"):
        Scanner(tmp_path, "hugging")


@pytest.mark.parametrize(
    ("pattern", "complete", "reason"),
    [
        ("ckpt", "DONE", "exactly once"),
        ("a/{step}", "DONE", "no slash"),
        ("a{step}", "../DONE", "inside the checkpoint"),
    ],
)
def test_custom_layout_that_cannot_work_is_refused(pattern, complete, reason):
    with pytest.raises(ValidationError, match=reason):
        Checkpoints(layout={"pattern": pattern, "complete": complete})


def test_scanner_needs_only_the_standard_library():
    subprocess.run(
        [sys.executable, "-S", "-c", "import trainflow.checkpoints"], cwd=Path(__file__).parents[2], check=True
    )
