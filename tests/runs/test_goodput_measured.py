import json
import math
import random
import time
from array import array
from dataclasses import replace

import pytest

from tests.support.made_up_run import MadeUpRun
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.divergence import Divergence
from trainflow.lifecycle.report import findings, goodput_table, parts_table, write_timeline
from trainflow.runs.goodput import Use
from trainflow.runs.goodput.kept import newest_kept


def parts(run, **options):
    found = run.goodput(**options)
    return {str(use): round(found.seconds(use), 3) for use in Use if round(found.seconds(use), 3)}


def test_each_part_of_a_run_with_a_crash_a_pause_and_a_hang():
    run = MadeUpRun().start(queued=100).train(50, save_every=20).wait(40).train(7).wait(3).end(Outcome.CRASHED)
    run.start(startup=20).train(25, save_every=20).wait(600).end(Outcome.HUNG, quiet_since=run.clock - 600)
    run.start(startup=20).train(40, save_every=20).wait(2).end()
    assert parts(run) == {
        "queued": 100,
        "starting": 70,
        "productive": 100,
        "saving": 25,
        "slow": 40,
        "lost": 17 + 5,
        "hung": 600,
        "ending": 3 + 2,
    }
    found = run.goodput()
    assert (found.steps(Use.PRODUCTIVE), found.steps(Use.LOST), found.save_seconds) == (100, 22, 5)


def test_steps_between_two_logged_ones_are_counted_at_the_usual_pace():
    run = MadeUpRun(log_every=10).start().train(97, save_every=45).end(Outcome.CRASHED)
    run.start().train(33).save().wait(2).end(Outcome.STOPPED)
    assert parts(run) == {"starting": 60, "productive": 123, "saving": 15, "lost": 7, "ending": 2}


def test_save_in_the_background_costs_only_what_it_held_training_up():
    run = MadeUpRun().start().train(75, save_every=20, holds=2, goes_on_for=9.5).end(Outcome.CRASHED)
    assert parts(run) == {"starting": 30, "productive": 60, "saving": 6, "lost": 15}
    run.start().train(20).save(holds=2, goes_on_for=9.5).wait(9.5).end()
    assert parts(run)["saving"] == 6 + 11.5


def test_save_that_completes_in_the_background_after_the_last_logged_step_is_no_long_one():
    run = MadeUpRun(log_every=20).start().train(219, save_every=100, holds=2, goes_on_for=15).end(Outcome.CRASHED)
    assert parts(run)["saving"] == 4


def test_pause_after_a_save_is_complete_is_not_the_saves():
    run = MadeUpRun().start().train(20).save().wait(60).train(20).end()
    assert parts(run) == {"starting": 30, "productive": 40, "saving": 5, "slow": 60}


def test_step_that_is_logged_after_its_save():
    run = MadeUpRun().start().train(20).save()
    run.traces[-1].times[-1] = run.clock
    assert parts(run.train(20).end()) == {"starting": 30, "productive": 40, "saving": 5}


def test_saves_that_count_epochs_are_placed_at_the_next_logged_step():
    run = MadeUpRun(log_every=20).start().train(230, save_every=115).end()
    run.saves = [replace(save, logged_step=step) for save, step in zip(run.saves, (120, 221), strict=True)]
    assert parts(run) == {"starting": 30, "productive": 230, "saving": 10}


def test_rollback_into_an_earlier_attempts_work():
    run = MadeUpRun().start().train(65, save_every=20).end(Outcome.CRASHED)
    run.start().train(30, save_every=20).end(Outcome.DIVERGED, back_to=40, divergence=Divergence(2, "NaN", 55, 56, 90))
    expected = {"starting": 60, "productive": 40, "saving": 20, "lost": 5, "rolled back": 20 + 30}
    assert parts(run) == expected  # Before any later attempt says so.
    run.start().train(60).end()
    assert parts(run) == expected | {"starting": 90, "productive": 100}


def test_skipped_steps_are_neither_the_usual_pace_nor_part_of_the_start():
    run = MadeUpRun().start().train(10).save().train(30).end(Outcome.CRASHED, divergence=Divergence(1, "", 10, 11, 400))
    run.start().skip(100).train(290, pace=0.01).train(20).end()
    found = parts(run)
    assert run.goodput().step_seconds == pytest.approx(1)
    assert "slow" not in found and found["starting"] == pytest.approx(60, abs=1)


def test_fall_back_is_known_from_an_attempt_that_has_logged_nothing_yet():
    run = MadeUpRun().start().train(65, save_every=20).end(Outcome.CRASHED).start(back_to=40, startup=1)
    assert parts(run) == {"starting": 31, "productive": 40, "saving": 15, "rolled back": 20, "lost": 5}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param([(None, 3), (3, 5)], [3, math.inf], id="it goes on"),
        pytest.param([(None, 3), (3, 3), (2, 4)], [2, 2, math.inf], id="it falls back"),
        pytest.param([(None, 3), (None, None), (3, 5)], [3, 3, math.inf], id="an attempt finds the disk purged"),
        pytest.param([(None, 3), (2, 2), (3, 5)], [3, 3, math.inf], id="what was set aside is taken back"),
        pytest.param([(None, 3), (None, 1)], [-1, math.inf], id="it goes back to the start"),
    ],
)
def test_newest_kept_checkpoint(steps, expected):
    attempts = [Attempt(n, 1, 1, "7", 0, resume_step=a, last_step=b, ended=1) for n, (a, b) in enumerate(steps, 1)]
    assert [limit for _, limit in sorted(newest_kept(attempts, []).items())] == expected


def test_resize_and_change_of_settings_are_no_slowdown():
    run = MadeUpRun().start().train(100).save().end(Outcome.STOPPED)
    run.start(tasks=4).train(50, pace=2).save().end(Outcome.STOPPED).start().train(50, pace=3).end()
    assert "slow" not in parts(run, changed_after=[2])
    assert parts(run)["slow"] == 49 * 2


@pytest.mark.parametrize("log_every", [1, 10])
def test_noise_is_not_slow_and_a_lasting_fall_is(log_every):
    run = MadeUpRun(log_every, noise=0.05).start().train(6000, save_every=500)
    assert parts(run).get("slow", 0) < 3
    found = parts(run.train(3000, pace=1.3, save_every=500).train(12000, save_every=500).end())
    assert found["slow"] == pytest.approx(900, rel=0.1) and found["productive"] == pytest.approx(21000, rel=0.005)
    assert found["saving"] == pytest.approx(run.spent["saving"], rel=0.03)


def test_live_attempt_has_not_lost_what_it_has_not_saved():
    run = MadeUpRun().start().train(27, save_every=20).wait(0.5)
    assert parts(run) == {"starting": 30, "productive": 20, "saving": 5, "not saved yet": 7.5}


def test_last_save_of_a_job_that_was_killed_before_recording_it():
    run = MadeUpRun().start().train(47, save_every=20).end(Outcome.LOST)
    run.saves.pop()
    assert parts(run) == {"starting": 30, "productive": 40, "saving": 10, "lost": 7}


def test_points_without_a_time_still_count_as_steps():
    run = MadeUpRun().start().train(50).end()
    for place in 0, 1, 20, 21, 49:
        run.traces[0].times[place] = math.nan
    assert parts(run) == {"starting": 30, "productive": 50}


def test_save_at_every_logged_step_leaves_the_estimates():
    found = MadeUpRun(log_every=10).start().train(100, save_every=10).end().goodput()
    assert found.method(Use.PRODUCTIVE).startswith("estimate") and "largest_losses" not in found.to_json()


def test_run_with_and_without_a_curve_says_how_each_part_is_known():
    run = MadeUpRun().start().train(45, save_every=20).end(Outcome.CRASHED).start().train(60, save_every=20).end()
    run.traces.pop(0)
    found = run.goodput()
    known = {row["time spent"]: row["how it is known"] for row in goodput_table(found)}
    assert known["saving"].startswith("measured: ") and known["lost"].startswith("estimate: ")
    assert known["productive"].startswith("measured, but 57% is an estimate") and known["queued"] == "recorded"
    assert "of 1 of the attempts" in findings(found)[1]
    assert parts_table(json.loads(json.dumps(found.to_json()))) == goodput_table(found)


@pytest.mark.parametrize("seed", range(30))
def test_parts_add_up_whatever_the_clocks_say(seed):
    chance = random.Random(seed)
    run = MadeUpRun(chance.choice([1, 3, 10]), noise=0.3)
    for _ in range(6):
        run.start(back_to=chance.choice([None, None, 20])).train(
            chance.randrange(60), save_every=chance.randrange(1, 30)
        )
        run.wait(chance.random()).end(chance.choice(list(Outcome)))
        times = run.traces[-1].times
        run.traces[-1].times = array(
            "d", (chance.choice([when, when, when + 50, when - 50, math.nan]) for when in times)
        )
    found = run.goodput()
    assert all(a.end == b.start < b.end for a, b in zip(found.stretches, found.stretches[1:], strict=False))
    assert math.isclose(sum(part["seconds"] for part in found.to_json()["parts"].values()), run.clock - 1000)


def test_long_run_is_measured_and_drawn_in_seconds(tmp_path):
    run = MadeUpRun(noise=0.02)
    for number in range(400):
        run.start().train(3030, pace=1.2 if number % 10 == 0 else 1, save_every=60).end(Outcome.CRASHED)
    began = time.process_time()
    found = run.goodput()
    write_timeline(type("Run", (), {"name": "long", "reports": tmp_path}), found, [])
    assert time.process_time() - began < 20
    assert (found.steps(Use.PRODUCTIVE), found.steps(Use.LOST), len(run.saves)) == (1_200_000, 12_000, 20_000)
    assert found.seconds(Use.SLOW) == pytest.approx(40 * 3030 * 0.2, rel=0.02)


def test_attempt_whose_steps_were_read_only_at_first_is_estimated():
    run = MadeUpRun().start().train(100)
    for _ in range(10):
        run.wait(1000).skip(1000).save()
    goodput = run.end().goodput()
    assert not goodput.timings and goodput.seconds(Use.PRODUCTIVE) > 0.99 * goodput.wall


@pytest.mark.parametrize("holds", [0, 0.5])
def test_no_interval_is_advised_that_is_shorter_than_a_save_takes(holds):
    run = MadeUpRun().start().train(3500, save_every=1000, holds=holds, goes_on_for=200).end(Outcome.CRASHED)
    assert run.goodput().best_interval == pytest.approx(200 + holds)
