"""A plain launch, after the run's folder was purged."""

import json
import shutil
from pathlib import Path

import pytest

from trainflow.checkpoints.going_back import set_aside
from trainflow.runs.run import Run


def test_it_goes_on_with_its_attempts_and_scores_and_the_changes_that_it_had(sites):
    sites.leave_unfinished()
    sites.a.script(steps=4, crash={"step": 4})
    sites.a.configure(trainer={"params": {"lr": 2}})
    sites.run("pretrain", sites.a.config, "--accept-changes", status=1)
    logs = sites.stored("logs")
    for path in filter(Path.is_file, list((sites.a.folder / "runs").rglob("*"))):
        path.unlink()  # As a purge does, which leaves the folders.
    sites.a.script(crash=None)

    assert "lr: 2 -> 3" in sites.run("pretrain", sites.a.config, "--set=trainer.params.lr=3", status=2).stderr
    run = sites.shown("pretrain", sites.a.config)

    assert [one["resume_step"] for one in run["attempts"]] == [None, 2, 3] and len(run["changes"]) == 1
    assert [one["step"] for one in sorted(sites.a.events("evaluate"), key=lambda one: one["step"])] == [1, 2, 3, 4]
    assert all(sites.stored("logs")[name].startswith(content) for name, content in logs.items())
    assert len(json.loads(sites.stored()["reports/evaluations.json"])["scores"]) == 4
    assert not list(sites.a.folder.glob("runs/*.before-*"))


def test_it_resumes_the_current_lineage_and_leaves_the_abandoned_one(sites):
    sites.leave_unfinished()
    sites.a.script(crash={"step": 2})
    sites.run("pretrain", sites.a.config, "--from", "1", status=1)
    [current] = sites.root.glob("toy-*")
    shutil.rmtree(current / "manifests")  # So it has to find its origin too.
    sites.purge(sites.a)
    sites.a.script(crash=None)
    abandoned = sites.stored()

    run = sites.shown("pretrain", sites.a.config)

    assert (run["name"], run["state"], sites.a.starts()[-1]["resumed"]) == (current.name, "finished", 1)
    assert sites.stored() == abandoned and sites.shown("status", sites.a.config)["name"] == current.name
    assert sites.shown("status", current)["succeeds"] == "toy"
    assert sites.shown("status", sites.url)["succeeded_by"] == current.name
    assert f"succeeded by {current}" in sites.run("pretrain", sites.url, "--take-over", status=2).stderr
    assert sites.shown("pretrain", sites.b.config, "--take-over")["name"] == current.name
    sites.purge(sites.a)
    assert "has gone on in" in sites.run("pretrain", sites.a.config, status=2).stderr


def test_someone_elses_run_of_the_same_name_is_no_successor(sites):
    sites.leave_unfinished()
    sites.run("pretrain", sites.b.config, "--fresh")
    sites.purge(sites.a)
    run = sites.shown("pretrain", sites.a.config)
    assert (run["name"], len(run["attempts"])) == ("toy", 2)
    assert sites.shown("status", sites.url)["succeeded_by"] is None


@pytest.mark.parametrize("purged", ["runs", "saves"])
def test_what_was_set_aside_stays_so(sites, tmp_path, purged):
    sites.a.configure(checkpoints={"dir": "runs/saves" if purged == "runs" else "saves"})
    sites.leave_unfinished()
    scanner = Run.open(sites.a.run_dir).scanner()
    set_aside(scanner, scanner.complete()[-1], "it cannot be loaded", 0)
    sites.run("publish", sites.a.run_dir)
    shutil.rmtree(sites.a.folder / purged)

    assert "opt_step-1" in sites.run("restore", sites.url, tmp_path / "newest").stdout
    run = sites.shown("pretrain", sites.a.config, "--retry")

    assert sites.a.starts()[-1]["resumed"] == 1
    assert [row["name"] for row in run["checkpoints"]] == ["opt_step-1", "opt_step-2", "opt_step-2~2", "opt_step-3"]


def test_checkpoints_that_outlived_it_count_even_if_the_store_lacks_them(sites):
    sites.a.configure(checkpoints={"dir": "saves"})
    sites.leave_unfinished()
    (sites.url / "manifests/opt_step-2.json").unlink()
    sites.purge(sites.a)
    run = sites.shown("pretrain", sites.a.config)
    assert sites.a.starts()[-1]["resumed"] == 2 and [row["uploaded"] for row in run["checkpoints"]] == ["yes"] * 3


def test_evaluating_adds_to_the_stored_scores(sites):
    sites.a.configure(evaluations=[sites.a.settings["evaluations"][0] | {"every": 3}])
    sites.run("pretrain", sites.a.config)
    sites.purge(sites.a)
    sites.run("evaluate", sites.a.config, "--checkpoint", "1")
    assert [row["metrics"] for row in sites.shown("ls", sites.url)["checkpoints"]] == [
        {"score/loss": 1},
        {},
        {"score/loss": 1 / 3},
    ]


def test_record_that_the_folder_has_lost_stays_in_the_store(sites):
    sites.run("pretrain", sites.a.config)
    shutil.rmtree(sites.a.run_dir / "evaluations")
    whole = sites.stored()["logs/attempt-1/rank-0.log"]
    (sites.a.run_dir / "logs/attempt-1/rank-0.log").write_text("cut")
    sites.run("publish", sites.a.run_dir)
    assert all(row["metrics"] for row in sites.shown("status", sites.url)["checkpoints"])
    assert [path.read_bytes() for path in sites.url.glob("history/1/replaced/*/logs/*/*")] == [whole]


def test_neither_a_name_with_a_time_nor_a_published_copy_is_a_successor(sites):
    sites.run("pretrain", sites.a.config, "--set=name=toy-20260101-120000")
    sites.leave_unfinished()
    for name in "toy-20990101-120000", "toy-20990101":
        sites.run("publish", sites.a.run_dir, "--name", name)
    sites.purge(sites.a)
    assert sites.shown("pretrain", sites.a.config)["name"] == "toy"
    assert len(sites.shown("pretrain", sites.a.config, "--set=name=toy-20260101-120000")["attempts"]) == 1


def test_folder_that_was_made_anew_can_be_moved_and_outlasts_a_torn_record(sites, tmp_path):
    sites.leave_unfinished()
    sites.purge(sites.a)
    sites.run("pretrain", sites.a.config)
    (sites.a.run_dir / "run.json").write_text("")
    sites.run("pretrain", sites.a.config)
    sites.run("pretrain", moved := sites.a.run_dir.rename(tmp_path / "moved"))
    assert f"was moved to {moved}" in sites.run("pretrain", sites.a.config, status=2).stderr
    shutil.rmtree(moved)
    assert len(sites.shown("pretrain", sites.a.config, f"--set=run_dir={moved}")["attempts"]) == 2


def test_other_site_with_the_same_path_leaves_no_checkpoint_to_resume_from(sites, tmp_path):
    sites.leave_unfinished()
    first = sites.a.run_dir.rename(tmp_path / "the first site's")
    shutil.copytree(first / "checkpoints/opt_step-2", first / "checkpoints/opt_step-9")
    sites.a.script(steps=4, crash={"step": 4})
    sites.run("pretrain", sites.a.config, status=1)
    shutil.rmtree(sites.a.run_dir)
    first.rename(sites.a.run_dir)
    sites.a.script(crash=None)
    sites.run("pretrain", sites.a.config, "--take-over")
    assert sites.a.starts()[-1]["resumed"] == 3
