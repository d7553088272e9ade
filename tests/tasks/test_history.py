"""Telling Retry, Resume and Prefect's own repeats apart, and what each makes of a launch."""

import time
from types import SimpleNamespace

import pytest
from prefect.client.schemas.objects import StateType

from tasks.policy.history import Occasion, start_after
from tests.support.waiting import wait_for
from trainflow.jobs import control
from trainflow.jobs.watch import observe
from trainflow.runs.again import request_again
from trainflow.runs.launch import Mode, Request, decide
from trainflow.runs.pausing import pause_runs, read_pause


@pytest.mark.parametrize(
    ("states", "start"),
    [
        ("scheduled pending running", Occasion.FIRST),
        ("scheduled pending crashed scheduled pending running", Occasion.FIRST),
        ("pending running failed scheduled pending running", Occasion.RETRIED),
        ("pending running cancelling cancelled scheduled pending running", Occasion.RETRIED),
        ("pending running paused failed scheduled pending running", Occasion.RETRIED),
        ("pending running paused paused scheduled pending running", Occasion.RESUMED),
        ("pending running failed scheduled running paused scheduled running", Occasion.RESUMED),
        ("pending running paused running", Occasion.FIRST),
        ("pending running crashed running", Occasion.FIRST),
        ("pending running crashed running scheduled running", Occasion.REPEATED),
        ("pending running scheduled running", Occasion.REPEATED),
        ("pending running failed scheduled running scheduled running", Occasion.REPEATED),
    ],
)
def test_why_a_flow_starts(states, start):
    assert start_after([StateType[name.upper()] for name in states.split()]) is start


@pytest.mark.parametrize("by", ["config", "run_dir"])
def test_retry_goes_on_with_the_run_that_was_made_or_makes_it(project, launch, by, prefect_server):
    project.script(steps=1)
    launch()
    request, began = Request([getattr(project, by)], mode=Mode.FRESH), time.time()
    assert request_again(request, Mode.RETRY, began) == request
    launch("--fresh")
    [made] = project.run_dir.parent.glob("toy-*")
    again = request_again(request, Mode.RETRY, began)
    assert again.mode is Mode.RETRY and list(again.configs) == [project.config if by == "config" else made]


def test_resume_starts_only_the_runs_that_the_pause_stopped(project):
    project.script(hold=1)
    project.configure(trainer={"params": {"lr": 1}}, sweep={"trainer.params.lr": [1, 2]})
    by_hand, by_pause = project.submit()
    wait_for(lambda: len(project.events("holding")) == 2, "both trainers")
    control.stop(observe([by_hand.jobs]))
    for _ in range(2):
        pause_runs(flow_run := f"flow-{by_pause.id}", [str(by_hand.folder), str(by_pause.folder)])
    control.await_ends([by_hand.jobs, by_pause.jobs])
    request = Request([project.config], accept_changes=True, resumed=read_pause(flow_run).to_resume())
    request = request_again(request, Mode.ATTACH, time.time())
    assert [launch.action for launch in decide(request).launches] == ["attach", "submit"] and not request.accept_changes


@pytest.mark.parametrize(
    ("mode", "has_launched", "expected"),
    [
        ("replace", True, "attach"),
        ("replace", False, "replace"),
        ("replace", None, "replace"),
        ("fresh", None, "attach"),
    ],
)
def test_resume_does_what_the_mode_asks_only_once(project, monkeypatch, mode, has_launched, expected):
    from flows import pretrain

    project.script(steps=1)
    monkeypatch.setattr(pretrain, "first_began", lambda: 0)
    project.submit()
    project.await_end()
    monkeypatch.setattr(pretrain, "this_start", lambda: Occasion.RESUMED)
    monkeypatch.setattr(pretrain, "flow_run", SimpleNamespace(id=f"flow-{time.time_ns()}"))
    if has_launched is not None:
        pause_runs(pretrain.flow_run.id, [], has_launched)
    assert pretrain._for_this_start(Request([project.config], mode=Mode(mode))).mode == expected
