import math
from itertools import accumulate
from random import Random

import pytest

from trainflow.curves.speed import Slowdown, SpeedWatch


def feed(seconds, usual=None, every=1, untimed=()):
    """Step 0 is logged at time 0, and each later one takes its `seconds`."""
    watch, found = SpeedWatch(3, usual), []
    for index, time in enumerate(accumulate(seconds, initial=0.0)):
        found.append(watch.add(index * every, math.nan if index in untimed else time))
    return watch, list(filter(None, found))


def noisy(count, pace, seed=0):
    random = Random(seed)
    return [pace * random.lognormvariate(0, 0.1) for _ in range(count)]


STEADY = {
    "noise": noisy(5000, 2),
    "noise on quick steps": noisy(20_000, 0.02),
    "saves": ([2.0] * 9 + [60.0]) * 100,
    "a pause after every other step": [2.0, 20.0] * 300,
    "an evaluation of an hour": [2.0] * 200 + [3600.0] + [2.0] * 200,
    "a slow start": [90.0, 20.0, 5.0] + [2.0] * 200,
    "a few slow steps": [2.0] * 200 + [20.0] * 10 + [2.0] * 200,
    "five slow minutes in a long run": [2.0] * 5000 + [4.0] * 75 + [2.0] * 200,
    "a fall of a fifth": [2.0] * 200 + [2.4] * 500,
    "a rise in speed": [2.0] * 200 + [1.0] * 500,
}


@pytest.mark.parametrize("name", STEADY)
def test_passing_delays_are_no_slowdown(name):
    assert feed(STEADY[name])[1] == []


@pytest.mark.parametrize("every", [1, 10])
def test_lasting_fall_is_told_once_with_its_first_step(every):
    watch, found = feed([20.0] * 200 + [30.0] * 1000, every=every)
    assert found == [Slowdown(3, 200 * every, 20 / every, 30 / every)]
    assert watch.usual == 30 / every


@pytest.mark.parametrize("seed", range(10))
def test_fall_is_found_under_noise(seed):
    [found] = feed(noisy(300, 2, seed) + noisy(500, 3.2, seed + 100))[1]
    assert found.step == pytest.approx(300, abs=3)
    assert (found.before, found.after) == pytest.approx((2, 3.2), rel=0.1)


def test_fall_is_found_between_saves():
    [found] = feed(([2.0] * 9 + [60.0]) * 20 + ([4.0] * 9 + [60.0]) * 20)[1]
    assert found.step == pytest.approx(200, abs=1)
    assert found.after == 4


def test_second_fall_is_measured_from_the_first():
    assert feed([2.0] * 200 + [3.0] * 200 + [6.0] * 200)[1] == [Slowdown(3, 200, 2, 3), Slowdown(3, 400, 3, 6)]


def test_attempt_that_is_slow_from_its_start_is_found_only_by_the_usual_speed():
    assert feed([3.0] * 100, usual=2.0)[1] == [Slowdown(3, 0, 2, 3)]
    assert feed([3.0] * 100)[1] == []


@pytest.mark.parametrize("untimed", [range(50), range(100, 150), [400]])
def test_steps_without_a_time_are_passed_over(untimed):
    watch, found = feed([2.0] * 200 + [4.0] * 200, untimed=untimed)
    assert found == [Slowdown(3, 200, 2, 4)]
    assert watch.steps_per_second == pytest.approx(0.25, rel=0.01)


@pytest.mark.parametrize(("seconds", "untimed"), [([], ()), ([0.0] * 50, ()), ([2.0] * 50, range(51))])
def test_speed_is_unknown_until_time_has_passed(seconds, untimed):
    watch, found = feed(seconds, untimed=untimed)
    assert (watch.usual, watch.steps_per_second, found) == (None, None, [])


def test_steps_per_second_count_the_saves_and_the_usual_pace_does_not():
    watch, _ = feed(([2.0] * 9 + [22.0]) * 10)
    assert (watch.usual, watch.steps_per_second) == (2, 0.25)
