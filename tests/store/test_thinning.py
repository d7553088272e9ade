import itertools
from dataclasses import replace

import pytest

from tests.store.killing import killed_at
from tests.store.samples import make_checkpoint, publish, stored
from trainflow.errors import InputError, TransientError
from trainflow.store import upload as uploading
from trainflow.store.errors import NotFound, Overtaken, StoreError
from trainflow.store.manifest import DamagedRecord, encode
from trainflow.store.run_store import RunStore
from trainflow.store.thinning import finish, read_thinned, thin_upload
from trainflow.store.verify import verify

NAME = "opt_step-1"


def thin(store, why_keep=lambda: None):
    return thin_upload(store, store.manifest(NAME), why_keep)


def test_kill_at_any_change_leaves_no_manifest_over_missing_bytes_and_the_next_one_finishes(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "run", 1)
    for changes in itertools.count():
        publish(store, checkpoint)
        assert not store.backend.stat(store.thinned_key(NAME))
        with killed_at(store, changes) as refused:
            thin(store)
        if manifest := store.manifest(NAME):
            assert not verify(store, manifest, deep=True) and not read_thinned(store, NAME)
            assert not finish(store, NAME) and not store.listing().half_thinned
            continue
        assert read_thinned(store, NAME).was_of(checkpoint) and store.listing().thinned == {NAME}
        finish(store, NAME)
        assert list(store.backend.entries("")) == [f"manifests/{NAME}.thinned"]
        if not refused:
            break
    assert changes == 2 + len(checkpoint.files()) + 2


def test_only_the_files_of_the_manifest_go(store, tmp_path):
    for step in 1, 10:
        publish(store, make_checkpoint(tmp_path / "run", step))
    store.backend.write(f"{NAME}/notes.txt", b"mine")
    store.backend.write(store.mark_key(NAME), b"{}")
    assert thin(store) is None
    assert stored(store, NAME) == {"notes.txt": b"mine"} and not verify(store, store.manifest("opt_step-10"))
    assert sorted(store.backend.entries("manifests")) == [f"manifests/{NAME}.thinned", "manifests/opt_step-10.json"]
    with pytest.raises(NotFound, match="was deleted by the run's store"):
        RunStore.find(store.url_of(NAME))


@pytest.fixture
def folder(tmp_path):
    publish(store := RunStore(str(tmp_path / "store")), make_checkpoint(tmp_path / "run", 1))
    return store


def test_no_empty_folders_are_left_on_a_disk(folder, tmp_path):
    thin(folder)
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["manifests"]


def test_nothing_is_deleted_through_a_link(folder, tmp_path):
    (tmp_path / "store" / NAME).rename(tmp_path / "elsewhere")
    (tmp_path / "store" / NAME).symlink_to(tmp_path / "run" / NAME)
    with pytest.raises(InputError, match="through a link"):
        thin(folder)
    assert (tmp_path / "run" / NAME / "model.bin").exists()


def test_upload_that_is_replaced_meanwhile_stays(folder, tmp_path):
    old = folder.manifest(NAME)
    publish(folder, make_checkpoint(tmp_path / "run", 1, seed=1), force=True)
    assert thin_upload(folder, old, lambda: None) == "it was being replaced just now"
    assert not verify(folder, folder.manifest(NAME)) and not folder.listing().half_thinned


def test_nothing_is_uploaded_under_a_name_whose_thinning_has_not_ended(folder, tmp_path):
    with killed_at(folder, 3):
        thin(folder)
    with pytest.raises(TransientError, match="trainflow prune"):
        publish(folder, anew := make_checkpoint(tmp_path / "run", 1, seed=1))
    assert not finish(folder, NAME).was_of(anew)
    assert publish(folder, anew).committed and not folder.listing().thinned


def test_upload_that_a_thinning_overtakes_does_not_succeed(folder, tmp_path, monkeypatch):
    commit = uploading._commit

    def commit_once_the_manifest_is_gone(*arguments, **options):
        with killed_at(folder, 2):
            thin(folder)
        return commit(*arguments, **options)

    monkeypatch.setattr(uploading, "_commit", commit_once_the_manifest_is_gone)
    (tmp_path / "run" / NAME / "later").write_text("added")
    with pytest.raises(Overtaken, match="being thinned"):
        publish(folder, make_checkpoint(tmp_path / "run", 1))
    assert not folder.manifest(NAME) and finish(folder, NAME)


@pytest.mark.parametrize("deleted", [0, 1])
def test_manifest_that_slips_past_a_thinning_which_is_then_killed_stands_only_if_whole(folder, tmp_path, deleted):
    late = replace(folder.manifest(NAME), published="2030-01-01T00:00:00.5+00:00")
    with killed_at(folder, 2 + deleted):
        thin(folder)
    folder.backend.write(folder.manifest_key(NAME), encode(late.to_json()))
    assert bool(finish(folder, NAME)) == bool(deleted)
    assert folder.published().keys() == (set() if deleted else {NAME})
    assert not folder.listing().half_thinned


def test_thinning_killed_before_it_read_the_pins_leaves_a_damaged_upload_its_manifest(folder):
    folder.backend.delete(f"{NAME}/model.bin")
    with killed_at(folder, 1):
        thin(folder)
    assert not finish(folder, NAME) and folder.manifest(NAME)


@pytest.mark.parametrize("files", [b"{", b'{"../../run/opt_step-1/model.bin": {"size": 1, "mtime_ns": 1}}}'])
def test_damaged_record_deletes_nothing(folder, tmp_path, files):
    folder.backend.delete(folder.manifest_key(NAME))
    about = b'{"format": 1, "name": "opt_step-1", "step": 1, "thinned": "", "files": '
    folder.backend.write(folder.thinning_key(NAME), about + files)
    with pytest.raises(DamagedRecord, match="Delete what is left"):
        finish(folder, NAME)
    assert len(stored(folder, NAME)) == 4 and (tmp_path / "run" / NAME / "model.bin").exists()


@pytest.mark.slow
def test_bucket_that_denies_deleting_keeps_the_upload_as_it_was(proxy, tmp_path):
    store = proxy.store
    publish(store, checkpoint := make_checkpoint(tmp_path, 1))
    proxy.fail("denied", "delete", times=100)
    with pytest.raises(StoreError, match="s3:DeleteObject"):
        thin(store)
    listing = store.listing()
    assert not listing.half_thinned and not listing.thinned and not verify(store, store.manifest(NAME))
    (checkpoint.path / "later").write_text("added")
    assert publish(store, make_checkpoint(tmp_path, 1)).committed
