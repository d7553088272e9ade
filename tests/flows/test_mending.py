"""Damage in the store, as a user meets it: `status` shows it, and the next flow mends it."""

import json
import shutil
import sys

import pytest

from tests.store.proxy import proxy_to
from tests.store.samples import make_checkpoint, publish, stored, tree
from tests.support.waiting import wait_for
from trainflow.runs.run import Run
from trainflow.store import errors
from trainflow.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("prefect_server")


def store_of(project):
    return RunStore(Run.open(project.run_dir).store_url)


def lose_a_file(store, name):
    manifest = store.manifest(name)
    store.backend.delete(manifest.key(max(manifest.files, key=lambda file: manifest.files[file].digest.size)))


def test_publish_mends_the_newest_by_itself_and_the_others_once_they_are_marked(minio, tmp_path, trainflow_cli):
    url = f"s3://{minio.new_bucket()}"
    store, checkpoints = RunStore(f"{url}/run"), [make_checkpoint(tmp_path / "run", step) for step in (1, 2)]

    def reasons():
        done = trainflow_cli("publish", tmp_path / "run", "--to", url, "--no-convert", "--json")
        assert done.returncode == 0, done.stderr
        return [row["reason"] for row in json.loads(done.stdout)["checkpoints"]]

    reasons()
    for checkpoint in checkpoints:
        lose_a_file(store, checkpoint.name)
    assert reasons() == ["its copy in the store is damaged", "already published"]
    assert trainflow_cli("verify", store.url).returncode == 1
    assert reasons() == ["already published", "its copy in the store is damaged"]
    assert [stored(store, one.name) for one in checkpoints] == [tree(one.path) for one in checkpoints]
    assert not store.listing().damaged


def test_status_shows_damage_and_pretrain_mends_it_or_says_once_that_it_cannot(project, launch, trainflow_cli, inbox):
    project.configure(checkpoints={"convert": {"dtype": "bf16"}}, notify=[inbox.block])
    launch()
    store = store_of(project)

    def status():
        [run] = json.loads(trainflow_cli("status", project.run_dir, "--json").stdout)["runs"]
        return [(row["uploaded"], row["converted"]) for row in run["checkpoints"]], run["last_upload"]["step"]

    for name in "opt_step-1", "exports/opt_step-2", "opt_step-3":
        lose_a_file(store, name)
    shutil.rmtree(project.run_dir / "checkpoints/opt_step-1")
    assert trainflow_cli("verify", store.url).returncode == 1
    assert status() == ([("damaged", "yes"), ("yes", "damaged"), ("damaged", "yes")], 2)
    said = launch().stderr
    assert said.count("no good copy") == 1 and "converted to" not in said
    assert status() == ([("damaged", "yes"), ("yes", "yes"), ("yes", "yes")], 3)
    launch()
    assert inbox.kinds() == ["damaged", "finished"]


def test_slurm_job_mends_too(on_slurm, trainflow_cli):
    on_slurm.script(steps=1)
    on_slurm.configure(store={"resources": {"executor": "slurm"}})
    assert trainflow_cli("pretrain", on_slurm.config).returncode == 0
    lose_a_file(store := store_of(on_slurm), "opt_step-1")
    done = trainflow_cli("publish", on_slurm.run_dir)
    assert done.returncode == 0 and "its copy in the store is damaged" in done.stderr, done.stderr
    assert stored(store, "opt_step-1") == tree(on_slurm.run_dir / "checkpoints/opt_step-1")
    assert not store.listing().damaged


def test_damaged_export_is_converted_again_and_replaced_though_its_bytes_differ(project, launch, trainflow_cli):
    code = "import os, sys; open(sys.argv[1] + '/weights.bin', 'wb').write(os.urandom(99))"
    project.script(steps=1)
    project.configure(checkpoints={"convert": {"command": [sys.executable, "-c", code, "{output_dir}"]}})
    launch()
    store, export = store_of(project), project.run_dir / "exports/opt_step-1"
    lose_a_file(store, "exports/opt_step-1")
    (export / "weights.bin").write_text("cut short")
    done = trainflow_cli("publish", project.run_dir)
    assert done.returncode == 0 and "its export in the store is damaged" in done.stderr, done.stderr
    assert stored(store, "exports/opt_step-1") == tree(export) and len(tree(export)["weights.bin"]) == 99
    assert trainflow_cli("verify", store.url, "--deep").returncode == 0


def test_damage_that_a_flows_own_pruning_sees_is_mended_by_that_flow(project, launch, trainflow_cli):
    project.configure(checkpoints={"convert": {"dtype": "bf16"}})
    launch()
    store = store_of(project)
    for name in "opt_step-1", "exports/opt_step-2":
        lose_a_file(store, name)
    launch("--set", "checkpoints.keep_last=1")
    assert project.on_disk() == [3] and trainflow_cli("verify", store.url, "--deep").returncode == 0


def test_prune_that_cannot_reach_the_store_says_so_and_fails(project, minio, trainflow_cli, monkeypatch):
    monkeypatch.setattr(errors, "FIRST_DELAY", 0.001)
    project.configure(store={"url": f"s3://{minio.new_bucket()}"})
    [run] = project.submit()
    project.await_end()
    for checkpoint in run.scanner().complete():
        publish(store_of(project), checkpoint)
    with proxy_to(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.fault = lambda request: "server-error"
        done = trainflow_cli("prune", project.run_dir, "--keep-last", "1", "--yes")
        assert done.returncode == 1 and done.stdout.count("stays") == 3 and "InternalError" in done.stderr

        proxy.fault = lambda request: "denied" if "opt_step-1" in str(request.query) else None
        done = trainflow_cli("prune", project.run_dir, "--keep-last", "1", "--yes", "--json")
        assert done.returncode == 1 and "opt_step-1" in done.stderr and "AccessDenied" in done.stderr
        assert [row["delete"] for row in json.loads(done.stdout)["checkpoints"]] == [False, True, False]
        assert project.on_disk() == [1, 3] and not store_of(project).listing().damaged


def test_live_flow_finds_damage_to_the_newest_checkpoint_and_mends_it(project, prefect_server):
    project.configure(store={"logs": {"interval": "1s"}})
    project.script(hold=2)
    flow = project.start()
    project.await_upload("opt_step-1")
    (weights := project.folder / "store/toy/opt_step-1/unwrapped_model/model.safetensors").unlink()
    wait_for(weights.exists, "the mending")
    project.script(hold=None)
    assert flow.wait() == 0 and not list(project.folder.glob("store/toy/manifests/*.damaged"))


def test_prune_of_a_store_that_is_not_mounted_fails(project, launch, trainflow_cli, prefect_server):
    launch()
    (project.folder / "store").rename(project.folder / "unmounted")
    done = trainflow_cli("prune", project.config, "--keep-last=1", "--yes")
    assert done.returncode == 1 and "mounted" in done.stderr and project.on_disk() == [1, 2, 3]
