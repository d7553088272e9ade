"""What an attempt finds in the checkpoint folder after a trainer that was killed, and what it makes of that."""

import os
import time

import pytest

from tests.checkpoints.trainers import DATA, SAVES, save, torch_file, write
from trainflow.checkpoints import Scanner
from trainflow.checkpoints.aside import SetAside
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Training
from trainflow.node import starting
from trainflow.node.saves import SaveWatcher

OLD_FORMAT = b"\x80\x02K\x01." + b"raw bytes"


@pytest.fixture
def start(tmp_path, monkeypatch):
    killed = Attempt(1, 1, 1, "7", time.time() - 500, ended=time.time(), outcome=Outcome.INTERRUPTED)
    monkeypatch.setattr(starting, "last_trainer", lambda *_: starting.LastTrainer(killed, exited_well=False))
    (tmp_path / "run/jobs").mkdir(parents=True)

    def run(layout="auto"):
        training = Training(str(tmp_path / "out"), layout)
        return starting.checkpoints_to_start_from(JobFolder(tmp_path / "run"), training, 2, lambda: False)

    return run


def visible(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and "/." not in str(path)}


@pytest.mark.parametrize(
    "files",
    [
        {"ckpt.pt": OLD_FORMAT},
        {"checkpoint-9000/pytorch_model.bin": DATA, "checkpoint-9000/optimizer.pt": DATA},
        {"step_9000/state.json": b"{}"},
    ],
)
def test_what_may_be_a_whole_save_is_never_started_over(files, start, tmp_path):
    write(tmp_path / "out", files)
    with pytest.raises(starting.CannotStart, match="would start from nothing"):
        start()
    assert visible(tmp_path / "out") == files.keys()


@pytest.mark.parametrize(
    "files",
    [
        {"ckpt.pt": DATA[:20]},
        {"checkpoint-9000/pytorch_model.bin": DATA, "checkpoint-9000/optimizer.pt": DATA[:20]},
        {"checkpoint-9000/config.json": b""},
        {"step-9000/__0_0.distcp": DATA},
        {"opt_step-1/model.pt": DATA},
    ],
)
def test_a_first_save_that_is_torn_is_moved_away(files, start, tmp_path):
    write(tmp_path / "out", files)
    assert (start(), visible(tmp_path / "out")) == ([], set())


def test_other_output_keeps_no_run_from_starting(start, tmp_path):
    write(tmp_path / "out", files := {"hparams.pkl": b"x", "eval/step_100.json": b"{}", "step_5/sample.png": b"x"})
    assert (start(), visible(tmp_path / "out")) == ([], files.keys())


def test_a_file_of_the_users_stays_whatever_it_is_called(start, tmp_path):
    save(tmp_path / "out", "lightning", 10)
    write(tmp_path / "out", {"pretrained.ckpt": OLD_FORMAT, "empty.ckpt": b""})
    os.utime(tmp_path / "out/empty.ckpt", (0, 0))
    assert [one.step for one in start()] == [10]
    assert visible(tmp_path / "out") == {*SAVES["lightning"](10), "pretrained.ckpt", "empty.ckpt"}


def test_a_rolling_file_that_cannot_be_judged_is_left_to_its_trainer_and_not_kept(start, tmp_path):
    write(tmp_path / "out", {"net.h5": b"opaque"})
    os.utime(tmp_path / "out/net.h5", (time.time() - 100,) * 2)
    assert [one.trainers_path.name for one in start({"rolling": "net.h5"})] == ["net.h5"]
    assert Scanner(tmp_path / "out", {"rolling": "net.h5"}).complete(ended=True) == []


def test_setting_aside_that_was_killed_is_finished(start, tmp_path):
    save(tmp_path / "out", "deepspeed", 10, 20)
    scanner = Scanner(tmp_path / "out")
    last = scanner.complete()[-1]
    scanner.aside.add(SetAside(last.name, last.step, "a reason", 1, last.fingerprint()))
    assert [one.step for one in start()] == [10]
    assert not last.path.exists() and (tmp_path / "out/latest").read_text() == "global_step10"


def test_vjepa_finds_its_newest_epoch_as_latest(start, tmp_path):
    write(tmp_path / "out", {"e49.pt": (content := torch_file({"epoch": 50, "encoder": {}})), "latest.pt": DATA[:20]})
    assert start()[-1].step == 50 and (tmp_path / "out/latest.pt").read_bytes() == content


@pytest.mark.parametrize(
    ("given", "saved", "has_started_over"),
    [
        ("step_1000/random_states_0.pkl", "epoch_1/random_states_0.pkl", False),
        ("step_1000/random_states_0.pkl", "step_1/random_states_0.pkl", True),
        ("last.ckpt", "last-v1.ckpt", True),
        ("epoch=0-step=1000.ckpt", "last.ckpt", True),
        ("e999.pt", "latest.pt", True),
    ],
)
def test_steps_are_compared_where_they_count_the_same_thing(given, saved, has_started_over, start, tmp_path):
    write(tmp_path / "out", {given: torch_file({"global_step": 1000, "epoch": 1000})})
    for path in (tmp_path / "out").rglob("*"):
        os.utime(path, (5, 5))
    watcher = SaveWatcher(JobFolder(tmp_path / "run"), Training(str(tmp_path / "out"), "auto"), start(), lambda: True)
    write(tmp_path / "out", {saved: torch_file({"global_step": 1, "epoch": 1})})
    Scanner(tmp_path / "out").aside.write_complete_up_to(1)
    watcher.start()
    watcher.finish(starting.TrainerState.FAILED, lambda: False)
    assert bool(watcher.lower) == has_started_over
