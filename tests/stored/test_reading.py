"""`ls`, `status`, `logs`, `report` and `restore`, with only the store."""

import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.store.proxy import proxy_to
from tests.store.samples import tree
from tests.stored.test_take_over import await_stored
from tests.support.project import evaluation
from tests.support.waiting import wait_for
from trainflow.jobs.watch import Phase
from trainflow.store.errors import SourceChanged
from trainflow.store.run_store import RunStore
from trainflow.store.sync import sync
from trainflow.store.upload import upload
from trainflow.stored.stored_run import StoredRun

BEST = {"best": {"metric": "score/loss", "mode": "min"}, "convert": {"dtype": "bf16"}}


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", "-C", folder, *who, *arguments], text=True).strip()


def test_commands_say_of_the_url_what_they_said_of_the_folder(sites, minio, tmp_path):
    root = f"s3://{minio.new_bucket()}/runs"
    sites.configure(store={"url": root}, checkpoints=BEST)
    sites.a.script(crash={"step": 2, "attempts": [1]}, answers={"2": '{"loss": 0.1}'})
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "first"]:
        git(sites.a.folder, *arguments)
    (sites.a.folder / "version.txt").write_text("edited")
    sites.run("pretrain", sites.a.config)
    here = {name: json.loads(sites.run(name, sites.a.config, "--json").stdout) for name in ("status", "logs", "report")}
    export, commit = tree(sites.a.run_dir / "exports/opt_step-2"), git(sites.a.folder, "rev-parse", "HEAD")
    shutil.rmtree(sites.a.folder)

    there = {name: json.loads(sites.run(name, f"{root}/toy", "--json").stdout) for name in here}

    [before], [after] = here["status"]["runs"], there["status"]["runs"]
    for old, new in zip(before.pop("checkpoints"), after["checkpoints"], strict=True):
        assert new == old | {"pruned": None, "saved": pytest.approx(old["saved"])}
    assert before.items() <= after.items() and there["logs"] == here["logs"]
    assert there["report"]["parts"] == here["report"]["parts"]
    [code] = after["code"]
    assert code["commit"] == commit and after["packages"]["python"] == ".".join(map(str, sys.version_info[:3]))
    assert after["packages"]["pytest"] == pytest.__version__
    assert b"+edited" in RunStore(code["url"].rpartition("/")[0]).backend.read("code.diff")
    assert commit[:12] in sites.run("status", f"{root}/toy/").stdout

    listed = sites.shown("ls", root)
    assert (listed["state"], listed["step"], listed["best"]) == ("finished", 3, "opt_step-2")
    assert listed["size"] == sum(one.size for one in RunStore(f"{root}/toy").manifests())
    assert "opt_step-2 (best)" in sites.run("ls", f"{root}/toy").stdout and "0.1" in sites.run("ls", root).stdout
    assert "/toy/opt_step-2 " in sites.run("restore", f"{root}/toy/best", tmp_path / "best").stdout
    for number, asked in enumerate([["exports/best"], ["best", "--export"], ["opt_step-2", "--export"]]):
        sites.run("restore", f"{root}/toy/{asked[0]}", tmp_path / f"export-{number}", *asked[1:])
        assert tree(tmp_path / f"export-{number}") == export

    script = (
        "import sys, flows.cli; [flows.cli.main([name, sys.argv[1]]) for name in sys.argv[2:]]; print(*sys.modules)"
    )
    names = subprocess.check_output([sys.executable, "-c", script, f"{root}/toy", "ls", *here], text=True).split()
    assert "(best)" in names and "prefect" not in names


def test_report_of_the_url_is_measured_from_the_stored_curve(sites):
    (sites.a.folder / "logging_trainer.py").write_text(
        "import sys, time, toy_trainer as toy\n"
        "for step in range(int(toy.env['resume_from'].rpartition('-')[2] or 0) + 1, 21):\n"
        "    time.sleep(0.1)\n"
        "    print(f'step {step}/20  loss 2.5', flush=True)\n"
        "    if step % 10 == 0:\n"
        "        toy.save(step, seconds=0.2)\n"
        "    if (step, toy.attempt) == (13, 1):\n"
        "        sys.exit(3)\n"
    )
    sites.configure(trainer={"command": ["{python}", "-S", "logging_trainer.py"]})
    sites.run("pretrain", sites.a.config)
    here = json.loads(sites.run("report", sites.a.config, "--json").stdout)
    shutil.rmtree(sites.a.folder)

    there = json.loads(sites.run("report", sites.url, "--json").stdout)

    assert [here["parts"][part]["steps"] for part in ("productive", "lost")] == [20, 3]
    assert here["measured_attempts"] == [1, 2] and len(here["largest_losses"]) == 3
    pictures = dict.fromkeys(["picture", "curve"])
    assert there | pictures == here | pictures


def test_what_is_not_there_is_said(sites, tmp_path):
    sites.run("pretrain", sites.a.config)
    assert "checkpoints.best" in sites.run("restore", sites.url / "best", tmp_path / "x", status=2).stderr
    assert "no export of opt_step-3" in sites.run("restore", sites.url, tmp_path / "x", "--export", status=1).stderr
    assert "no 1" in sites.run("logs", sites.url, "--rank", "1", status=2).stderr
    assert "There is no run" in sites.run("ls", tmp_path / "nowhere", status=2).stderr
    assert "It holds toy" in sites.run("status", f"file://{sites.root}", status=2).stderr
    shutil.copytree(sites.url, sites.root / "torn")
    (sites.root / "torn/history/1/summary.json").write_text("{")
    done = sites.run("ls", sites.root, status=1)
    assert "finished" in done.stdout and "torn" in done.stderr


def test_listing_a_run_takes_a_bounded_number_of_requests(sites, minio, tmp_path, monkeypatch):
    root, file = f"s3://{minio.new_bucket()}", tmp_path / "weights"
    file.write_text("weights")
    sites.a.configure(store={"url": root}, evaluations=[])
    sites.a.script(steps=15)
    sites.run("pretrain", sites.a.config)
    RunStore(f"{root}/bare").claim("/somewhere")
    for step in range(1, 16):
        upload(RunStore(f"{root}/bare"), f"step-{step}", step, lambda: {"weights": file})

    with proxy_to(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        bare, toy = json.loads(sites.run("ls", root, "--json").stdout)["runs"]

    assert [row["step"] for row in toy["checkpoints"]] == [*range(1, 16)] and toy["is_size_whole"]
    assert (bare["step"], len(bare["checkpoints"]), bare["is_size_whole"]) == (15, 15, False)
    assert len(proxy.requests) <= 4 + 4 + 12 and {one.method for one in proxy.requests} == {"GET", "HEAD"}


def test_finished_run_is_stored_at_once_whatever_else_goes_on(sites):
    sites.configure(sweep={"trainer.params.lr": [1, 2]}, evaluations=[evaluation()], store={"logs": {"interval": "1h"}})
    sites.a.script(answers={"1": "wait", "2": "wait", "3": "wait"})
    flow = sites.a.start()

    def stored():
        runs = filter(None, (StoredRun.of(RunStore(str(path))) for path in sites.root.glob("toy-*")))
        return [run for run in runs if run.summary.state is Phase.FINISHED and run.logged_attempts]

    wait_for(lambda: len(stored()) == 2, "both runs to be stored")
    assert "its flow was at work" in sites.run("pretrain", stored()[0].url, "--take-over", "--dry-run", status=2).stderr
    sites.a.script(answers={})
    assert flow.wait() == 0 and all(len(run.summary.metrics) == 3 for run in stored())


def test_log_that_the_store_refuses_does_not_keep_the_end_out_of_it(sites, minio, monkeypatch):
    root = f"s3://{minio.new_bucket()}"
    sites.configure(store={"url": root})
    with proxy_to(minio.endpoint) as proxy, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.fault = lambda request: "denied" if request.method == "PUT" and "/logs/" in request.path else None
        assert "AccessDenied" in sites.run("pretrain", sites.a.config, status=1).stderr
    summary = StoredRun.at(f"{root}/toy").summary
    assert summary.state is Phase.FINISHED and len(summary.metrics) == 3


def test_sync_at_the_end_is_repeated_if_a_log_changed_under_it(sites, monkeypatch):
    sites.configure(store={"logs": {"interval": "1h"}})
    sites.a.script(answers={"3": "wait"})
    errors = [SourceChanged("A log was replaced.")]

    def sync_the_second_time(*arguments, **options):
        if errors:
            raise errors.pop()
        return sync(*arguments, **options)

    def while_it_evaluates():
        try:
            wait_for((sites.url / "logs/attempt-1/rank-0.log").exists, "the log")
        finally:
            sites.a.script(answers={})

    monkeypatch.setattr("tasks.sync_logs.sync", sync_the_second_time)
    with sites.a.beside_the_flow(while_it_evaluates):
        sites.run("pretrain", sites.a.config)
    assert not errors


def test_logs_follow_a_live_run_by_its_url_to_its_end(sites, monkeypatch):
    sites.configure(store={"logs": {"interval": "1s"}}, evaluations=[])
    sites.a.script(hold=2, crash={"step": 3, "attempts": [1]})
    flow = sites.a.start()
    wait_for((sites.url / "logs/attempt-1/rank-0.log").exists, "the first of its log")
    await_stored(sites, Phase.RUNNING)
    # It goes on only once the command has read the store, and waits to read it again.
    pause = SimpleNamespace(sleep=lambda _: (sites.a.script(hold=None), time.sleep(0.2)))
    monkeypatch.setattr("flows.cli.logs.time", pause)

    followed = sites.run("logs", "-f", sites.url, "--json").stdout  # By attempt, since two may be synced at once.

    assert flow.wait() == 0 and followed == sites.run("logs", sites.a.config, "--json").stdout
    assert followed.count("saved step") == 3 and "out of luck" in followed
