import heapq
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainflow.testrun.history import Timings
from trainflow.testrun.schedule import FileQueue, deal, order


def log_normal(seed):
    generator = random.Random(seed)
    return {f"{number}.py": generator.lognormvariate(0, 1.5) for number in range(200)}


def simulate(timings, slots, divisible, batch_size=None):
    """Returns the batches, and when the last one ends."""
    queue = FileQueue(order(list(timings.durations), timings), timings, batch_size, None)
    free_at, taken = [0.0] * slots, []
    while queue:
        now = heapq.heappop(free_at)
        taken.append(queue.take([moment - now for moment in free_at], divisible))
        heapq.heappush(free_at, now + timings.startup + sum(timings.durations[file] for file in taken[-1]))
    return taken, max(free_at)


def test_new_files_come_first_and_then_the_longest():
    assert order(["short", "long", "new"], Timings({"short": 1, "long": 9})) == ["new", "long", "short"]


def test_a_seed_gives_the_same_order_whatever_the_history():
    files = list(log_normal(0))
    assert order(files, Timings(), seed=7) == order(files[::-1], Timings(log_normal(1)), seed=7)
    assert order(files, Timings(), seed=7) != order(files, Timings(), seed=8)


def test_a_busy_slot_is_dealt_less():
    assert deal(["a", "b", "c"], Timings({"a": 3, "b": 2, "c": 2}), [0, 4]) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("divisible", [True, False])
@pytest.mark.parametrize("slots", [4, 8])
@pytest.mark.parametrize("startup", [0, 1])
def test_with_history_the_plan_is_near_the_lower_bound(slots, startup, divisible):
    for seed in range(10):
        durations = log_normal(seed)
        _, end = simulate(Timings(durations, startup), slots, divisible)
        assert end <= 1.05 * (startup + max(sum(durations.values()) / slots, *durations.values()))


@given(st.lists(st.floats(0, 100), min_size=1, max_size=30), st.integers(1, 9), st.booleans(), st.integers(1, 40))
def test_every_file_is_taken_once(seconds, slots, divisible, batch_size):
    durations = {str(number): value for number, value in enumerate(seconds)}
    taken, _ = simulate(Timings(durations, 1.0), slots, divisible, batch_size)
    assert sorted(file for batch in taken for file in batch) == sorted(durations)
    assert max(map(len, taken)) <= batch_size


def test_a_batch_that_shows_no_progress_fits_into_the_timeout():
    timings = Timings(dict.fromkeys("abcdefgh", 10.0), startup=1.0)
    assert FileQueue(list("abcdefgh"), timings, None, timeout=50).take([], divisible=False) == ["a", "b"]


@pytest.mark.parametrize(
    ("startup", "busy_for", "taken"), [(0, 8, ["c", "d"]), (0, 60, ["b", "c", "d"]), (4, 8, ["d"]), (7, 8, [])]
)
def test_a_free_slot_takes_over_only_what_ends_the_run_sooner(startup, busy_for, taken):
    queue = FileQueue(list("abcd"), Timings(dict.fromkeys("abcd", 2.0), startup), None, None)
    assert queue.take_over(["b", "c", "d"], busy_for) == taken
