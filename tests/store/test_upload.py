"""What an upload promises on every kind of store."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from awscrt.checksums import crc64nvme

from tests.store.samples import LARGE, SMALL, flip_a_bit, make_checkpoint, publish, stored, tree
from trainflow.checkpoints import CheckpointGone, Scanner
from trainflow.errors import InputError, TransientError
from trainflow.store.content import MAX_PARTS, cut, part_size_for
from trainflow.store.errors import Conflict, SourceChanged, StoreError
from trainflow.store.restore import restore
from trainflow.store.run_store import RunStore
from trainflow.store.upload import upload
from trainflow.store.verify import verify


def test_keys_mirror_the_files_and_the_manifest_lists_their_checksums(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    reports = []
    result = publish(store, checkpoint, progress=lambda done, total: reports.append((done, total)))

    assert stored(store, "opt_step-1") == tree(checkpoint.path)
    record = json.loads(store.backend.read("manifests/opt_step-1.json"))
    assert (record["format"], record["step"]) == (1, 1)
    assert {name: (file["size"], file["crc64nvme"]) for name, file in record["files"].items()} == {
        name: (len(content), f"{crc64nvme(content):016x}") for name, content in tree(checkpoint.path).items()
    }
    assert reports == sorted(reports)
    assert reports[-1] == (result.manifest.size, result.manifest.size)
    assert len(store.backend.entries("")) == len(record["files"]) + 1


@pytest.mark.usefixtures("nodes")
def test_any_file_name_comes_back(store, tmp_path):
    names = ["w[1].pt", "w1.pt", "*", "a?versionId=1", "50%25 + é#&<x>", " x ", "-rf", "a\\b", "line\nbreak", "\x01"]
    names += ["模型/权重", os.fsdecode(b"latin-\xe9"), "..data", "x" * 250]
    checkpoint = make_checkpoint(tmp_path / "run", 1, dict.fromkeys(names, 20))
    manifest = publish(store, checkpoint).manifest
    assert not verify(store, manifest, deep=True)
    restore(store, manifest, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(checkpoint.path)


def test_two_names_with_one_key_are_refused(store, tmp_path):
    with pytest.raises(StoreError, match="one key"):
        publish(store, make_checkpoint(tmp_path, 1, {"a\n": 1, "a%0A": 2}))


@pytest.mark.usefixtures("nodes")
def test_same_bytes_are_not_sent_again_whatever_their_times(store, tmp_path):
    publish(store, make_checkpoint(tmp_path, 1))
    before = store.backend.entries("")
    assert not publish(store, make_checkpoint(tmp_path, 1)).committed
    assert store.backend.entries("") == before


@pytest.mark.usefixtures("nodes")
def test_other_content_under_a_published_name_is_refused_unless_forced(store, tmp_path):
    first = make_checkpoint(tmp_path / "a", 1, {**SMALL, "only in the first": 3})
    second = make_checkpoint(tmp_path / "b", 1, seed=1)
    publish(store, first)
    with pytest.raises(Conflict, match="--force"):
        publish(store, second)
    assert stored(store, "opt_step-1") == tree(first.path)

    manifest = publish(store, second, force=True).manifest
    assert stored(store, "opt_step-1") == tree(second.path)
    assert not verify(store, manifest, deep=True)


@pytest.mark.usefixtures("nodes")
def test_rewrite_that_keeps_size_and_time_is_other_content(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    publish(store, checkpoint)
    path = checkpoint.path / "model.bin"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Conflict):
        publish(store, checkpoint)


def test_forced_upload_withdraws_the_manifest_before_it_touches_a_file(store, tmp_path):
    publish(store, make_checkpoint(tmp_path, 1))
    published = []
    publish(
        store, make_checkpoint(tmp_path, 1, seed=1), force=True, progress=lambda *_: published.extend(store.published())
    )
    assert published == []
    assert list(store.published()) == ["opt_step-1"]


@pytest.mark.usefixtures("nodes")
def test_model_added_to_a_published_checkpoint_extends_it(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    publish(store, checkpoint)
    (checkpoint.path / "pytorch_model.bin").write_bytes(b"converted later")
    result = publish(store, checkpoint)
    assert result.sent == 1
    assert store.manifest("opt_step-1").files.keys() == tree(checkpoint.path).keys()


def test_files_cleaned_up_here_stay_published(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    whole = tree(checkpoint.path)
    publish(store, checkpoint)
    shutil.rmtree(checkpoint.path / "state")
    [smaller] = Scanner(tmp_path).complete()
    assert not publish(store, smaller).committed
    assert stored(store, "opt_step-1") == whole


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda store, key: store.backend.delete(key)], ids=["changed", "deleted"]
)
@pytest.mark.usefixtures("nodes")
def test_damaged_object_is_sent_again(store, tmp_path, damage):
    checkpoint = make_checkpoint(tmp_path, 1)
    publish(store, checkpoint)
    damage(store, "opt_step-1/model.bin")
    assert publish(store, checkpoint).sent == 1
    assert stored(store, "opt_step-1") == tree(checkpoint.path)


@pytest.mark.usefixtures("nodes")
def test_objects_without_a_manifest_are_adopted_only_if_their_bytes_are_right(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    (checkpoint.path / "finished-upload-checkpoint").touch()
    for name, path in checkpoint.files().items():
        store.backend.write(f"opt_step-1/{name}", path.read_bytes())
    flip_a_bit(store, "opt_step-1/model.bin")
    result = publish(store, checkpoint)
    assert (result.sent, result.adopted) == (1, 3)
    assert stored(store, "opt_step-1") == {name: path.read_bytes() for name, path in checkpoint.files().items()}
    assert "finished-upload-checkpoint" not in result.manifest.files


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda path: (path / "model.bin").write_bytes(bytes(LARGE["model.bin"])), SourceChanged),
        (lambda path: (path / "model.bin").write_bytes(b"shorter"), SourceChanged),
        (lambda path: (path / "state/rank 0.pt").write_bytes(bytes(1001)), SourceChanged),
        (lambda path: (path / "late").touch(), SourceChanged),
        (lambda path: (path / "state/empty").unlink(missing_ok=True), CheckpointGone),  # As a deletion begins.
    ],
    ids=["rewritten", "cut", "grown", "added", "removed"],
)
@pytest.mark.usefixtures("nodes")
def test_checkpoint_that_changes_during_its_upload_is_not_committed(store, tmp_path, change, error):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    with pytest.raises(error):
        publish(store, checkpoint, progress=lambda *_: change(checkpoint.path))
    assert not store.published()
    [checkpoint] = Scanner(tmp_path).complete()
    restore(store, publish(store, checkpoint).manifest, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(checkpoint.path)


@pytest.mark.usefixtures("nodes")
def test_checkpoint_deleted_during_its_upload_is_gone_and_not_committed(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    with pytest.raises(CheckpointGone):
        publish(store, checkpoint, progress=lambda *_: shutil.rmtree(checkpoint.path, ignore_errors=True))
    assert not store.published()


def test_object_lost_before_the_commit_stops_the_commit(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)

    def files():
        store.backend.delete("opt_step-1/model.bin")
        return checkpoint.files()

    with pytest.raises(TransientError, match=r"model\.bin is missing"):
        upload(store, checkpoint.name, 1, files)
    assert not store.published()


@pytest.mark.parametrize("url", ["folder", pytest.param("minio", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)], ids=["same bytes", "other bytes"])
@pytest.mark.usefixtures("nodes")
def test_two_uploads_at_once_leave_one_whole_checkpoint(url, tmp_path, seeds):
    checkpoints = [make_checkpoint(tmp_path / str(side), 1, seed=seed) for side, seed in enumerate(seeds)]

    def insist(checkpoint):
        for _ in range(50):
            try:
                return publish(RunStore(url), checkpoint)
            except TransientError:
                continue
            except Conflict:
                return None
        raise AssertionError("the two never settled")

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(insist, checkpoints))
    store = RunStore(url)
    assert not verify(store, store.manifest("opt_step-1"), deep=True)
    assert stored(store, "opt_step-1") in [
        tree(one.path) for one, result in zip(checkpoints, results, strict=True) if result
    ]


@pytest.mark.usefixtures("nodes")
def test_damaged_manifest_is_replaced_only_when_forced(store, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    store.backend.write("manifests/opt_step-1.json", b'{"format": 1, "na')
    with pytest.raises(Conflict, match=r"damaged.*--force"):
        publish(store, checkpoint)
    assert publish(store, checkpoint, force=True).manifest == store.manifest("opt_step-1")


def test_name_belongs_to_the_first_run_that_claims_it(url):
    RunStore(url).claim("first")
    RunStore(url).claim("first")
    with pytest.raises(InputError, match="belongs to another run"):
        RunStore(url).claim("second")


def test_folder_cannot_be_its_own_store(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "run", 1)
    (tmp_path / "alias").symlink_to(tmp_path / "run")
    with pytest.raises(InputError, match="no second copy"):
        publish(RunStore(str(tmp_path / "alias")), checkpoint)


def test_half_written_files_of_a_killed_upload_are_cleaned_up(tmp_path):
    left = tmp_path / "store/opt_step-1/.trainflow-partial-0123"
    left.parent.mkdir(parents=True)
    left.write_bytes(b"half")
    checkpoint = make_checkpoint(tmp_path, 1)
    publish(RunStore(str(tmp_path / "store")), checkpoint)
    assert tree(left.parent) == tree(checkpoint.path)


@pytest.mark.parametrize("bad", ["s3://", "s3://a b/run", "s3://bucket/../run", "nosuch://bucket/run"])
def test_url_that_names_no_store_is_bad_input(bad):
    with pytest.raises(InputError, match="s3://"):
        RunStore(bad)


@pytest.mark.parametrize("size", [0, 1, 5 * 2**20, 5 * 2**20 + 1, 10**11, 5 * 2**40])
def test_parts_cover_a_file_within_the_limits_of_s3(size):
    parts = cut(size, part_size_for(size))
    assert 1 <= len(parts) <= MAX_PARTS
    assert [part.start for part in parts[1:]] + [size] == [part.start + part.size for part in parts]
