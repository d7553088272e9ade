import os

import pytest

from tests.store.samples import PART, stored
from trainflow.store import sync as syncing
from trainflow.store.errors import SourceChanged
from trainflow.store.run_store import RunStore
from trainflow.store.sync import pause_after, select, sync

DEFAULTS = ["config.yaml", "evaluations/ppl/step-1/metrics.json", "logs/job/1.out", "tb_run_1/events"]
OTHERS = ["code/logs/x.py", "code/config.yaml", "evaluations/ppl/step-1/samples.txt", "epoch_latest.pt", "wandb/a.csv"]
OTHERS += ["exports/step-1/a.csv", "step-1/a.csv"]


def write(folder, name, content=b"text"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)


def sync_folder(store, folder, **options):
    return sync(store, select(folder, (), (), ended=False), **options)


@pytest.mark.parametrize(
    ("include", "exclude", "ended", "expected"),
    [
        ((), (), False, DEFAULTS),
        (["*.csv"], (), False, [*DEFAULTS, "wandb/a.csv"]),
        (["wandb/"], ["*.out", "tb_run_*"], False, [*DEFAULTS[:2], "wandb/a.csv"]),
        (["*.pt"], (), False, DEFAULTS),
        (["*.pt"], (), True, [*DEFAULTS, "epoch_latest.pt"]),
    ],
)
def test_which_files_are_synced(tmp_path, include, exclude, ended, expected):
    for name in DEFAULTS + OTHERS:
        write(tmp_path, name)
    assert sorted(select(tmp_path, include, exclude, ended=ended, skip=[tmp_path / "step-1"])) == sorted(expected)


def test_logs_may_be_a_link_to_another_disk(tmp_path):
    write(tmp_path, "disk/1.out")
    (tmp_path / "disk/loop").symlink_to(tmp_path / "disk")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/logs").symlink_to(tmp_path / "disk")
    assert list(select(tmp_path / "run", (), (), ended=False)) == ["logs/1.out"]


@pytest.mark.parametrize("settled_ns", [0, 10**12], ids=["old files", "young files"])
def test_only_what_changed_is_sent(store, tmp_path, monkeypatch, settled_ns):
    monkeypatch.setattr(syncing, "_SETTLED_NS", settled_ns)
    for name in DEFAULTS:
        write(tmp_path, name)
    assert sync_folder(store, tmp_path) == DEFAULTS
    assert sync_folder(store, tmp_path) == []
    write(tmp_path, "logs/job/1.out", b"text and more")
    (tmp_path / "config.yaml").touch()
    store.backend.delete("tb_run_1/events")
    assert sync_folder(store, tmp_path) == ["logs/job/1.out", "tb_run_1/events"]
    assert stored(store, "logs") == {"job/1.out": b"text and more"}


def test_changed_file_of_equal_size_and_time_is_sent(store, tmp_path):
    write(tmp_path, "config.yaml", b"lr: 1")
    before = (tmp_path / "config.yaml").stat()
    sync_folder(store, tmp_path)
    write(tmp_path, "config.yaml", b"lr: 2")
    os.utime(tmp_path / "config.yaml", ns=(before.st_atime_ns, before.st_mtime_ns))
    sync_folder(store, tmp_path)
    assert store.backend.read("config.yaml") == b"lr: 2"


def test_growing_file_is_stored_as_far_as_it_had_got(store, tmp_path):
    start = b"line\n" * (PART // 4)
    write(tmp_path, "logs/out", start)
    with (tmp_path / "logs/out").open("ab", buffering=0) as log:
        sync_folder(store, tmp_path, progress=lambda *_: log.write(b"more\n"))
    assert store.backend.read("logs/out") == start
    sync_folder(store, tmp_path)
    assert store.backend.read("logs/out") == (tmp_path / "logs/out").read_bytes() != start


def test_log_cut_on_the_way_does_not_hold_up_the_others(tmp_path):
    store = RunStore(str(tmp_path / "store"))
    write(tmp_path, "logs/rotated", bytes(PART + 1))
    write(tmp_path, "logs/other")
    with pytest.raises(SourceChanged, match="rotated"):
        sync_folder(store, tmp_path, progress=lambda *_: write(tmp_path, "logs/rotated"))
    assert sync_folder(store, tmp_path) == ["logs/rotated"]


def test_pauses_double_while_the_store_is_down():
    assert [pause_after(failures, 300) for failures in (0, 1, 2, 3, 4, 10_000)] == [300, 600, 1200, 2400, 3600, 3600]
    assert pause_after(3, 7200) == 7200
