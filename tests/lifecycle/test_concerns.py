"""What each state of a run means for its user."""

import time
from dataclasses import replace

import pytest

from trainflow.curves.standing import Standing
from trainflow.jobs.attempts import Outcome
from trainflow.jobs.watch import JUST_SUBMITTED, Phase
from trainflow.lifecycle.concerns import Care, concerns
from trainflow.lifecycle.due import TaskName
from trainflow.lifecycle.failing import FailedWork, read_failing, still_failing, write_failing
from trainflow.lifecycle.inventory import InStore, Inventory
from trainflow.lifecycle.queueing import explain_wait

UPLOAD = FailedWork(TaskName.UPLOAD, "opt_step-3", "Access denied.")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    from tests.support.project import Project

    project = Project(tmp_path_factory.mktemp("concerns"))
    [run] = project.submit()
    return run, project.await_end()


def inventory_of(run, uploaded):
    [inventory] = Inventory.of_runs([run])
    inventory.scan(ended=True)
    for state in inventory.all():
        state.uploaded = InStore.YES if uploaded else InStore.NO
    return inventory


@pytest.mark.parametrize(
    ("phase", "detail", "care", "uploaded", "expected"),
    [
        ("running", "", Care(), False, []),
        ("running", "", Care(is_watched=False), True, ["trouble: no flow is watching"]),
        ("running", "", Care(is_watched=None), False, []),
        ("running", "", Care(failed=[UPLOAD], store_error="Down."), False, ["trouble: uploads fail"]),
        ("running", "", Care(store_error="Down."), False, ["trouble: store not read"]),
        ("running", "", Care(unseen="It saves elsewhere."), True, ["trouble: its saves are not recognised"]),
        ("finished", "", Care(is_watched=False), True, []),
        ("finished", "", Care(is_watched=False), False, ["trouble: not uploaded"]),
        ("finished", "", Care(), False, []),
        ("failed", "why", Care(), True, ["trouble: failed"]),
        ("failed", "why", Care(is_superseded=True), True, []),
        ("dropped", "", Care(is_watched=False), False, ["trouble: not uploaded"]),
        ("cancelled", "Slurm says CANCELLED by 0", Care(), True, ["trouble: cancelled"]),
        ("retrying", "", Care(problem="Slurm refused it."), True, ["trouble: cannot go on"]),
        ("unknown", "Slurm does not answer", Care(), True, ["trouble: state unknown"]),
        ("unknown", JUST_SUBMITTED, Care(), True, []),
        ("queued", "Priority", Care(), True, ["wait: queued"]),
        ("queued", "JobHeldAdmin", Care(), True, ["trouble: queued"]),
        (
            "waiting",
            "for big to finish",
            Care(is_watched=False),
            True,
            ["trouble: no flow is watching", "wait: waiting"],
        ),
    ],
)
def test_what_needs_attention(finished, phase, detail, care, uploaded, expected):
    run, status = finished
    status = replace(status, phase=Phase(phase), detail=detail)
    found = concerns(run, status, inventory_of(run, uploaded), Standing(), care)
    assert [f"{one.level}: {one.label}" for one in found] == expected


@pytest.mark.parametrize(("resumed", "expected"), [(3, ["keeps failing"]), (2, [])])
def test_run_keeps_failing_only_until_its_live_attempt_saves(finished, resumed, expected):
    run, status = finished
    crash = replace(status.attempts[0], outcome=Outcome.CRASHED, resume_step=resumed, last_step=resumed)
    status = replace(status, phase=Phase.RUNNING, attempts=[crash, crash, replace(crash, outcome=None, ended=None)])
    assert [one.label for one in concerns(run, status, inventory_of(run, True), Standing(), Care())] == expected


@pytest.mark.parametrize(
    ("reason", "words", "needs_a_person"),
    [
        ("Resources", "too few nodes", False),
        ("ReqNodeNotAvail, Reserved for maintenance", "maintenance", False),
        ("QOSMaxJobsPerUserLimit", "as other jobs end", False),
        ("AssocGrpGRES", "as other jobs end", False),
        ("AssocGrpGRESMinutes", "budget", True),
        ("QOSMaxWallDurationPerJobLimit", "--replace --set", True),
        ("AssocGrpCPURunMinutesLimit", "as other jobs end", False),
        ("QOSMinGRES", "never gives", True),
        ("QOSMaxGRESPerNode", "never gives", True),
        ("PartitionTimeLimit", "never gives", True),
        ("JobHeldUser", "scontrol release 7", True),
        ("launch failed requeued held", "scontrol release 7", True),
        ("Something{New}", "(Something{New})", False),
    ],
)
def test_slurms_reason_in_words(finished, reason, words, needs_a_person):
    run, status = finished
    wait = explain_wait(run, replace(status, phase=Phase.QUEUED, job_id="7", detail=reason), time.time())
    assert words in f"{wait.cause} {wait.remedy}" and wait.needs_a_person == needs_a_person


def test_failure_on_record_counts_only_while_its_work_is_undone(finished):
    run, _ = finished
    write_failing(run.folder, [UPLOAD, replace(UPLOAD, checkpoint="deleted-since")])
    assert still_failing(read_failing(run.folder), inventory_of(run, uploaded=False)) == [UPLOAD]
    assert still_failing(read_failing(run.folder), inventory_of(run, uploaded=True)) == []
    write_failing(run.folder, [])
    assert read_failing(run.folder) == []
