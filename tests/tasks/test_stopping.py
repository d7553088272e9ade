"""Work that repeats beside a flow ends with it."""

import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest

from tasks.policy import stopping
from tasks.policy.stopping import last_rounds, last_rounds_awaited, repeating
from tasks.supervision import supervised
from tests.support.waiting import wait_for


class Round:
    """One that is under way until it is answered."""

    def __init__(self):
        self.thread, self.answered = None, threading.Event()

    def __call__(self):
        self.thread = threading.current_thread()
        self.answered.wait(60)
        return 600


@pytest.fixture
def work(monkeypatch):
    monkeypatch.setattr(stopping, "LAST_ROUND_SECONDS", 30)
    yield (work := Round())
    work.answered.set()
    work.thread.join()


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ValueError])
def test_round_that_is_under_way_ends_before_the_flow_does(work, ending, monkeypatch):
    monkeypatch.setattr("tasks.supervision.history", lambda _: [])
    with suppress(KeyboardInterrupt, ValueError), supervised(), repeating(work):
        wait_for(lambda: work.thread)
        threading.Timer(0.3, work.answered.set).start()
        if ending:
            raise ending
    assert not work.thread.is_alive()


def test_round_that_is_stuck_is_left_behind_and_known_to_be(work, monkeypatch):
    monkeypatch.setattr(stopping, "LAST_ROUND_SECONDS", 0.1)
    with last_rounds_awaited(), repeating(work):
        assert wait_for(lambda: work.thread) not in last_rounds()
    assert work.thread in last_rounds()


def test_second_ctrl_c_waits_for_no_round(work, monkeypatch):
    monkeypatch.setattr(stopping, "LAST_ROUND_SECONDS", 600)
    with pytest.raises(KeyboardInterrupt), last_rounds_awaited(), repeating(work):
        wait_for(lambda: work.thread)
        try:
            raise KeyboardInterrupt
        finally:
            raise KeyboardInterrupt
    assert work.thread.is_alive()


def test_round_is_still_known_after_a_ctrl_c_in_the_wait_for_it(work, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    main = threading.main_thread().ident

    def interrupt_the_wait():
        wait_for(lambda: sys._current_frames()[main].f_code.co_name in {"join", "_wait_for_tstate_lock"})
        signal.pthread_kill(main, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), last_rounds_awaited(), repeating(work):
        wait_for(lambda: work.thread)
        threading.Thread(target=interrupt_the_wait).start()
    assert work.thread in last_rounds()


def test_ctrl_c_while_the_thread_starts_still_stops_it(work, monkeypatch):
    def interrupted(thread):
        threading.Thread.start(thread)
        wait_for(lambda: work.thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(stopping._Repeater, "start", interrupted)
    with pytest.raises(KeyboardInterrupt), ExitStack() as block:
        block.enter_context(repeating(work))
    assert work.thread in last_rounds()


SLOW_EXIT = """
import threading, types
from tasks.policy import heartbeats

heartbeats.HEARTBEAT_SECONDS, heartbeats._beat = 0.01, lambda _: None
heartbeats._beating[0] = types.SimpleNamespace(state=None)
(beating := threading.Thread(target=heartbeats._keep_beating, args=[0], daemon=True)).start()
threading._register_atexit(lambda: beating.join(20) or print(beating.is_alive()))  # Where Prefect's senders stop.
"""


@pytest.mark.slow
def test_heartbeats_end_as_soon_as_python_begins_to_shut_down():
    assert subprocess.check_output([sys.executable, "-c", SLOW_EXIT], text=True) == "False\n"
