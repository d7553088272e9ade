"""A run that began with another's checkpoint, once both folders are lost."""

import shutil

import pytest

from tests.flows.test_run_life import numbered, stage
from tests.stored.test_take_over import await_stored
from tests.support.waiting import wait_for
from trainflow.jobs.watch import Phase
from trainflow.runs.launch import Request, decide
from trainflow.store.run_store import RunStore
from trainflow.stored.finding import Finder
from trainflow.stored.stored_run import StoredRun
from trainflow.stored.take_over import carry_out

HOW = ["by its file", "by its URL", "after a purge", "reproduced"]


def write_stages(sites, init_from):
    sites.configure(evaluations=[], recovery={"max_failures": 1, "in_place": False})
    for site in sites.a, sites.b:
        numbered(site)
        stage(site, init_from.format(store=sites.root))


def fail_a_stage(sites, init_from, *flags):
    """The first run ends at step 3, and `cool` fails before it has saved. Returns the steps that it began with."""
    write_stages(sites, init_from)
    sites.run("pretrain", sites.a.config, *flags)
    for site in sites.a, sites.b:
        shutil.copytree(sites.a.run_dir / "checkpoints/it1", site.folder / "weights.log")
    sites.a.script(broken=[0])
    sites.run("pretrain", sites.a.folder / "cool.yaml", status=1)
    sites.a.script(broken=[])
    return sites.a.starts()[-1]["history"]


def launch_again(sites, how, monkeypatch):
    site = sites.a if how == "after a purge" else sites.b
    shutil.rmtree(sites.a.folder / "runs" if site is sites.a else sites.a.folder)
    monkeypatch.chdir(site.folder)
    arguments = {
        "by its file": ["cool.yaml", "--take-over"],
        "by its URL": [sites.root / "cool", "--take-over"],
        "after a purge": ["cool.yaml"],
        "reproduced": [sites.root / "cool", "--reproduce"],
    }
    sites.run("pretrain", *arguments[how])
    return site.starts()[-1]["history"]


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("init_from", ["toy", "experiment.yaml@2", "{store}/toy", "weights.log"])
def test_it_begins_with_the_same_checkpoint(sites, monkeypatch, how, init_from):
    first = fail_a_stage(sites, init_from)
    sites.a.script(steps=4)
    sites.run("pretrain", sites.a.config, "--set=trainer.env.MORE=1", "--accept-changes")  # Its last is now another.
    assert launch_again(sites, how, monkeypatch) == first != []


def test_other_run_may_have_another_store_and_a_namesake_in_this_one(sites, monkeypatch, tmp_path):
    first = fail_a_stage(sites, "toy", f"--set=store.url={tmp_path}/other")
    sites.b.script(steps=1)
    sites.run("pretrain", sites.b.config)
    assert launch_again(sites, "by its file", monkeypatch) == first == [1, 2, 3]


def test_store_of_both_may_have_been_moved(sites, monkeypatch, tmp_path):
    first = fail_a_stage(sites, "toy@2")
    sites.root = sites.root.rename(tmp_path / "moved")
    assert launch_again(sites, "by its URL", monkeypatch) == first == [1, 2]


def test_stage_that_waits_goes_on_waiting_for_that_very_run(sites):
    write_stages(sites, "toy")
    sites.a.script(hold=2)
    sites.a.start(sites.a.folder / "cool.yaml")
    sites.a.await_upload("it1")
    await_stored(sites, Phase.RUNNING)
    wait_for(lambda: (run := StoredRun.of(RunStore(f"{sites.root}/cool"))) and run.summary.state is Phase.WAITING)
    sites.a.close()
    sites.purge(sites.a)
    cool = sites.b.folder / "cool.yaml"
    sites.b.script(steps=1)
    sites.run("pretrain", sites.b.config, f"--set=store.url={sites.b.folder}/store")  # A namesake, which finishes.
    assert f"waits for {sites.url} to finish" in sites.run("pretrain", cool, "--take-over", status=2).stderr

    sites.b.script(steps=3)
    [base] = Finder(lambda _: None).asked_for(Request([sites.b.config], [f"run_dir={sites.b.folder}/base"]))
    carry_out(base)  # It is now stopped, at step 1.
    [launch] = decide(Request([cool])).launches
    assert (launch.init.source, launch.init.step) == (str(base.folder), None)
    sites.run("pretrain", cool, base.folder)

    assert [one["history"] for one in sites.b.starts() if "/cool/" in one["out"]] == [[1, 2, 3]]


def test_variable_that_is_now_unset_or_another_does_not_change_what_it_began_with(sites, monkeypatch):
    monkeypatch.setenv("WEIGHTS", str(sites.a.folder / "weights.log"))
    first = fail_a_stage(sites, "$WEIGHTS")
    monkeypatch.setenv("WEIGHTS", str(sites.url / "it3"))
    assert launch_again(sites, "after a purge", monkeypatch) == first == [1]
    monkeypatch.delenv("WEIGHTS")
    sites.run("pretrain", sites.root / "cool", "--reproduce", "--set=name=twin")
    assert [one["history"] for one in sites.a.starts() if "/twin/" in one["out"]] == [first]


def test_copy_of_its_store_alone_still_reads_the_other_run_where_that_is(sites, monkeypatch, tmp_path):
    first = fail_a_stage(sites, "{store}/toy@2")
    shutil.copytree(sites.root / "cool", tmp_path / "archive/cool")
    sites.root = tmp_path / "archive"
    assert launch_again(sites, "reproduced", monkeypatch) == first == [1, 2]


def test_other_runs_store_may_have_moved_with_the_project(sites, monkeypatch):
    first = fail_a_stage(sites, "other/toy@2", f"--set=store.url={sites.a.folder}/other")
    (sites.a.folder / "other").rename(sites.b.folder / "other")
    assert launch_again(sites, "by its file", monkeypatch) == first == [1, 2]


def test_what_no_store_knows_either_is_refused_with_nothing_made(sites):
    write_stages(sites, "yot")
    for flags in [], ["--dry-run"]:
        assert "no run of that name" in sites.run("pretrain", sites.a.folder / "cool.yaml", *flags, status=2).stderr
    assert not (sites.a.folder / "runs/cool").exists()
