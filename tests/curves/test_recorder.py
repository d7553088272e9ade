"""The recorder on logs and checkpoints that a job would take hours to write."""

import errno
import math
import os
import time
from dataclasses import replace

import pytest

from tests.checkpoints.trainers import torch_file
from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.curves import recorder, saves, traces
from trainflow.curves.recorder import Assignment, Recorder
from trainflow.curves.standing import RECORD, read_standing, write_standing
from trainflow.curves.traces import read_traces
from trainflow.jobs.attempts import Attempt
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Guarding, Training
from trainflow.node.recording import conclude
from trainflow.node.rollback import roll_back


class Watched:
    """Plays the trainer and the leader. Its clock gives each line and save a minute."""

    def __init__(self, folder):
        self.jobs, self.training, self.attempts = JobFolder(folder), Training(str(folder / "out"), "auto"), []
        self.jobs.records.mkdir()
        self.clock = time.time() - 10**6

    def start(self, resume_step=None, action="rollback"):
        number = len(self.attempts) + 1
        self.attempts.append(Attempt(number, 1, 1, "7", self.clock, resume_step=resume_step))
        self.jobs.add_attempt(self.attempts[-1])
        self.log = self.jobs.rank_log(number, 0)
        self.log.parent.mkdir(parents=True)
        assignment = Assignment(number, self.clock, resume_step, 1, self.training, Guarding(on_divergence=action))
        self.told = []
        self.recorder = Recorder(self.jobs, assignment, self.told.append)
        return self

    def train(self, first, last, loss=2.0, line="step {}/1000  loss {}\n", saves=True):
        for step in range(first, last + 1):
            with self.log.open("a") as log:
                log.write(line.format(step, loss))
            self.tick(self.log)
            self.recorder.look()
            if saves and not step % 20:
                self.save(f"step_{step}")
        return self

    def save(self, name):
        """As Accelerate does, which may number some by steps and others by epochs."""
        (folder := self.jobs.path / "out" / name).mkdir(parents=True)
        (file := folder / "random_states_0.pkl").write_bytes(torch_file({}))
        self.tick(file, folder)
        Scanner(folder.parent).aside.write_complete_up_to(1000)
        return self

    def tick(self, *paths):
        self.clock += 60
        for path in paths:
            os.utime(path, (self.clock, self.clock))

    def end(self, **how):
        conclude(self.recorder, how)
        for divergence in self.told:
            roll_back(self.jobs, self.training, divergence, self.attempts)
        return read_standing(self.jobs)

    def names(self):
        return {one.name for one in Scanner(self.training.checkpoint_dir).complete(ended=True)}


@pytest.fixture
def run(tmp_path):
    return Watched(tmp_path)


UNREAD = "it={} loss={}\n"


@pytest.mark.parametrize("restarts", [False, True])
def test_error_about_a_nan_is_not_placed_at_steps_that_were_read_long_before(run, restarts):
    run.start().train(1, 40)
    if restarts:
        run.end()
        run.start(40)
    standing = run.train(41, 100, line=UNREAD).end(by_itself=True, gave_up=True)
    assert (standing.divergences, len(run.names())) == ([], 5)


def test_error_about_a_nan_just_after_a_resume_is_a_divergence(run):
    run.start().train(1, 40).end()
    [found] = run.start(40).end(by_itself=True, gave_up=True).divergences
    assert (found.first_bad, found.checkpoint.name) == (41, "step_40")


def test_steps_that_start_again_after_a_resume_leave_the_curve_and_the_checkpoints_alone(run):
    run.start().train(1, 80).end()
    standing = run.start(80).train(1, 44, saves=False).train(45, 70, math.nan, saves=False).end(by_itself=True)
    assert "given a checkpoint of step 80 or later, and has logged step 1" in standing.problem
    assert (standing.divergences, len(run.names())) == ([], 4)
    assert run.save("step_160").start(160).train(1, 30, saves=False).end().problem
    assert [trace.surviving for trace in read_traces(run.jobs)] == [80]


@pytest.mark.parametrize(
    ("action", "read", "last", "words"),
    [
        ("rollback", 0, 60, "no loss has been read in this attempt"),
        ("notify", 10, 60, "no loss has been read since step 10"),
        ("notify", 0, 60, None),
        ("rollback", 10, 30, None),
    ],
    ids=["to be guarded", "was read before", "nobody has asked", "one save only"],
)
def test_trainer_that_goes_on_unread_is_told_of(run, monkeypatch, action, read, last, words):
    run.start(action=action).train(1, read).train(read + 1, last, line=UNREAD)
    monkeypatch.setattr(recorder, "_LONGEST_SILENCE", 0)
    monkeypatch.setattr(recorder, "_SILENT_GAPS", 0)
    run.recorder.look()
    problem = run.end().problem
    assert words in problem if words else not problem


def test_steps_that_were_read_outlast_the_loss_of_the_node(run):
    run.start().train(1, 5)
    assert list(read_traces(run.jobs)[0].steps) == [1, 2, 3, 4, 5]


def test_bad_checkpoint_that_counts_epochs_is_set_aside_too(run):
    run.start().train(1, 30).save("epoch_1").train(31, 44).train(45, 50, math.nan).save("epoch_2")
    run.train(51, 60, math.nan).end()
    assert run.names() == {"step_20", "epoch_1", "step_40"}


def test_notified_divergence_is_forgotten_once_its_steps_are_trained_again(run):
    assert run.start(action="notify").train(1, 42).train(43, 59, math.nan).end().divergences
    assert not run.start(40, action="notify").train(41, 60).end().divergences


def test_loss_that_is_mostly_nan_is_notified_once(run):
    run.start(action="notify").train(1, 40)
    for first in range(41, 200, 13):
        run.train(first, first + 11, math.nan).train(first + 12, first + 12)
    assert len((standing := run.end()).divergences) == 1 and standing.is_left_diverged
    assert not run.start(200, action="notify").train(201, 260).end().is_left_diverged


def test_loss_that_falls_straight_to_zero_is_a_divergence(run):
    [found] = run.start().train(1, 44).train(45, 70, 0.0).end().divergences
    assert (found.what, run.names()) == ("the loss has been exactly 0 since step 45", {"step_20", "step_40"})


def test_single_losses_of_zero_are_none(run):
    run.start().train(1, 30)
    for first in range(31, 200, 3):
        run.train(first, first + 1, saves=False).train(first + 2, first + 2, 0.0, saves=False)
    assert not run.end(by_itself=True).divergences


def test_checkpoint_that_counts_tokens_and_ends_its_attempt_is_placed_by_the_next(run):
    run.start().train(1, 40, saves=False).save("step_400").end()
    run.start(400).train(41, 80, saves=False).save("step_800").end()
    [found] = run.start(800).train(81, 100, saves=False).train(101, 110, math.nan, saves=False).end().divergences
    assert (found.checkpoint.name, run.names()) == ("step_800", {"step_400", "step_800"})


def test_trainer_that_logs_seldom_is_given_its_time_in_a_new_attempt_too(run, monkeypatch):
    write_standing(run.jobs, replace(run.start().train(1, 20).end(), gap=10**4))
    monkeypatch.setattr(recorder, "_LONGEST_SILENCE", 0)
    run.start(20).train(21, 80, line=UNREAD)
    standing = run.end(by_itself=True, gave_up=True)
    assert not standing.problem and standing.divergences


def test_loss_that_is_learnt_down_to_zero_is_none(run):
    assert not run.start().train(1, 30).train(31, 40, 0.05).train(41, 100, 0.0).end().divergences


def fail(monkeypatch, owner, name, times, number=errno.EIO):
    """The next so many calls of this function fail. Returns the errors that are still to come."""
    real, left = getattr(owner, name), [number] * times

    def failing(*args, **kwargs):
        if left:
            raise OSError(left.pop(), "")
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    monkeypatch.setattr(disk, "_PAUSES", (0,) * 4)
    return left


def steps_on_record(run):
    return [step for trace in read_traces(run.jobs) for step in trace.steps]


def test_steps_are_kept_while_the_earlier_ones_cannot_be_read(run, monkeypatch):
    run.start().train(1, 20).end()
    run.start(resume_step=20)
    fail(monkeypatch, traces, "_lines", times=5)
    with pytest.raises(OSError, match="Errno 5"):
        run.train(21, 21)
    run.train(22, 23).end()
    assert steps_on_record(run) == [*range(1, 24)]


def test_last_steps_are_read_and_written_through_an_outage(run, monkeypatch):
    run.start().train(1, 2).log.write_text("".join(f"step {step}/1000  loss 2.0\n" for step in range(1, 5)))
    errors = fail(monkeypatch, os, "pread", times=60), fail(monkeypatch, os, "fdopen", times=60)
    run.end()
    assert (steps_on_record(run), errors) == ([1, 2, 3, 4], ([], []))


@pytest.mark.parametrize("lead", [600, -600])
@pytest.mark.parametrize(("times", "number"), [(5, errno.EIO), (10, errno.EIO), (3, errno.EDQUOT)])
def test_poisoned_save_is_not_taken_for_good_when_the_servers_clock_is_hard_to_read(
    run, monkeypatch, lead, times, number
):
    def tick(*paths):
        for path in paths:
            os.utime(path, (time.time() + lead,) * 2)

    run.clock, run.tick = time.time(), tick
    monkeypatch.setattr(disk, "_leads", {})
    monkeypatch.setattr(disk, "_measure_lead", lambda folder: lead)
    left = fail(monkeypatch, disk, "_measure_lead", times, number)
    run.start().train(1, 44).train(45, 70, loss="nan").end()
    assert (run.names(), left) == ({"step_20", "step_40"}, [])
    assert [save.logged_step for save in traces.read_saves(run.jobs)][:2] == [20, 40]


def test_good_checkpoint_is_known_on_a_disk_that_stays_too_full_to_read_its_clock(run, monkeypatch):
    run.clock, run.tick = time.time(), lambda *paths: None
    monkeypatch.setattr(disk, "_leads", {})
    fail(monkeypatch, disk, "_measure_lead", 10**6, errno.EDQUOT)
    run.start().train(1, 44).train(45, 70, loss="nan").end()
    assert run.names() == {"step_20", "step_40"}


@pytest.mark.parametrize("last", [59, 61])
def test_poisoned_save_keeps_its_place_among_steps_that_were_read_late(run, last):
    """Those are dated evenly, which puts the save before an evaluation near step 47."""
    run.start().train(1, 40).save("step_60")
    with run.log.open("a") as log:
        log.writelines(f"step {step}/1000  loss {2.0 if step < 50 else 'nan'}\n" for step in range(41, last + 1))
    for _ in range(5):
        run.tick(run.log)
    run.end()
    assert run.names() == {"step_20", "step_40"}


@pytest.mark.parametrize("call", [(Scanner, "complete"), (Checkpoint, "sure_saved_at")])
@pytest.mark.parametrize("is_alive", [True, False])
def test_rollback_waits_until_the_good_checkpoint_can_be_seen(run, monkeypatch, call, is_alive):
    left = fail(monkeypatch, *call, times=200)
    run.start().train(1, 24).train(25, 39 if is_alive else 25, loss="nan")
    assert left and not run.told
    run.end(by_itself=True, gave_up=True)
    assert [one.checkpoint.name for one in run.told] == [*run.names()] == ["step_20"]


def test_divergence_is_told_of_even_if_the_checkpoints_stay_hidden(run, monkeypatch):
    monkeypatch.setattr(recorder, "OUTAGE", -1)
    fail(monkeypatch, Scanner, "complete", times=1000)
    run.start(action="notify").train(1, 24).train(25, 39, loss="nan")
    assert [one.first_bad for one in read_standing(run.jobs).divergences] == [25]


def test_spike_that_goes_on_until_the_trainer_has_ended_proves_none_of_its_own_good(run):
    standing = run.start().train(1, 44).train(45, 120, loss=9.0).end()
    assert (standing.step, standing.proven) == (120, 40)


def test_checkpoint_that_only_nan_has_followed_is_not_proven(run):
    standing = run.start().save("step_50").train(100, 100, loss="nan", saves=False).end(by_itself=True, gave_up=True)
    assert [one.first_bad for one in standing.divergences] == [100] and standing.proven is None


def test_spike_that_waits_for_the_checkpoints_proves_none_of_its_own_good(run, monkeypatch):
    monkeypatch.setattr(recorder, "_WRITE_SECONDS", 0)
    monkeypatch.setattr(saves, "_LONGEST_PAUSE", 0)
    monkeypatch.setattr(saves, "_LONGEST_REST", 0)
    run.start().train(1, 44).train(45, 70, loss=9.0)
    fail(monkeypatch, Scanner, "complete", times=1000)
    run.train(71, 120, loss=9.0)
    assert (run.told, read_standing(run.jobs).proven) == ([], 40)


@pytest.mark.parametrize("action", ["rollback", "notify"])
def test_spike_whose_recorder_was_killed_before_it_told_is_found_by_the_next(run, monkeypatch, action):
    monkeypatch.setattr(recorder, "_WRITE_SECONDS", 0)
    with monkeypatch.context() as outage:
        fail(outage, Scanner, "complete", times=1000)
        run.start(action=action).train(1, 44).train(45, 100, loss=9.0)
    assert not read_standing(run.jobs).divergences
    [found] = run.start(100, action).train(101, 102, loss=9.0).end().divergences
    assert (found.first_bad, found.checkpoint.name) == (45, "step_40")
    assert ("step_100" in run.names()) == (action == "notify")


def test_spike_that_was_notified_is_not_acted_on_by_a_later_attempt(run):
    run.start(action="notify").train(1, 44).train(45, 100, loss=9.0).end()
    assert len(run.start(100).train(101, 102, loss=9.0).end().divergences) == 1 and not run.told


def test_guard_goes_on_when_the_standing_is_torn(run):
    run.start().train(1, 40).end()
    (run.jobs.records / RECORD).write_bytes(b"")
    [found] = run.start(40).train(41, 44).train(45, 60, math.nan).end().divergences
    assert (found.checkpoint.name, run.names()) == ("step_40", {"step_20", "step_40"})


def test_logged_steps_leave_alone_the_folder_that_nodes_and_flows_watch(run, monkeypatch):
    monkeypatch.setattr(recorder, "_WRITE_SECONDS", 0)
    run.start().train(1, 1)
    os.utime(run.jobs.records, (1, 1))
    run.train(2, 30)
    assert (read_standing(run.jobs).step, run.jobs.records.stat().st_mtime) == (30, 1)
