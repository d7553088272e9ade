"""A run that began with another's checkpoint, once both folders are lost."""

import shutil

import pytest

from tests.flows.test_run_life import numbered, stage
from tests.support.waiting import wait_for
from trainflow.store.run_store import RunStore
from trainflow.stored.stored_run import StoredRun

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


def test_stage_that_waits_goes_on_waiting_and_takes_no_earlier_checkpoint(sites):
    write_stages(sites, "toy")
    sites.a.script(hold=2)
    sites.a.start(sites.a.folder / "cool.yaml")
    sites.a.await_upload("it1")
    wait_for(lambda: (run := StoredRun.of(RunStore(f"{sites.root}/cool"))) and run.summary.state == "waiting")
    sites.a.close()
    sites.purge(sites.a)

    sites.run("pretrain", sites.b.folder / "cool.yaml", sites.b.config, "--take-over", "--force")

    assert [one["history"] for one in sites.b.starts() if "/cool/" in one["out"]] == [[1, 2, 3]]


def test_what_no_store_knows_either_is_refused_with_nothing_made(sites):
    write_stages(sites, "yot")
    for flags in [], ["--dry-run"]:
        assert "no run of that name" in sites.run("pretrain", sites.a.folder / "cool.yaml", *flags, status=2).stderr
    assert not (sites.a.folder / "runs/cool").exists()
