"""A run's checkpoints are its own, a copy of its folder is not the run, and a folder that was moved still is."""

import json
import shutil
import subprocess

import pytest

from tests.runs.test_launch import prepared
from tests.store.proxy import proxy_to
from tests.support.project import NEW_JOBS, evaluation
from trainflow.errors import InputError
from trainflow.jobs.watch import Phase
from trainflow.runs.launch import Request, decide
from trainflow.runs.preparing import prepare
from trainflow.runs.registry import find_run


@pytest.fixture(autouse=True)
def own_runs(monkeypatch, tmp_path):
    monkeypatch.setattr("trainflow.runs.registry.home", lambda: tmp_path / "home")


def second(project, folder):
    return Request([project.config], ["name=other", f"checkpoints.dir={folder}", f"run_dir={project.folder}/b/other"])


@pytest.mark.parametrize("through_a_link", [False, True])
@pytest.mark.parametrize("first_saves", ["inside", "in its folder", "outside", "through a link"])
def test_second_run_into_a_checkpoint_folder_is_refused_by_name(project, tmp_path, first_saves, through_a_link):
    (scratch := tmp_path / "scratch" / "saves").mkdir(parents=True)
    if first_saves == "through a link":
        project.run_dir.mkdir(parents=True)
        (project.run_dir / "checkpoints").symlink_to(scratch)
    elif first_saves != "inside":
        project.configure(checkpoints={"dir": str(scratch) if first_saves == "outside" else "{run_dir}"})
    real = named = prepared([project.config]).experiment.checkpoint_dir.resolve()
    if through_a_link:
        (named := tmp_path / "link").symlink_to(real)
    shutil.rmtree(tmp_path / "home")  # As for another user.
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=f"belongs to the run .*{project.run_dir}"):
        decide(second(project, named))
    assert sorted(tmp_path.rglob("*")) == before
    prepared([project.config])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_of_two_runs_that_decided_at_once_only_the_first_gets_the_folder(project, order):
    decisions = [decide(Request([project.config])), decide(second(project, project.run_dir / "checkpoints"))]
    winner, loser = (decisions[place] for place in order)
    prepare(winner.launches[0], None, winner.freezer)
    with pytest.raises(InputError, match="belongs to the run"):
        prepare(loser.launches[0], None, loser.freezer)
    assert not (loser.launches[0].run.folder / "run.json").exists()
    decide(winner.request)


def test_link_that_the_first_release_claimed_is_found_through_the_list_of_runs(project, tmp_path):
    (scratch := tmp_path / "scratch" / "saves").mkdir(parents=True)
    (tmp_path / "link").symlink_to(scratch)
    project.configure(checkpoints={"dir": str(tmp_path / "link")})
    prepared([project.config])
    (scratch.parent / ".trainflow").rename(tmp_path / "gone")
    with pytest.raises(InputError, match="belongs to the run toy"):
        decide(second(project, scratch))


def test_link_that_is_turned_to_another_runs_folder_prunes_and_publishes_nothing(project, tmp_path, trainflow_cli):
    first = prepared([project.config])
    (tmp_path / "own").mkdir()
    (link := tmp_path / "link").symlink_to(tmp_path / "own")
    request = second(project, link)
    other = prepared(request.configs, request.overrides)
    link.unlink()
    link.symlink_to(first.experiment.checkpoint_dir)
    for command in ["prune", other.folder, "--keep-last", "1", "--yes"], ["publish", other.folder]:
        done = trainflow_cli(*command)
        assert done.returncode == 2 and "belongs to the run toy" in done.stderr


@pytest.mark.parametrize("is_same_user", [True, False])
def test_copy_cannot_train_or_touch_the_originals_job(anywhere, trainflow_cli, tmp_path, is_same_user):
    anywhere.configure(recovery={"save_signal": "SIGUSR1"}, evaluations=[{"name": "score", "command": ["true"]}])
    anywhere.script(hold=2)
    anywhere.submit()
    anywhere.await_rest()
    subprocess.run(["cp", "-a", anywhere.run_dir, copy := tmp_path / "copy"], check=True)
    if not is_same_user:
        shutil.rmtree(tmp_path / "home")
    commands = [[name, copy] for name in ("pretrain", "cancel", "stop", "save", "publish", "evaluate")]
    commands += [["pretrain", anywhere.config, "--set", f"run_dir={copy}"], ["pretrain", copy, "--replace"]]
    for command in *commands, ["prune", copy, "--keep-last", "1", "--yes"]:
        done = trainflow_cli(*command)
        assert done.returncode == 2 and f"is a copy of the run in {anywhere.run_dir}" in done.stderr, command
    assert "is a copy of" in trainflow_cli("status", copy).stderr
    assert anywhere.status().phase is Phase.RUNNING and len(anywhere.starts()) == 1


def test_what_the_disk_refuses_is_refused_before_the_store_is_asked(
    project, minio, tmp_path, trainflow_cli, monkeypatch
):
    project.configure(store={"url": f"s3://{minio.new_bucket()}"}, evaluations=[evaluation()])
    project.submit()
    project.await_end()
    shutil.copytree(project.run_dir, copy := tmp_path / "copy", symlinks=True)
    with proxy_to(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        asked = []
        proxy.fault = lambda request: asked.append(request) or "denied"
        for name, *flags in ["pretrain"], ["publish"], ["evaluate"], ["prune", "--keep-last=1", "--yes"]:
            done = trainflow_cli(name, copy, *flags)
            assert done.returncode == 2 and "is a copy of" in done.stderr and not asked, name


def test_doctor_tells_of_a_copy_and_of_a_taken_folder_before_a_launch(project, tmp_path, trainflow_cli, prefect_server):
    prepared([project.config])
    shutil.copytree(project.run_dir, copy := tmp_path / "copy")
    taken = second(project, project.run_dir / "checkpoints").overrides
    for overrides, why in ([f"run_dir={copy}"], "is a copy of the run in"), (taken, "belongs to the run toy"):
        done = trainflow_cli("doctor", project.config, "--json", *(f"--set={one}" for one in overrides))
        [check] = [check for check in json.loads(done.stdout)["checks"] if check["check"] == "run"]
        assert done.returncode == 1 and not check["ok"] and why in check["text"]


def test_copy_becomes_a_run_of_its_own_with_from(project, trainflow_cli, prefect_server):
    project.script(hold=3)
    project.submit()
    project.await_rest()
    subprocess.run(["cp", "-a", project.run_dir, copy := project.run_dir.with_name("toy-copy")], check=True)
    project.script(steps=2)
    done = trainflow_cli("pretrain", copy, "--from", "1", "--json")
    assert done.returncode == 0, done.stderr
    [run] = json.loads(done.stdout)["runs"]
    assert run["name"].startswith("toy-copy-") and run["attempts"][0]["resume_step"] == 1
    assert project.status().phase is Phase.RUNNING and not project.published()
    assert find_run(str(project.config)).folder == project.run_dir


def test_moved_folder_is_the_same_run_and_leaves_no_room_for_a_second(project, trainflow_cli, prefect_server, tmp_path):
    project.configure(recovery=NEW_JOBS)
    project.script(crash={"step": 3, "attempts": [1]})
    project.submit()
    project.await_end()
    subprocess.run(["cp", "-a", project.run_dir, backup := tmp_path / "backup"], check=True)
    moved = project.run_dir.rename(project.folder / "runs" / "moved")
    done = trainflow_cli("pretrain", moved, "--json")
    assert done.returncode == 0, done.stderr
    [run] = json.loads(done.stdout)["runs"]
    assert (run["name"], [one["resume_step"] for one in run["attempts"]]) == ("toy", [None, 2])
    (tmp_path / "alias").symlink_to(moved)
    assert trainflow_cli("pretrain", tmp_path / "alias").returncode == 0
    for other, why in (backup, "is a copy of the run in"), (project.config, "was moved to"):
        done = trainflow_cli("pretrain", other)
        assert done.returncode == 2 and why in done.stderr
