import json
import shutil

import pytest

from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.errors import InputError
from trainflow.jobs.control import await_ends
from trainflow.jobs.folder import Wish
from trainflow.jobs.watch import Phase, observe
from trainflow.runs.launch import Action, Mode, Request, decide
from trainflow.runs.preparing import prepare
from trainflow.runs.registry import find_runs
from trainflow.runs.run import pair_folders

LR = "trainer.params.lr"


@pytest.fixture
def sweep(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "home"))
    project.configure(sweep={LR: [1, 2, 3]}, recovery={"max_failures": 1, "save_signal": "USR1"})
    project.configure(resources={"array_parallelism": 2})
    return project


def phases(runs):
    return [str(status.phase) for status in observe([run.jobs for run in runs])]


def await_holds(project, count):
    wait_for(lambda: len(project.events("holding")) == count, "the trainers to hold")


def test_attached_flow_succeeds_without_the_members_that_are_dropped(prefect_server, project, trainflow_cli):
    """One has failed before, one is training and being evaluated, and one goes on."""
    project.configure(sweep={LR: [1, 2]}, recovery={"max_failures": 1}, evaluations=[evaluation()])
    project.script(steps=2, crash={"step": 1})
    failed, _ = runs = project.submit()
    wait_for(lambda: phases(runs) == ["failed", "failed"], "the crashes")
    project.configure(sweep={LR: [1, 3, 4]})
    project.script(crash=None, hold=2, answers={"1": "wait"})

    flow = project.start("--json")
    evaluated, *_ = wait_for(lambda: [*project.folder.glob("runs/*/evaluations/*/*/*/logs/attempt-1")], "a pair")
    member = evaluated.parents[5]
    await_holds(project, 2)
    assert trainflow_cli("drop", failed.folder, member).returncode == 0
    assert [status.phase for status in observe(pair_folders(member))] == [Phase.CANCELLED]
    assert (member / "checkpoints" / "opt_step-1").is_dir()
    project.script(answers={}, hold=None)
    assert flow.wait(90) == 0
    assert sorted(phases(find_runs(str(project.config)))) == ["dropped", "dropped", "finished"]
    assert flow.said().count('"state": "dropped"') == 2

    starts = len(project.starts())
    project.configure(sweep={LR: [1, 3, 4, 5]}, evaluations=[])
    done = trainflow_cli("pretrain", project.config, "--retry", "--json")
    assert done.returncode == 0 and "not started again: 2 runs" in done.stderr
    assert sorted(run["state"] for run in json.loads(done.stdout)["runs"]) == ["dropped"] * 2 + ["finished"] * 2
    assert len(project.starts()) == starts + 1

    shutil.rmtree(failed.folder)
    done = trainflow_cli("pretrain", project.config, "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["runs"][0]["state"] == "dropped"


@pytest.mark.parametrize("options", [*({"mode": mode} for mode in Mode), {"accept_changes": True}])
def test_no_launch_of_its_sweep_starts_a_dropped_member(sweep, trainflow_cli, options):
    decision = decide(Request([sweep.config]))
    for launch in decision.launches:
        prepare(launch, None, decision.freezer)
    member = decision.launches[0].run
    assert trainflow_cli("drop", "toy:lr=1").stdout == f"{member.name} (lr=1): dropped\n"
    overrides = ["checkpoints.dir=../saves"] * ("accept_changes" in options)
    dropped, *others = decide(Request([sweep.config], overrides, **options)).launches
    assert (dropped.action, dropped.run.experiment, dropped.changes) == (Action.ATTACH, member.experiment, None)
    assert all(other.action is not Action.ATTACH for other in others)
    with pytest.raises(InputError, match="drop --undo"):
        decide(Request([member.folder], mode=Mode.RETRY))


def test_drop_is_a_cancel_to_an_earlier_runner_reaches_the_store_and_can_be_taken_back(sweep, trainflow_cli):
    sweep.script(hold=2)
    running, stopped, cancelled = runs = sweep.submit()
    await_holds(sweep, 2)
    assert trainflow_cli("cancel", cancelled.name).returncode == 0
    stopped.jobs.write_wish(Wish.STOP, 1)
    await_ends([stopped.jobs])
    assert trainflow_cli("drop", "toy", "--yes").returncode == 0
    assert phases(runs) == ["dropped"] * 3
    assert json.loads((running.jobs.records / "wish.json").read_text()).items() >= {("wish", "cancel"), ("series", 1)}
    running.jobs.write_wish(Wish.RUN, 1)
    assert running.jobs.wish(2) is Wish.CANCEL
    for command in "status", "ls":
        assert '"state": "dropped"' in trainflow_cli(command, running.store_url, "--json").stdout
    said = trainflow_cli("drop", "--undo", sweep.config).stdout.splitlines()
    assert phases(runs) == ["stopped", "stopped", "cancelled"]
    assert [line.endswith("--retry") for line in said] == [False, False, True]
    assert '"state": "stopped"' in trainflow_cli("ls", running.store_url, "--json").stdout
    assert decide(Request([sweep.config])).launches[0].action is Action.SUBMIT


def test_commands_take_several_runs_and_a_wrong_name_or_a_whole_sweep_acts_on_none(sweep, trainflow_cli):
    sweep.script(hold=2)
    runs = sweep.submit()
    first, second, third = (run.name for run in runs)
    await_holds(sweep, 2)
    for command in "cancel", "stop", "save", "drop", "prune":
        done = trainflow_cli(command, first, "tyo")
        assert done.returncode == 2 and "tyo" in done.stderr
    for names in [sweep.config], ["toy"], [first, second, third]:
        done = trainflow_cli("drop", *names)
        assert done.returncode == 2 and f"{second} (lr=2)" in done.stderr and "--yes" in done.stderr
    assert all(run.jobs.wish(1) is Wish.RUN and not run.jobs.save_request() for run in runs)
    assert trainflow_cli("cancel", third, second, third).stdout == f"{third}: cancelled\n{second}: cancelled\n"
    assert trainflow_cli("save", first, second).returncode == 2 and not runs[0].jobs.save_request()
    assert json.loads(trainflow_cli("save", first, "toy", "--json").stdout) == {"asked": [first]}


def test_members_of_an_array_are_dropped_whether_they_run_or_wait(on_slurm, slurm, trainflow_cli):
    on_slurm.configure(sweep={LR: [1, 2, 3]}, resources={"array_parallelism": 1})
    on_slurm.script(hold=2)
    running, kept, waiting = runs = on_slurm.submit()
    await_holds(on_slurm, 1)
    assert trainflow_cli("drop", running.folder, waiting.folder).returncode == 0
    assert phases([running, waiting]) == ["dropped", "dropped"]
    on_slurm.script(hold=None)
    wait_for(lambda: phases(runs) == ["dropped", "finished", "dropped"], "the other member's end")
    assert {start["run"] for start in on_slurm.starts()} == {running.name, kept.name}
