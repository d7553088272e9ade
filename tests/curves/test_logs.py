"""Following the ranks' logs: which rank, which lines, at what times, and with a user's pattern."""

import errno
import math
import os
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.curves import append, byte_by_byte, losses, read_all
from trainflow.curves import pattern, series
from trainflow.curves.lines import CHUNK_BYTES
from trainflow.curves.reading import open_reader
from trainflow.jobs.spec import CurveSource

OWN = r"it=(?P<step>\S+) L=(?P<loss>\S+)"


def lines(*steps):
    return "".join(f"step {step}/99999  loss 2.5000\n" for step in steps)


def steps(points):
    return [point.step for point in points]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "rank-0.log"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, lead=0)
    monkeypatch.setattr(series, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(series.disk, "sure_lead", lambda folder: clock.lead)
    return clock


def test_line_is_read_once_it_is_whole_whatever_is_around_it(log):
    text = b"\xff\xfe\n[rank0]: 10:00 \x1b[1mstep 1/9  loss \x1b[0m2.125\r\n"
    text += b"\xe2\x96 step 2/9  loss 1.75\rstep 3/9  loss 1.5"
    reader = open_reader(CurveSource(), [log])
    assert reader.read() == []
    assert losses(byte_by_byte(reader, log, text)) == [(1, 2.125), (2, 1.75), (3, 1.5)]


def test_endless_line_costs_no_memory_and_no_later_point(log):
    reader = open_reader(CurveSource(), [append(log, lines(1) + "x" * 40 * CHUNK_BYTES + "\n" + lines(2))])
    tracemalloc.start()
    try:
        assert steps(read_all(reader)) == [1, 2]
        assert tracemalloc.get_traced_memory()[1] < 12 * CHUNK_BYTES
    finally:
        tracemalloc.stop()


def test_later_poll_reads_little_more_than_is_new(log, monkeypatch):
    reader = open_reader(CurveSource(), [append(log, lines(*range(30_000)))])
    assert steps(read_all(reader)) == list(range(30_000))
    sizes, real = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or real(file, size, at))
    append(log, lines(30_000))
    assert steps(reader.read()) == [30_000] and sum(sizes) < 500


def test_error_loses_nothing(log, monkeypatch):
    reader = open_reader(CurveSource(), [append(log, lines(1) + "step 2/9  lo")])
    assert steps(reader.read()) == [1]
    append(log, "ss 1.0\n")

    def fail(*_):
        raise OSError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(os, "pread", fail)
        reader.read()
    assert losses(reader.read()) == [(2, 1.0)]


@pytest.mark.parametrize(("rank", "polls"), [(0, 1), (99, 1), (50, 13)])
def test_rank_that_prints_is_found_with_a_few_files_a_poll(tmp_path, monkeypatch, rank, polls):
    logs = [append(tmp_path / f"rank-{one}.log", lines(1) if one == rank else "hello\n") for one in range(100)]
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *flags: opened.append(path) or real(path, *flags))
    reader = open_reader(CurveSource(), logs)
    assert [steps(reader.read()) for _ in range(polls)][-1] == [1]
    assert len(opened) <= 6 * polls and reader.name.endswith(f"rank {rank}")
    opened.clear()
    reader.read()
    assert opened == [logs[rank]]


def test_last_read_finds_a_middle_rank_after_much_other_output(tmp_path):
    logs = [tmp_path / f"rank-{one}.log" for one in range(32)]
    append(logs[20], "hello\n" * CHUNK_BYTES + lines(1))
    assert steps(read_all(open_reader(CurveSource(), logs), is_last=True)) == [1]


def test_reader_stays_with_its_format(log):
    reader = open_reader(CurveSource(), [append(log, lines(1))])
    reader.read()
    append(log, "iter 500: loss 9.0\n" + lines(2))
    assert steps(reader.read()) == [2]


def test_repeats_of_several_workers_are_dropped(log):
    reader = open_reader(CurveSource(), [append(log, lines(*[1] * 64, 2, 1, 2, 3, 2, *[3] * 64))])
    assert steps(reader.read()) == [1, 2, 3] and not reader.problem


def test_counter_that_starts_again_is_a_problem_until_it_passes_its_highest(log):
    reader = open_reader(CurveSource(), [append(log, lines(*range(50), *range(30)))])
    assert steps(reader.read()) == list(range(50)) and "went back from 49" in reader.problem
    append(log, lines(50))
    assert steps(reader.read()) == [50] and not reader.problem


def test_times_are_spread_up_to_the_logs_own_and_never_fall(log, clock):
    reader, clock.lead, clock.now = open_reader(CurveSource(), [log], began=1000), 500, 1010

    def times(text, at):
        append(log, text, at=at + clock.lead)
        clock.now = max(clock.now, at)
        return [point.time for point in reader.read()]

    assert reader.read() == []
    assert times(lines(1, 2), at=1014) == [1012, 1014]
    assert times(lines(3, 4, 5), at=1020) == [1016, 1018, 1020]
    assert times(lines(6), at=1019) == [1020]


@pytest.mark.parametrize(("pace", "expected"), [(1, [1063, 1064]), (30, [1034, 1064])], ids=["save", "buffered"])
def test_pause_lies_before_the_points_that_follow_it(log, clock, pace, expected):
    reader = open_reader(CurveSource(), [log], began=900)
    for step, clock.now in enumerate([1004 - pace, 1004]):
        append(log, lines(step), at=clock.now)
        reader.read()
    clock.now = 1063
    reader.read()
    append(log, lines(2, 3), at=1064)
    assert [point.time for point in reader.read()] == expected


def test_times_of_a_backlog_are_spread_over_all_of_it(log, clock):
    append(log, lines(*range(10_000, 50_000)), at=5000)
    points = read_all(open_reader(CurveSource(), [log], began=1000))
    assert [point.time for point in points[999::1000]] == pytest.approx(range(1100, 5001, 100), abs=0.5)


def test_times_are_unknown_in_an_old_log(log):
    assert math.isnan(open_reader(CurveSource(), [append(log, lines(1))]).read()[0].time)


def test_pattern_takes_its_groups_from_each_line(log):
    source = CurveSource(r"^it=(?P<step>\d+)/(?P<final_step>\d+)\s+L=(?P<loss>[\d.]+) (?P<who>\w+)( g=(?P<g>[\d.]+))?$")
    text = "\x1b[32mit=1/9 L=2.5 me g=1.5\r\nit=2/9\nL=2.0 me\nit=3/9 L=2.0 me\nit=4/9 L=   nan me g=inf\n"
    reader = open_reader(source, [append(log, text)])
    points = reader.read()
    assert losses(points) == [(1, 2.5), (3, 2.0), (4, "nan")] and reader.final_step == 9
    assert [point.others for point in points] == [{"g": 1.5}, {}, {"g": math.inf}]


@pytest.mark.parametrize(
    ("step", "expected"),
    [("1,200", [1200]), ("12.0", [12]), ("1.5", []), ("-3", []), ("nan", []), (2**63, []), ("9" * 5000, [])],
    ids=lambda value: str(value)[:20],
)
def test_step_is_a_whole_number_of_63_bits(log, step, expected):
    reader = open_reader(CurveSource(OWN), [append(log, f"it={step} L=2.5,\nit={step} L=2.5\n")])
    assert steps(reader.read()) == expected


def test_line_that_stalls_a_pattern_is_skipped_and_then_the_pattern_given_up(log, monkeypatch):
    monkeypatch.setattr(pattern, "CPU_SECONDS", 0.02)
    reader, stalling = open_reader(CurveSource(r"(a+)+ " + OWN), [log]), "a" * 60 + "\n"
    append(log, f"a it=1 L=2\n{stalling}a it=2 L=2\n")
    assert steps(reader.read()) == [1, 2] and not reader.problem
    append(log, stalling * 1000 + "a it=3 L=2\n")
    assert reader.read() == [] and "metrics.pattern was given up" in reader.problem
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0) and signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def test_pattern_is_read_in_another_thread_too(log):
    reader = open_reader(CurveSource(OWN), [append(log, "it=1 L=2\n")])
    with ThreadPoolExecutor() as pool:
        assert steps(pool.submit(reader.read).result()) == [1]


def test_pattern_that_misses_the_lines_with_a_loss_shows_one(log):
    reader = open_reader(CurveSource(OWN), [append(log, "  some_argument ....... 12\n" * 3000)])
    assert reader.read() == [] and not reader.problem
    append(log, lines(*range(30)))
    assert reader.read() == [] and "does not match 'step 29/99999  loss 2.5000'" in reader.problem
    append(log, "it=1 L=2\n")
    assert steps(reader.read()) == [1] and not reader.problem


@pytest.mark.parametrize("own", [OWN, None])
def test_much_unmatched_output_is_a_problem_only_for_a_pattern(log, own):
    reader = open_reader(CurveSource(own), [append(log, ("hello " * 20 + "\n") * 40_000)])
    assert read_all(reader) == [] and bool(reader.problem) == bool(own)
