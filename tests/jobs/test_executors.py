"""Both executors pass the same tests. No flow is alive in any of them."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.project import NEW_JOBS
from tests.support.waiting import wait_for
from trainflow.config.paths import escape
from trainflow.jobs import control
from trainflow.jobs.submit import submit
from trainflow.jobs.watch import Phase
from trainflow.processes import Process
from trainflow.runs.preparing import code_in_use
from trainflow.runs.training import training_work


def test_each_rank_is_told_its_place_and_starts_in_the_copy(anywhere):
    anywhere.configure(resources={"tasks_per_node": 2}, trainer={"env": {"OUT": "{checkpoint_dir}/$HOME {x}"}})
    anywhere.submit()
    assert anywhere.await_end().phase is Phase.FINISHED
    first, second = sorted(anywhere.events("start"), key=lambda event: event["rank"])
    assert [second["env"][name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["1", "1", "2"]
    assert all(first["env"][name] == second["env"][name] != "" for name in ("MASTER_ADDR", "MASTER_PORT"))
    assert first["env"]["OUT"] == f"{anywhere.run_dir}/checkpoints/$HOME {{x}}"
    assert first["cwd"] == str(anywhere.run_dir / "code" / "1")
    assert not [name for name in first["env"] if name.startswith("PREFECT")]


def test_one_failed_rank_ends_the_others_and_its_log_is_the_one_shown(anywhere):
    anywhere.configure(recovery=NEW_JOBS)
    anywhere.configure(resources={"tasks_per_node": 2})
    anywhere.script(hold=2, crash={"step": 2, "rank": 1}, handler=False)
    anywhere.submit()
    status = anywhere.await_end()
    assert (status.phase, status.attempts[0].failed_rank) == (Phase.RETRYING, 1)
    assert "exited with 3" in status.detail and "rank 1 is out of luck" in status.log_tail()


def test_stop_lets_the_trainer_save(anywhere):
    anywhere.script(hold=2)
    anywhere.submit()
    anywhere.await_hold()
    control.stop([anywhere.status()])
    status = anywhere.await_end()
    assert (status.phase, status.attempts[0].last_step) == (Phase.STOPPED, 2)


def test_cancel_ends_the_trainer_and_what_it_detached(anywhere):
    script = 'setsid sleep 600 & echo $! >"$TRAINFLOW_CONFIG_DIR/stray.log"; exec "$0" -S toy_trainer.py'
    anywhere.configure(trainer={"command": ["bash", "-c", script, "{python}"]})
    anywhere.script(hold=2)
    anywhere.submit()
    anywhere.await_hold()
    processes = [
        Process.of(pid) for pid in (anywhere.starts()[0]["pid"], int((anywhere.folder / "stray.log").read_text()))
    ]
    control.cancel([anywhere.status()])
    assert anywhere.await_end().phase is Phase.CANCELLED
    assert not any(process.is_alive() for process in processes)


def test_submitting_twice_from_one_look_makes_one_job(anywhere):
    stale = anywhere.status()
    anywhere.script(hold=1)
    [run] = anywhere.submit()
    submit([(training_work(run, code_in_use(run)), stale)])
    anywhere.script(hold=None)
    assert anywhere.await_end().submissions == len(anywhere.starts()) == 1


def test_hung_attempt_leaves_its_stack_and_is_restarted_within_the_failure_budget(anywhere):
    anywhere.configure(recovery={"hang_timeout": "5s", "startup_timeout": "15s", "max_failures": 1})
    anywhere.script(hang={"step": 2})
    anywhere.submit()
    status = anywhere.await_end()
    # The first brought a checkpoint, so only the second counts.
    assert (status.phase, anywhere.outcomes()) == (Phase.FAILED, ["hung", "hung"])
    assert 'toy_trainer.py", line' in status.log_tail()
    assert [start["resumed"] for start in anywhere.starts()] == [0, 1]


def test_deleting_the_run_folder_ends_its_job_which_writes_nothing_more(anywhere):
    anywhere.script(hold=2)
    anywhere.configure(trainer={"env": {"TRAINFLOW_HEARTBEAT": os.devnull}})
    anywhere.submit()
    anywhere.await_hold()
    trainer, leader = Process.of(anywhere.starts()[0]["pid"]), anywhere.jobs.claim().process
    wait_for(lambda: anywhere.jobs.attempts()[0].first_output)
    anywhere.run_dir.rename(anywhere.folder / "trash")
    wait_for(lambda: not trainer.is_alive() and not leader.is_alive())
    assert not (anywhere.run_dir / "jobs").exists()
    shutil.rmtree(anywhere.folder / "trash")


def test_code_can_be_unpacked_on_the_node_and_is_removed_again(anywhere):
    anywhere.configure(code={"node_local": True}, resources={"tasks_per_node": 2})
    anywhere.submit()
    assert anywhere.await_end().phase is Phase.FINISHED
    place = Path(anywhere.starts()[0]["cwd"])
    assert not place.is_relative_to(anywhere.folder) and not place.exists()


def test_users_text_stays_text(anywhere):
    nasty = ["a b", "$(touch owned)", "`id`", "it's", '"', "%j", "\\", "line\nbreak", "é", ""]
    code = "import json, sys; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))"
    anywhere.run_dir = anywhere.folder / "runs" / "50%x $HOME it's"
    anywhere.jobs = type(anywhere.jobs)(anywhere.run_dir)
    command = ["{python}", "-c", code, "{config_dir}/arguments.json", *nasty]
    written = escape(anywhere.run_dir)
    anywhere.configure(run_dir=written, trainer={"command": command}, resources={"comment": nasty[1]})
    anywhere.submit()
    assert anywhere.await_end().phase is Phase.FINISHED
    assert json.loads((anywhere.folder / "arguments.json").read_text()) == nasty
    assert not list(anywhere.folder.rglob("owned"))


def test_missing_program_is_explained(anywhere):
    anywhere.configure(trainer={"command": ["no-such-trainer"]}, recovery={"max_failures": 1})
    anywhere.submit()
    status = anywhere.await_end()
    assert status.phase is Phase.FAILED and "no-such-trainer" in status.log_tail()


ENTRYPOINT = """
import json, pathlib, time

def main(config, resuming, on_signal, config_dir):
    told = []
    on_signal(lambda: told.append(True))
    with open(pathlib.Path(config_dir, "events.jsonl"), "a", buffering=1) as events:
        events.write(json.dumps({"event": "holding", "rank": 0, "resuming": resuming, "lr": config["lr"]}) + "\\n")
        while not resuming and not told:
            time.sleep(0.05)
        events.write(json.dumps({"event": "leaving", "told": told}) + "\\n")
"""


def test_entrypoint_in_the_users_own_tasks_package_is_called_back_and_told_that_it_resumes(anywhere):
    (anywhere.folder / "tasks").mkdir()
    (anywhere.folder / "tasks" / "__init__.py").write_text(ENTRYPOINT)
    trainer = {"command": None, "entrypoint": "tasks:main", "params": {"lr": 1e-4}}
    anywhere.configure(trainer=trainer, recovery={"signal": "SIGUSR1"})
    anywhere.submit()
    anywhere.await_hold(resuming=False, lr=1e-4)
    control.stop([anywhere.status()])
    assert anywhere.await_end().phase is Phase.STOPPED
    anywhere.submit()
    assert anywhere.await_end().phase is Phase.FINISHED
    assert [event["told"] for event in anywhere.events("leaving")] == [[True], []]


@pytest.mark.slow
@pytest.mark.parametrize("handle", ["on_signal(tell)", "signal.signal(signal.SIGTERM, tell)"])
def test_entrypoint_that_has_returned_hears_signals_to_its_end_and_is_not_failed_by_one(project, handle):
    (project.folder / "late.py").write_text(f"""import atexit, os, signal

class Late:
    def __del__(self, kill=os.kill, pid=os.getpid(), number=signal.SIGTERM):
        kill(pid, number)

late = Late()
atexit.register(os.kill, os.getpid(), signal.SIGTERM)  # As multiprocessing waits there for its workers.

def tell(*_):
    print("told")

def main(on_signal):
    {handle}
""")
    project.configure(trainer={"command": None, "entrypoint": "late:main"}, recovery={"max_failures": 1})
    project.submit()
    project.await_end()
    assert project.outcomes() == ["finished"] and "told" in project.jobs.rank_log(1, 0).read_text()


@pytest.mark.slow
def test_trainer_dies_with_a_runner_that_is_killed(project):
    project.script(hold=2)
    project.submit()
    project.await_hold()
    trainer = Process.of(project.starts()[0]["pid"])
    project.jobs.claim().process.signal(signal.SIGKILL)
    assert project.await_end().phase is Phase.RETRYING
    project.script(hold=None)
    project.submit()
    assert project.await_end().phase is Phase.FINISHED
    assert project.outcomes() == ["lost", "finished"] and not trainer.is_alive()
