"""The members of a sweep that release d90eef9 launched."""

import json
import os

from tests.release.freeze import ROOT
from trainflow.jobs.watch import Phase
from trainflow.runs.registry import find_runs
from trainflow.runs.sweeps import swept_values


def test_members_have_their_values_and_are_dropped_by_them(released, trainflow_cli):
    config = ROOT / "sweep" / "experiment.yaml"
    assert [swept_values(run) for run in find_runs(str(config))] == [{"trainer.params.lr": 1}, {"trainer.params.lr": 2}]
    [row] = json.loads(trainflow_cli("drop", f"{config}:lr=2", "--json").stdout)["runs"]
    assert (row["state"], row["swept"]) == ("dropped", {"trainer.params.lr": 2})


def test_its_runner_takes_a_drop_for_a_cancel(prefect_server, old_code, project):
    project.script(hold=2)
    flow = project.start(env=os.environ | old_code)
    project.await_hold()
    flow.kill()
    project.jobs.drop(1, wish_after="stop")  # The record alone, with no signal to the job.
    assert project.await_end().phase is Phase.DROPPED and project.outcomes() == ["cancelled"]
