"""A site with a real limit on submitted jobs, and with maintenance."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from flows import server
from tests.support import services
from tests.support.project import NEW_JOBS, Project, evaluation
from tests.support.waiting import wait_for
from trainflow.config.resources import Resources
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.precedence import room_for
from trainflow.jobs.waiting_line import WaitingLine
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.processes import Process
from trainflow.runs.flow_records import FlowRecord, watched_runs

pytestmark = pytest.mark.usefixtures("prefect_server")
ALL = ["opt_step-1", "opt_step-2", "opt_step-3"]


@pytest.fixture(scope="module")
def slurm_session(slurm_session):
    with services.slurm_cluster(SANDBOX_CONF="AccountingStorageEnforce=associations,qos,limits") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def own_flows(prefect_server, slurm, monkeypatch, tmp_path):
    """Other tests' runs are on other clusters, and would seem to lack a job here."""
    monkeypatch.setenv("TRAINFLOW_SERVER_DIR", str(server.folder().parent))
    monkeypatch.setenv("TRAINFLOW_HOME", str(tmp_path / "home"))
    yield
    slurm.run("scontrol", "update", "partition=low", "state=up")


@pytest.fixture
def limit(slurm):
    yield slurm.limit
    slurm.limit(-1)


def await_waiting(project):
    return wait_for(lambda: (status := project.status()).phase is Phase.WAITING and status, "the wait")


def most_jobs_at_once(folders):
    """A job counts from its submission to its attempt's end. Slurm's queue would also count those that are exiting."""
    spans = [(status.submission.created, status.attempts[-1].ended) for status in observe(folders)]
    return max(sum(submitted <= moment < ended for submitted, ended in spans) for moment, _ in spans)


def test_crash_during_maintenance_is_waited_out_shown_and_told_once(
    on_slurm, slurm, inbox, trainflow_cli, fake_command, tmp_path
):
    on_slurm.configure(recovery=NEW_JOBS)
    fake_command("sbatch", f'echo "$1" >>{tmp_path}/asked; real "$@"')
    on_slurm.configure(notify=[inbox.block], recovery={"max_failures": 1})
    on_slurm.script(hold=2, crash={"step": 3, "attempts": [1]})
    flow = on_slurm.start()
    on_slurm.await_hold()
    slurm.run("scontrol", "update", "partition=low", "state=drain")
    on_slurm.script(hold=None)
    await_waiting(on_slurm)
    [run] = json.loads(trainflow_cli("status", on_slurm.config, "--json").stdout)["runs"]
    assert run["state"] == "waiting" and "inactive or drain" in run["detail"]
    wait_for(lambda: (tmp_path / "asked").read_text().count("--test-only") >= 3, "three tries")
    slurm.run("scontrol", "update", "partition=low", "state=up")
    assert flow.wait() == 0 and on_slurm.published() == ALL
    assert on_slurm.outcomes() == ["crashed", "finished"] and on_slurm.status().submissions == 3
    assert inbox.kinds() == ["finished", "restarted", "waiting"]


def test_launch_waits_for_the_controller_and_a_later_flow_takes_the_wait_up(on_slurm, slurm):
    with slurm.without("slurmctld"):
        first = on_slurm.start()
        assert "Unable to contact" in await_waiting(on_slurm).detail
        first.kill()
        second = on_slurm.start()
        wait_for(lambda: "toy: waiting" in second.said())
    assert second.wait() == 0 and len(on_slurm.starts()) == 1


def test_run_that_slurm_has_long_said_nothing_of_is_told_of_once(
    on_slurm, inbox, trainflow_cli, fake_command, monkeypatch
):
    monkeypatch.setattr("trainflow.lifecycle.training_jobs.SILENT_SECONDS", 2)
    on_slurm.configure(notify=[inbox.block])
    on_slurm.script(hold=2)

    def outage():
        on_slurm.await_hold()
        away = fake_command("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
        wait_for(lambda: inbox.posted, "the notification")
        away.unlink()

    with on_slurm.beside_the_flow(outage):
        assert trainflow_cli("pretrain", on_slurm.config).returncode == 0
    assert inbox.kinds() == ["finished", "waiting"] and "does not answer" in inbox.posted[0]["body"]


def test_run_that_waits_can_be_cancelled_and_a_lasting_refusal_still_fails_at_once(on_slurm, slurm, trainflow_cli):
    slurm.run("scontrol", "update", "partition=low", "state=inactive")
    flow = on_slurm.start()
    await_waiting(on_slurm)
    assert "would wait" in trainflow_cli("doctor", on_slurm.config).stdout
    assert trainflow_cli("cancel", on_slurm.config).stdout.strip() == "toy: cancelled"
    assert flow.wait() == 1
    slurm.run("scontrol", "update", "partition=low", "state=up")
    done = trainflow_cli("pretrain", on_slurm.config, "--retry", "--qos", "none")
    assert done.returncode == 2 and "nvalid qos" in done.stderr
    assert on_slurm.status().phase is Phase.CANCELLED and not on_slurm.starts()


@pytest.mark.parametrize(("most", "parallelism"), [(3, 256), (4, 1)])
def test_sweep_above_the_limit_goes_in_as_room_appears(on_slurm, slurm, limit, inbox, most, parallelism):
    limit(most)
    on_slurm.script(steps=1, hold=1)
    on_slurm.configure(sweep={"trainer.params.n": list(range(7))}, notify=[inbox.block])
    on_slurm.configure(resources={"array_parallelism": parallelism})
    flow = on_slurm.start()
    at_once = min(most, parallelism)
    wait_for(lambda: len(on_slurm.events("holding")) == at_once, "the first members")
    folders = [JobFolder(path) for path in on_slurm.run_dir.parent.glob("toy-*")]
    assert [status.phase for status in observe(folders)].count(Phase.WAITING) == 7 - at_once
    assert len(slurm.queue()) == at_once
    on_slurm.script(hold=None)
    assert flow.wait() == 0
    assert len({start["run"] for start in on_slurm.starts()}) == len(on_slurm.starts()) == 7
    assert most_jobs_at_once(folders) == at_once
    assert inbox.kinds().count("waiting") == 1


def test_restore_that_a_run_waits_for_gets_the_room_that_is_kept_for_that_run(on_slurm, slurm, limit):
    on_slurm.configure(recovery=NEW_JOBS, store={"resources": {"executor": "slurm"}})
    on_slurm.script(steps=2, hold=2, handler=False)
    flow = on_slurm.start()
    on_slurm.await_upload("opt_step-1")
    wait_for(lambda: len(slurm.queue()) == 1, "the upload's end")
    limit(1)
    shutil.rmtree(on_slurm.run_dir / "checkpoints/opt_step-1")
    os.kill(on_slurm.starts()[0]["pid"], signal.SIGKILL)
    wait_for(lambda: len(on_slurm.starts()) == 2, "the next job", 90)
    on_slurm.script(hold=None)
    assert flow.wait() == 0 and on_slurm.jobs.attempts()[-1].resume_step == 1
    assert list(on_slurm.run_dir.glob("publishing/restore-*"))


def test_evaluations_wait_for_room_and_leave_the_training_job_its_own(on_slurm, slurm, limit, inbox, trainflow_cli):
    on_slurm.configure(recovery=NEW_JOBS)
    limit(2)
    held = {"executor": "slurm", "sbatch": {"hold": True}}
    on_slurm.configure(evaluations=[evaluation(resources=held)], notify=[inbox.block], recovery={"max_failures": 5})
    on_slurm.script(steps=4, hold=4, handler=False)
    flow = on_slurm.start()

    def scores():
        [run] = json.loads(trainflow_cli("status", on_slurm.config, "--json").stdout)["runs"]
        return sorted(state for row in run["checkpoints"] for state in row["evaluations"].values())

    on_slurm.await_hold()
    wait_for(lambda: scores() == ["running", "waiting", "waiting"], "one evaluation in, and two waiting")
    # Each crash frees a place for longer, since the pause before the next job grows.
    on_slurm.script(crash={"step": 4, "attempts": [2, 3, 4]})
    on_slurm.jobs.claim().process.signal(9)
    on_slurm.await_hold(attempt=5)
    assert on_slurm.status().submissions == 5 and scores() == ["running", "waiting", "waiting"]
    on_slurm.script(hold=None)

    def release():
        for job in (job for job, state in slurm.queue().items() if state == "PENDING"):
            subprocess.run(["scontrol", "release", job], capture_output=True)
        return flow.poll() is not None

    wait_for(release, "the flow's end")
    assert flow.returncode == 0 and scores() == ["done"] * 4 and inbox.kinds().count("waiting") == 1


def test_sweep_leaves_room_for_a_run_of_another_flow_that_has_lost_its_job(on_slurm, slurm, limit, tmp_path):
    on_slurm.configure(recovery=NEW_JOBS)
    limit(2)
    on_slurm.configure(resources={"partition": "high"})
    on_slurm.script(hold=2, crash={"step": 3, "attempts": [1]})
    flow = on_slurm.start()
    on_slurm.await_hold()
    slurm.run("scontrol", "update", "partition=high", "state=drain")
    on_slurm.script(hold=None)
    await_waiting(on_slurm)
    sweep = Project(tmp_path / "sweep", "slurm")
    try:
        sweep.configure(sweep={"trainer.params.n": [1, 2, 3]})
        sweep.script(hold=1)
        other = sweep.start()
        wait_for(lambda: sweep.events("holding") and "kept for toy" in other.said(), "the sweep's first member")
        assert len(slurm.queue()) == 1
        slurm.run("scontrol", "update", "partition=high", "state=up")
        assert flow.wait() == 0
    finally:
        slurm.run("scontrol", "update", "partition=high", "state=up")
        sweep.close()


def test_no_room_is_kept_for_runs_that_would_not_take_it(on_slurm, slurm, limit, fake_command, tmp_path):
    slurm.run("scontrol", "update", "partition=low", "state=drain")
    on_slurm.configure(sweep={"trainer.params.n": list(range(6))}, resources={"array_parallelism": 2})
    runs = on_slurm.submit()
    limit(5)
    elsewhere = FlowRecord("id", [str(run.folder) for run in runs], process=Process("another host", 1, "1"))
    elsewhere.write()

    def room():
        others = [Status(JobFolder(tmp_path / str(n)), Phase.NEW, 0) for n in range(9)]
        return room_for(Resources(partition="high"), others, watched_runs(), is_training=False).jobs

    assert room() == 0
    # Of several sizes, and all bound by the same limits.
    sizes = [Resources(array_parallelism=2)] * 4 + [Resources(cpus_per_task=n) for n in (1, 2)]
    counter = fake_command("sbatch", f'echo >>{tmp_path}/asked; real "$@"')
    waiting = list(zip(sizes, observe([run.jobs for run in runs]), strict=True))
    assert not WaitingLine(list, is_training=True).admit(waiting) and (tmp_path / "asked").read_text() == "\n"
    counter.unlink()
    assert room() == 1  # Two are held back by the throttle.
    os.utime(tmp_path / "home" / "flows" / "id.json", (0, 0))
    assert room() == 5
    elsewhere.touch()
    assert room() == 1


@pytest.mark.parametrize(("of_run", "of_others"), [("sandbox", None), (None, "sandbox")])
def test_room_is_kept_whether_or_not_the_cluster_is_named(on_slurm, slurm, limit, tmp_path, of_run, of_others):
    limit(2)
    slurm.run("scontrol", "update", "partition=low", "state=drain")
    on_slurm.configure(resources={"cluster": of_run})
    on_slurm.submit()
    others = [Status(JobFolder(tmp_path / str(n)), Phase.NEW, 0) for n in range(3)]
    room = room_for(Resources(partition="high", cluster=of_others), others, [on_slurm.jobs], is_training=False)
    assert room.jobs == 1 and "kept for toy" in room.reason
