import json
import os
import re

import pytest
from prefect import get_client

from flows.publish import publish
from tests.support.project import Project
from tests.support.waiting import wait_for
from trainflow.lifecycle.inventory import Inventory
from trainflow.store.run_store import RunStore

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_server")]


def stored_steps(store):
    return [one.step for one in store.manifests(exports=False)]


def edges_into(label, flow_run):
    """Of each task run of that name, once the server has recorded the flow's last task."""

    def recorded():
        nodes = dict(client.request("GET", f"/flow_runs/{flow_run}/graph-v2").json()["nodes"])
        return any(node["label"] == "sync logs of toy" for node in nodes.values()) and nodes

    with get_client(sync_client=True) as client:
        nodes = wait_for(recorded, "the task runs to be recorded")
    return [{nodes[one["id"]]["label"] for one in node["parents"]} for node in nodes.values() if node["label"] == label]


def test_live_run_is_thinned_and_keeps_what_a_run_at_another_site_starts_from(project, launch, trainflow_cli, tmp_path):
    store, other = RunStore(str(tmp_path / "store/toy")), Project(tmp_path / "other site")
    project.configure(store={"url": str(tmp_path / "store"), "keep_last": 2}, checkpoints={"convert": {}})
    project.script(steps=5, hold=3)
    other.configure(name="stage", init_from=f"{store.url}@1")
    other.script(steps=1)

    def start_a_stage():
        project.await_upload("opt_step-1")
        stage = other.start(env=os.environ | {"TRAINFLOW_HOME": str(tmp_path / "other home")})
        assert stage.wait(300) == 0, stage.said()

    with project.beside_the_flow(start_a_stage):
        launch()
    assert stored_steps(store) == [1, 4, 5] and len(store.published()) == 3 + 5
    assert not store.backend.entries("opt_step-2") and project.on_disk() == [1, 2, 3, 4, 5]

    before = store.backend.entries("manifests")
    rows = json.loads(trainflow_cli("publish", project.run_dir, "--json").stdout)["checkpoints"]
    assert [row["reason"] for row in rows[2:4]] == ["it was thinned from the store"] * 2
    assert store.backend.entries("manifests") == before

    assert trainflow_cli("publish", project.run_dir, "--force").returncode == 0
    assert stored_steps(store) == [1, 2, 3, 4, 5]
    said = launch("--set", "checkpoints.keep_last=1").stderr
    assert {"prune toy"} in edges_into("thin toy", re.search("flow-run/(.*)", said)[1])
    assert stored_steps(store) == [1, 4, 5] and project.on_disk() == [5]
    assert trainflow_cli("verify", store.url, "--deep").returncode == 0


def test_successor_pins_the_step_that_it_goes_on_from(project, launch):
    launch()
    launch("--from", "2")
    assert RunStore(str(project.folder / "store/toy")).listing().pins.starts == {2}


def test_flow_that_does_not_know_of_a_thinning_does_not_upload_again(project, launch, monkeypatch):
    project.configure(store={"keep_last": 1, "keep_exports": False}, checkpoints={"convert": {}})
    launch()
    store, read_store, missed = RunStore(str(project.folder / "store/toy")), Inventory.read_store, []
    before = store.backend.entries("manifests")
    assert len(stored_steps(store)) == 1 < len(project.on_disk())

    def missing_it_once(inventory, *arguments, **options):
        if missed:
            return read_store(inventory, *arguments, **options)
        inventory.knows_store = True
        return missed.append(True)

    monkeypatch.setattr(Inventory, "read_store", missing_it_once)
    publish(project.run_dir)
    assert store.backend.entries("manifests") == before
