"""What a run of weeks meets: outages at the wrong moment, backlogs, changed settings, and its own growth."""

import json
import re
import shutil
from collections import Counter

import pytest
from prefect import Task
from safetensors import safe_open

from tasks.await_checkpoint import await_checkpoint
from tasks.credentials import Destination
from tasks.watch import Watch
from tests.store.samples import tree
from tests.support.project import NEW_JOBS, evaluation
from tests.support.waiting import wait_for
from trainflow.checkpoints import Scanner
from trainflow.errors import TransientError
from trainflow.evaluations import scores
from trainflow.evaluations.pairs import Pair
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.runs.run import Run
from trainflow.store import retention
from trainflow.store.run_store import RunStore
from trainflow.store.upload import upload

pytestmark = pytest.mark.usefixtures("prefect_server")


def evaluated(project):
    return sorted(event["step"] for event in project.events("evaluate"))


def dtype_of(folder):
    with safe_open(folder / "model.safetensors", "np") as weights:
        return weights.get_slice("w").get_dtype()


def test_every_counts_alike_for_evaluating_and_pruning_when_the_store_is_down_at_the_start(project, launch):
    checkpoints = {"keep_last": 1, "convert": {"dtype": "fp32"}}  # Nor is an export that is there missed meanwhile.
    project.configure(checkpoints=checkpoints, store={"retries": 0}, evaluations=[evaluation(every=2)])
    project.script(steps=7, crash={"step": 3})
    launch("--set", "recovery.max_failures=1", status=1)
    assert project.on_disk() == [2]

    owner = project.folder / "store" / "toy" / "owner.json"
    content = owner.read_bytes()
    owner.write_text("down")
    project.script(crash=None, hold=4)
    flow = project.start("--retry")
    wait_for(lambda: re.search("opt_step-3: .*owner.json is damaged", flow.said()), "the outage to be met")
    owner.write_bytes(content)
    project.script(hold=None)
    assert flow.wait() == 0
    assert evaluated(project) == [2, 4, 6, 7] and project.on_disk() == [7]


def test_stale_file_handle_at_the_end_strands_no_checkpoint(project, launch, monkeypatch):
    complete, errors = Scanner.complete, []

    def stale_until_just_after_the_end(self, ended=False):
        if project.starts() and not any(errors):
            errors.append(ended)
            raise TransientError("Cannot read the checkpoints: Stale file handle")
        return complete(self, ended)

    monkeypatch.setattr(Scanner, "complete", stale_until_just_after_the_end)
    project.script(hold=1)
    with project.beside_the_flow(lambda: wait_for(lambda: errors, "the first error")):
        launch()
    assert any(errors) and len(project.published()) == 3


def test_errors_that_are_scattered_over_a_long_wait_do_not_use_up_its_retries(project, launch, monkeypatch):
    monkeypatch.setattr(await_checkpoint, "retries", 1)
    monkeypatch.setattr(await_checkpoint, "retry_delay_seconds", 0)
    poll, polls = Watch.poll, []

    def every_other_one_fails(watch):
        polls.append(1)
        if len(polls) in {2, 4, 6}:
            raise OSError("Stale file handle")
        return poll(watch)

    monkeypatch.setattr(Watch, "poll", every_other_one_fails)
    project.script(hold=1)
    with project.beside_the_flow(lambda: wait_for(lambda: len(polls) > 6, "three errors")):
        launch()


def test_job_that_keeps_failing_is_resubmitted_later_each_time(project, launch):
    project.configure(recovery=NEW_JOBS)
    project.script(steps=1, crash={"step": 1, "attempts": [1, 2, 3]})
    project.configure(recovery={"max_failures": 4})
    launch()
    waits = [project.jobs.receipt(number + 1).time - project.jobs.attempt(number).ended for number in (2, 3)]
    assert waits[0] >= 2 and waits[1] >= 4


def test_pruning_that_fails_fails_the_flow(project, launch, monkeypatch):
    monkeypatch.setattr(retention, "prune", lambda *_, **__: 1 / 0)
    assert "pruning failed. ZeroDivisionError" in launch("--set", "checkpoints.keep_last=1", status=1).stderr
    assert len(project.published()) == 3


@pytest.mark.parametrize(("error", "status"), [(OSError("a blip"), 0), (ValueError("a bug"), 1)])
def test_error_around_an_evaluation_is_retried_or_else_given_as_the_reason(project, launch, monkeypatch, error, status):
    work, errors = Pair.work, [error]

    def failing(*arguments):
        if errors:
            raise errors.pop() if isinstance(error, OSError) else error
        return work(*arguments)

    monkeypatch.setattr(Pair, "work", failing)
    project.script(steps=1)
    project.configure(evaluations=[evaluation()])
    summary = json.loads(launch("--json", status=status).stdout)
    assert summary["runs"][0]["checkpoints"][0]["evaluations"] == {"score": "failed" if status else "done"}
    assert summary["problems"] == ["toy/opt_step-1: score failed. ValueError('a bug')"] * status


def test_backlog_goes_in_through_a_window_and_a_new_evaluation_sends_nothing(project, launch, monkeypatch):
    submit, futures, most = Task.submit, [], Counter()

    def counting(task, *arguments, **options):
        futures.append((task.name, submit(task, *arguments, **options)))
        most[task.name] = max(most[task.name], sum(n == task.name and not f.wrapped_future.done() for n, f in futures))
        return futures[-1][1]

    monkeypatch.setattr(Task, "submit", counting)
    project.script(steps=20)
    project.submit()
    project.await_end()
    launch()
    assert 2 <= most["upload"] <= 6
    futures.clear()
    project.configure(checkpoints={"convert": {"dtype": "bf16"}}, evaluations=[evaluation(every=10)])
    launch()
    assert 2 <= most["convert"] <= 6 and "upload" not in {name for name, _ in futures}
    assert len(project.published()) == 40 and evaluated(project) == [10, 20]


@pytest.mark.parametrize("deleted", ["under the evaluation", "after it had failed"])
def test_evaluation_keeps_its_code_when_a_pair_cannot_be_run_again(project, launch, trainflow_cli, deleted):
    is_gone = deleted == "under the evaluation"
    project.script(steps=2, answers={"1": "wait" if is_gone else "crash"})
    project.configure(evaluations=[evaluation()])
    flow = project.start()
    wait_for(lambda: 1 in evaluated(project) if is_gone else flow.poll() is not None)
    project.await_upload("opt_step-1")
    shutil.rmtree(project.run_dir / "checkpoints" / "opt_step-1")
    project.script(answers={"1": "crash"})
    assert flow.wait() == (0 if is_gone else 1)

    (project.folder / "version.txt").write_text("two")
    launch()
    assert [path.name for path in project.run_dir.glob("code/*/")] == ["1"]
    [run] = json.loads(trainflow_cli("status", project.run_dir, "--json").stdout)["runs"]
    assert [row["evaluations"]["score"] for row in run["checkpoints"]] == ["gone" if is_gone else "failed", "done"]


def test_evaluation_that_takes_new_code_says_so(project, launch):
    project.script(steps=1, answers={"1": "crash"})
    project.configure(evaluations=[evaluation()])
    launch(status=1)
    project.script(answers={})
    (project.folder / "version.txt").write_text("two")
    assert "scores so far are from code/1, and later ones from code/2" in launch().stderr


def test_export_follows_its_settings_there_and_back(project, launch, trainflow_cli):
    project.script(steps=1)
    here, there = project.run_dir / "exports" / "opt_step-1", project.folder / "store/toy/exports/opt_step-1"
    for dtype, stored in ("bf16", "BF16"), ("fp16", "F16"), ("bf16", "BF16"):
        project.configure(checkpoints={"convert": {"dtype": dtype}})
        launch()
        assert dtype_of(here) == dtype_of(there) == stored
    assert trainflow_cli("verify", project.folder / "store" / "toy", "--deep").returncode == 0

    # The store itself says how its export was made, so neither the results nor the export need be here.
    shutil.rmtree(project.run_dir / "results")
    shutil.rmtree(here)
    assert "converted to" not in launch().stderr and not here.exists()


@pytest.mark.parametrize("where", [{}, {"resources": {"executor": "local"}}], ids=["here", "as a job"])
def test_export_follows_a_checkpoint_that_is_saved_again_before_the_store_has_it(project, launch, where):
    project.script(steps=2)
    project.configure(checkpoints={"convert": {"dtype": "bf16"}}, store={"retries": 0, **where})
    store, checkpoints = project.folder / "store" / "toy", project.run_dir / "checkpoints"
    store.mkdir(parents=True)
    (store / "opt_step-1").touch()  # A file, where the upload needs a folder.
    launch(status=1)
    assert "exports/opt_step-1" in project.published()

    weights = "unwrapped_model/model.safetensors"
    shutil.copyfile(checkpoints / "opt_step-2" / weights, checkpoints / "opt_step-1" / weights)
    (store / "opt_step-1").unlink()
    launch()
    assert tree(store / "exports/opt_step-1") == tree(store / "exports/opt_step-2")


def test_export_of_an_earlier_save_is_replaced_although_a_killed_flow_had_sent_the_new_save(project, launch):
    project.script(steps=2)
    project.configure(checkpoints={"convert": {"dtype": "bf16"}}, store={"retries": 0})
    store, checkpoints = project.folder / "store" / "toy", project.run_dir / "checkpoints"
    store.mkdir(parents=True)
    (store / "opt_step-1").touch()  # A file, where the upload needs a folder.
    launch(status=1)

    weights = "unwrapped_model/model.safetensors"
    shutil.copyfile(checkpoints / "opt_step-2" / weights, checkpoints / "opt_step-1" / weights)
    (store / "opt_step-1").unlink()
    folder = CheckpointFolder.of(Run.open(project.run_dir))
    saved_again = folder.scanner().complete(ended=True)[0]
    upload(Destination.of(folder).open(), saved_again.name, saved_again.step, saved_again.files)
    assert tree(store / "exports/opt_step-1") != tree(store / "exports/opt_step-2")
    launch()
    assert tree(store / "exports/opt_step-1") == tree(store / "exports/opt_step-2")


def test_export_in_the_store_is_not_scored_under_other_settings(project, launch, trainflow_cli):
    project.script(steps=2)
    project.configure(checkpoints={"convert": {"dtype": "bf16"}, "keep_last": 1})
    launch()
    project.configure(checkpoints={"convert": {"dtype": "fp32"}}, evaluations=[evaluation()])
    done = trainflow_cli("evaluate", project.config, "--checkpoint", "1", "--json")
    assert [score["metrics"] for score in json.loads(done.stdout)["scores"]] == [{"loss": 1.0}]


def test_work_for_a_checkpoint_does_not_grow_with_the_run_and_a_warning_is_given_once(project, launch, monkeypatch):
    manifest, reads, once_pruned = RunStore.manifest, Counter(), []
    monkeypatch.setattr(RunStore, "manifest", lambda store, name: (reads.update([name]), manifest(store, name))[1])
    (project.folder / "store" / "toy").mkdir(parents=True)
    (project.folder / "store" / "toy" / "opt_step-1").touch()  # A file, where the upload needs a folder.
    project.configure(checkpoints={"keep_last": 1}, store={"retries": 0})
    project.script(steps=10, hold=3)
    summary = project.folder / "store/toy/history/1/summary.json"

    def one_at_a_time():
        for step in range(3, 10):
            project.script(hold=step + 1)
            wait_for(lambda step=step: project.on_disk() == [1, step], f"pruning after step {step}")
            wait_for(lambda: summary.exists() and '"opt_step-2"' in summary.read_text(), "its size to be noted")
            once_pruned.append(reads["opt_step-2"])

    with project.beside_the_flow(one_at_a_time):
        said = launch(status=1).stderr
    assert reads["opt_step-2"] == once_pruned[0] > 0 and said.count("opt_step-1: not deleted") == 1


def test_scores_are_not_all_read_again_after_each_evaluation(project, launch, monkeypatch):
    read, reads, once_pruned = scores.read_metrics, Counter(), []
    monkeypatch.setattr(scores, "read_metrics", lambda at, *rest: (reads.update([at.parent.name]), read(at, *rest))[1])
    monkeypatch.setattr("flows.upkeep.SHORTEST_PAUSE", 3600)  # The reports are refreshed by the clock.
    project.configure(checkpoints={"keep_last": 1}, evaluations=[evaluation()])
    project.script(steps=6, hold=1)

    def one_at_a_time():
        wait_for((project.folder / "store/toy/history/1/summary.json").exists, "its first records")
        for step in range(2, 6):
            project.script(hold=step + 1)
            wait_for(lambda step=step: project.on_disk() == [step] and step in evaluated(project), f"step {step}")
            once_pruned.append(reads["opt_step-1"])

    with project.beside_the_flow(one_at_a_time):
        launch()
    assert reads["opt_step-1"] == once_pruned[0] + 2  # For the last report, and for the store.
