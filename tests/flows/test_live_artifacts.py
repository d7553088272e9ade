import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId

from flows import publish, test_parallel
from tests.store.samples import make_checkpoint
from tests.support.waiting import wait_for
from tests.testrun.suites import HANG, PASS, PYTEST, write_suite
from trainflow.advice import for_a_form
from trainflow.config.checkpoints import Convert
from trainflow.errors import InputError
from trainflow.lifecycle.folder import folder_to_publish
from trainflow.testrun.session import plan_session
from trainflow.testrun.settings import Settings

SECRET = "0a1b2c3d4e5f60718293a4b5c6d7e8f9"


def artifacts_of(flow_run):
    with get_client(sync_client=True) as client:
        found = client.read_artifacts(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=[flow_run])))
    assert len({one.key for one in found}) == len(found)
    return {one.key: json.loads(one.data) if one.type == "table" else one.data for one in found}


@contextmanager
def running(log, *arguments):
    """Gives a function for the artifacts of a command's flow, which is interrupted at the block's end."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "flows.cli", *arguments],
            stdout=file,
            stderr=file,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
    try:
        flow_run = wait_for(lambda: re.search(r"flow-run/(\S+)\n", log.read_text()), "the flow")[1]
        yield lambda: artifacts_of(flow_run)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def test_suite_shows_the_assertion_while_it_runs_and_ends_true_on_ctrl_c(prefect_server, tmp_path):
    write_suite(tmp_path, a="assert 1 + 1 == 3, '```<b>'", b=HANG)
    flags = "--working-dir", tmp_path, "--files", "test_*.py", "--devices", "0", "--slots", "2", "--batch-size", "1"
    with running(tmp_path / "flow.log", "test", *flags, "--", *PYTEST) as shown:
        wait_for(lambda: shown().get("test-progress") == 50, "the first result")
        assert "1 of 2 files done, 1 failed" in (text := shown()["test-summary"])
        assert re.search(r"````text\ntest_a.py::test_it: .*>\s+assert 1 \+ 1 == 3", text, re.DOTALL)
    assert re.match(r"\*\*Ended early. .* 1 failed, 1 not run", shown()["test-summary"])


def test_failed_suite_has_the_assertion_in_its_state_and_its_log_and_no_secret(
    prefect_server, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    write_suite(tmp_path, a=PASS, b="assert 1 + 1 == 3, 'x' * 120 + os.environ['HF_TOKEN']")
    with for_a_form():
        state = test_parallel.test_parallel(["test_*.py"], PYTEST, tmp_path, Settings(devices=0), return_state=True)
    shown = artifacts_of(state.state_details.flow_run_id)
    assert state.is_failed() and shown["test-progress"] == 100 and shown["test-summary"].startswith("**2 files")
    assert "2 of 2 files done, 1 passed, 1 failed" in caplog.text
    for text in state.message, shown["test-summary"], caplog.text:
        assert "test_b.py::test_it: AssertionError: xxx" in text and SECRET[:8] not in text


def test_publish_shows_each_checkpoint_as_it_goes_and_ends_true_on_ctrl_c(prefect_server, project):
    script = 'if mkdir "$2/first"; then cp -r "$0"/unwrapped_model/. "$1"; else sleep 500; fi'
    project.configure(
        checkpoints={"convert": {"command": ["sh", "-c", script, "{checkpoint}", "{output_dir}", "{config_dir}"]}}
    )
    project.submit()
    project.await_end()

    def statuses():
        return sorted(row["status"] for row in shown().get("publish-checkpoints-toy", []))

    with running(project.folder / "flow.log", "publish", project.run_dir) as shown:
        wait_for(lambda: statuses() == ["published", "publishing", "publishing"], "the first checkpoint")
        assert shown()["publish-toy"].startswith("**As of")
    assert statuses() == ["published", "unfinished", "unfinished"] and shown()["publish-progress-toy"] == 33.3
    assert shown()["publish-toy"].startswith("**Ended early: 1 published, 2 unfinished")


def test_publish_that_fails_says_why_and_names_the_folder_that_was_meant(prefect_server, tmp_path):
    make_checkpoint(meant := tmp_path / "run" / "saves", 1)
    with for_a_form():
        state = publish.publish(meant.parent, str(tmp_path / "store"), return_state=True)
    for text in state.message, artifacts_of(state.state_details.flow_run_id)["publish-run"]:
        advice = f"Set `directory` to the subfolder that holds the checkpoints: {meant}"
        assert state.is_failed() and advice in " ".join(text.split())
    convert = Convert(command=["sh", "-c", "echo no luck; exit 1"])
    state = publish.publish(meant, str(tmp_path / "store"), convert=convert, return_state=True)
    shown = artifacts_of(state.state_details.flow_run_id)
    assert shown["publish-saves"].startswith("**Ended: 1 failed") and "luck" in shown["publish-saves"]


def test_a_forms_refusals_name_its_fields(tmp_path):
    write_suite(tmp_path, a=PASS)
    refused = {
        "`working_dir`: fill in": lambda: plan_session(["*.py"], ["true"], Path(), Settings()),
        "`files`: 'none'": lambda: plan_session(["none"], ["true"], tmp_path, Settings()),
        "Give `command`": lambda: plan_session(["*.py"], [], tmp_path, Settings()),
        "Add `settings.share: true`": lambda: plan_session(["*.py"], ["true"], tmp_path, Settings(devices=1, slots=2)),
        "`to: s3://bucket/prefix`": lambda: folder_to_publish(tmp_path),
        "`name`: ": lambda: folder_to_publish(tmp_path, "/store", "a/b"),
    }
    for said, call in refused.items():
        with for_a_form(), pytest.raises(InputError, match=re.escape(said)) as refusal:
            call()
        assert " --" not in str(refusal.value)
