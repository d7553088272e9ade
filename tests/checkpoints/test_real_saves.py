"""The layouts, on what the real libraries saved."""

import os
import shutil

import pytest

from tests.checkpoints.real_saves import CASES, unpack
from tests.checkpoints.trainers import DATA, write
from trainflow.checkpoints import Scanner, identify
from trainflow.checkpoints.unknown import unknown_weights

LAYOUT_OF = {"torchtitan": "dcp"}


def steps(folder):
    return [checkpoint.step for checkpoint in Scanner(folder).complete()]


@pytest.mark.parametrize("case", CASES)
def test_both_saves_are_found_and_a_copy_is_restored(case, tmp_path):
    scanner = Scanner(unpack(case, tmp_path))
    first, last = scanner.complete()
    library = case.partition("-")[0]
    assert (first.step, last.step) == ((0, 1) if "automatic" in case else (10, 20))
    assert (last.layout, scanner.incomplete()) == (LAYOUT_OF.get(library, library), [])
    assert unknown_weights(scanner, patience=float("inf")) is None
    assert Scanner(scanner.directory, last.layout).complete() == [first, last]

    copy = shutil.copytree(last.path, tmp_path / "copy" / last.name, copy_function=shutil.copy)
    assert (identify(copy).layout, identify(copy).step) == (last.layout, last.step)
    other = Scanner(tmp_path / "restored" / "checkpoints")
    assert [other.install(copy, last.name)] == other.complete()
    # Accelerate takes whatever is in that folder for a checkpoint.
    assert not list(other.directory.glob(".*"))


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("orbax")])
def test_no_state_on_the_way_to_a_save_counts(case, tmp_path):
    """The files go in again in the order of their times, each first cut short. Orbax renames its folder into place."""
    folder = unpack(case, tmp_path)
    first, last = Scanner(folder).complete()
    after_the_marker = {"config.json", "data_paths.txt"} if case == "olmo" else set()
    files = [path for name, path in last.files().items() if name not in after_the_marker]
    contents = {path: path.read_bytes() for path in sorted(files, key=lambda path: path.stat().st_mtime_ns)}
    shutil.rmtree(last.path)
    if (tracker := folder / "latest_checkpointed_iteration.txt").exists():
        tracker.write_text(str(first.step))
        contents[tracker] = str(last.step).encode()
    for path, content in contents.items():
        assert steps(folder) == [first.step], path
        if path != tracker and not path.name.startswith(".metadata"):  # Those appear by a rename, or in one write.
            write(path.parent, {path.name: content[: len(content) // 2]})
            assert steps(folder) == [first.step], path
        write(path.parent, {path.name: content})
    assert steps(folder) == [first.step, last.step]


def test_megatron_folder_that_a_crash_left_without_its_last_file_does_not_count(tmp_path):
    folder = unpack("megatron-0.16", tmp_path)
    (folder / "iter_0000010/metadata.json").unlink()
    assert steps(folder) == [20]


def test_orbax_folder_that_is_not_committed_does_not_count(tmp_path):
    folder = unpack("orbax", tmp_path)
    (folder / "20/commit_success.txt").unlink()
    assert steps(folder) == [10, 20]
    (folder / "20/_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    assert steps(folder) == [10]


def test_accelerates_first_save_or_one_of_fewer_ranks_counts_once_it_has_lain_still(tmp_path):
    folder = unpack("accelerate-automatic", tmp_path)
    (folder / "checkpoint_1/random_states_1.pkl").unlink()
    for alone in False, True:
        if alone:
            shutil.rmtree(folder / "checkpoint_0")
        (folder / "checkpoint_1/optimizer.bin").touch()
        assert 1 not in steps(folder)
        os.utime(folder / "checkpoint_1/optimizer.bin", (0, 0))
        assert 1 in steps(folder)


def test_accelerate_under_the_trainers_names_is_found_and_the_trainers_own_half_save_is_not(tmp_path):
    folder = unpack("accelerate-steps", tmp_path)
    for step in 10, 20:
        (folder / f"step_{step}").rename(folder / f"checkpoint-{step}")
    assert steps(folder) == [10, 20]
    write(folder, {"checkpoint-20/training_args.bin": DATA})
    assert steps(folder) == [10]
