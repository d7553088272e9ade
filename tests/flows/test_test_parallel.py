import json
import os
import signal
import subprocess
import sys
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor

import pytest

from tasks import run_tests
from tests.support.waiting import wait_for
from tests.testrun import suites
from tests.testrun.suites import FAIL, HANG, PASS, PYTEST, notes, processes_in, write_suite

pytestmark = pytest.mark.usefixtures("prefect_server")
TWO_NODES = "--resources", "nodes=2", "gpus_per_node=4"


@pytest.fixture
def run(tmp_path, trainflow_cli):
    def run(*flags, command=PYTEST):
        done = trainflow_cli(
            "test", "--working-dir", tmp_path, "--files", "test_*.py", "--json", *flags, "--", *command
        )
        assert done.stdout, done.stderr
        done.outcomes = {row["file"]: row["outcome"] for row in json.loads(done.stdout)["files"]}
        return done

    return run


def test_exit_status_junit_and_prefixed_output(tmp_path, run):
    write_suite(tmp_path, a=PASS, b=FAIL)
    done = run("--devices", "2", "--junit", "report.xml")
    assert (done.returncode, done.outcomes) == (1, {"test_a.py": "passed", "test_b.py": "failed"})
    assert "slot 1 gpu 1" in done.stderr and ET.parse(tmp_path / "report.xml").getroot().get("failures") == "1"
    write_suite(tmp_path, b=PASS)
    done = run("--last-failed")
    assert (done.returncode, done.outcomes) == (0, {"test_b.py": "passed"})


def test_two_rank_tests_as_a_job_array_on_stand_in_gpus(tmp_path, run, slurm):
    expected = suites.write_distributed_suite(tmp_path)
    done = run(*TWO_NODES, "--group-size", "2", "--slots", "1", "--timeout", "100", command=suites.TORCHRUN)
    assert (done.returncode, done.outcomes) == (1, expected)
    assert "node 2 slot 0 gpu" in done.stderr and len(list(tmp_path.glob("device-127.*"))) == 4
    assert not slurm.queue() and not processes_in(tmp_path)


@pytest.mark.parametrize(("retries", "outcome"), [(3, "passed"), (0, "lost node")])
def test_files_of_a_lost_node_are_run_again_and_no_others(tmp_path, run, slurm, monkeypatch, retries, outcome):
    monkeypatch.setattr(run_tests, "LOST_NODE_RETRIES", retries)
    once = "if not os.path.exists('node'):\n    open('node', 'w').write(os.environ['SLURMD_NODENAME']); time.sleep(600)"
    write_suite(tmp_path, a=PASS, b=f"{once}\n{PASS}")

    def lose_the_node():
        node = wait_for(
            lambda: (tmp_path / "notes").exists() and (tmp_path / "node").exists() and (tmp_path / "node").read_text()
        )
        wait_for(lambda: len(slurm.queue()) == 1)
        [job] = slurm.queue()
        with slurm.node_down(node):
            wait_for(lambda: job not in slurm.queue())

    with ThreadPoolExecutor() as pool:
        fault = pool.submit(lose_the_node)
        done = run(*TWO_NODES)
    fault.result()
    assert done.outcomes == {"test_a.py": "passed", "test_b.py": outcome}
    assert notes(tmp_path) == ["test_a", "test_b"][: 1 + bool(retries)]


@pytest.mark.parametrize("where", [(), TWO_NODES], ids=["here", "slurm"])
def test_ctrl_c_leaves_no_process_and_no_job(tmp_path, slurm, where):
    write_suite(tmp_path, a=HANG)
    command = [sys.executable, "-m", "flows.test_parallel", "--files", "test_a.py", *where, "--", *PYTEST]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler), "process_group": 0}
    with subprocess.Popen(command, cwd=tmp_path, **restore) as flow:
        wait_for((tmp_path / "hanging").exists)
        os.killpg(flow.pid, signal.SIGINT)
    assert flow.returncode == 130 and not slurm.queue() and not processes_in(tmp_path)


def test_a_resource_that_is_given_twice_is_warned_of(tmp_path, trainflow_cli):
    twice = "--resources", "exclude=a", "exclude=b"
    done = trainflow_cli("test", "--working-dir", tmp_path, "--files", "none.py", *twice, "--", "true")
    assert "exclude=b replaces exclude=a" in done.stderr
