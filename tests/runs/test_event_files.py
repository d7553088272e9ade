import os
import time

import pytest

from trainflow.checkpoints import Scanner
from trainflow.runs import event_files
from trainflow.runs.synced_files import run_files
from trainflow.store.run_store import RunStore
from trainflow.store.sync import sync

EVENTS = "events.out.tfevents.1700000000.node1.7.0"


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def synced(folder, exclude=(), checkpoints="checkpoints"):
    store = RunStore(str(folder.parent / "store" / "toy"))
    return sync(store, run_files(store, folder, Scanner(folder / checkpoints), (), exclude, ended=False))


def test_what_a_trainer_writes_to_a_relative_path_is_synced_and_what_came_with_the_code_is_not(project):
    write(project.folder, f"old/{EVENTS}", "old/hparams.yaml", f"ahead/{EVENTS}", f"deleted/{EVENTS}")
    os.utime(project.folder / "ahead" / EVENTS, (time.time() + 600,) * 2)
    os.utime(project.folder / "deleted" / EVENTS, (time.time() - 1,) * 2)
    write(project.folder.parent, f"others/{EVENTS}")
    (project.folder / "link").symlink_to("../others")
    script = f"mkdir -p tb/version_0; cd tb/version_0; touch {EVENTS} hparams.yaml last.ckpt"
    project.configure(trainer={"command": ["sh", "-c", script]})
    project.submit()
    project.await_end()
    (project.folder / "deleted" / EVENTS).unlink()
    for exclude in ["tb/"], ["/tb"], ["code/1/tb"], ["*tfevents*"]:
        assert not [name for name in synced(project.run_dir, exclude) if name.startswith("code/")]
    assert synced(project.run_dir) == [f"code/1/tb/version_0/{name}" for name in (EVENTS, "hparams.yaml")]


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        (EVENTS, EVENTS),
        (f"out/tb/2025/{EVENTS}", f"out/tb/2025/{EVENTS}"),
        (f"checkpoints/runs/Jan01/{EVENTS}", f"runs/Jan01/{EVENTS}"),
        (f"checkpoints/checkpoint-5/{EVENTS}", None),
        (f"exports/checkpoint-5/{EVENTS}", None),
        (f".cache/{EVENTS}", None),
        (f"{'a/' * 11}{EVENTS}", None),
        ("conf/hparams.yaml", None),
    ],
)
def test_where_event_files_are_found(tmp_path, name, stored):
    write(tmp_path / "run", name)
    assert synced(tmp_path / "run") == ([stored] if stored else [])


def test_companions_go_along_and_equal_names_stay_apart(tmp_path):
    beside = ["tb/00000/default/tensors.tsv", f"tb/{EVENTS}", "tb/projector_config.pbtxt"]
    write(tmp_path / "run", *beside, f"checkpoints/tb/{EVENTS}", "tb/model.pt")
    write(tmp_path / "run/other", "run.json", "jobs/x", EVENTS)
    assert synced(tmp_path / "run", ["checkpoints/tb"]) == beside
    assert synced(tmp_path / "run") == [f"checkpoints/tb/{EVENTS}"]


def test_search_is_bounded_says_so_and_passes_over_what_is_excluded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(event_files, "_MOST_IN_A_TREE", 20)
    write(tmp_path / "run", *(f"samples/{number}/a.png" for number in range(30)), f"z/y/x/{EVENTS}")
    assert synced(tmp_path / "run") == [] and "store.logs.exclude" in caplog.text
    assert synced(tmp_path / "run", ["samples/"]) == [f"z/y/x/{EVENTS}"]
