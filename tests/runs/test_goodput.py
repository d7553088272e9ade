import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.watch import Phase
from trainflow.lifecycle.report import findings
from trainflow.runs.goodput import Goodput, Use, split

SUBMISSIONS = {1: SimpleNamespace(created=0, gpus=8), 2: SimpleNamespace(created=3000, gpus=16)}
ATTEMPTS = [
    Attempt(1, 1, 1, "7", 100, first_output=160, saved=[(1, 500), (2, 900)], ended=910, outcome=Outcome.INTERRUPTED),
    Attempt(
        2, 1, 1, "7", 1000, first_output=1050, saved=[(3, 1400)], quiet_since=1600, ended=2200, outcome=Outcome.HUNG
    ),
    Attempt(3, 1, 1, "7", 2300, first_output=2340, ended=2500, outcome=Outcome.CRASHED),
    Attempt(4, 2, 1, "8", 3100, first_output=3150, saved=[(4, 3590)], ended=3600, outcome=Outcome.FINISHED),
]


def goodput(attempts, phase=Phase.FINISHED, now=5000):
    status = SimpleNamespace(phase=phase, submission=SUBMISSIONS[1])
    return Goodput(list(split(attempts, SUBMISSIONS, status, now)), attempts, save_seconds=10)


def test_every_second_has_one_use():
    found = goodput(ATTEMPTS)
    assert {str(use): found.seconds(use) for use in Use} == {
        **dict.fromkeys(["saving", "slow", "rolled back", "ending"], 0),
        "queued": 100 + 90 + 100 + 100,
        "starting": 60 + 50 + 40 + 50,
        "productive": 740 + 350 + 450,
        "not saved yet": 0,
        "lost": 10 + 200 + 160,
        "hung": 600,
        "no job": 500,
    }
    assert found.wall == 3600
    assert found.gpu_hours(*Use) == pytest.approx((8 * (810 + 1200 + 200) + 16 * 500) / 3600)
    assert (found.failures, found.between_failures) == (2, 1355)
    assert found.best_interval == pytest.approx(164.6, abs=0.1)


def test_wait_inside_the_allocation_is_no_queue_and_costs_its_gpus():
    queued, kept = goodput(ATTEMPTS), goodput([replace(one, began_in_place=one.number == 3) for one in ATTEMPTS])
    assert [kept.seconds(use) - queued.seconds(use) for use in (Use.QUEUED, Use.STARTING)] == [-100, 100]
    assert kept.gpu_hours(*Use) - queued.gpu_hours(*Use) == pytest.approx(8 * 100 / 3600)


@pytest.mark.parametrize(("save_seconds", "advice"), [(10, "every 2 min 44 s"), (0.0001, "every 1 s")])
def test_advised_interval_is_one_that_a_trainer_can_be_given(save_seconds, advice):
    assert advice in findings(replace(goodput(ATTEMPTS), save_seconds=save_seconds))[-1]


def test_live_attempt_has_not_lost_its_work_and_a_skewed_clock_makes_no_negative_time():
    live = goodput([Attempt(1, 1, 1, "7", -20, first_output=10, saved=[(1, 70)])], Phase.RUNNING, now=100)
    assert [live.seconds(use) for use in (Use.QUEUED, Use.PRODUCTIVE, Use.UNSAVED, Use.LOST)] == [0, 60, 30, 0]
    assert live.between_failures is live.best_interval is None
    assert goodput([], Phase.QUEUED, now=42).seconds(Use.QUEUED) == 42


def test_report_of_a_real_run_with_a_crash(project, trainflow_cli, prefect_server):
    project.script(crash={"step": 2, "attempts": [1]})
    for _ in range(2):
        project.submit()
        project.await_end()
    document = json.loads(trainflow_cli("report", project.run_dir, "--save-time", "1m", "--json").stdout)
    first, last = project.jobs.submission(1).created, project.jobs.attempts()[-1].ended
    assert (document["failures"], document["wall_seconds"]) == (1, pytest.approx(last - first))
    assert (project.run_dir / "reports" / "timeline.png").read_bytes().startswith(b"\x89PNG")
    shown = trainflow_cli("report", project.run_dir).stdout
    assert "Mean time between failures" in shown and "estimate" in shown
