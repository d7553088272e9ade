"""How many requests are in flight, and how fast their bytes may go."""

import itertools
import os
import threading
import time

import pytest

from tests.store.samples import MIB, make_checkpoint, publish, stored, tree
from tests.support.link import narrow_link
from tests.support.waiting import wait_for
from trainflow.config.connection import Connection
from trainflow.store import link as links
from trainflow.store.backend import Access
from trainflow.store.content import part_size_for
from trainflow.store.link import Bandwidth, Link, link_to
from trainflow.store.restore import restore
from trainflow.store.run_store import RunStore
from trainflow.store.throughput import Opening
from trainflow.store.tuning import FIRST, LONGEST_REST, Tuning
from trainflow.store.verify import verify
from trainflow.store.workers import Workers, under_way


def limits(rate_at, most=256, measurements=12):
    tuning, seen = Tuning.up_to(most, 8 * MIB), []
    for _ in range(measurements):
        seen.append(tuning.limit)
        tuning = tuning.measured(rate_at(tuning.limit))
    return seen


@pytest.mark.parametrize(
    ("rate_at", "most", "expected"),
    [
        (lambda limit: limit, 256, [32, 64, 128, 256, 256, 256]),
        (lambda limit: limit, 100, [32, 64, 100, 100, 100, 100]),
        (lambda limit: limit, 8, [8, 8, 8, 8, 8, 8]),
        (lambda limit: 5, 256, [32, 64, 32, 64, 32, 64]),
        (lambda limit: min(limit, 70), 256, [32, 64, 128, 64, 128, 64]),
        (lambda limit: min(limit, 100), 256, [32, 64, 128, 256, 128, 256]),
        (lambda limit: 1 / limit, 256, [32, 64, 32, 64, 32, 64]),
    ],
)
def test_limit_doubles_while_throughput_rises(rate_at, most, expected):
    assert limits(rate_at, most, len(expected)) == expected


@pytest.mark.parametrize(("size", "first"), [(0, 64), (2**14, 64), (8 * MIB, 32), (16 * MIB, 16), (2**40, 16)])
def test_more_requests_begin_where_they_are_small(size, first):
    (link := Link(256, is_fixed=False)).expect(size)
    (fixed := Link(5)).expect(size)
    assert (link.limit, fixed.limit) == (first, 5)


def test_trials_that_fail_become_rare_and_one_that_succeeds_is_followed_at_once():
    tuning, waits = Tuning.up_to(256), []
    for _ in range(9):
        trial = tuning.measured(1)
        assert trial.wait == 0
        waits.append((tuning := trial.measured(1)).wait)
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 16, LONGEST_REST, LONGEST_REST]
    assert tuning.measured(1).measured(2).measured(2).wait == 0.25


def test_throttling_halves_the_limit_down_to_one_from_where_it_grows_again():
    tunings = list(
        itertools.accumulate(range(7), lambda tuning, _: tuning.throttled(), initial=Tuning.up_to(256, 8 * MIB))
    )
    assert [tuning.limit for tuning in tunings] == [32, 16, 8, 4, 2, 1, 1, 1]
    assert tunings[-1].measured(1).measured(2).limit == 4


@pytest.mark.parametrize(
    ("mib_in_each_fifth_of_a_second", "expected"),
    [
        ([100, 30, 6, 6], [False, False, True, True]),
        ([0, 0, 100, 0], [False, False, False, True]),
        ([15, 23, 22, 23], [False, False, False, False]),
        ([8, 0, 8, 0], [False, False, False, False]),
    ],
)
def test_buffer_on_the_way_is_told_from_a_link_that_is_full_or_slow(mib_in_each_fifth_of_a_second, expected):
    opening, seen = Opening(0), []
    for number, mib in enumerate(mib_in_each_fifth_of_a_second, 1):
        opening.unanswered += mib * MIB
        seen.append(opening.is_buffered(32, number * 0.21))
    assert seen == expected


def test_refusals_of_requests_that_were_sent_together_halve_the_limit_once():
    link, together = Link(16), threading.Barrier(16, timeout=30)

    def refused(_):
        with link.turn():
            together.wait()
        link.throttled()

    with Workers(link=link) as workers:
        workers.files(refused, range(16))
    assert link.limit == 8


def test_request_of_another_transfer_does_not_wait_for_the_end_of_this_one():
    link, order, is_held = Link(1), [], threading.Event()

    def transfer():
        for number in range(3):
            with link.turn():
                is_held.set()
                wait_for(lambda: link._line or order, "the other request to wait")
                order.append(number)

    (thread := threading.Thread(target=transfer)).start()
    is_held.wait()
    with link.turn():
        order.append("other")
    thread.join()
    assert order == [0, "other", 1, 2]


def test_failure_ends_the_parts_that_are_under_way():
    link, has_begun = Link(4), threading.Event()

    def work(number):
        if number:
            has_begun.wait()
            raise KeyError(number)
        while True:
            under_way(link, 1)
            has_begun.set()

    with pytest.raises(KeyError), Workers(link=link) as workers:
        workers.parts(work, range(2))
    assert link._threads == 0


def test_progress_moves_within_a_part_and_is_whole_only_at_its_end(monkeypatch):
    monkeypatch.setattr("trainflow.store.workers.REPORT_SECONDS", 0)
    link, reports = Link(1), []
    with Workers(10, lambda done, _: reports.append(done), link) as workers:
        for _ in range(4):  # The part is sent twice.
            under_way(link, 5)
        workers.advance(10)
    assert reports == [5, 9, 9, 9, 10]


def test_work_is_done_where_no_more_threads_may_start(monkeypatch):
    start, allowed = threading.Thread.start, iter(range(2))

    def limited(thread):
        if next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    with Workers(link=(link := Link(8))) as workers:
        squares = workers.files(lambda n: workers.parts(lambda m: time.sleep(0.001) or m * n, [n, 0])[0], range(50))
    assert squares == [n * n for n in range(50)]
    assert link._threads == 0


@pytest.mark.parametrize(
    ("settings", "open_files", "most"),
    [({}, 10**6, 256), ({}, 1024, 128), ({"concurrency": 5}, 10**6, 5), ({"max_bandwidth": "1M"}, 10**6, 4)],
)
def test_most_requests_fit_the_open_files_and_the_bandwidth(monkeypatch, settings, open_files, most):
    monkeypatch.setattr(links.resource, "getrlimit", lambda _: (open_files, open_files))
    assert link_to(os.urandom(4).hex(), Connection(**settings), is_measured=True)._tuning.most == most


@pytest.mark.parametrize(
    ("size", "total", "mib"),
    [(8, 384, 5), (400, 400, 5), (1000, 1000, 7), (512, 2048, 16), (8, 10**6, 16), (10**6, 10**6, 100)],
)
def test_files_of_a_small_upload_are_cut_smaller(monkeypatch, size, total, mib):
    monkeypatch.setattr("trainflow.store.content.PART_SIZE", 16 * MIB)
    assert part_size_for(size * MIB, total * MIB) == mib * MIB


def test_bandwidth_is_never_passed_up_or_down(url, tmp_path):
    store = RunStore(url, Access(Connection(max_bandwidth="8M/s")))
    checkpoint = make_checkpoint(tmp_path, 1, {"large": 2 * MIB, **{f"{n}": MIB // 16 for n in range(32)}})
    began = time.monotonic()
    manifest = publish(store, checkpoint).manifest
    sent = time.monotonic()
    restore(store, manifest, tmp_path / "back")
    assert min(sent - began, time.monotonic() - sent) > 4 / 8 - 0.06
    assert tree(tmp_path / "back") == tree(checkpoint.path)


def many_files(folder, count, size=200_000):
    return make_checkpoint(folder, 1, {f"part-{number}": size for number in range(count)})


def gathering(proxy, count):
    """Hold each request for a part until so many are in flight. Gives how many each one met."""
    met, are_there = [], threading.Event()

    def hold(request):
        if "/part-" in request.path:
            met.append(len(proxy.in_flight))
            if met[-1] >= count:
                are_there.set()
            assert are_there.wait(60)

    proxy.fault = hold
    return met


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 3, 40])
def test_concurrency_fixes_the_number_for_upload_restore_and_verify(proxy, tmp_path, number):
    store = RunStore(proxy.store.url, Access(Connection(concurrency=number)))
    checkpoint = many_files(tmp_path, number + 12)
    for work in (
        lambda: publish(store, checkpoint),
        lambda: restore(store, store.newest(), tmp_path / "back"),
        lambda: verify(store, store.newest(), deep=True),
    ):
        met = gathering(proxy, number)
        work()
        assert max(met) == number


@pytest.mark.slow
def test_requests_grow_on_a_link_where_each_connection_is_slow(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    RunStore(url := f"s3://{minio.new_bucket()}/run").backend.write("there", b"")
    with narrow_link(minio.endpoint, milliseconds=500) as narrow:
        monkeypatch.setenv("AWS_ENDPOINT_URL", narrow.endpoint)
        backend = RunStore(url).backend

        def has_grown_twice(_):
            if backend.link.limit < 4 * FIRST:
                backend.stat("there")
            else:
                raise StopIteration

        with pytest.raises(StopIteration), backend.workers() as workers:
            workers.files(has_grown_twice, range(1000))


def test_requests_stop_growing_on_a_link_that_is_full():
    link, wire, seen = Link(256, is_fixed=False), Bandwidth(MIB), [FIRST]

    def request(_):
        with link.turn():
            wire.spend(MIB // 50)
            under_way(link, MIB // 50)
        if link.limit < max(seen):
            raise StopIteration
        seen.append(link.limit)

    with pytest.raises(StopIteration), Workers(link=link) as workers:
        workers.files(request, range(2000))
    assert max(seen) <= 4 * FIRST


@pytest.mark.slow
def test_upload_backs_off_to_what_a_throttling_store_admits(proxy, tmp_path):
    admitted = threading.BoundedSemaphore(8)

    def throttle(request):
        if not admitted.acquire(blocking=False):
            return "throttle"
        time.sleep(0.02)
        return admitted.release()

    proxy.fault, checkpoint = throttle, many_files(tmp_path, 200)
    publish(proxy.store, checkpoint)
    assert 0 < len(proxy.faults) < 150
    assert stored(proxy.store, "opt_step-1") == tree(checkpoint.path)
