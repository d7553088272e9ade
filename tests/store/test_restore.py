import json
import os
import shutil

import pytest

from tests.store.samples import LARGE, PART, flip_a_bit, make_checkpoint, publish, tree
from trainflow.checkpoints import Scanner
from trainflow.errors import InputError, TransientError
from trainflow.store.errors import NotFound, StoreError
from trainflow.store.restore import restore, restore_into
from trainflow.store.run_store import RunStore
from trainflow.store.upload import upload
from trainflow.store.verify import verify


def test_restore_is_invisible_until_whole_and_can_be_repeated(store, tmp_path):
    checkpoint, dest = make_checkpoint(tmp_path, 1, LARGE), tmp_path / "new/back"
    manifest = publish(store, checkpoint).manifest
    visible = []
    assert restore(store, manifest, dest, lambda *_: visible.append(dest.exists()))
    assert set(visible) == {False}
    assert tree(dest) == tree(checkpoint.path)
    assert not restore(store, manifest, dest)
    assert list(dest.parent.iterdir()) == [dest]


def test_broken_off_restore_resumes_and_trusts_only_parts_that_match(store, tmp_path, monkeypatch):
    checkpoint, dest = make_checkpoint(tmp_path, 1, LARGE), tmp_path / "new/back"
    manifest = publish(store, checkpoint).manifest

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        restore(store, manifest, dest, interrupt)
    [hidden] = dest.parent.iterdir()
    with (hidden / "model.bin").open("r+b") as file:
        file.seek(PART)
        file.write(b"torn")
    (hidden / "stray").touch()

    fetched, chunks = [], store.backend.chunks
    monkeypatch.setattr(store.backend, "chunks", lambda *arguments: fetched.append(arguments) or chunks(*arguments))
    restore(store, manifest, dest)
    assert [arguments for arguments in fetched if "model.bin" in arguments[0]] == [("opt_step-1/model.bin", PART, PART)]
    assert tree(dest) == tree(checkpoint.path)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (flip_a_bit, "has other bytes than were uploaded"),
        (lambda store, key: store.backend.write(key, b"short"), "has 5 bytes, not 70000"),
        (lambda store, key: store.backend.delete(key), "is missing"),
    ],
    ids=["changed", "cut", "deleted"],
)
def test_damage_is_named_by_verify_and_stops_a_restore(store, tmp_path, damage, problem):
    manifest = publish(store, make_checkpoint(tmp_path, 1)).manifest
    damage(store, "opt_step-1/model.bin")
    assert verify(store, manifest) == verify(store, manifest, deep=True) == {"model.bin": problem}
    with pytest.raises(StoreError, match=r"model\.bin"):
        restore(store, manifest, tmp_path / "back")
    assert not (tmp_path / "back").exists()


def test_only_a_deep_verify_finds_silent_rot(tmp_path):
    store = RunStore(str(tmp_path / "store"))
    manifest = publish(store, make_checkpoint(tmp_path, 1)).manifest
    path = tmp_path / "store/opt_step-1/model.bin"
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not verify(store, manifest)
    assert list(verify(store, manifest, deep=True)) == ["model.bin"]


def test_store_copied_by_another_tool_still_verifies(tmp_path):
    publish(RunStore(str(tmp_path / "store")), make_checkpoint(tmp_path, 1))
    shutil.copytree(tmp_path / "store", tmp_path / "copy", copy_function=shutil.copyfile)
    copy = RunStore(str(tmp_path / "copy"))
    assert not verify(copy, copy.newest())


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{tmp}/escaped", "", "a//b", "nul\0"])
def test_manifest_that_leads_out_of_the_folder_is_refused(tmp_path, name):
    store = RunStore(str(tmp_path / "store"))
    publish(store, make_checkpoint(tmp_path, 1))
    record = json.loads(store.backend.read("manifests/opt_step-1.json"))
    record["files"][name.format(tmp=tmp_path)] = record["files"]["model.bin"]
    store.backend.write("manifests/opt_step-1.json", json.dumps(record).encode())
    with pytest.raises(StoreError, match="leads out of its folder"):
        store.manifest("opt_step-1")


def test_links_in_the_hidden_folder_are_not_written_through(tmp_path):
    store, dest = RunStore(str(tmp_path / "store")), tmp_path / "new/back"
    manifest = publish(store, make_checkpoint(tmp_path, 1)).manifest
    with pytest.raises(ZeroDivisionError):
        restore(store, manifest, dest, lambda *_: 1 / 0)
    [hidden] = dest.parent.iterdir()
    shutil.rmtree(hidden / "state", ignore_errors=True)
    (tmp_path / "outside").mkdir()
    (hidden / "state").symlink_to(tmp_path / "outside")
    restore(store, manifest, dest)
    assert not tree(tmp_path / "outside")
    assert tree(dest) == tree(tmp_path / "opt_step-1")


def test_folder_with_other_files_is_left_alone(tmp_path):
    store = RunStore(str(tmp_path / "store"))
    manifest = publish(store, make_checkpoint(tmp_path, 1)).manifest
    other = make_checkpoint(tmp_path / "other", 1, seed=1)
    before = tree(other.path)
    with pytest.raises(InputError, match="holds something else"):
        restore(store, manifest, other.path)
    assert tree(other.path) == before


def test_second_restore_to_the_same_place_waits_its_turn(tmp_path):
    store = RunStore(str(tmp_path / "store"))
    manifest = publish(store, make_checkpoint(tmp_path, 1)).manifest
    with pytest.raises(TransientError, match="Another process"):
        restore(store, manifest, tmp_path / "back", lambda *_: restore(store, manifest, tmp_path / "back"))


def test_newest_checkpoint_goes_back_to_its_trainer_with_its_old_fingerprint(store, tmp_path):
    checkpoints = [make_checkpoint(tmp_path / "run", step) for step in (10, 9)]
    for checkpoint in checkpoints:
        publish(store, checkpoint)
    upload(store, "exports/opt_step-11", 11, checkpoints[0].files)
    fingerprint = checkpoints[0].fingerprint()
    shutil.rmtree(tmp_path / "run")

    scanner = Scanner(tmp_path / "run")
    restored = restore_into(store, store.newest(), scanner)
    assert scanner.complete() == [restored] == checkpoints[:1]
    assert restored.fingerprint() == fingerprint
    assert (tmp_path / "run/latest_opt_step_dir").read_text() == str(restored.path)


def test_url_names_a_run_a_checkpoint_or_an_export(url, store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 10)
    publish(store, checkpoint)
    upload(store, "exports/opt_step-10", 10, checkpoint.files)
    for name in None, "opt_step-10", "exports/opt_step-10":
        found, found_name = RunStore.locate(f"{url}/{name or ''}")
        assert (found.url, found_name) == (url, name)
    with pytest.raises(NotFound, match="Nothing is published"):
        RunStore.locate(f"{url}/opt_step-1")
