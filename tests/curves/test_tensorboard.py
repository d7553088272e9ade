"""Event files: one of a real writer, and others that are put together here."""

import errno
import os
import struct
import time

import pytest

from tests.support.curves import SAMPLES, append, byte_by_byte, losses, read_all
from trainflow import disk
from trainflow.curves import events, tensorboard
from trainflow.curves.reading import open_reader
from trainflow.jobs.spec import CurveSource

REAL = (SAMPLES / "events.out.tfevents.sample").read_bytes()
REAL_LOSSES = [(1, 4.0), (2, 3.5), (3, 3.25), (4, "nan"), (5, 2.75)]
NAME = "events.out.tfevents.1"
BEGAN = int(time.time()) - 100


def record(data):
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", events._checksum(part)) for part in (length, data))


def scalar(step, value=2.5, tag="train/loss", at=None):
    """Lengths and steps are below 128, and so one byte each."""
    entry = bytes([0x0A, len(tag)]) + tag.encode() + b"\x15" + struct.pack("<f", value)
    summary = bytes([0x0A, len(entry)]) + entry
    when = struct.pack("<d", BEGAN + (step if at is None else at))
    return record(b"\x09" + when + bytes([0x10, step, 0x2A, len(summary)]) + summary)


def reader_of(folder, began=BEGAN, **settings):
    return open_reader(CurveSource(tensorboard=str(folder), **settings), [], began=began)


def test_real_file_gives_its_losses_with_their_times_and_other_values(tmp_path):
    append(tmp_path / "runs" / "a" / NAME, REAL)
    points = (reader := reader_of(tmp_path, began=0)).read()
    assert losses(points) == REAL_LOSSES and "'train/loss'" in reader.name
    assert (points[2].time, points[2].others) == (1_700_000_030, {"lr": 0.003, "grad_norm": 1.5})


def test_records_may_be_cut_anywhere_in_a_folder_that_comes_late(tmp_path):
    reader = reader_of(tmp_path / "tb", began=0)
    assert reader.read() == []
    assert losses(byte_by_byte(reader, tmp_path / "tb" / NAME, REAL)) == REAL_LOSSES


def test_large_record_is_stepped_over_unread(tmp_path, monkeypatch):
    length = struct.pack("<Q", 2**26)
    file = append(tmp_path / NAME, scalar(1) + length + struct.pack("<I", events._checksum(length)))
    sizes, real, reader = [], os.pread, reader_of(tmp_path)
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or real(file, size, at))
    assert losses(read_all(reader)) == [(1, 2.5)] and read_all(reader) == []
    os.truncate(file, file.stat().st_size + 2**26 + 4)
    append(file, scalar(2))
    assert losses(read_all(reader)) == [(2, 2.5)] and sum(sizes) < 1000


@pytest.mark.parametrize("at", [0, 5, 9, -6])
def test_damage_costs_only_its_record(tmp_path, at):
    damaged = bytearray(scalar(2))
    damaged[at] ^= 0x55
    append(tmp_path / NAME, scalar(1) + damaged + scalar(3) + bytes(300_000) + record(b"\xff\xff") + scalar(4))
    assert [point.step for point in read_all(reader_of(tmp_path))] == [1, 3, 4]


@pytest.mark.parametrize("tag", ["lm loss", "loss_metrics/global_avg_loss", "train_loss", "Loss/train", "loss"])
def test_usual_tags_are_found(tmp_path, tag):
    other_axis = scalar(64, 9, "lm loss vs samples") + scalar(1, 9, "lm loss vs samples")
    append(tmp_path / NAME, scalar(1, 0.5, "learning-rate") + other_axis + scalar(1, tag=tag))
    assert reader_of(tmp_path).read() == [(1, BEGAN + 1, 2.5, {"lr": 0.5})]


def test_users_tag_is_taken_before_a_usual_one(tmp_path):
    append(tmp_path / NAME, scalar(1) + scalar(1, 7, "nll"))
    assert losses(reader_of(tmp_path, loss="nll").read()) == [(1, 7)]


def test_loss_of_zero_waits_for_its_gradients_norm(tmp_path):
    file, reader = append(tmp_path / NAME, scalar(1) + scalar(2, 0)), reader_of(tmp_path)
    assert losses(reader.read()) == [(1, 2.5)]
    append(file, scalar(2, float("nan"), "train/grad_norm") + scalar(3, 0))
    assert losses(read_all(reader, is_last=True)) == [(2, "nan"), (3, 0)]


def test_attempt_before_is_left_out_though_it_ended_a_moment_ago(tmp_path):
    append(tmp_path / f"{NAME}a", scalar(80, at=-500), at=BEGAN - 400)
    append(tmp_path / f"{NAME}b", scalar(90, at=-300) + scalar(91, at=-1), at=BEGAN + 1)
    append(tmp_path / f"{NAME}c", scalar(92, at=-3), at=BEGAN - 2)
    append(tmp_path / f"{NAME}d", scalar(1, at=-2) + scalar(2))  # Its node's clock is behind.
    assert [point[:2] for point in reader_of(tmp_path).read()] == [(1, BEGAN), (2, BEGAN + 2)]


def test_events_are_read_on_a_disk_that_is_too_full_to_read_its_clock(tmp_path, monkeypatch):
    def refuse(folder):
        raise OSError(errno.EDQUOT, "")

    monkeypatch.setattr(disk, "_leads", {})
    monkeypatch.setattr(disk, "_measure_lead", refuse)
    append(tmp_path / f"{NAME}a", scalar(80, at=-500), at=BEGAN - 400)
    append(tmp_path / f"{NAME}b", scalar(1), at=BEGAN - 600)  # The server's clock is behind.
    assert losses(reader_of(tmp_path).read()) == [(1, 2.5)]


def test_evaluations_and_other_ranks_are_left_out(tmp_path):
    append(tmp_path / "eval" / NAME, scalar(1, 9, "loss"))
    for rank in (0, 1):
        append(tmp_path / f"rank_{rank}" / NAME, scalar(1, rank + 1, "loss", at=0) + scalar(2, rank + 1, "loss"))
    reader = reader_of(tmp_path)
    assert losses(reader.read()) == [(1, 1), (2, 1)]
    append(tmp_path / "rank_1" / NAME, scalar(3, 2, "loss"))
    assert read_all(reader, is_last=True) == []


def test_file_that_is_begun_later_takes_over(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "_SEARCH_SECONDS", 0)
    append(tmp_path / "a" / NAME, scalar(1))
    reader = reader_of(tmp_path)
    assert losses(reader.read()) == [(1, 2.5)]
    append(tmp_path / "b" / NAME, scalar(2))
    assert losses(reader.read()) == [(2, 2.5)]


def test_sample_gives_the_files_of_all_its_attempts(tmp_path):
    for step in range(1, 13):
        append(tmp_path / f"version_{step}" / NAME, scalar(step))
    assert [point.step for point in read_all(reader_of(tmp_path, began=0), is_last=True)] == list(range(1, 13))


def test_poll_opens_a_few_files_however_many_ranks_write(tmp_path, monkeypatch):
    for rank in range(100):
        append(tmp_path / f"rank_{rank}" / NAME, scalar(1, tag="loss" if rank == 99 else "memory"))
    opened, real, reader, points = [], os.open, reader_of(tmp_path), []
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real(path, *rest))
    for _ in range(15):
        opened.clear()
        points += reader.read()
        assert len(opened) <= 20
    assert losses(points) == [(1, 2.5)] and len(opened) == 1


def test_folder_with_no_loss_names_its_tags(tmp_path):
    append(tmp_path / NAME, b"".join(scalar(step, tag="nll") for step in range(100)))
    reader = reader_of(tmp_path)
    assert reader.read() == [] and "'nll'" in reader.problem and "metrics.loss" in reader.problem
