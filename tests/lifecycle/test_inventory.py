import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.store.samples import make_checkpoint, publish
from tests.support.project import evaluation
from trainflow.config.checkpoints import Convert
from trainflow.lifecycle import keys
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.needs import Goal, Scoring, checkpoint_needs
from trainflow.lifecycle.own_tasks import add_own_tasks, own_tasks_of
from trainflow.lifecycle.retention import prune_run, read_inventory
from trainflow.runs.launch import Request, decide
from trainflow.runs.preparing import prepare
from trainflow.runs.run import Run
from trainflow.store.run_store import RunStore


@pytest.fixture
def run(project):
    project.configure(evaluations=[evaluation(every=2)])
    decision = decide(Request([project.config]))
    prepare(decision.launches[0], None, decision.freezer)
    return decision.launches[0].run


def scanned(run):
    [inventory] = Inventory.of_runs([run])
    inventory.scan(ended=False)
    return inventory


def published(run, count=2):
    store = RunStore(run.store_url)
    for step in range(1, count + 1):
        checkpoint = make_checkpoint(run.folder / "checkpoints", step)
        publish(store, checkpoint)
        publish(store, replace(checkpoint, name=f"exports/{checkpoint.name}"))
    return store


def to_evaluate(inventory, scoring=Scoring.BY_SCHEDULE):
    return [need.step for need in checkpoint_needs(inventory, Goal(uploads=False, scoring=scoring))]


def test_every_waits_for_the_store_whose_checkpoints_it_counts_too(run):
    store, checkpoints = RunStore(run.store_url), [make_checkpoint(run.folder / "checkpoints", n) for n in range(1, 6)]
    publish(store, checkpoints[0])
    shutil.rmtree(checkpoints[0].path)
    inventory = scanned(run)
    assert to_evaluate(inventory) == [] and to_evaluate(inventory, Scoring.BY_SCHEDULE_AND_LAST) == [5]
    inventory.read_store(store)
    assert to_evaluate(inventory) == [2, 4]


def test_checkpoint_that_was_deleted_before_its_upload_shifts_no_later_count(run):
    store, checkpoints = RunStore(run.store_url), [make_checkpoint(run.folder / "checkpoints", n) for n in range(1, 6)]
    first = scanned(run)
    first.read_store(store)
    shutil.rmtree(checkpoints[0].path)
    first.scan(ended=False)
    later = scanned(run)
    later.read_store(store)
    assert to_evaluate(first) == to_evaluate(later) == [2, 4]


def test_forced_export_waits_for_its_checkpoint_whose_upload_would_withdraw_it(run):
    make_checkpoint(run.folder / "checkpoints", 1)
    inventory = Inventory(replace(CheckpointFolder.of(run), convert=Convert()), None)
    inventory.scan(ended=False)
    assert [need.task for need in checkpoint_needs(inventory, Goal(force=True))] == ["upload", "convert"]
    inventory.add_upload("opt_step-1", "tag")
    assert [need.task for need in checkpoint_needs(inventory, Goal(force=True))] == ["convert", "upload_export"]


def test_pruning_waits_for_a_task_that_another_flow_has_added_since(run):
    store = published(run)
    run = Run.open(run.folder, ["checkpoints.keep_last=1"])
    inventory = read_inventory(run, store, None)
    assert prune_run(run, inventory, store, preview=True)[0].delete
    add_own_tasks(run, ["register"])
    assert prune_run(run, inventory, store)[0].reason == "register has yet to run on its export"


@pytest.mark.parametrize(("sooner", "later"), [("register", "announce"), ("announce", "register")])
def test_pruning_waits_for_the_tasks_of_two_flows_and_sees_the_end_of_each(run, sooner, later):
    store, results = published(run), {}
    run = Run.open(run.folder, ["checkpoints.keep_last=1"])
    add_own_tasks(run, ["register"])
    add_own_tasks(run, ["announce"])
    inventory = read_inventory(run, store, results.get)
    tag = inventory.export_tag("opt_step-1")
    results[keys.after_export_key(sooner, "opt_step-1", tag)] = True
    assert prune_run(run, inventory, store)[0].reason == f"{later} has yet to run on its export"
    results[keys.after_export_key(later, "opt_step-1", tag)] = True
    assert prune_run(run, inventory, store)[0].delete


def test_flows_that_start_together_keep_each_others_tasks_whatever_their_names(run):
    names = ["register", "Register", "../up", ".", "登録" * 100, *(f"task {number}" for number in range(11))]
    with ThreadPoolExecutor(len(names)) as flows:
        list(flows.map(lambda name: add_own_tasks(run, [name]), names))
    assert sorted(own_tasks_of(run)) == sorted(names)
    own_tasks_of(run)["register"].unlink()
    assert sorted(own_tasks_of(run)) == sorted(names[1:])


def test_damaged_manifest_spares_its_own_checkpoint_and_no_other(run):
    store = published(run, count=3)
    store.backend.write(store.manifest_key("opt_step-1"), b"{")
    run = Run.open(run.folder, ["checkpoints.keep_last=1", "evaluations=[]"])
    damaged, whole, _ = prune_run(run, read_inventory(run, store, None), store)
    assert not damaged.delete and "could not vouch" in damaged.reason and whole.delete
