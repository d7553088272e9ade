import shutil
from pathlib import Path

import pytest

from tests.store.samples import flip_a_bit, make_checkpoint, publish, tree
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.store.retention import kept_by_policy, prune
from trainflow.store.run_store import RunStore
from trainflow.store.upload import upload


@pytest.mark.parametrize(
    ("keep_last", "keep_every", "kept"),
    [
        (None, None, [10, 20, 30, 40, 50]),
        (1, None, [50]),
        (2, None, [40, 50]),
        (9, None, [10, 20, 30, 40, 50]),
        (None, 20, [20, 40, 50]),
        (2, 30, [30, 40, 50]),
        (None, 7, [50]),
    ],
)
def test_policy(keep_last, keep_every, kept):
    checkpoints = [Checkpoint(str(step), step, Path(str(step)), "dcp") for step in range(10, 60, 10)]
    assert sorted(map(int, kept_by_policy(checkpoints, keep_last, keep_every))) == kept


@pytest.fixture
def run(store, tmp_path):
    for step in 1, 2, 3:
        publish(store, make_checkpoint(tmp_path / "run", step))
    return Scanner(tmp_path / "run")


def steps(scanner):
    return [checkpoint.step for checkpoint in scanner.complete()]


def test_published_checkpoints_go_and_the_store_keeps_everything(store, run):
    before = store.backend.entries("")
    preview = prune(run, store, keep_last=1, keep_every=None, preview=True)
    assert steps(run) == [1, 2, 3]
    assert prune(run, store, keep_last=1, keep_every=None) == preview
    assert [(decision.delete, decision.size) for decision in preview] == [(True, 71_000), (True, 71_000), (False, 0)]
    assert [path.name for path in run.directory.iterdir()] == ["opt_step-3"]
    assert store.backend.entries("") == before


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda store, _: store.backend.delete("manifests/opt_step-1.json"), "not in the store"),
        (lambda store, _: store.backend.write("manifests/opt_step-1.json", b"{"), "damaged"),
        (lambda store, _: store.backend.delete("opt_step-1/model.bin"), "model.bin is missing"),
        (lambda store, _: flip_a_bit(store, "opt_step-1/model.bin"), "model.bin has other bytes"),
        (lambda _, folder: make_checkpoint(folder, 1, seed=1), "does not have this model.bin"),
        (lambda _, folder: (folder / "opt_step-1/notes").write_text("mine"), "does not have this notes"),
    ],
    ids=["no manifest", "bad manifest", "object deleted", "object changed", "rewritten here", "added here"],
)
def test_only_copy_is_never_deleted(store, run, spoil, reason):
    spoil(store, run.directory)
    decisions = prune(run, store, keep_last=1, keep_every=None)
    assert reason in decisions[0].reason
    assert steps(run) == [1, 3]


def test_needed_checkpoint_stays(store, run):
    prune(run, store, keep_last=1, keep_every=None, needed={"opt_step-2": "an evaluation is reading it"})
    assert steps(run) == [2, 3]


def test_unfinished_checkpoint_is_neither_deleted_nor_the_newest(store, run):
    (run.directory / "opt_step-4").mkdir()
    prune(run, store, keep_last=1, keep_every=None)
    assert (steps(run), run.incomplete()) == ([3], ["opt_step-4"])


def test_export_goes_with_its_checkpoint_only_if_it_is_published(store, run, tmp_path):
    for step in 1, 2:
        (tmp_path / f"exports/opt_step-{step}").mkdir(parents=True)
        (tmp_path / f"exports/opt_step-{step}/model").write_text("weights")
    upload(store, "exports/opt_step-1", 1, lambda: {"model": tmp_path / "exports/opt_step-1/model"})
    prune(run, store, keep_last=1, keep_every=None, exports=tmp_path / "exports")
    assert list(tree(tmp_path / "exports")) == ["opt_step-2/model"]


def test_store_that_links_back_to_the_checkpoint_is_no_copy(tmp_path):
    store = RunStore(str(tmp_path / "store"))
    for step in 1, 2:
        publish(store, make_checkpoint(tmp_path / "run", step))
    shutil.rmtree(tmp_path / "store/opt_step-1")
    (tmp_path / "store/opt_step-1").symlink_to(tmp_path / "run/opt_step-1")
    prune(Scanner(tmp_path / "run"), store, keep_last=1, keep_every=None)
    assert steps(Scanner(tmp_path / "run")) == [1, 2]


def test_nothing_goes_while_the_store_is_down(proxy, tmp_path):
    for step in 1, 2:
        publish(proxy.store, make_checkpoint(tmp_path, step))
    proxy.fault = lambda request: "drop"
    assert "could not vouch" in prune(Scanner(tmp_path), proxy.store, keep_last=1, keep_every=None)[0].reason
    assert steps(Scanner(tmp_path)) == [1, 2]
