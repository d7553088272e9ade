"""A team's setup: a Prefect server on PostgreSQL, the deployments, a real worker, and a browser."""

import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
from playwright.sync_api import expect
from prefect import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterDeploymentId, FlowRunFilterId
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Scheduled

from flows import cli, deploying, server
from flows.reconcile import reconcile
from tasks.policy import leases
from tasks.policy.slots import SlotBusy, slot
from tasks.reconcile import examine
from tests.conftest import require
from tests.store.samples import make_checkpoint
from tests.support import services
from tests.support.browser import choose, logged_in
from tests.support.project import evaluation
from tests.support.waiting import ending, wait_for
from trainflow import starter
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Phase, observe
from trainflow.processes import Process
from trainflow.runs.flow_records import flow_records

pytestmark = pytest.mark.usefixtures("worker", "prefect_server")
ALL = ["opt_step-1", "opt_step-2", "opt_step-3"]
# At full speed the starter, and the work on each of its checkpoints, would take both cores from the browser.
PACED = """
import time
import train

def paced(*arguments, batches=train.batches, **options):
    for step, batch in batches(*arguments, **options):
        time.sleep(3 if step > 32 else 0)
        yield step, batch

train.batches = paced
train.main()
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory, slurm_session):
    """With a home of its own, since its `reconcile` would take over the flows that other tests kill."""
    require("apt-get install postgresql", f"{services.postgres_programs()}/initdb")
    home = tmp_path_factory.mktemp("team")
    # A process has one sender of task runs and events, which stays with the first server that it meets until drained.
    EventsWorker.drain_all(timeout=60)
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
            EventsWorker.drain_all(timeout=60)
            server.stop()


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client


def start(client, name, /, **parameters):
    return client.create_flow_run_from_deployment(client.read_deployment_by_name(name).id, parameters=parameters).id


def runs_of(client, name):
    deployment = FlowRunFilterDeploymentId(any_=[client.read_deployment_by_name(name).id])
    return client.read_flow_runs(flow_run_filter=FlowRunFilter(deployment_id=deployment))


def record_of(project):
    return wait_for(lambda: next((one for one in flow_records() if str(project.run_dir) in one.runs), None), "a flow")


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
    config = starter.create(tmp_path / "starter")
    text = (
        config.read_text().replace("executor: local", "executor: slurm").replace("checkpoints: 4", "checkpoints: 400")
    )
    text = text.replace("samples_per_checkpoint: 1024", "samples_per_checkpoint: 512")
    config.write_text(text.replace("train.py]", "paced.py]"))
    config.with_name("paced.py").write_text(PACED)
    with logged_in(prefect_server, tmp_path / "last-page.png") as page:
        page.goto(
            f"{prefect_server.url}/v2/deployments/deployment/{client.read_deployment_by_name('pretrain/trainflow').id}/run"
        )
        expect(page.get_by_text("An experiment file, a file that lists")).to_be_visible(timeout=90_000)
        page.get_by_role("tabpanel", name="path").get_by_role("textbox").fill(str(config))
        created = submit_form(page)
        assert created.ok, created.text()
        flow_run = client.read_flow_run(created.json()["id"])
        page.goto("about:blank")  # An open page polls the server, and is drawn again and again.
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
        choose(page, "Cancel", "Cancel Flow Run")
        wait_for(lambda: not slurm.queue(), "the job to go")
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


def test_worker_takes_a_run_over_and_reproduces_it_by_its_url(client, project, tmp_path):
    project.script(crash={"step": 3, "attempts": [1]})
    project.configure(recovery={"max_failures": 1, "final_exit_statuses": [3]})
    assert ending(client, start(client, "pretrain/trainflow", config=str(project.config))).is_failed()
    project.script(crash=None)
    shutil.rmtree(project.run_dir)
    for flag in "take_over", "reproduce":
        asked = {
            "config": f"file://{project.folder}/store/toy",
            "overrides": [f"run_dir={tmp_path}/{flag}"],
            flag: True,
        }
        assert (state := ending(client, start(client, "pretrain/trainflow", **asked))).is_completed(), state.message
    assert [(one["run"], one["resumed"]) for one in project.starts()] == [
        ("toy", 0),
        ("take_over", 2),
        ("reproduce", 0),
    ]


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
    second = record_of(on_slurm).flow_run
    on_slurm.script(hold=None)
    assert ending(client, second).is_completed() and ending(client, first).is_crashed()
    assert on_slurm.published() == ALL and len(on_slurm.starts()) == 1
    assert inbox.kinds() == ["finished", "flow-died"]


@pytest.mark.parametrize("flow_is", ["alive", "dead"])
def test_cancel_ends_the_job_of_an_ad_hoc_flow(client, on_slurm, slurm, flow_is):
    on_slurm.script(hold=2)
    flow = on_slurm.start()
    on_slurm.await_upload("opt_step-1")
    flow_run = record_of(on_slurm).flow_run
    assert client.read_flow_run(flow_run).deployment_id  # Without one, the UI has no Cancel button.
    flow.send_signal(signal.SIGSTOP)  # Or the scheduled `reconcile` might replace it before the cancel.
    client.set_flow_run_state(flow_run, Cancelling())
    flow.send_signal(signal.SIGCONT if flow_is == "alive" else signal.SIGKILL)
    assert flow.wait() == (1 if flow_is == "alive" else -signal.SIGKILL) and "Traceback" not in flow.said()
    if flow_is == "dead":
        assert cli.main(["reconcile"]) == 0
    assert on_slurm.await_end().phase is Phase.CANCELLED and not slurm.queue()
    assert ending(client, flow_run).is_cancelled() and not flow_records()


def test_reconcile_leaves_a_run_that_its_user_detached_from(client, project):
    project.script(hold=2)
    leaving = project.start()
    wait_for(lambda: "toy: running" in leaving.said())
    before = len(runs_of(client, "pretrain/trainflow"))
    leaving.send_signal(signal.SIGINT)
    leaving.wait()
    assert cli.main(["reconcile"]) == 0
    assert len(runs_of(client, "pretrain/trainflow")) == before and not flow_records()
    assert project.status().phase is Phase.RUNNING


def test_ctrl_c_in_a_second_terminal_does_not_turn_off_recovery(client, project):
    project.script(hold=2)
    dying, leaving = project.start(), project.start()
    wait_for(lambda: all("toy: running" in flow.said() for flow in (dying, leaving)))
    leaving.send_signal(signal.SIGINT)
    leaving.wait()
    dying.kill()
    dying.wait()
    assert cli.main(["reconcile"]) == 0
    project.script(hold=None, crash={"step": 3, "attempts": [1]})
    wait_for(lambda: not flow_records(), "the next flow's end")
    assert project.outcomes() == ["crashed", "finished"] and project.published() == ALL


def test_flow_that_ends_owing_uploads_is_replaced_with_backoff_until_they_are_done(client, project, launch, inbox):
    def ended_record(failures):
        [record] = wait_for(lambda: [one for one in flow_records() if one.ended and one.failures == failures], "an end")
        return record

    def verdict_after(record, seconds):
        return examine(replace(record, ended=time.time() - seconds))

    def skip_the_rest(record):
        replace(record, ended=1).write()
        assert cli.main(["reconcile"]) == 0

    blocker = project.folder / "store" / "toy" / "opt_step-1"
    blocker.parent.mkdir(parents=True)
    blocker.touch()  # A file, where the upload needs a folder.
    project.configure(store={"retries": 0}, notify=[inbox.block])
    launch(status=1)
    first = ended_record(1)
    assert [verdict_after(first, seconds) for seconds in (50, 70)] == ["leave", "replace"]
    skip_the_rest(first)
    second = ended_record(2)
    assert [verdict_after(second, seconds) for seconds in (110, 130)] == ["leave", "replace"]
    blocker.unlink()
    skip_the_rest(second)
    wait_for(lambda: not flow_records(), "the third flow's end")
    assert project.published() == ALL and len(project.starts()) == 1
    assert inbox.kinds() == ["finished", "uploads-behind"]


def test_idle_reconcile_leaves_no_flow_runs_or_abandoned_limits_behind(client, monkeypatch):
    # A flow that an earlier test killed keeps its lease for a minute.
    others = {one.name for one in client.read_global_concurrency_limits(limit=200)}
    for name in "trainflow-upload-left-by-a-killed-flow", "someone-elses":
        client.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=name, limit=1))
    monkeypatch.setattr(leases, "_ABANDONED_AFTER", timedelta(0))
    with slot("test", "in use"):
        rounds = [reconcile(return_state=True).state_details.flow_run_id for _ in range(3)]
        limits = {one.name for one in client.read_global_concurrency_limits(limit=200)} - others
    assert "someone-elses" in limits and [name[:14] for name in limits if "trainflow-" in name] == ["trainflow-test"]
    for earlier in rounds[:2]:
        with pytest.raises(ObjectNotFound):
            client.read_flow_run(earlier)


def test_retry_of_a_forced_publish_sends_nothing_again(client, tmp_path):
    make_checkpoint(tmp_path / "run", 1)
    parameters = {"directory": str(tmp_path / "run"), "to": str(tmp_path / "store"), "convert": False, "force": True}
    flow_run = start(client, "publish/trainflow", **parameters)
    assert ending(client, flow_run).is_completed()
    written = (tmp_path / "store/run/opt_step-1/model.bin").stat().st_mtime_ns
    client.set_flow_run_state(flow_run, Scheduled(name="AwaitingRetry"), force=True)
    assert ending(client, flow_run).is_completed() and client.read_flow_run(flow_run).run_count == 2
    assert (tmp_path / "store/run/opt_step-1/model.bin").stat().st_mtime_ns == written


def test_cancel_stops_a_publish_from_the_command_line(client, project):
    command = ["sh", "-c", 'echo $$ >"$0/pid.log"; sleep 500', "{config_dir}"]
    project.configure(checkpoints={"convert": {"command": command}})
    project.submit()
    project.await_end()
    project.config = project.run_dir
    flow = project.start(flow="publish")
    pid = wait_for(lambda: (path := project.folder / "pid.log").exists() and path.read_text(), "the converter")
    converter = Process.of(int(pid))
    flow_run = re.search("flow-run/(.*)", flow.said())[1]
    client.set_flow_run_state(flow_run, Cancelling())
    assert flow.wait(60) == 1 and "Traceback" not in flow.said()
    assert ending(client, flow_run).is_cancelled() and not converter.is_alive()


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
    assert "Did you mean nodes?" in message and message.startswith("error: --set: ")
    assert message.replace("error: --set", "`overrides`").strip() in ending(client, typo).message
    assert "relative path" in ending(client, relative).message
    assert not project.run_dir.exists()


def test_no_path_starts_at_the_workers_folder_and_a_forms_white_space_is_dropped(client, tmp_path):
    make_checkpoint(tmp_path / "run", 1)
    given = {"directory": f" {tmp_path}/run\n", "to": f"{tmp_path}/store ", "convert": False}
    relative = {"to": "store"}, {"work_dir": "work"}, {"convert": {"assets": "tokenizer"}}
    for flow_run in [start(client, "publish/trainflow", **given | change) for change in relative]:
        assert "relative path" in ending(client, flow_run).message
    assert not (tmp_path / "store").exists()
    blank = {"name": " named ", "credentials": "", "work_dir": " "}
    assert ending(client, start(client, "publish/trainflow", **given, **blank)).is_completed()
    assert (tmp_path / "store/named/opt_step-1/finished-saving").exists()


HOLDER = """
import sys
from flows.base import connected
from tasks.policy.slots import slot

with connected(), slot("test", sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_live_holders_lease_outlives_a_server_restart_and_a_dead_ones_is_free_within_two_minutes():
    def is_free(subject):
        try:
            with slot("test", subject, wait=False):
                return True
        except SlotBusy:
            time.sleep(2)
            return False

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, "live"], **pipes) as live:
        live.stdout.readline()
        # Its lease is the older one, so by the time that the other's is free, only renewals can have kept it.
        with subprocess.Popen([sys.executable, "-c", HOLDER, "dead"], **pipes) as dead:
            dead.stdout.readline()
            dead.kill()
        assert not is_free("dead")
        server.stop()
        server.start()

        def dead_is_free():
            assert not is_free("live")
            return is_free("dead")

        wait_for(dead_is_free, "the dead holder's lease", seconds=120)
        assert not is_free("live")
    assert is_free("live")
