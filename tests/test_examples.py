import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import services
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("prefect_server")
EXAMPLES = Path(__file__).parents[1] / "examples"


def test_each_export_is_registered_once_and_its_checkpoint_is_not_pruned_before(project, launch, trainflow_cli):
    refused, is_mended = [], []

    def takes(entry):
        if entry["step"] == 1 and not is_mended:
            refused.append(entry)
            return False
        return True

    project.configure(checkpoints={"convert": {"dtype": "bf16"}, "keep_last": 1})
    with services.webhook(takes) as (url, entries):
        command = [sys.executable, EXAMPLES / "register_exports.py", project.config, url]
        project.processes.append(flow := subprocess.Popen(command))
        flow.said = str
        wait_for(lambda: len(refused) > 1 and project.on_disk() == [1, 3], "Prefect's retry, and pruning")
        flow.kill()

        # Nor does anyone else prune it.
        assert "not pruned until the flow that has register is run again" in launch().stderr
        rows = json.loads(trainflow_cli("prune", project.run_dir, "--yes", "--json").stdout)["checkpoints"]
        assert rows[0]["reason"] == "register has yet to run on its export" and project.on_disk() == [1, 3]

        is_mended.append(True)
        subprocess.run(command, check=True)
        count = len(entries)
        subprocess.run(command, check=True)
    assert project.on_disk() == [3] and len(entries) == count
    assert {(one["name"], one["source"]) for one in entries} == {
        (f"toy/opt_step-{step}", f"{project.folder}/store/toy/exports/opt_step-{step}") for step in (1, 2, 3)
    }
    assert [one["step"] for one in entries].count(2) == 1


def test_task_that_could_never_run_is_refused_before_anything_is_written(project):
    command = [sys.executable, EXAMPLES / "register_exports.py", project.config, "http://127.0.0.1:1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "makes no exports" in done.stderr and not project.run_dir.exists()


def test_dag_by_hand_publishes_the_last_exports(project, tmp_path):
    project.script(steps=4)
    project.submit()
    project.await_end()
    command = [sys.executable, EXAMPLES / "publish_by_hand.py", project.run_dir / "checkpoints", tmp_path / "models"]
    urls = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert urls == [f"{tmp_path}/models/checkpoints/exports/opt_step-{step}" for step in (2, 3, 4)]
    assert all(Path(url, "model.safetensors").exists() for url in urls)
