"""A flow that ends with work undone says so, and leaves it to the next one unless the user has given it up."""

import json
import os
from contextlib import suppress

import pytest

import tasks.submit_job
from flows.reconcile import reconcile
from tasks.reconcile import examine, examine_all
from tasks.supervision import supervised
from tests.support.waiting import wait_for
from trainflow.checkpoints import CheckpointGone, Scanner
from trainflow.errors import InputError, TransientError
from trainflow.jobs import control
from trainflow.jobs.submit import SUBMITTERS
from trainflow.jobs.watch import observe
from trainflow.runs.flow_records import FlowRecord, flow_records
from trainflow.store import upload as uploads

pytestmark = pytest.mark.usefixtures("prefect_server")


def records_of(project):
    return [one for one in flow_records() if str(project.run_dir) in one.runs]


def test_flow_that_ends_owing_an_upload_leaves_a_record_until_the_run_is_cancelled(project, launch, trainflow_cli):
    (project.folder / "store" / "toy").mkdir(parents=True)
    (project.folder / "store" / "toy" / "opt_step-1").touch()  # A file, where the upload needs a folder.
    launch("--set", "store.retries=0", status=1)
    [record] = records_of(project)
    assert record.owes_uploads and record.is_alive is False  # Although this process is.
    assert trainflow_cli("cancel", project.run_dir).returncode == 0 and not records_of(project)


def test_flow_that_ends_well_just_as_reconcile_reads_its_record_is_not_replaced(project, monkeypatch):
    project.script(hold=2)
    flow = project.start()
    [record] = wait_for(lambda: records_of(project), "its record")

    def after_its_end(record):
        project.script(hold=None)
        assert flow.wait() == 0
        return examine(record)

    monkeypatch.setattr("tasks.reconcile.flow_records", lambda: [record])
    monkeypatch.setattr("tasks.reconcile.examine", after_its_end)
    assert reconcile() == {}


def test_flow_that_starts_just_as_reconcile_reads_its_record_covers_its_runs(monkeypatch):
    scheduled = FlowRecord(os.urandom(16).hex(), ["/a/run"], process=None)
    started = FlowRecord(scheduled.flow_run, scheduled.runs)
    started.write()
    monkeypatch.setattr("tasks.reconcile.flow_records", lambda: [scheduled])
    found = examine_all()
    started.remove()
    assert found == [(started, "leave")]


@pytest.mark.parametrize("ending", ["owing", "in an error"])
@pytest.mark.parametrize("cancelled", ["while it is scheduled", "while it runs"])
def test_cancel_holds_for_the_flow_that_took_up_owed_uploads(project, trainflow_cli, monkeypatch, cancelled, ending):
    project.submit()
    project.await_end()
    other, name = project.folder / "runs" / "other", os.urandom(16).hex()
    monkeypatch.setenv("PREFECT__RUNTIME__FLOW_RUN__ID", name)
    FlowRecord(name, [str(project.run_dir), str(other)], process=None, owes_uploads=True).write()

    def cancel_if(now):
        assert cancelled != now or trainflow_cli("cancel", project.run_dir).returncode == 0

    cancel_if("while it is scheduled")
    with suppress(ZeroDivisionError), supervised([project.run_dir, other]) as owed:
        cancel_if("while it runs")
        owed += [project.run_dir, other]
        assert ending == "owing" or 1 / 0
    [record] = [one for one in flow_records() if one.flow_run == name]
    record.remove()
    assert record.runs == [str(other)] and record.ended


def test_folder_that_stays_unreadable_fails_the_flow_and_is_left_to_the_next(project, launch, monkeypatch):
    complete = Scanner.complete

    def stale(self, ended=False):
        found = complete(self, ended)
        if project.starts():  # Asked last, since the trainer may start and save at any moment.
            raise TransientError("Cannot read the checkpoints: Stale file handle")
        return found

    with monkeypatch.context() as outage:
        outage.setattr(Scanner, "complete", stale)
        outage.setattr("tasks.watched_folder.UNREADABLE_SECONDS", 1)
        assert "Stale file handle" in launch("--set", "store.retries=0", status=1).stderr
    [record] = records_of(project)
    record.remove()
    assert record.owes_uploads and not project.published()
    launch()
    assert len(project.published()) == 3


def test_checkpoint_that_loses_a_file_during_its_last_try_and_stays_complete_is_sent(project, launch, monkeypatch):
    project.script(steps=1)
    project.submit()
    project.await_end()
    (spare := project.run_dir / "checkpoints/opt_step-1/unwrapped_model/optimizer.bin").touch()
    send = uploads.upload

    def after_the_trainers_cleanup(*arguments, **options):
        spare.unlink(missing_ok=True)
        return send(*arguments, **options)

    monkeypatch.setattr(uploads, "upload", after_the_trainers_cleanup)
    launch()
    assert project.published() == ["opt_step-1"]


@pytest.mark.parametrize("command", ["pretrain", "publish"])
def test_checkpoint_that_is_there_but_always_reads_as_gone_fails_the_flow(project, trainflow_cli, monkeypatch, command):
    def gone(*_, **__):
        raise CheckpointGone("A file was deleted.")

    project.script(steps=1)
    project.submit()
    project.await_end()
    monkeypatch.setattr(uploads, "upload", gone)
    done = trainflow_cli(command, project.run_dir)
    for record in records_of(project):
        record.remove()
    assert done.returncode == 1 and "keep disappearing" in done.stderr


def test_refusal_of_one_run_outlasts_the_retry_for_another(project, launch, monkeypatch):
    project.configure(sweep={"trainer.params.n": [1, 2]})
    project.script(hold=2)
    refused, delayed = project.submit()
    wait_for(lambda: len(project.events("holding")) == 2, "both trainers")
    control.stop(observe([refused.jobs, delayed.jobs]))
    control.await_ends([refused.jobs, delayed.jobs])
    project.script(hold=None)
    work, submit, blips = (
        tasks.submit_job.make_ready,
        SUBMITTERS["local"].submit,
        [TransientError("The store is away.")],
    )

    def with_a_blip(launch, to_train):
        if launch.run.folder == delayed.folder and blips:
            raise blips.pop()
        return work(launch, to_train)

    def refusing(batch):
        if batch.members[0][0].folder.path == refused.folder:
            raise InputError("Invalid account.")
        return submit(batch)

    monkeypatch.setattr(tasks.submit_job, "make_ready", with_a_blip)
    monkeypatch.setattr(SUBMITTERS["local"], "submit", refusing)
    summary = json.loads(launch("--json", status=1).stdout)
    assert summary["problems"] == [f"{refused.name}: Invalid account."]
    assert len(project.published(delayed.folder)) == 3
