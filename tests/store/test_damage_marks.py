"""Damage that anyone sees is marked in the store, and the mark goes only once the upload is whole."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from tests.store.samples import LARGE, flip_a_bit, make_checkpoint, publish, stored, tree
from trainflow.checkpoints import Scanner
from trainflow.errors import TransientError
from trainflow.store.damage import check_upload, is_damaged, read_mark
from trainflow.store.errors import Conflict, DamagedUpload, Overtaken
from trainflow.store.restore import restore
from trainflow.store.retention import prune
from trainflow.store.run_store import RunStore, StoreListing
from trainflow.store.upload import upload

MODEL, MARK = "opt_step-1/model.bin", "manifests/opt_step-1.damaged"


@pytest.fixture
def checkpoint(store, tmp_path):
    publish(store, checkpoint := make_checkpoint(tmp_path / "run", 1))
    return checkpoint


def marked(store):
    return json.loads(store.backend.read(MARK))["files"]


def export_of(folder, **options):
    return replace(make_checkpoint(folder, 1, **options), name="exports/opt_step-1")


def test_verify_marks_damage_and_an_upload_mends_only_the_bad_file(store, checkpoint, trainflow_cli):
    store.backend.delete(MODEL)
    assert trainflow_cli("verify", store.url).returncode == 1
    assert store.listing() == StoreListing(store.published(), {"opt_step-1"}) and list(store.published()) == [
        "opt_step-1"
    ]
    assert marked(store) == {"model.bin": "is missing"}
    assert publish(store, checkpoint).sent == 1
    assert list(store.backend.entries("manifests")) == ["manifests/opt_step-1.json"]
    assert stored(store, "opt_step-1") == tree(checkpoint.path)


@pytest.mark.parametrize("mark", [None, b"{"], ids=["as written", "unreadable"])
def test_mark_goes_when_a_check_finds_the_upload_whole(store, checkpoint, mark):
    store.backend.delete(MODEL)
    assert is_damaged(store, "opt_step-1")
    if mark:
        store.backend.write(MARK, mark)
    store.backend.write(MODEL, tree(checkpoint.path)["model.bin"])
    assert not is_damaged(store, "opt_step-1") and not store.listing().damaged


def test_mark_without_a_manifest_is_no_damaged_upload_and_goes_with_the_next(store, checkpoint):
    store.backend.delete(MODEL)
    assert is_damaged(store, "opt_step-1")
    store.backend.delete("manifests/opt_step-1.json")
    assert store.listing() == StoreListing({}, set())
    publish(store, checkpoint)
    assert not store.listing().damaged


def test_rot_that_only_a_deep_verify_finds_stays_known_until_it_is_mended(tmp_path, trainflow_cli):
    store, checkpoint = RunStore(str(tmp_path / "store")), make_checkpoint(tmp_path, 1)
    publish(store, checkpoint)
    before = (path := tmp_path / "store" / MODEL).stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [trainflow_cli("verify", store.url, *flags).returncode for flags in ([], ["--deep"], [])] == [0, 1, 1]
    assert publish(store, checkpoint).sent == 1 and trainflow_cli("verify", store.url, "--deep").returncode == 0


@pytest.mark.parametrize("loses_manifest", [False, True])
def test_rotten_object_is_not_adopted_by_its_stored_checksum_after_a_broken_off_mending(
    proxy, tmp_path, loses_manifest
):
    store, checkpoint = proxy.store, make_checkpoint(tmp_path, 1)
    manifest = publish(store, checkpoint).manifest
    proxy.fail("corrupt", "get", "model.bin", times=99)  # Its tag and its stored checksum are as they were.
    assert check_upload(store, manifest, deep=True)
    proxy.fault = lambda request: (
        {"get": "corrupt", "put": "drop"}.get(request.operation) if MODEL in request.path else None
    )
    with pytest.raises(TransientError):
        publish(store, checkpoint)
    assert store.listing().damaged == {"opt_step-1"}
    if loses_manifest:
        store.backend.delete("manifests/opt_step-1.json")
    proxy.fail("corrupt", "get", "model.bin", times=99)
    assert publish(store, checkpoint).sent == 1 and not store.listing().damaged


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda store, key: store.backend.write(key, b""), lambda store, key: store.backend.delete(key)],
    ids=["changed", "cut", "deleted"],
)
def test_restore_that_fails_leaves_a_mark(store, tmp_path, damage):
    manifest = publish(store, make_checkpoint(tmp_path, 1, LARGE)).manifest
    damage(store, MODEL)
    with pytest.raises(DamagedUpload):
        restore(store, manifest, tmp_path / "back")
    assert list(marked(store)) == ["model.bin"]


@pytest.mark.parametrize("name", ["opt_step-1", "exports/opt_step-1"])
def test_prune_marks_damage_and_keeps_what_can_mend_it(store, checkpoint, tmp_path, name):
    publish(store, export_of(tmp_path / "exports"))
    make_checkpoint(tmp_path / "run", 2)
    store.backend.delete(f"{name}/model.bin")
    decision, _ = prune(Scanner(tmp_path / "run"), store, keep_last=1, keep_every=None)
    assert "model.bin is missing" in decision.reason and checkpoint.path.exists()
    assert store.listing().damaged == {name}


def test_reader_is_told_that_the_damage_was_not_recorded(proxy, tmp_path, trainflow_cli):
    publish(proxy.store, make_checkpoint(tmp_path, 1))
    proxy.store.backend.delete(MODEL)
    proxy.fault = lambda request: None if request.method in {"GET", "HEAD"} else "denied"
    done = trainflow_cli("verify", proxy.store.url)
    assert done.returncode == 1 and "model.bin is missing" in done.stdout and "could not be recorded" in done.stderr


def test_store_that_does_not_answer_leaves_no_mark(proxy, tmp_path, trainflow_cli):
    publish(proxy.store, make_checkpoint(tmp_path, 1))
    proxy.fail("drop", "get", "model.bin", times=99)
    assert trainflow_cli("verify", proxy.store.url, "--deep").returncode == 1
    assert not proxy.store.listing().damaged


def test_check_of_an_upload_that_is_being_replaced_leaves_no_mark(store, checkpoint, tmp_path):
    manifest, other = store.manifest("opt_step-1"), make_checkpoint(tmp_path / "other", 1, seed=1)

    def check_once_all_is_sent():
        if stored(store, "opt_step-1") == tree(other.path):
            with pytest.raises(Overtaken):
                check_upload(store, manifest)
            assert not store.backend.stat(MARK)
        return other.files()

    upload(store, "opt_step-1", 1, check_once_all_is_sent, force=True)
    check_once_all_is_sent()


def test_mark_that_comes_just_after_the_mending_is_taken_back(store, checkpoint, monkeypatch):
    store.backend.delete(MODEL)
    write = store.backend.write

    def late(*arguments):
        publish(RunStore(store.url), checkpoint)
        write(*arguments)

    monkeypatch.setattr(store.backend, "write", late)
    with pytest.raises(Overtaken):
        check_upload(store, store.manifest("opt_step-1"))
    assert not store.listing().damaged


def test_unreadable_manifest_is_marked_and_written_again_only_for_the_same_checkpoint(store, checkpoint, tmp_path):
    store.backend.write("manifests/opt_step-1.json", b"{")
    with pytest.raises(Conflict, match="--force"):
        publish(store, make_checkpoint(tmp_path / "other", 1, seed=1))
    assert store.listing().damaged == {"opt_step-1"}
    assert publish(store, checkpoint).sent == 0
    assert not store.listing().damaged and not check_upload(store, store.manifest("opt_step-1"), deep=True)


def test_damaged_checkpoint_is_not_mended_with_other_bytes(store, checkpoint, tmp_path):
    store.backend.delete(MODEL)
    with pytest.raises(Conflict, match="other content"):
        publish(store, make_checkpoint(tmp_path / "other", 1, seed=1))
    assert store.listing().damaged == {"opt_step-1"}


def test_damaged_export_is_replaced_by_a_new_conversion_and_not_by_one_that_was_damaged_here(store, tmp_path):
    publish(store, export := export_of(tmp_path / "exports"), made_with="abc")
    store.backend.delete(f"exports/{MODEL}")
    (export.path / "model.bin").write_text("cut short")
    with pytest.raises(Conflict):
        publish(store, export, made_with="abc")
    shutil.rmtree(export.path)
    publish(store, export := export_of(tmp_path / "exports", seed=1), made_with="abc")
    assert stored(store, export.name) == tree(export.path) and not store.listing().damaged


def test_mark_that_may_not_be_deleted_goes_all_the_same(proxy, tmp_path):
    store, file = proxy.store, tmp_path / "weights"
    file.write_text("weights")
    manifest = upload(store, "step-1", 1, lambda: {"weights": file}).manifest
    store.backend.write(store.mark_key("step-1"), b'{"format": 1, "files": {"weights": "is missing"}}')
    assert store.listing().damaged == {"step-1"}
    proxy.fail("denied", "delete", times=99)
    assert not check_upload(store, manifest) and not store.listing().damaged and not read_mark(store, "step-1")
