"""Telling Retry, Resume and Prefect's own repeats apart, and what each makes of a launch."""

import time

import pytest
from prefect.client.schemas.objects import StateType

from tasks.policy.history import Occasion, start_after
from trainflow.runs.again import request_again
from trainflow.runs.launch import Mode, Request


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
