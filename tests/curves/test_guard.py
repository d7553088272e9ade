import math
import pickle

import pytest

from benchmarks import divergence_curves as curves
from benchmarks.divergence import first_alarm
from trainflow.curves.guard import Guard

NAN, INF = math.nan, math.inf


def flat(count, level=2.0):
    return [level + 0.01 * (index % 2) for index in range(count)]


def feed(losses, spike=1.5, patience=40):
    """The first step is 1."""
    guard = Guard(spike, patience)
    return guard, [alarm for step, loss in enumerate(losses, 1) if (alarm := guard.add(step, loss))]


def steps_of(alarms):
    return [(alarm.last_good, alarm.first_bad, alarm.found_at) for alarm in alarms]


HEALTHY = {
    "one NaN": [*flat(100), NAN],
    "nine NaNs in a row": flat(100) + [NAN] * 9,
    "a NaN in every eight": flat(100) + [NAN, *flat(7)] * 50,
    "39 NaNs at the start": [NAN] * 39,
    "a spike of 39": flat(100) + flat(39, 20),
    "a spike that takes long to come back": flat(100) + [2 + 6 * math.exp(-ago / 80) for ago in range(400)],
    "data that is harder": flat(100) + flat(200, 2.8),
    "data that is easier": flat(100, 8),
    "a loss that is rounded to zero": [0.0] * 100 + [0.0002] * 100,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_gives_no_alarm_and_ends_good(name):
    losses = HEALTHY[name] + ([0.0] * 100 if "zero" in name else flat(100))
    guard, alarms = feed(losses)
    assert alarms == []
    assert guard.at_the_end() is None
    assert guard.last_good >= len(losses) - 1


DIVERGED = {
    "ten NaNs in a row": (flat(100) + [NAN] * 10, [(100, 101, 110)]),
    "NaN for good": (flat(100) + [NAN] * 500, [(100, 101, 110)]),
    "minus infinity": (flat(100) + [-INF] * 10, [(100, 101, 110)]),
    "NaN from the start": ([NAN] * 100, [(0, 1, 40)]),
    "a spike that ends in NaN": (flat(100) + flat(20, 9) + [NAN] * 10, [(100, 101, 130)]),
    "two NaNs in every three": (flat(100) + [NAN, NAN, 2.0] * 200, [(100, 101, 140)]),
    "a jump": (flat(100) + flat(500, 7), [(100, 101, 140)]),
    "a jump of a negative loss": (flat(100, -2) + flat(500, -0.5), [(100, 101, 140)]),
    "an oscillation": (flat(100) + [9.0, 2.0] * 250, [(100, 101, 141)]),
    "a blow-up": (flat(100) + [4 * 1.1**ago for ago in range(500)], [(100, 101, 140)]),
    "a jump after a jump": (flat(100) + flat(200, 7) + flat(200, 20), [(100, 101, 140), (300, 301, 340)]),
    "NaN after a jump": (flat(100) + flat(200, 7) + [NAN] * 10, [(100, 101, 140), (300, 301, 310)]),
    "NaN twice": ((flat(100) + [NAN] * 20) * 2, [(100, 101, 110), (220, 221, 230)]),
}


@pytest.mark.parametrize("name", DIVERGED)
def test_each_divergence_gives_one_alarm_with_its_steps(name):
    losses, expected = DIVERGED[name]
    assert steps_of(feed(losses)[1]) == expected


@pytest.mark.parametrize(
    ("after", "what"),
    [
        ([NAN] * 10, "the loss has been NaN or infinite since step 101"),
        ([NAN, NAN, 2.0] * 20, "the loss has often been NaN or infinite since step 101"),
        ([7.0] * 40, "the loss rose from 2 at step 101, and is still 7 at step 140"),
    ],
)
def test_alarm_says_what_happened(after, what):
    assert [alarm.what for alarm in feed([2.0] * 100 + after)[1]] == [what]


def test_ramp_counts_from_before_it_became_high():
    [alarm] = feed(flat(100) + [2 + ago / 20 for ago in range(1, 51)])[1]
    assert alarm.last_good == 100
    assert alarm.first_bad > 120


def test_spike_that_falls_for_ever_without_coming_back_is_a_divergence():
    [alarm] = feed(flat(100) + [4 + 1000 * math.exp(-ago / 100) for ago in range(500)])[1]
    assert alarm.last_good == 100
    assert 500 <= alarm.found_at <= 505


def test_last_good_follows_a_loss_that_rises_slowly():
    guard, alarms = feed([2 + index / 1000 for index in range(1000)])
    assert (guard.last_good, alarms) == (900, [])


def test_without_spike_only_nan_counts():
    losses = flat(100) + flat(100, 50) + [NAN] * 10
    assert steps_of(feed(losses, spike=None)[1]) == [(200, 201, 210)]


@pytest.mark.parametrize("patience", [10, 11, 25, 400])
def test_patience_sets_both_delays(patience):
    assert feed(flat(100) + flat(500, 7), patience=patience)[1][0].found_at == 100 + patience
    assert feed(flat(100) + [NAN] * 500, patience=patience)[1][0].found_at == 100 + patience // 4


@pytest.mark.parametrize(
    ("losses", "is_told", "expected"),
    [
        ([*flat(100), NAN], False, [(100, 101, 101)]),
        ([*flat(49), NAN, *flat(50), NAN], False, []),
        ([*flat(49), NAN, *flat(50), NAN], True, [(100, 101, 101)]),
        ([*flat(49), NAN, *flat(50), NAN, NAN], False, [(100, 101, 102)]),
        (flat(100) + [NAN] * 10, False, []),
        (flat(100), True, []),
        ([], False, []),
    ],
)
def test_last_nan_stays_unless_the_trainer_is_known_to_get_over_one(losses, is_told, expected):
    alarm = feed(losses)[0].at_the_end(is_told)
    assert steps_of([alarm] if alarm else []) == expected


def test_nan_is_for_good_only_until_a_finite_loss():
    guard, _ = feed(flat(100) + [NAN] * 10)
    assert guard.is_nan_for_good
    guard.add(111, 2.0)
    assert not guard.is_nan_for_good


def test_losses_near_the_largest_float_give_an_alarm():
    assert steps_of(feed(flat(100) + [1e308, 1.7e308] * 200)[1]) == [(100, 101, 140)]


@pytest.mark.parametrize("pattern", [[2.0], [NAN], [NAN, 2.0], [NAN, 2.0, 2.0], [9.0, 2.0, 2.0]])
def test_memory_does_not_grow(pattern):
    guard, _ = feed(flat(100) + pattern * 5000)
    assert len(pickle.dumps(guard)) < 6000


def test_seeded_healthy_curves_give_no_alarm():
    assert [seed for seed in range(40) if first_alarm(curves.healthy(seed).losses())] == []


@pytest.mark.parametrize("divergence", curves.DIVERGENCES)
def test_seeded_divergences_are_caught_within_50_logged_steps(divergence):
    for case in (curves.diverged(seed, divergence) for seed in range(16)):
        alarm = first_alarm(case.curve.losses())
        assert alarm.found_at >= case.onset
        if not curves.is_blurred(case):
            assert alarm.found_at < case.onset + 50
            assert alarm.last_good < case.plain_from
