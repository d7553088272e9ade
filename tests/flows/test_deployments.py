"""A team's setup: a Prefect server on PostgreSQL, the deployments, a real worker, and a browser."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterDeploymentId, FlowRunFilterId
from prefect.states import Cancelling, Scheduled

from flows import cli, deploying, server
from flows.base import connected
from tasks.policy import LeaseBusy, lease
from tests.conftest import require
from tests.support import services
from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Phase, observe
from trainflow.runs.charges import charges

pytestmark = pytest.mark.usefixtures("worker", "prefect_server")
ALL = ["opt_step-1", "opt_step-2", "opt_step-3"]


@pytest.fixture(scope="module")
def worker(tmp_path_factory, slurm_session):
    """With a home of its own, since its `reconcile` would take over the flows that other tests kill."""
    require("apt-get install postgresql", f"{services.postgres_programs()}/initdb")
    home = tmp_path_factory.mktemp("team")
    with services.postgres_server() as database, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINFLOW_HOME", str(home))
        patch.setenv("SLURM_CONF", slurm_session.conf)
        patch.setenv("PREFECT_SERVER_DATABASE_CONNECTION_URL", database)
        worker = services.Worker(home / "worker.log")
        try:
            assert cli.main(["deploy"]) == 0
            worker.start()
            yield worker
        finally:
            if worker.process:
                worker.stop()
                print(worker.log.read_text()[-20000:])
            server.stop()


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def start(client, name, **parameters):
    return client.create_flow_run_from_deployment(client.read_deployment_by_name(name).id, parameters=parameters).id


def ending(client, flow_run):
    return wait_for(lambda: (state := client.read_flow_run(flow_run).state).is_final() and state, "the flow's end")


def runs_of(client, name):
    deployment = FlowRunFilterDeploymentId(any_=[client.read_deployment_by_name(name).id])
    return client.read_flow_runs(flow_run_filter=FlowRunFilter(deployment_id=deployment))


def charge_of(project):
    return wait_for(lambda: next((one for one in charges() if str(project.run_dir) in one.runs), None), "a flow")


def submit_form(page):
    """Click Submit once, and return the server's answer. A timeout names the request at which the form stopped."""
    # The form moves as each placeholder is replaced, and Playwright checks only where the mouse goes down.
    expect(page.locator("[data-slot=skeleton]")).to_have_count(0, timeout=90_000)
    # A click sends only a validation. The form asks for the flow run once that is answered, whatever the answer.
    with (
        page.expect_response("**/create_flow_run", timeout=300_000) as created,
        page.expect_response("**/ui/schemas/validate", timeout=240_000),
        page.expect_request("**/ui/schemas/validate"),
    ):
        page.get_by_role("button", name="Submit").click()
    return created.value


def test_starter_is_started_from_the_form_watched_and_cancelled_in_the_browser(client, slurm, prefect_server, tmp_path):
    require("apt-get install chromium", "chromium")
    config = starter.create(tmp_path / "starter")
    text = (
        config.read_text().replace("executor: local", "executor: slurm").replace("checkpoints: 4", "checkpoints: 400")
    )
    config.write_text(text.replace("samples_per_checkpoint: 1024", "samples_per_checkpoint: 512"))
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(prefect_server.url), lambda route: route.abort())
        try:
            page.goto(prefect_server.url)
            page.locator("input[type=password]").fill(prefect_server.password)
            page.keyboard.press("Enter")
            expect(page.get_by_role("link", name="Deployments").first).to_be_visible(timeout=90_000)
            page.goto(
                f"{prefect_server.url}/v2/deployments/deployment/{client.read_deployment_by_name('pretrain/trainflow').id}/run"
            )
            expect(page.get_by_text("An experiment file, a file that lists")).to_be_visible(timeout=90_000)
            page.get_by_role("tabpanel", name="path").get_by_role("textbox").fill(str(config))
            created = submit_form(page)
            assert created.ok, created.text()
            flow_run = client.read_flow_run(created.json()["id"])
            wait_for(lambda: (config.parent / "store/starter/manifests/step-32.json").exists(), "the first upload", 400)
            page.goto(f"{prefect_server.url}/v2/runs/flow-run/{flow_run.id}?tab=Artifacts")
            page.get_by_text(re.compile("^checkpoints-starter")).first.click()
            expect(page.get_by_role("cell", name="step-32")).to_be_visible(timeout=90_000)

            ours = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
            wait_for(lambda: "curves-starter" in {one.key for one in client.read_artifacts(flow_run_filter=ours)})
            page.goto(f"{prefect_server.url}/v2/runs/flow-run/{flow_run.id}?tab=Artifacts")
            page.get_by_text("curves-starter").first.click()
            page.wait_for_function("document.querySelector('img[alt=curves]')?.naturalWidth > 100")

            assert list(slurm.queue().values()) == ["RUNNING"]
            page.goto(f"{prefect_server.url}/v2/runs/flow-run/{flow_run.id}")
            page.get_by_role("button", name="Open menu").first.click()
            page.get_by_role("menuitem", name="Cancel").click()
            page.get_by_role("button", name="Cancel Flow Run").click()
            wait_for(lambda: not slurm.queue(), "the job to go")
        finally:
            page.screenshot(path=tmp_path / "last-page.png")
    assert ending(client, flow_run.id).is_cancelled()
    assert observe([JobFolder(config.parent / "runs" / "starter")])[0].phase is Phase.CANCELLED


def test_scheduled_publish_fires_and_its_event_triggers_an_evaluation(client, project, tmp_path):
    project.script(steps=1)
    project.configure(evaluations=[evaluation()])
    project.submit()
    project.await_end()
    examples = deploying.shipped("examples.yaml").read_text().replace("/scratch/runs/large", str(project.run_dir))
    examples = examples.replace("/scratch/project", str(project.folder)).replace("run.large", "run.toy")
    examples = examples.replace(', to: "s3://bucket/runs"', "").replace('cron: "0 * * * *"', "interval: 15")
    (tmp_path / "mine.yaml").write_text(examples)
    try:
        assert cli.main(["deploy", str(tmp_path / "mine.yaml")]) == 0
        project.await_upload("opt_step-1")
        client.pause_deployment(client.read_deployment_by_name("publish/hourly").id)
        [triggered] = wait_for(lambda: runs_of(client, "evaluate/on-publish"), "the triggered evaluation")
        assert ending(client, triggered.id).is_completed()
    finally:
        for name in "publish/hourly", "evaluate/nightly", "test-parallel/nightly", "evaluate/on-publish":
            client.delete_deployment(client.read_deployment_by_name(name).id)
    assert [event["step"] for event in project.events("evaluate")] == [1]
    # That was a second deploy, too.
    assert len(client.read_automations_by_name("trainflow: mark silent flow runs as crashed")) == 1
    assert len(client.read_deployment_by_name("reconcile/trainflow").schedules) == 1


def test_losing_the_worker_and_the_server_costs_no_job_and_no_checkpoint(client, worker, on_slurm, inbox):
    on_slurm.script(hold=2)
    on_slurm.configure(notify=[inbox.block])
    first = start(client, "pretrain/trainflow", config=str(on_slurm.config))
    on_slurm.await_upload("opt_step-1")
    worker.stop(signal.SIGTERM)
    server.stop()
    on_slurm.script(hold=3)
    on_slurm.await_hold(step=3)
    server.start()
    worker.start()
    on_slurm.await_upload("opt_step-2")  # The scheduled `reconcile` has started another flow.
    second = charge_of(on_slurm).flow_run
    on_slurm.script(hold=None)
    assert ending(client, second).is_completed() and ending(client, first).is_crashed()
    assert on_slurm.published() == ALL and len(on_slurm.starts()) == 1
    assert inbox.kinds() == ["finished", "flow-died"]


@pytest.mark.parametrize("flow_is", ["alive", "dead"])
def test_cancel_ends_the_job_of_an_ad_hoc_flow(client, on_slurm, slurm, flow_is):
    on_slurm.script(hold=2)
    flow = on_slurm.start()
    on_slurm.await_upload("opt_step-1")
    flow_run = charge_of(on_slurm).flow_run
    assert client.read_flow_run(flow_run).deployment_id  # Without one, the UI has no Cancel button.
    flow.send_signal(signal.SIGSTOP)  # Or the scheduled `reconcile` might replace it before the cancel.
    client.set_flow_run_state(flow_run, Cancelling())
    flow.send_signal(signal.SIGCONT if flow_is == "alive" else signal.SIGKILL)
    assert flow.wait() == (1 if flow_is == "alive" else -signal.SIGKILL) and "Traceback" not in flow.said()
    if flow_is == "dead":
        assert cli.main(["reconcile"]) == 0
    assert on_slurm.await_end().phase is Phase.CANCELLED and not slurm.queue()
    assert ending(client, flow_run).is_cancelled() and not charges()


def test_reconcile_leaves_a_run_that_its_user_detached_from(client, project):
    project.script(hold=2)
    dying, leaving = project.start(), project.start()
    wait_for(lambda: all("toy: running" in flow.said() for flow in (dying, leaving)))
    before = len(runs_of(client, "pretrain/trainflow"))
    leaving.send_signal(signal.SIGINT)
    leaving.wait()
    dying.kill()
    dying.wait()
    assert cli.main(["reconcile"]) == 0
    assert len(runs_of(client, "pretrain/trainflow")) == before and not charges()
    assert project.status().phase is Phase.RUNNING


def test_retry_in_the_ui_attaches_and_does_not_start_afresh_again(client, project):
    project.script(steps=1, answers={"1": "crash"})
    project.configure(evaluations=[evaluation()])
    flow_run = start(client, "pretrain/trainflow", config=str(project.config), mode="fresh")
    assert ending(client, flow_run).is_failed()
    project.script(answers={})
    client.set_flow_run_state(flow_run, Scheduled(name="AwaitingRetry"), force=True)
    assert ending(client, flow_run).is_completed()
    assert len(project.starts()) == len(list(project.run_dir.parent.glob("toy-*"))) == 1


def test_bad_parameters_fail_with_the_command_lines_message(client, project, trainflow_cli):
    typo = start(client, "pretrain/trainflow", config=str(project.config), overrides=["resources.node=2"])
    relative = start(client, "pretrain/trainflow", config="experiment.yaml")
    message = trainflow_cli("pretrain", project.config, "--set", "resources.node=2").stderr
    assert "Did you mean nodes?" in message and message.removeprefix("error: ").strip() in ending(client, typo).message
    assert "relative path" in ending(client, relative).message
    assert not project.run_dir.exists()


HOLDER = """
import os
from flows.base import connected
from tasks import policy

with connected(), policy.lease("test", "usual"):
    policy.LEASE_SECONDS = 3600
    with policy.lease("test", "long"):
        os._exit(0)
"""


def test_leases_outlive_a_server_restart_and_a_dead_holders_is_free_within_two_minutes():
    def is_free(subject):
        try:
            with connected(), lease("test", subject):
                return True
        except LeaseBusy:
            time.sleep(2)
            return False

    subprocess.run([sys.executable, "-c", HOLDER], check=True)
    assert not is_free("usual")
    server.stop()
    server.start()
    wait_for(lambda: is_free("usual"), "the dead holder's lease", seconds=120)
    assert not is_free("long")


def test_another_user_cannot_use_the_local_server_or_read_its_password(prefect_server):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{prefect_server.url}/api/admin/version")
    assert not (server.password_file().stat().st_mode | server.folder().stat().st_mode) & 0o077
    arguments = subprocess.run(["ps", "-wwo", "args", "-p", str(prefect_server.process.pid)], capture_output=True)
    assert b"127.0.0.1" in arguments.stdout and os.fsencode(prefect_server.password) not in arguments.stdout
