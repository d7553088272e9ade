"""Which uploads thinning takes, and what the rest of trainflow makes of one that it took."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest

from tasks import find_checkpoints, go_back
from tests.store.killing import killed_at
from tests.store.samples import make_checkpoint, publish
from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.checkpoints.aside import SetAside
from trainflow.config.store import Store
from trainflow.curves.standing import Standing, write_standing
from trainflow.errors import TransientError
from trainflow.evaluations.scores import CheckpointId, Score
from trainflow.lifecycle import later_evaluations, store_policy
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.needs import Goal, Scoring, checkpoint_needs
from trainflow.lifecycle.pinning import pin_step
from trainflow.lifecycle.retention import prune_run, read_inventory
from trainflow.lifecycle.store_policy import Newest, kept_by_store_policy
from trainflow.lifecycle.thinning import may_thin, thin_run
from trainflow.lifecycle.thinning_lock import thinning_lock
from trainflow.records import write_record
from trainflow.runs.launch import Request, decide
from trainflow.runs.preparing import prepare
from trainflow.runs.run import Origin, Run
from trainflow.store import damage
from trainflow.store.errors import Archived, StoreError
from trainflow.store.owner import Owner, TakenOver
from trainflow.store.pins import PinKind, add_pin
from trainflow.store.run_store import RunStore


@pytest.mark.parametrize(
    ("keep_last", "keep_every", "whole", "kept"),
    [
        (None, None, [50], [10, 20, 30, 40, 50]),
        (1, None, [50], [50]),
        (2, None, [50, 40], [40, 50]),
        (2, None, [40, 20], [20, 30, 40, 50]),
        (2, None, [50], [10, 20, 30, 40, 50]),
        (1, None, [], [10, 20, 30, 40, 50]),
        (None, 20, [50], [20, 40, 50]),
        (2, 30, [50, 40], [30, 40, 50]),
    ],
)
def test_policy(keep_last, keep_every, whole, kept):
    settings = Store(keep_last=keep_last, keep_every=keep_every)
    newest = Newest([CheckpointId(str(step), step) for step in whole])
    steps = range(10, 60, 10)
    assert [step for step in steps if kept_by_store_policy(CheckpointId(str(step), step), newest, settings)] == kept


class Published:
    """A run with four checkpoints, on the disk and in its store, which is to keep one."""

    def __init__(self, project):
        project.configure(store={"keep_last": 1})
        self.project, self.run = project, prepared(project)
        self.store = RunStore(self.run.store_url)
        self.store.claim(self.run.identity.owner)
        for step in range(1, 5):
            publish(self.store, checkpoint := self.save(step))
            publish(self.store, replace(checkpoint, name=f"exports/{checkpoint.name}"))

    def save(self, step, **options):
        return make_checkpoint(self.run.folder / "checkpoints", step, **options)

    def set(self, *overrides):
        self.run = Run.open(self.run.folder, overrides)

    def inventory(self):
        return read_inventory(self.run, self.store, None)

    def live_inventory(self):
        """As a flow has it, whose tasks have uploaded all."""
        [inventory] = Inventory.of_runs([self.run], [lambda key: None])
        inventory.scan(ended=False)
        inventory.read_store(self.store)
        for name, tag in self.store.published().items():
            inventory.add_upload(name.removeprefix("exports/"), tag, of_export="/" in name)
        return inventory

    def thin(self, inventory=None, **options):
        """Why each checkpoint stays, by its step."""
        decisions = thin_run(self.run, inventory or self.inventory(), self.store, **options)
        return {one.step: one.reason for one in decisions if not one.delete and "/" not in one.upload}

    def prune(self, inventory=None):
        return {one.step: one.reason for one in prune_run(self.run, inventory or self.inventory(), self.store)}

    def steps(self, exports=False):
        return [one.step for one in self.store.manifests() if one.is_export == exports]

    def cli(self, trainflow_cli, *arguments, status=0):
        done = trainflow_cli(*arguments)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr


def prepared(project, *overrides):
    decision = decide(Request([project.config], overrides))
    prepare(launch := decision.launches[0], None, decision.freezer)
    return launch.run


def needs(inventory, **goal):
    return [f"{need.task} {need.step}" for need in checkpoint_needs(inventory, Goal(**goal))]


@pytest.fixture
def one(project):
    return Published(project)


def test_preview_changes_nothing_and_exports_stay_unless_told(one):
    before = one.store.backend.entries("")
    preview = list(thin_run(one.run, one.inventory(), one.store, preview=True))
    assert one.store.backend.entries("") == before
    assert list(thin_run(one.run, one.inventory(), one.store)) == preview
    assert (one.steps(), one.steps(exports=True), one.project.on_disk()) == ([4], [1, 2, 3, 4], [1, 2, 3, 4])
    assert not may_thin(one.run, one.inventory())
    one.set("store.keep_last=1", "store.keep_every=2", "store.keep_exports=false")
    assert may_thin(one.run, one.inventory())
    one.thin()
    assert one.steps(exports=True) == [2, 4]


def test_nothing_goes_unless_the_keys_are_set(one, trainflow_cli):
    one.project.configure(store={"keep_last": None})
    prepared(one.project)
    before = one.store.backend.entries("")
    one.cli(trainflow_cli, "prune", one.run.folder, "--keep-last", "1", "--yes")
    assert one.project.on_disk() == [4] and one.store.backend.entries("") == before
    assert "would free 213.0 kB in the store" in one.cli(
        trainflow_cli, "prune", one.run.folder, "--store-keep-last", "1"
    )
    with killed_at(one.store, 3):
        one.cli(trainflow_cli, "prune", one.run.folder, "--store-keep-last", "1", "--yes")
    assert "cut short" in one.cli(trainflow_cli, "prune", one.run.folder, "--yes")
    assert one.steps() == [2, 3, 4] and not one.store.backend.entries("opt_step-1")
    assert "Say what to keep" in one.cli(trainflow_cli, "prune", one.run.folder, "--yes", status=2)


def test_newest_counts_only_if_it_is_whole_and_in_use(one):
    one.store.backend.delete("opt_step-4/model.bin")
    one.run.scanner().aside.add(SetAside("opt_step-3", 3, "a test"))
    kept = one.thin()
    assert "model.bin is missing" in kept.pop(4) and kept == {2: "the newest", 3: "it is set aside"}
    assert one.steps() == [2, 3, 4]


def test_error_from_a_check_vouches_for_nothing(one, monkeypatch, trainflow_cli):
    def refuse(store, manifest):
        raise Archived.at(manifest.name)

    monkeypatch.setattr(store_policy, "check_upload", refuse)
    assert "could not vouch" in one.cli(trainflow_cli, "prune", one.run.folder, "--yes", status=1)
    assert one.steps() == [1, 2, 3, 4]


def test_what_is_best_or_yet_to_be_scored_or_fetched_stays(one):
    one.project.configure(
        evaluations=[evaluation(every=2)], checkpoints={"best": {"metric": "score/loss", "mode": "min"}}
    )
    one.run = prepared(one.project)
    inventory = one.inventory()
    inventory.add_score(Score("toy", "score", CheckpointId("opt_step-1", 1), "done", {"loss": 1.0}))
    (one.run.folder / "restored/opt_step-3").mkdir(parents=True)
    kept = one.thin(inventory)
    assert (kept[1], kept[2]) == ("the best so far", "score has yet to evaluate it") and "due to read" in kept[3]
    shutil.rmtree(one.run.folder / "checkpoints/opt_step-2")
    assert "may be the best" in one.thin()[2]
    (inventory := one.inventory()).add_score(Score("toy", "score", CheckpointId("opt_step-2", 2), "gone", {}))
    assert "may be the best" in one.thin(inventory)[2]


def scored(one, *losses):
    best = {"metric": "score/loss", "mode": "min"}
    one.project.configure(evaluations=[evaluation()], checkpoints={"best": best}, store={"keep_last": 2})
    one.run = prepared(one.project)
    inventory = one.inventory()
    for step, loss in enumerate(losses, 1):
        inventory.add_score(Score("toy", "score", CheckpointId(f"opt_step-{step}", step), "done", {"loss": loss}))
    return inventory


def test_one_that_would_be_the_best_after_going_back_stays(one):
    kept = one.thin(scored(one, 2.0, 3.0, 4.0, 1.0))
    assert kept[1] == "it is the best if the run goes back to step 3" and one.steps() == [1, 3, 4]


def test_pass_that_is_under_way_stops_when_a_launch_names_the_best(one):
    decisions = thin_run(one.run, one.inventory(), one.store)
    assert next(decisions).delete
    one.project.configure(evaluations=[evaluation()], checkpoints={"best": {"metric": "score/loss", "mode": "min"}})
    one.run.experiment = prepared(one.project).experiment
    assert not any(decision.delete for decision in decisions) and one.steps() == [2, 3, 4]


def test_pin_makes_no_folder_that_could_keep_the_owner_out(one):
    before = {path for path in one.store.backend.root.rglob("*") if path.is_dir()}
    add_pin(one.store.backend, 1, PinKind.START, "theirs")
    assert {path for path in one.store.backend.root.rglob("*") if path.is_dir()} == before


def test_evaluate_spares_all_that_it_is_to_fetch_before_it_fetches_the_first(one, monkeypatch):
    one.project.configure(evaluations=[evaluation(every=10)])
    one.run = prepared(one.project)
    shutil.rmtree(one.run.folder / "checkpoints")

    def thin_meanwhile(url, *_):
        one.thin()
        raise StoreError(f"{url} was not fetched.")

    monkeypatch.setattr(find_checkpoints, "restore_upload", thin_meanwhile)
    [asked] = find_checkpoints.find_checkpoints.fn([one.run], "all", False)
    find_checkpoints.fetch_missing(asked)
    assert len(asked.missing) == 4 and one.steps() == [1, 2, 3, 4]


def test_live_flow_stops_thinning_when_a_later_launch_does(one, monkeypatch):
    monkeypatch.setattr(later_evaluations, "LOOK_SECONDS", 0)
    later = later_evaluations.LaterEvaluations(one.run, inventory := one.inventory())
    later.look(())
    decisions = thin_run(one.run, inventory, one.store)
    assert next(decisions).delete
    prepared(one.project, "store.keep_last=null")
    later.look(())
    assert not any(decision.delete for decision in decisions) and not may_thin(one.run, inventory)


@pytest.mark.parametrize("is_local", [True, False])
def test_checkpoint_whose_export_is_owed_stays(one, is_local):
    one.set("checkpoints.convert={}")
    one.store.backend.delete("manifests/exports/opt_step-2.json")
    if not is_local:
        shutil.rmtree(one.run.folder / "checkpoints/opt_step-2")
    assert one.thin() == {2: "its export is not in the store", 4: "the newest"}


def test_what_the_run_may_go_back_to_stays_also_where_only_the_store_has_it(one):
    shutil.rmtree(one.run.folder / "checkpoints/opt_step-3")
    one.run.jobs.records.mkdir()
    write_standing(one.run.jobs, Standing(step=4, proven=3))
    one.run.identity = replace(one.run.identity, steps=[2, 8])
    kept = one.thin()
    assert "change of the plan" in kept[2] and "yet to show" in kept[3] and one.steps() == [2, 3, 4]


def test_runs_that_left_no_pin_are_found_in_the_users_list(one):
    stage, successor = prepared(one.project, "name=stage", "init_from=runs/toy@1"), prepared(one.project, "name=next")
    write_record(successor.folder / "run.json", asdict(replace(successor.identity, origin=Origin(one.store.url, 2))))
    assert one.thin() == {1: f"{stage.name} starts from it", 2: "next starts from it", 4: "the newest"}


def test_run_that_was_taken_over_thins_no_further(one):
    old = one.store.owner()
    decisions = thin_run(one.run, one.inventory(), one.store)
    assert next(decisions).delete
    one.store.pass_on(old, Owner("/elsewhere@12345678", 2, [old.owner]))
    with pytest.raises(TakenOver):
        next(decisions)
    with pytest.raises(TakenOver):
        one.thin()
    assert one.steps() == [2, 3, 4] and not one.store.listing().half_thinned


@pytest.mark.parametrize("kind", PinKind)
def test_pin_that_comes_during_a_thinning_holds(one, kind):
    kept = one.thin(progress=lambda *_: add_pin(one.store.backend, 2, kind, "someone"))
    assert sorted(kept) == one.steps() == [2, 4] and not one.store.listing().half_thinned


def test_pin_does_not_succeed_while_a_thinning_may_not_have_seen_it(one):
    with killed_at(one.store, 1):
        one.thin()
    with pytest.raises(TransientError, match="has begun"):
        pin_step(one.store, 1)
    assert pin_step(one.store, 1, one.run).stored == ["opt_step-1"]
    assert one.thin()[1] == "it is pinned"


def test_one_thinning_waits_for_another(one):
    waiting = threading.Event()
    with ThreadPoolExecutor() as pool:
        with thinning_lock(one.run):
            second = pool.submit(one.thin, pause=lambda seconds: waiting.set())
            wait_for(waiting.is_set, "the second to wait")
            assert one.steps() == [1, 2, 3, 4]
        second.result()
    assert one.steps() == [4]


@pytest.mark.parametrize("changes", [2, 4, 100], ids=["manifest gone", "half gone", "all gone"])
@pytest.mark.parametrize("first", ["recheck", "prune", "a new flow"])
def test_thinned_checkpoint_is_no_damage_and_is_not_sent_again(one, changes, first):
    one.set("checkpoints.convert={}", "store.keep_exports=false", "checkpoints.keep_every=3")
    inventory = one.live_inventory()
    with killed_at(one.store, changes):
        one.thin()
    if first == "recheck":
        inventory.recheck(one.store)
    elif first == "prune":
        prune_run(one.run, inventory, one.store, preview=True)
    else:
        inventory = one.live_inventory()
    assert inventory.checkpoints["opt_step-1"].uploaded == "thinned"
    assert not inventory.damaged and not needs(inventory) and not one.store.listing().damaged
    one.thin(inventory)
    assert not needs(inventory) and not may_thin(one.run, inventory)
    assert not one.store.backend.entries("opt_step-1") and not one.store.backend.entries("exports/opt_step-1")


def test_checkpoint_saved_anew_or_pinned_is_owed_again_and_one_that_lost_a_file_is_not(one):
    one.set("checkpoints.convert={}")
    one.thin(inventory := one.live_inventory())
    one.save(1, seed=1)
    pin_step(one.store, 2, one.run)
    (one.run.folder / "checkpoints/opt_step-3/state/empty").unlink()
    inventory.scan(ended=True)
    inventory.look_again("opt_step-3")
    inventory.recheck(one.store)
    assert needs(inventory) == ["upload 1", "convert 1", "upload_export 1", "upload 2"]
    assert [one for one in needs(one.inventory()) if one.startswith("upload ")] == ["upload 1", "upload 2"]


def test_live_flow_follows_a_forced_upload_of_what_it_has_thinned(one):
    one.thin(inventory := one.live_inventory())
    publish(one.store, one.run.scanner().complete()[0], force=True)
    inventory.recheck(one.store)
    assert needs(inventory) == ["upload 1"] and may_thin(one.run, inventory)


def test_every_still_counts_what_is_gone_everywhere(one):
    one.thin()
    shutil.rmtree(one.run.folder / "checkpoints/opt_step-1")
    one.project.configure(evaluations=[evaluation(every=2)])
    one.run = prepared(one.project)
    assert needs(one.inventory(), scoring=Scoring.BY_SCHEDULE) == ["evaluate 2", "evaluate 4"]


def test_last_copy_goes_only_where_both_policies_let_it(one, caplog):
    one.thin()
    one.set("checkpoints.keep_last=1", "store.keep_last=null")
    assert "last copy" in one.prune()[1]
    one.set("checkpoints.keep_last=1", "store.keep_last=2")
    assert "fewer than 2 later ones" in one.prune()[1]
    one.set("checkpoints.keep_last=2")
    one.save(2, seed=1)
    reasons = one.prune(inventory := one.inventory())
    assert "was thinned" in reasons[1] and reasons[2] == "it is not in the store" and one.project.on_disk() == [2, 3, 4]
    inventory.scan(ended=False)
    assert "deleted first" not in caplog.text and [state.id.step for state in inventory.resumable()] == [2, 3, 4]


def test_last_copy_stays_while_the_newest_upload_is_damaged(one):
    one.thin()
    one.store.backend.delete("opt_step-4/model.bin")
    one.set("checkpoints.keep_last=1")
    assert "no later one whole" in one.prune()[1] and one.project.on_disk() == [1, 2, 3, 4]


def test_going_back_sets_thinned_names_aside(one):
    one.thin()
    shutil.rmtree(one.run.folder / "checkpoints/opt_step-2")
    go_back._go_back(one.run, one.project.status(), 1, {}, "a test")
    assert sorted(one.run.scanner().aside.set_aside()) == [f"opt_step-{step}" for step in (2, 3, 4)]
    assert one.project.on_disk() == [1] and one.save(2).name == "opt_step-2~2"


def test_pins_from_the_command_line(one, trainflow_cli):
    def cli(*arguments, status=0):
        return one.cli(trainflow_cli, *arguments, status=status)

    assert "The nearest are 1, 2, 3, 4" in cli("pin", one.run.folder, "7", status=2)
    cli("pin", one.run.folder, "1")
    cli("pin", one.store.url, "2")
    add_pin(one.store.backend, 3, PinKind.START, "stage")
    cli("prune", one.run.folder, "--keep-last", "1", "--yes")
    assert (one.steps(), one.project.on_disk()) == ([1, 2, 3, 4], [1, 2, 4])
    assert "opt_step-1 (pinned)" in cli("status", one.run.folder) and "opt_step-3 (starts a run)" in cli(
        "ls", one.store.url
    )
    assert "add --force" in cli("pin", one.run.folder, "3", "--undo", status=2)
    cli("pin", one.run.folder, "3", "--undo", "--force")
    cli("pin", one.run.folder, "2", "--undo")
    assert "is not pinned" in cli("pin", one.run.folder, "2", "--undo", status=2)
    cli("prune", one.run.folder, "--yes")
    [listed] = json.loads(cli("ls", one.store.url, "--json"))["runs"]
    assert [[row["step"] for row in listed[key]] for key in ("checkpoints", "thinned")] == [[1, 4], [2, 3]]
    [shown] = json.loads(cli("status", one.run.folder, "--json"))["runs"]
    assert [row["uploaded"] for row in shown["checkpoints"]] == ["yes", "thinned", "thinned", "yes"]
    assert "DAMAGED" not in cli("verify", one.store.url, "--deep")


def test_verify_passes_over_what_is_thinned_while_it_runs(one, trainflow_cli, monkeypatch):
    verify = damage.verify

    def thin_first(*arguments, **options):
        monkeypatch.setattr(damage, "verify", verify)
        one.thin()
        return verify(*arguments, **options)

    monkeypatch.setattr(damage, "verify", thin_first)
    assert "DAMAGED" not in one.cli(trainflow_cli, "verify", one.store.url)
    assert one.steps() == [4] and not any(key.endswith(".damaged") for key in one.store.backend.entries("manifests"))
