"""Recovery inside the allocation, with no flow alive."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.waiting import wait_for
from trainflow.jobs.culprit import Cause
from trainflow.jobs.queue import Job
from trainflow.jobs.watch import QUEUES, Phase
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.notices import Notices
from trainflow.lifecycle.training_jobs import TrainingJob
from trainflow.node import family
from trainflow.node.stacks import dump_stacks
from trainflow.processes import Process
from trainflow.runs.run import Run

DDP = """
import datetime, os, signal, sys, time, torch, torch.distributed as dist
rank, fault = int(os.environ["RANK"]), sys.argv[1] if os.environ["TRAINFLOW_ATTEMPT"] == "1" else ""
dist.init_process_group("gloo")
dist.barrier()
hasty = dist.new_group(timeout=datetime.timedelta(seconds=12)) if fault == "timeout" else None
if fault == "raise":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Each gets as far as its own error.

def load_batch():
    time.sleep(600)

for step in range(1, 6):
    print(f"step {step}")
    if (step, rank) == (3, 1) and fault == "raise":
        # As with a logger that takes its time to close, the others are gone before this one is.
        dist.destroy_process_group()
        time.sleep(2)
        raise KeyError("input_ids")
    if (step, rank) == (3, 1) and fault in ("hang", "timeout"):
        load_batch()
    dist.all_reduce(torch.ones(1), group=hasty if step == 3 else None)
dist.destroy_process_group()
"""


def test_crash_restarts_in_the_same_job_after_the_health_check(anywhere):
    check = ["sh", "-c", 'echo "$TRAINFLOW_ATTEMPT" >>"$0"', "{config_dir}/checked.log"]
    anywhere.configure(resources={"tasks_per_node": 2}, recovery={"health_check": check})
    anywhere.script(hold=3, crash={"step": 3, "rank": 1, "attempts": [1]}, handler=False)
    anywhere.submit()
    anywhere.await_hold(attempt=2)
    anywhere.script(hold=None)
    status = anywhere.await_end()
    assert (status.phase, status.submissions, anywhere.outcomes()) == (Phase.FINISHED, 1, ["crashed", "finished"])
    assert (anywhere.folder / "checked.log").read_text().split() == ["1", "2"]
    assert "SLURM_RESTART_COUNT" not in anywhere.starts()[-1]["env"]
    assert [attempt.began_in_place for attempt in status.attempts] == [False, True]


def test_job_that_waits_for_the_nodes_never_gets_them(on_slurm, slurm):
    on_slurm.configure(resources={"nodes": 2, "sbatch": {"exclusive": True}}, recovery={"hang_timeout": "10s"})
    on_slurm.script(steps=4, hold=2, handler=False)
    on_slurm.submit()
    on_slurm.await_hold()
    other = slurm.run("sbatch", "--parsable", "-N", "2", "-o", os.devnull, "--wrap", "sleep 600")
    for attempt, number in (1, signal.SIGKILL), (2, signal.SIGSTOP):
        [start] = wait_for(lambda attempt=attempt: on_slurm.events("holding", rank=1, attempt=attempt))
        wait_for(lambda attempt=attempt: attempt == 1 or on_slurm.events("beating", rank=1, attempt=attempt))
        os.kill(start["pid"], number)
    on_slurm.await_hold(attempt=3)
    killed, frozen, _ = on_slurm.jobs.attempts()
    assert slurm.queue()[other] == "PENDING" and on_slurm.outcomes() == ["crashed", "hung", "None"]
    assert (killed.culprit.cause, killed.culprit.rank, killed.culprit.node) == (Cause.SIGNAL, 1, killed.nodes[1])
    assert (frozen.culprit.cause, frozen.culprit.rank) == (Cause.HANG, 1) and "the others went on" in frozen.detail


def test_crash_near_the_time_limit_requeues(on_slurm, slurm):
    on_slurm.configure(resources={"time": "3:00"})
    on_slurm.script(crash={"step": 2, "attempts": [1]})
    on_slurm.submit()
    assert on_slurm.await_end().submissions == 1 and on_slurm.outcomes() == ["crashed", "finished"]
    assert on_slurm.starts()[1]["env"]["SLURM_RESTART_COUNT"] == "1"
    assert not on_slurm.jobs.attempt(2).began_in_place


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_cancel_of_a_job_that_requeued_after_a_failure_is_not_undone(on_slurm, slurm, fake_command, fault):
    fake_command("scontrol", 'if [ "$1" = requeue ]; then real requeuehold "$2"; else real "$@"; fi')
    if fault == "crash":
        on_slurm.configure(resources={"time": "3:00"})
    else:
        on_slurm.configure(recovery={"in_place": False, "hang_timeout": "3s", "startup_timeout": "3s"})
    on_slurm.script(**{fault: {"step": 2}})
    on_slurm.submit()
    wait_for(lambda: on_slurm.outcomes() and list(slurm.queue().values()) == ["PENDING"])
    slurm.run("scancel", *slurm.queue())
    fake_command("squeue", "")  # As it is five minutes after a job's end.
    fake_command("sacct", "echo 'sacct: error: Connection refused' >&2; exit 1")
    assert on_slurm.status().phase is Phase.UNKNOWN
    fake_command("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    assert on_slurm.status().phase is Phase.CANCELLED


def test_job_that_slurm_would_not_requeue_is_not_taken_for_cancelled(on_slurm, slurm, fake_command):
    fake_command("scontrol", '[ "$1" != requeue ] && real "$@"')
    on_slurm.configure(resources={"time": "3:00"})
    on_slurm.script(crash={"step": 2})
    on_slurm.submit()
    wait_for(lambda: on_slurm.outcomes() == ["crashed"] and not slurm.queue())
    fake_command("squeue", "")
    fake_command("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    assert on_slurm.status().phase is Phase.RETRYING


def test_crash_while_the_controller_is_down_uses_up_one_failure_only(on_slurm, slurm):
    on_slurm.configure(resources={"nodes": 2}, recovery={"max_failures": 1})
    on_slurm.script(hold=2, handler=False)
    on_slurm.submit()
    on_slurm.await_hold()
    [victim] = wait_for(lambda: on_slurm.events("holding", rank=1))
    with slurm.without("slurmctld"):
        os.kill(victim["pid"], signal.SIGKILL)
        wait_for(lambda: on_slurm.outcomes() == ["crashed"])
        on_slurm.script(hold=None)
    assert on_slurm.await_end().phase is Phase.FINISHED and on_slurm.outcomes() == ["crashed", "finished"]


def test_cancel_between_two_attempts_stays_cancelled(anywhere):
    anywhere.configure(recovery={"max_failures": 9})
    anywhere.script(crash={"step": 1})
    anywhere.submit()
    wait_for(lambda: anywhere.outcomes() == ["crashed"] * 5)  # The wait that follows is 16 s.
    submission = anywhere.status().submission
    QUEUES[submission.executor].cancel([Job(anywhere.jobs, submission, None)])  # As scancel, with no wish.
    assert anywhere.await_end().phase is Phase.CANCELLED and len(anywhere.starts()) == 5
    assert anywhere.outcomes()[-1] == "cancelled"
    run = Run.open(anywhere.run_dir)
    notices = Notices(TrainingJob(run, anywhere.status()), Inventory(CheckpointFolder.of(run), None))
    assert [notice.occasion for notice in notices.new({})] == [f"attempt {number}" for number in range(2, 6)]


@pytest.mark.parametrize(("command", "phase"), [("scancel", Phase.CANCELLED), ("real suspend", Phase.FINISHED)])
def test_order_whose_signal_is_late_is_a_cancel_only_if_it_was(on_slurm, slurm, fake_command, tmp_path, command, phase):
    slurmd, has_ended = slurm.pid("slurmd-1"), f"grep -qs '\"ended\": [0-9]' '{on_slurm.run_dir}/jobs/attempt-1.json'"
    order = f"kill -STOP {slurmd}; {command} $SLURM_JOB_ID"
    fake_command("scontrol", f'if {has_ended} && mkdir {tmp_path}/once 2>/dev/null; then {order}; fi; real "$@"')
    on_slurm.configure(resources={"nodelist": "127.0.0.1"})
    on_slurm.script(crash={"step": 1, "attempts": [1]})
    try:
        on_slurm.submit()
        wait_for(lambda: len(on_slurm.outcomes()) == 2)
    finally:
        os.kill(slurmd, signal.SIGCONT)
    if phase is Phase.FINISHED:
        slurm.run("scontrol", "resume", on_slurm.status().job_id)
    assert on_slurm.await_end().phase is phase and on_slurm.outcomes() == ["crashed", phase]


@pytest.mark.parametrize(("hours_ago", "told"), [(0, ["attempt 2", "attempt 3"]), (2, ["attempt 3"])])
def test_flow_that_comes_late_tells_of_the_recent_restarts(project, hours_ago, told):
    project.script(crash={"step": 2, "attempts": [1, 2]})
    project.submit()
    for attempt in project.await_end().attempts:
        project.jobs.write_attempt(replace(attempt, started=attempt.started - 3600 * hours_ago))
    run = Run.open(project.run_dir)
    notices = Notices(TrainingJob(run, project.status()), Inventory(CheckpointFolder.of(run), None))
    assert [notice.occasion for notice in notices.new({}) if notice.kind == "restarted"] == told


def test_final_exit_status_is_not_retried(anywhere):
    anywhere.configure(recovery={"final_exit_statuses": [3], "fall_back": 1})
    anywhere.script(crash={"step": 3})
    anywhere.submit()
    status = anywhere.await_end()
    assert (status.phase, anywhere.outcomes()) == (Phase.FAILED, ["crashed"]) and "final_exit_statuses" in status.detail


@pytest.mark.slow
@pytest.mark.parametrize(("error", "tries"), [("loss is NaN", 2), ("no shard {attempt}", 4)])
def test_same_exception_at_the_same_step_twice_gives_up_with_its_traceback(project, trainflow_cli, error, tries):
    project.script(crash={"step": 3, "error": error})
    project.submit()
    assert project.await_end().phase is Phase.FAILED and project.outcomes() == ["crashed"] * tries
    shown = trainflow_cli("status", project.config).stdout
    assert ("the same exception at the same step twice" in shown) == (tries == 2)
    assert "(Python exception)\nTraceback" in shown and f"\nRuntimeError: {error.format(attempt=tries)}\n" in shown


def test_notification_and_artifact_name_the_culprit_and_no_secret(project, launch, inbox, monkeypatch):
    from prefect.artifacts import Artifact

    monkeypatch.setenv("DATA_TOKEN", "hunter2-hunter2")
    project.configure(name="blamed", notify=[inbox.block], resources={"tasks_per_node": 2})
    project.script(hold=2, handler=False, crash={"step": 2, "rank": 1, "error": "CUDA out of memory, hunter2-hunter2"})
    project.configure(recovery={"max_failures": 2})
    [run] = json.loads(launch("--json", status=1).stdout)["runs"]
    culprit = run["attempts"][-1]["culprit"]
    assert (culprit["rank"], culprit["cause"], culprit["node"]) == (1, "out of memory", run["attempts"][-1]["nodes"][0])
    assert inbox.kinds() == ["gave-up", *["restarted"] * (len(run["attempts"]) - 1)]
    for text in Artifact.get("culprit-blamed").data, *(message["body"] for message in inbox.posted):
        assert f"rank 1 on {culprit['node']} (out of memory)" in text and "memory, $DATA_TOKEN" in text
        assert 'toy_trainer.py", line' in text and "hunter2" not in text


@pytest.mark.slow
def test_ranks_that_torch_brings_down_are_not_blamed(project):
    project.configure(resources={"tasks_per_node": 3}, trainer={"command": ["{python}", "-c", DDP, "raise"]})
    project.submit()
    culprit = project.await_end().attempts[0].culprit
    assert "Connection" in project.jobs.rank_log(1, 0).read_text() and project.outcomes() == ["crashed", "finished"]
    assert (culprit.rank, culprit.cause, culprit.headline) == (1, Cause.EXCEPTION, "KeyError: 'input_ids'")


@pytest.mark.slow
def test_hang_points_at_the_rank_that_is_not_in_the_collective(project):
    project.configure(resources={"tasks_per_node": 3})
    project.configure(recovery={"hang_timeout": "10s", "max_failures": 1})
    # Heartbeats cover the import of torch, however long that takes.
    beat = f'until grep -qs "step 3" "{project.jobs.rank_log(1, 1)}"; do touch "$TRAINFLOW_HEARTBEAT"; sleep .3; done &'
    project.configure(trainer={"command": ["sh", "-c", f'({beat}); "$@"; exit', "sh", "{python}", "-c", DDP, "hang"]})
    project.submit()
    [attempt] = project.await_end().attempts
    odd, usual = attempt.culprit.stacks
    assert (attempt.culprit.rank, odd.ranks, odd.is_odd, usual.ranks, usual.is_odd) == (1, [1], True, [0, 2], False)
    assert "load_batch" in odd.frames[0] and "all_reduce" in usual.frames[0] and "rank 1" in attempt.detail


def test_stack_of_a_process_that_is_slow_to_answer_is_read(tmp_path):
    code = """import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGABRT])
print("ready", flush=True)
while not signal.sigpending(): time.sleep(0.05)
time.sleep(1.5)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGABRT])"""
    log, mark = tmp_path / "log", family.mark(tmp_path, 1, 0)
    command, environment = [sys.executable, "-Xfaulthandler", "-c", code], os.environ | {family.VARIABLE: mark}
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file):
        wait_for(log.read_text)
        [frames] = dump_stacks(mark, log)
    assert frames[-1] == "<string>:6 in <module>"


def test_timeout_of_a_collective_blames_the_rank_that_never_came(on_slurm):
    on_slurm.configure(resources={"nodes": 2}, trainer={"command": ["{python}", "-c", DDP, "timeout"]})
    on_slurm.configure(recovery={"max_failures": 1})
    on_slurm.submit()
    [attempt] = on_slurm.await_end().attempts
    assert (attempt.culprit.cause, attempt.culprit.rank, attempt.culprit.node) == (Cause.HANG, 1, attempt.nodes[1])
    assert "load_batch" in str(attempt.culprit) and "rank 0" in attempt.detail


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGUSR1, signal.SIGTERM], ids=lambda number: number.name)
def test_task_that_is_signalled_as_it_exits_does_not_take_the_others_along(on_slurm, number):
    code = """import os, sys, time
print(os.getppid())
while os.environ["RANK"] == "1" or not os.path.exists(sys.argv[1]): time.sleep(0.05)
sys.exit("RuntimeError: Timed out waiting 12000ms for recv operation to complete")"""
    on_slurm.configure(trainer={"command": ["{python}", "-c", code, "{config_dir}/fail"]})
    on_slurm.configure(resources={"nodes": 2}, recovery={"max_failures": 1})
    on_slurm.submit()
    logs = [on_slurm.jobs.rank_log(1, rank) for rank in (0, 1)]
    wait_for(lambda: all(log.exists() and log.read_text().endswith("\n") for log in logs))
    task, report = Process.of(int(logs[0].read_text())), on_slurm.jobs.reports(1) / "exit-0.json"
    (on_slurm.folder / "fail").touch()
    while task.is_alive():  # With no pause, since its exit takes a few milliseconds.
        if report.exists():
            task.signal(number)
    [attempt] = on_slurm.await_end().attempts
    assert (attempt.culprit.cause, attempt.culprit.rank) == (Cause.HANG, 1) and "in <module>" in str(attempt.culprit)


def test_node_that_is_only_draining_costs_no_allocation(on_slurm, slurm):
    on_slurm.configure(resources={"nodes": 2})
    on_slurm.script(hold=2, handler=False)
    on_slurm.submit()
    on_slurm.await_hold()
    slurm.run("scontrol", "update", "nodename=127.0.0.2", "state=drain", "reason=reboot")
    try:
        os.kill(on_slurm.starts()[0]["pid"], signal.SIGKILL)
        on_slurm.await_hold(attempt=2)
    finally:
        slurm.resume("127.0.0.2")
    assert not on_slurm.jobs.attempt(1).bad_nodes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quiet", "outcome"),
    [("time.sleep(600)", "hung"), ("sum(range(9999))", "finished"), ("time.sleep(0.2), path.touch()", "finished")],
    ids=["idle", "evaluating", "saving"],
)
def test_by_default_only_a_trainer_that_does_nothing_at_all_is_hung(project, monkeypatch, quiet, outcome):
    monkeypatch.setattr("trainflow.runs.training.LEAST_HANG_TIMEOUT", 12)
    code = f"""import pathlib, sys, time
path, end = pathlib.Path(sys.argv[1], "part"), time.time() + 22
path.parent.mkdir(exist_ok=True)
print("step 1")
while time.time() < end: {quiet}"""
    project.configure(trainer={"command": ["{python}", "-c", code, "{checkpoint_dir}"]})
    project.configure(recovery={"max_failures": 1, "startup_timeout": "12s"})
    project.submit()
    assert str(project.await_end().attempts[0].outcome) == outcome


@pytest.mark.slow
def test_detached_worker_that_computes_is_a_sign_of_life_and_leaves_no_zombie(project, monkeypatch):
    monkeypatch.setattr("trainflow.runs.training.LEAST_HANG_TIMEOUT", 12)
    code = """import os, time
pid = int(os.popen("timeout 22 yes >/dev/null & echo $!").read())
print("step 1")
while os.path.exists(f"/proc/{pid}"): time.sleep(0.5)"""
    project.configure(trainer={"command": ["{python}", "-c", code]})
    project.configure(recovery={"max_failures": 1, "startup_timeout": "12s"})
    project.submit()
    assert str(project.await_end().attempts[0].outcome) == "finished"
