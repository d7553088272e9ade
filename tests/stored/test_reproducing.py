"""A new run from a stored one's code and settings."""

import shutil
from pathlib import Path

from tests.stored.test_take_over import with_data


def install(folder, *packages):
    for name in packages:
        (folder / f"{name}.dist-info").mkdir(parents=True)
    return str(folder)


def test_it_runs_the_stored_code_and_plan_and_tells_how_the_packages_differ(sites, tmp_path, monkeypatch):
    with_data(sites.a)
    monkeypatch.setenv("PYTHONPATH", install(tmp_path / "then", "Flash_Attn-2.5", "apex-1"))
    sites.run("pretrain", sites.a.config)
    original, plan = sites.stored(), (sites.a.run_dir / "plan.json").read_text()
    sites.purge(sites.a)
    (sites.a.folder / "version.txt").write_text("today's")
    monkeypatch.setenv("PYTHONPATH", install(tmp_path / "now", "Flash_Attn-2.7"))
    monkeypatch.chdir(tmp_path)
    assert "reproduces" in sites.run("pretrain", sites.url, "--reproduce", "--dry-run").stdout
    assert not (tmp_path / "runs").exists()

    said = sites.run("pretrain", sites.url, "--reproduce").stderr

    [folder] = tmp_path.glob("runs/toy-again-*")
    assert [(one["version"], one["resumed"]) for one in sites.a.starts(run=folder.name)] == [("one", 0)]
    assert {one["version"] for one in sites.a.events("evaluate")} == {"one"}
    assert (folder / "plan.json").read_text() == plan and sites.stored() == original
    for text in said, sites.run("status", sites.root / folder.name).stdout:
        assert "flash-attn: 2.5 -> 2.7" in text and "apex: 1 -> (not installed)" in text and "reproduces" in text


def test_run_that_is_here_may_be_named_and_never_shares_its_checkpoint_folder(sites, tmp_path, monkeypatch):
    sites.a.configure(checkpoints={"dir": "saves"})
    sites.run("pretrain", sites.a.config)
    monkeypatch.chdir(tmp_path)

    done = sites.run("pretrain", sites.a.config, "--reproduce", "--set=name=twin", "--set=trainer.params.lr=2")

    assert "Unlike the original: trainer.params.lr: 1 -> 2" in done.stderr and "the same as" in done.stderr
    assert Path(sites.a.starts(run="twin")[0]["env"]["TRAINFLOW_CHECKPOINT_DIR"]) == tmp_path / "runs/twin/checkpoints"
    shutil.rmtree(tmp_path / "runs")
    assert "holds a run already" in sites.run("pretrain", sites.url, "--reproduce", "--set=name=twin", status=2).stderr
    assert "no other flag" in sites.run("pretrain", sites.url, "--reproduce", "--fresh", status=2).stderr


def test_replace_done_says_that_it_uses_todays_code(sites):
    sites.run("pretrain", sites.a.config)
    assert "runs the code as it is now" in sites.run("pretrain", sites.a.config, "--replace-done").stderr


def test_code_that_is_excluded_from_the_store_is_not_there_to_reproduce(sites):
    sites.a.configure(store={"logs": {"exclude": ["/code"]}})
    sites.run("pretrain", sites.a.config)
    assert not list(sites.url.glob("history/code/*"))
    assert "no copy of its code" in sites.run("pretrain", sites.url, "--reproduce", status=2).stderr
