"""Looking after runs from the Prefect UI alone: the local server, a real worker, and a browser."""

import json
import re
import signal
from dataclasses import replace
from uuid import UUID

import pytest
from playwright.sync_api import expect
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, LogFilter, LogFilterFlowRunId
from prefect.events.worker import EventsWorker
from prefect.states import Cancelling, Pending, Running, Scheduled, Suspended

from flows import cli, server
from flows.pretrain import pretrain
from tasks.reconcile import examine
from tests.support import services
from tests.support.browser import choose, logged_in
from tests.support.three_runs import OUT_OF_MEMORY, three_runs
from tests.support.waiting import ending, wait_for
from trainflow.errors import TransientError
from trainflow.jobs.watch import Phase
from trainflow.runs.flow_records import FlowRecord, flow_records

pytestmark = pytest.mark.usefixtures("worker", "prefect_server")


@pytest.fixture(scope="module")
def worker(tmp_path_factory, slurm_session):
    """`reconcile` runs only when a test calls it."""
    from flows.base import connected

    home = tmp_path_factory.mktemp("ui")
    EventsWorker.drain_all(timeout=60)  # It stays with the first server that it meets until drained.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINFLOW_HOME", str(home))
        patch.setenv("SLURM_CONF", slurm_session.conf)
        patch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
        worker = services.Worker(home / "worker.log")
        try:
            assert cli.main(["deploy"]) == 0
            with connected(), get_client(sync_client=True) as client:
                client.pause_deployment(client.read_deployment_by_name("reconcile/trainflow").id)
            worker.start()
            yield worker
        finally:
            if worker.process:
                worker.stop()
                print(worker.log.read_text()[-20000:])
            EventsWorker.drain_all(timeout=60)
            server.stop()


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def start(client, project, name=None, **parameters):
    deployment = client.read_deployment_by_name("pretrain/trainflow").id
    parameters["config"] = str(project.config)
    return client.create_flow_run_from_deployment(deployment, name=name, parameters=parameters).id


def artifacts(client, flow_run):
    found = client.read_artifacts(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=[flow_run])))
    found = [one for one in found if one.key]  # Prefect keeps a flow's error as one.
    assert len({one.key for one in found}) == len(found), "an artifact has doubled"
    return {one.key.partition("-")[0]: json.loads(one.data) if one.type == "table" else one.data for one in found}


def advice(client, flow_run):
    return artifacts(client, flow_run).get("attention", "").replace("\\", "")


def records_of(project):
    return [record for record in flow_records() if str(project.run_dir) in record.runs]


def log_of(client, flow_run):
    lines = client.read_logs(LogFilter(flow_run_id=LogFilterFlowRunId(any_=[flow_run])))
    assert lines
    return "\n".join(one.message for one in lines)


def test_three_runs_from_the_list_to_their_causes_and_remedies(client, prefect_server, slurm, tmp_path):
    with three_runs(tmp_path, slurm) as runs:
        crashed, queued, uploading = (
            start(client, one, "monday") for one in (runs.crashed, runs.queued, runs.uploading)
        )
        assert ending(client, crashed).is_failed()
        wait_for(lambda: "(Resources)" in advice(client, queued) and "uploads fail" in advice(client, uploading))
        assert "needs-attention" in client.read_flow_run(uploading).tags

        with logged_in(prefect_server, tmp_path / "last-page.png") as page:

            def follow(name, *texts):
                """Three clicks from the list."""
                page.goto(f"{prefect_server.url}/v2/runs")
                expect(page.get_by_role("link", name=name)).to_be_visible()
                page.screenshot(path=tmp_path / "list.png", full_page=True)
                page.get_by_role("link", name=name).click()
                page.get_by_role("tab", name="Artifacts").click()
                page.get_by_text(re.compile("^attention-")).click()
                for text in texts:
                    expect(page.get_by_text(text).first).to_be_visible()
                page.screenshot(path=tmp_path / f"{texts[0][:5]}.png")

            follow("small (monday) · queued", "too few nodes are free", "`overrides: resources.time=TIME`")
            follow("⚠ long (monday) · uploads fail", "cannot make this folder", "its flow tries again by itself")
            follow(f"large (monday) · crashed, rank 1: RuntimeError: {OUT_OF_MEMORY}", "rank 1 on", "press Retry")
            page.go_back()
            runs.crashed.script(hold=None, crash=None)
            choose(page, "Retry", "Retry")
            wait_for(lambda: client.read_flow_run(crashed).run_count == 2, "the retry")

        assert ending(client, crashed).is_completed()
        assert [one["resumed"] for one in runs.crashed.starts()] == [0, 2, 2]
        shown = artifacts(client, crashed)
        assert shown["state"][0]["state"] == "finished" and shown["attention"] == "Nothing needs you."
        assert [row["step"] for row in shown["checkpoints"]] == ["3", "2", "1"]

        runs.blocker.unlink()
        runs.uploading.script(hold=None)
        assert ending(client, uploading).is_completed()
        mended = client.read_flow_run(uploading)
        assert mended.name == "long (monday)" and "needs-attention" not in mended.tags
    ending(client, queued)


def test_pause_saves_and_stops_and_resume_goes_on_with_the_same_code(client, project, prefect_server):
    def pause(step):
        project.await_hold(step=step)
        client.set_flow_run_state(flow_run, Suspended(timeout_seconds=300), force=True)  # As the dialog does.
        wait_for(lambda: f"checkpoint is of step {step}" in advice(client, flow_run), "the last artifacts")
        state = client.read_flow_run(flow_run).state
        assert state.name == "Suspended" and not state.state_details.pause_timeout and "Resume" in state.message
        wait_for(lambda: "timeline" in artifacts(client, flow_run), "the timeline")
        assert project.status().phase is Phase.STOPPED and "press Resume" in advice(client, flow_run)
        [record] = records_of(project)
        replace(record, ended=1).write()  # Its rest is over.
        assert cli.main(["reconcile"]) == 0
        [uploader] = records_of(project)
        project.await_upload(f"opt_step-{step}")
        wait_for(lambda: not records_of(project), "the end of the flow that uploads")
        assert client.read_flow_run(flow_run).state.is_paused()
        return uploader.flow_run

    project.script(steps=4, hold=2)
    flow_run = start(client, project)
    first = pause(2)
    assert len(project.starts()) == 1
    (project.folder / "version.txt").write_text("two")
    project.script(hold=3)
    client.resume_flow_run(flow_run)
    assert pause(3) != first
    project.script(hold=None)
    with logged_in(prefect_server, project.folder / "last-page.png") as page:
        page.goto(f"{prefect_server.url}/v2/runs/flow-run/{flow_run}")
        choose(page, "Resume", "Resume")
        wait_for(lambda: not client.read_flow_run(flow_run).state.is_paused(), "the resume")
    assert ending(client, flow_run).is_completed()
    assert [(one["resumed"], one["version"]) for one in project.starts()] == [(0, "one"), (2, "one"), (3, "one")]
    assert artifacts(client, flow_run)["state"][0]["state"] == "finished"


def test_flow_that_has_started_again_is_not_replaced_for_its_old_record(client):
    run = client.create_flow_run(pretrain, state=Pending()).id
    record, verdicts = FlowRecord(str(run), ended=1), []
    for state in Running, Suspended, Scheduled, Pending, Running:
        client.set_flow_run_state(run, state(), force=True)
        verdicts.append(examine(record))
    assert verdicts == ["replace", "replace", "leave", "leave", "leave"]


def test_cancel_leaves_true_artifacts_and_retry_goes_on_from_its_checkpoint(client, project):
    project.script(hold=2)
    flow_run = start(client, project)
    project.await_upload("opt_step-1")
    project.await_hold()
    client.set_flow_run_state(flow_run, Cancelling())
    assert ending(client, flow_run).is_cancelled()
    wait_for(lambda: artifacts(client, flow_run)["state"][0]["state"] == "cancelled", "the last artifacts")
    assert artifacts(client, flow_run)["state"][0]["step"] == "2"
    said = advice(client, flow_run)
    assert "opt_step-2, is only on the disk" in said and "press Retry" in said and "--" not in said
    assert "Crash detected" not in log_of(client, flow_run)

    project.script(hold=None)
    client.set_flow_run_state(flow_run, Scheduled(name="AwaitingRetry"), force=True)
    assert ending(client, flow_run).is_completed()
    assert [one["resumed"] for one in project.starts()] == [0, 2] and len(project.published()) == 3


def test_flow_that_was_killed_keeps_neither_its_alarm_nor_its_state(client, project):
    blocker = project.folder / "store" / "toy" / "opt_step-1"
    blocker.parent.mkdir(parents=True)
    blocker.touch()
    project.configure(store={"retries": 0})
    project.script(hold=2)
    flow = project.start()
    flow_run = wait_for(lambda: re.search("flow-run/(.*)", flow.said()))[1]
    wait_for(lambda: client.read_flow_run(flow_run).name == "⚠ toy · uploads fail", "the alarm")
    flow.send_signal(signal.SIGKILL)
    flow.wait()
    blocker.unlink()
    project.script(hold=None)
    project.await_end()
    assert cli.main(["reconcile"]) == 0
    dead = client.read_flow_run(flow_run)
    assert dead.name == "toy" and "needs-attention" not in dead.tags and "found dead" in advice(client, flow_run)
    assert artifacts(client, flow_run)["state"][0]["state"].startswith("finished")
    wait_for(lambda: not records_of(project), "the next flow's end")


def test_ctrl_c_is_no_crash_in_the_log_and_leaves_the_run_shown_as_detached(client, project):
    project.script(hold=2)
    flow = project.start()
    flow_run = UUID(wait_for(lambda: re.search("flow-run/(.*)", flow.said()))[1])
    project.await_upload("opt_step-1")
    flow.send_signal(signal.SIGINT)
    assert flow.wait() == 130 and "Crash detected" not in log_of(client, flow_run)
    assert artifacts(client, flow_run)["state"][0]["state"] == "running (detached)"
    assert "no flow is watching" in advice(client, flow_run)


def test_log_gives_a_retrys_real_limit_and_no_heartbeat_is_the_last_event(client, project, launch, monkeypatch):
    def fail(*_, **__):
        raise TransientError("The link is down.")

    monkeypatch.setattr("trainflow.store.upload.upload", fail)
    project.script(steps=1)
    project.configure(store={"retries": 1})
    said = launch(status=1).stderr
    assert re.search(r"upload toy/opt_step-1 failed. Retry 1 of 1 starts in \d s. The link is down.", said)
    flow_run = re.search("flow-run/(.*)", said)[1]
    EventsWorker.drain_all(timeout=60)
    wanted = {"event": {"name": ["prefect.flow-run.heartbeat", "trainflow.flow-run.ended"]}}
    wanted["resource"] = {"id": [f"prefect.flow-run.{flow_run}"]}

    def newest_first():
        return [
            one["event"] for one in client.request("POST", "/events/filter", json={"filter": wanted}).json()["events"]
        ]

    wait_for(lambda: newest_first()[:1] == ["trainflow.flow-run.ended"], "the last event")
    [automation] = client.read_automations_by_name("trainflow: mark silent flow runs as crashed")
    assert "trainflow.flow-run.ended" in automation.trigger.expect
