"""A run goes on at another site."""

import gzip
import json
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.errors import InputError
from trainflow.jobs.watch import Phase
from trainflow.runs.launch import Request
from trainflow.store.errors import Conflict
from trainflow.store.owner import Owner, TakenOver
from trainflow.store.run_store import RunStore
from trainflow.store.upload import upload
from trainflow.stored import life
from trainflow.stored.finding import Finder
from trainflow.stored.stored_run import StoredRun
from trainflow.stored.take_over import carry_out, check


def await_stored(sites, state):
    wait_for(lambda: sites.owner() and StoredRun.at(str(sites.url)).summary.state is state, f"the store to say {state}")


def with_data(site, counts=(2,) * 8, folder="data"):
    (site.folder / folder).mkdir(exist_ok=True)
    rows = [json.dumps({"shard": f"{n:04}", "num_sequences": count}) for n, count in enumerate(counts)]
    (site.folder / folder / "manifest.jsonl").write_text("\n".join(rows))
    data = {"sources": [f"{folder}/manifest.jsonl"], "samples_per_checkpoint": 4, "checkpoints": 3}
    site.configure(data=data | {"global_batch_size": 4, "seq_len": 8})


def test_by_its_file_it_is_the_same_run_with_one_history(sites):
    for site in sites.a, sites.b:
        with_data(site)
        site.configure(trainer={"params": {"lr": 1, "cache": str(site.folder.parent / "a cache")}})
        site.configure(evaluations=[evaluation(params={"set": str(site.folder / "held out")})])
    sites.leave_unfinished()
    plan, logs = json.loads((sites.a.run_dir / "plan.json").read_text()), sites.stored("logs")
    assert "--take-over" in sites.run("pretrain", sites.b.config, status=2).stderr and not sites.b.run_dir.exists()
    assert "at step 2" in sites.run("pretrain", sites.b.config, "--take-over", "--dry-run").stdout
    assert not sites.b.run_dir.exists() and sites.owner().number == 1

    run = sites.shown("pretrain", sites.b.config, "--take-over")

    assert [(one["outcome"], one["resume_step"]) for one in run["attempts"]] == [("crashed", None), ("finished", 2)]
    assert [row["metrics"]["score/loss"] for row in run["checkpoints"]] == [1, 1 / 2, 1 / 3]
    assert [one["step"] for one in sites.b.events("evaluate")] == [3]
    assert [one["version"] for one in sites.b.starts()] == ["one"]  # Its own code, as on any plain launch.
    assert "changes" not in run and len(run["moves"][0]["paths"]) == 2
    moved = json.loads((sites.b.run_dir / "plan.json").read_text().replace("site b", "site a"))
    assert moved == plan and "site a" not in (sites.b.run_dir / "plan.json").read_text()
    assert all(sites.stored("logs")[name].startswith(content) for name, content in logs.items())
    for named in sites.b.config, sites.url:
        assert sites.run("logs", named).stdout.count("saved step") == 3
    assert sites.shown("status", sites.url)["attempts"] == run["attempts"]
    assert sites.shown("pretrain", sites.b.config, "--take-over")["attempts"] == run["attempts"]  # Safe to repeat.


def test_by_its_url_it_needs_nothing_else(sites, tmp_path, monkeypatch):
    sites.configure(checkpoints={"convert": {"dtype": "bf16"}})
    sites.leave_unfinished()
    checks = [row["check"] for row in sites.shown("status", sites.a.config)["checkpoints"]]
    shutil.rmtree(sites.a.folder)
    monkeypatch.chdir(sites.b.folder)
    sites.b.config.unlink()
    assert "Add --take-over" in sites.run("pretrain", sites.url, status=2).stderr

    run = sites.shown("pretrain", f"file://{sites.url}", "--take-over", "--set", "recovery.max_failures=2")

    assert (run["state"], run["folder"]) == ("finished", str(sites.b.run_dir))
    assert [(one["version"], one["resumed"]) for one in sites.b.starts()] == [("one", 2)]
    assert [one["version"] for one in sites.b.events("evaluate")] == ["one"]
    assert [row["check"] for row in run["checkpoints"][:2]] == checks


def test_real_change_is_shown_and_takes_nothing_over_until_it_is_accepted(sites):
    with_data(sites.a)
    with_data(sites.b, counts=(4,) * 8)
    sites.leave_unfinished()
    sites.b.configure(trainer={"params": {"lr": 2}})

    refusal = sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr

    assert "trainer.params.lr: 1 -> 2" in refusal and "data.sources.0.manifest" in refusal
    assert sites.owner().number == 1 and not sites.b.run_dir.exists()
    with_data(sites.b)
    run = sites.shown("pretrain", sites.b.config, "--take-over", "--accept-changes")
    assert [(one["step"], one["differences"]) for one in run["changes"]] == [(2, ["trainer.params.lr: 1 -> 2"])]
    assert [one["version"] for one in sites.b.starts()] == ["two"]
    assert [one["number"] for one in sites.shown("status", sites.url)["code"]] == [1, 2]


def test_other_ranks_at_the_new_site_go_on_with_the_shards_that_are_left(sites):
    for site in sites.a, sites.b:
        with_data(site)
    sites.leave_unfinished()
    sites.b.configure(resources={"tasks_per_node": 2})

    assert sites.shown("pretrain", sites.b.config, "--take-over")["state"] == "finished"

    plan = json.loads((sites.b.run_dir / "plan.json").read_text())
    shards = [shard for segment in plan["segments"] for shard in segment["sources"][0]["shards"]]
    assert plan["world_size"] == 2 and len(set(shards)) == len(shards) == 6


def test_old_folder_refuses_to_submit_even_with_its_store_away_and_can_take_the_run_back(sites, tmp_path):
    sites.leave_unfinished()
    sites.b.script(steps=4, crash={"step": 4})
    sites.run("pretrain", sites.b.config, "--take-over", status=1)
    before = sites.stored()

    assert "was taken over by" in sites.run("pretrain", sites.a.config, "--retry", status=2).stderr
    for command in ("publish", sites.a.run_dir), ("prune", sites.a.config, "--keep-last=1", "--yes"):
        assert "was taken over by" in sites.run(*command, status=2).stderr
    (sites.url / "owner.json").write_text("down")
    assert "was taken over by" in sites.run("pretrain", sites.a.config, "--retry", status=2).stderr
    (sites.url / "owner.json").write_bytes(before["owner.json"])
    assert len(sites.a.starts()) == 1 and sites.stored() == before

    sites.a.script(steps=4)
    run = sites.shown("pretrain", sites.a.config, "--take-over")
    assert [one["resume_step"] for one in run["attempts"]] == [None, 2, 3] and len(run["moves"]) == 2
    [earlier] = sites.a.folder.glob("runs/toy.before-*")
    assert (earlier / "checkpoints" / "opt_step-2").is_dir()


def test_live_owner_is_refused_unless_forced_and_then_publishes_nothing_more(sites):
    sites.configure(evaluations=[])
    sites.a.script(hold=2, steps=9)
    flow = sites.a.start()
    sites.a.await_upload("opt_step-1")
    await_stored(sites, Phase.RUNNING)

    assert "signs of life" in sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr
    assert "--force is for --take-over" in sites.run("pretrain", sites.b.config, "--force", status=2).stderr
    run = sites.shown("pretrain", sites.b.config, "--take-over", "--force")
    assert [one["outcome"] for one in run["attempts"]] == ["lost", "finished"]
    before = sites.stored()

    sites.a.script(hold=5)
    assert flow.wait() == 1 and "was taken over by" in flow.said()
    assert sites.a.await_end().phase is Phase.STOPPED and sites.stored() == before


def test_owner_that_has_fallen_silent_is_taken_over_with_a_warning(sites, monkeypatch):
    sites.a.script(hold=2)
    flow = sites.a.start()
    sites.a.await_upload("opt_step-1")
    await_stored(sites, Phase.RUNNING)
    flow.send_signal(signal.SIGKILL)
    flow.wait()
    assert "signs of life" in sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr

    summary = sites.url / "history/1/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"time": time.time() - life.SILENT_SECONDS - 1}))
    assert "can no longer publish" in sites.run("pretrain", sites.b.config, "--take-over").stderr


@pytest.mark.parametrize("told", [{"state": "running"}, {"is_attended": True}], ids=["its job", "its flow"])
def test_folder_that_is_gone_here_says_nothing_of_another_host(sites, monkeypatch, told):
    sites.leave_unfinished()
    summary = json.loads((path := sites.url / "history/1/summary.json").read_text())
    path.write_text(json.dumps(summary | told | {"process": summary["process"] | {"host": "another"}}))
    sites.purge(sites.a)
    for flags in [], ["--take-over"]:
        assert "signs of life" in sites.run("pretrain", sites.a.config, *flags, status=2).stderr
    monkeypatch.setattr("trainflow.stored.take_over.SILENT_SECONDS", 0)
    assert "may still be training on another machine" in sites.run("pretrain", sites.a.config, status=2).stderr
    assert sites.shown("pretrain", sites.a.config, "--take-over")["state"] == "finished"


def test_upload_that_began_before_a_take_over_is_not_committed(tmp_path):
    store, file = RunStore(str(tmp_path / "store/run")), tmp_path / "weights"
    file.write_text("old site")
    first = store.claim("/a@1")

    def take_over_meanwhile(*_):
        if store.owner() == first:
            store.pass_on(first, Owner("/b@2", 2, [first.owner]))

    with pytest.raises(TakenOver):
        upload(store, "step-1", 1, lambda: {"weights": file}, progress=take_over_meanwhile, owner=first.owner)
    assert not store.published()


@pytest.mark.parametrize("kind", ["folder", pytest.param("minio", marks=pytest.mark.slow)])
def test_of_take_overs_at_once_one_wins_and_the_others_leave_nothing(sites, tmp_path, request, kind):
    url = f"s3://{request.getfixturevalue('minio').new_bucket()}" if kind == "minio" else str(sites.root)
    sites.configure(store={"url": url})
    sites.leave_unfinished()
    folders = [tmp_path / f"scratch-{number}" / "toy" for number in range(6)]
    rivals = [Finder(lambda _: None).asked_for(Request([sites.b.config], [f"run_dir={one}"]))[0] for one in folders]
    for rival in rivals:
        check(rival)

    with ThreadPoolExecutor(len(rivals)) as pool:
        errors = [one.exception() for one in [pool.submit(carry_out, rival) for rival in rivals]]

    [winner] = [folder for folder, error in zip(folders, errors, strict=True) if not error]
    assert sum(isinstance(error, Conflict) for error in errors) == 5
    owner = RunStore(f"{url}/toy").owner()
    assert (owner.number, owner.folders[-1]) == (2, winner)
    assert [folder for folder in folders if folder.exists()] == [winner]
    with pytest.raises(InputError, match="signs of life"):  # And one that comes a moment later is refused.
        check(Finder(lambda _: None).asked_for(Request([sites.b.config]))[0])


def test_deleting_the_owner_frees_nothing(sites):
    sites.leave_unfinished()
    (sites.url / "owner.json").unlink()
    before = sites.stored()
    assert "--take-over" in sites.run("pretrain", sites.b.config, status=2).stderr
    assert sites.stored() == before and not sites.b.starts()


def test_what_the_new_site_writes_under_an_old_name_keeps_the_old(sites):
    sites.configure(store={"logs": {"include": ["loss.csv"]}})
    sites.leave_unfinished()
    (sites.a.run_dir / "loss.csv").write_text("old")
    sites.run("publish", sites.a.run_dir)
    sites.run("pretrain", sites.b.config, "--take-over")
    (sites.b.run_dir / "loss.csv").write_text("new")
    sites.run("publish", sites.b.run_dir)
    assert sites.stored()["loss.csv"] == b"new"
    assert [path.read_text() for path in sites.url.glob("history/2/replaced/*/loss.csv")] == ["old"]


def test_log_that_reached_the_store_without_its_record_keeps_its_number(sites):
    sites.leave_unfinished()
    (log := sites.url / "logs/attempt-3/rank-0.log").parent.mkdir()
    log.write_text("the last words")
    run = sites.shown("pretrain", sites.b.config, "--take-over")
    assert [one["outcome"] for one in run["attempts"]] == ["crashed", "lost", "lost", "finished"]
    assert log.read_text() == "the last words"


def test_finished_run_trains_again_only_what_never_reached_the_store(sites):
    sites.run("pretrain", sites.a.config)
    assert len(sites.shown("pretrain", sites.b.config, "--take-over")["attempts"]) == 1 and not sites.b.starts()
    (sites.url / "manifests/opt_step-3.json").unlink()
    assert sites.shown("pretrain", sites.a.config, "--take-over")["state"] == "finished"
    assert sites.a.starts()[-1]["resumed"] == 2 and (sites.url / "manifests/opt_step-3.json").exists()


def test_run_whose_checkpoints_never_arrived_is_not_restarted_unasked(sites):
    sites.leave_unfinished()
    for uploads in sites.url / "manifests", *sites.url.glob("opt_step-*"):
        shutil.rmtree(uploads)
    assert "none has reached" in sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr
    sites.purge(sites.a)
    assert "none has reached" in sites.run("pretrain", sites.a.config, status=2).stderr
    assert sites.shown("pretrain", sites.a.config, "--take-over", "--force")["attempts"][-1]["resume_step"] is None


def test_sweep_finds_its_members_although_their_signatures_differ(sites):
    sites.configure(sweep={"trainer.params.lr": [1, 2]}, evaluations=[])
    for site in sites.a, sites.b:
        with_data(site)
    sites.leave_unfinished()
    names = sorted(path.name for path in sites.root.iterdir())

    runs = json.loads(sites.run("pretrain", sites.b.config, "--take-over", "--json").stdout)["runs"]

    assert sorted(run["name"] for run in runs) == names != sorted(Path(run["folder"]).name for run in runs)
    assert [one["resumed"] for one in sites.b.starts()] == [2, 2]
    sites.purge(sites.b)
    sites.run("pretrain", sites.b.config)
    assert sorted(path.name for path in sites.root.iterdir()) == names and len(sites.b.starts()) == 2


def test_what_is_no_run_or_no_room_for_one_is_refused(sites, tmp_path):
    assert "there is no run at" in sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr
    sites.leave_unfinished()
    assert "It holds toy" in sites.run("pretrain", f"file://{sites.root}", "--take-over", status=2).stderr
    sites.run("pretrain", sites.b.config, "--set", f"store.url={tmp_path / 'other'}")
    assert "holds another run" in sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr
    assert sites.owner().number == 1


def test_secret_comes_from_the_new_site_and_so_do_the_files_that_were_left_out(sites, monkeypatch):
    for site, value in (sites.a, "f1r5t-s3cr3t-value"), (sites.b, "s3c0nd-s3cr3t-value"):
        site.configure(trainer={"env": {"WANDB_KEY": value}}, evaluations=[evaluation(env={"DB_PASS": value})])
        (site.folder / ".env").write_text(value)
        (site.folder / "run.sh").write_text(f"export WANDB_KEY={value}")
        (site.folder / "login.py").write_text(f'login(token="hf_{"aB3" * 12}")')
    sites.leave_unfinished()
    monkeypatch.chdir(sites.b.folder)
    assert "Export WANDB_KEY" in sites.run("pretrain", sites.url, "--take-over", status=2).stderr
    assert sites.owner().number == 1

    run = sites.shown("pretrain", sites.b.config, "--take-over")

    assert "changes" not in run and all(row["metrics"] for row in run["checkpoints"])
    assert sites.b.starts()[0]["env"]["WANDB_KEY"] == (sites.b.run_dir / "code/1/.env").read_text() == value
    for name in "run.sh", "login.py":
        copy = sites.b.run_dir / "code/1" / name
        assert copy.read_text() == (sites.b.folder / name).read_text() and not copy.stat().st_mode & 0o077
    stored = [gzip.decompress(one) if name.endswith(".gz") else one for name, one in sites.stored().items()]
    assert not any(b"s3cr3t" in content or b"hf_aB3" in content for content in stored)
    renewed = sites.run("pretrain", sites.b.config, "--set=trainer.env.WANDB_KEY=th1rd-s3cr3t-value").stderr
    assert "trainer.env.WANDB_KEY has another value" in renewed


def test_someone_elses_run_of_the_same_name_is_never_guessed_at(sites, tmp_path):
    sites.leave_unfinished()
    theirs = sites.shown("pretrain", sites.b.config, "--fresh")["name"]
    elsewhere = f"--set=run_dir={tmp_path}/third/toy"
    assert "could mean 2 runs" in sites.run("pretrain", sites.b.config, "--take-over", elsewhere, status=2).stderr
    sites.purge(sites.a)
    assert sites.shown("pretrain", sites.a.config, "--take-over")["name"] == "toy" and sites.owner(theirs).number == 1


def test_what_a_folder_trained_after_it_had_lost_the_run_is_not_resumed_from(sites):
    sites.leave_unfinished()
    sites.b.script(steps=4, crash={"step": 4})
    sites.run("pretrain", sites.b.config, "--take-over", status=1)
    shutil.copytree(sites.a.run_dir / "checkpoints/opt_step-2", sites.a.run_dir / "checkpoints/opt_step-9")
    for old in *sites.a.run_dir.glob("jobs/*.json"), sites.a.run_dir / "run.json", sites.a.run_dir / "config.yaml":
        old.unlink()  # A purge takes the oldest files.
    sites.run("pretrain", sites.a.config, "--take-over")
    assert sites.a.starts()[-1]["resumed"] == 3


def test_other_ranks_do_not_cost_several_checkpoints_unasked(sites):
    for site in sites.a, sites.b:
        with_data(site)
        site.configure(data={"samples_per_checkpoint": 16, "checkpoints": 1})
    sites.leave_unfinished()
    sites.b.configure(resources={"tasks_per_node": 2})
    assert "would go back to step 0" in sites.run("pretrain", sites.b.config, "--take-over", status=2).stderr


def test_finished_run_can_be_extended_where_it_has_moved(sites):
    for site in sites.a, sites.b:
        with_data(site)
    sites.run("pretrain", sites.a.config)
    sites.b.configure(data={"checkpoints": 4})
    sites.b.script(steps=4)
    missing = "--set=data.sources.0=/no-such/data/manifest.jsonl"
    shutil.rmtree(sites.a.folder)
    assert "Say where it is" in sites.run("pretrain", sites.b.config, "--take-over", missing, status=2).stderr
    assert sites.shown("pretrain", sites.b.config, "--take-over")["step"] == 4 and sites.owner().number == 2
    assert "site a" not in (sites.b.run_dir / "plan.json").read_text()


def test_one_that_dies_once_it_owns_the_run_is_finished_by_the_same_command(sites, monkeypatch):
    sites.a.configure(checkpoints={"dir": "saves"})
    sites.leave_unfinished()
    sites.purge(sites.a)
    pass_on = RunStore.pass_on
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunStore, "pass_on", lambda *arguments: sys.exit(pass_on(*arguments)))
        carry_out(Finder(lambda _: None).asked_for(Request([sites.a.config]))[0])
    assert sites.owner().number == 2 and not sites.a.run_dir.exists()
    assert [one["resume_step"] for one in sites.shown("pretrain", sites.a.config)["attempts"]] == [None, 2]


def test_folder_may_be_a_link_to_another_disk(sites):
    sites.leave_unfinished()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        (real := Path(other, "toy")).mkdir()
        sites.b.run_dir.parent.mkdir()
        sites.b.run_dir.symlink_to(real)
        assert sites.shown("pretrain", sites.b.config, "--take-over")["state"] == "finished"
        assert (real / "run.json").exists()


def test_code_that_never_reached_the_store_is_taken_from_the_project(sites):
    sites.leave_unfinished()
    sites.a.configure(store={"logs": {"exclude": ["/code/2"]}})
    (sites.a.folder / "version.txt").write_text("lost")
    sites.a.script(steps=4, crash={"step": 4})
    sites.run("pretrain", sites.a.config, status=1)  # Only to put the exclusion on record.
    sites.run("evaluate", sites.a.config, "--force")
    sites.run("pretrain", sites.a.config, "--retry", status=1)
    sites.b.script(steps=4)
    lost = (sites.a.run_dir / "code/2.json").read_text()
    assert "lacks its last code" in sites.run("pretrain", sites.b.config, "--take-over").stderr
    assert [one["version"] for one in (*sites.b.starts(), *sites.b.events("evaluate"))] == ["two", "two"]
    assert json.loads((sites.b.run_dir / "code/2.json").read_text()) == json.loads(lost)
    assert Path(sites.b.starts()[0]["cwd"]).name == "3"


def test_naming_an_earlier_run_does_not_change_what_its_config_means(sites):
    earlier, later = (sites.shown("pretrain", sites.a.config, "--fresh") for _ in range(2))
    sites.run("pretrain", earlier["folder"], "--take-over")
    assert sites.shown("status", sites.a.config)["name"] == later["name"]
