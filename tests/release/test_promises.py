"""A program written against release d90eef9 keeps working. Each test runs on that release, and then on this code."""

import json
import os
import subprocess
import sys

import pytest
from prefect import get_client

from flows.deploying import shipped
from tests.release.freeze import HERE
from tests.support.project import Project, evaluation
from tests.support.waiting import wait_for
from trainflow.config.document import read_document

DIFFERENT_EACH_TIME = {"tag", "job_id", "started", "ended", "saved", "signature"}
EVENTS = {
    ("trainflow.checkpoint.published", "trainflow.run.toy", "checkpoint folder run step url"),
    ("trainflow.export.published", "trainflow.run.toy", "checkpoint folder run step url"),
    ("trainflow.run.finished", "trainflow.run.toy", "folder run text"),
}


def events_of(run_dir):
    wanted = {"filter": {"event": {"prefix": ["trainflow."]}, "resource": {"id": ["trainflow.run.toy"]}}}
    with get_client(sync_client=True) as client:
        pages = [client.request("POST", "/events/filter", json=wanted).json()]
        while pages[-1]["next_page"] and len(pages) < 10:
            pages.append(
                client.request("GET", "/events/filter/next?" + pages[-1]["next_page"].partition("?")[2]).json()
            )
    return {
        (event["event"], event["resource"]["prefect.resource.id"], " ".join(sorted(event["payload"])))
        for page in pages
        for event in page["events"]
        if event["payload"]["folder"] == str(run_dir)
    }


def printed(script, *arguments, **environment):
    command = [sys.executable, "-P", HERE / script, *arguments]
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def assert_kept(old, new, place):
    """Keys may be added. All else is as it was."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), place
        for key in old.keys() - DIFFERENT_EACH_TIME:
            assert_kept(old[key], new[key], f"{place}/{key}")
    elif isinstance(old, list):
        assert len(old) == len(new), place
        for number, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{place}/{number}")
    else:
        assert old == new, place


@pytest.mark.slow
def test_every_call_flag_config_key_and_variable_is_still_offered(old_code):
    old, new = (set(json.loads(printed("surface.py", **environment))) for environment in (old_code, {}))
    assert {"trainflow pretrain --from", "config Store.retries = 5", "TRAINFLOW_RESULTS"} <= old
    assert not old - new


def test_deployments_keep_their_names_and_entry_points():
    deployments = read_document(shipped("prefect.yaml")).plain()["deployments"]
    assert {(one["name"], one["entrypoint"]) for one in deployments} >= {
        ("trainflow", f"flows.{name}.{name}")
        for name in ("pretrain", "evaluate", "publish", "test_parallel", "reconcile")
    }


def test_program_gets_the_same_results_and_emits_the_same_events(prefect_server, old_code, tmp_path):
    returned = []
    for name, environment in ("old", old_code), ("new", {}):
        project = Project(tmp_path / name)
        rows = [json.dumps({"shard": f"{n:04}", "num_sequences": 2}) for n in range(8)]
        (project.folder / "manifest.jsonl").write_text("\n".join(rows))
        data = {"sources": ["manifest.jsonl"], "samples_per_checkpoint": 4, "checkpoints": 3}
        project.configure(data=data | {"global_batch_size": 4, "seq_len": 8}, evaluations=[evaluation(every=2)])
        project.configure(checkpoints={"convert": {"dtype": "fp32"}, "keep_last": 1}, name="toy")
        project.script(answers={"3": "crash"})
        returned.append(
            json.loads(printed("program.py", project.folder, **environment).replace(str(project.folder), ""))
        )
        wait_for(lambda project=project: events_of(project.run_dir) == EVENTS, "its events")
    assert returned[0]["prune"] == ["opt_step-1"] and returned[0]["pretrain"]["problems"]
    assert_kept(*returned, "")
