"""What an inventory makes of damage: when it reads the store, and while its flow lives."""

import shutil
from dataclasses import replace

import pytest

from tests.store.proxy import proxy_to
from tests.store.samples import make_checkpoint, publish
from trainflow.errors import TransientError
from trainflow.lifecycle.folder import folder_to_publish
from trainflow.lifecycle.inventory import Inventory
from trainflow.lifecycle.needs import Goal, checkpoint_needs
from trainflow.store import errors
from trainflow.store.damage import is_damaged
from trainflow.store.run_store import RunStore


def published(tmp_path, url, count=3):
    store = RunStore(f"{url}/run")
    for step in range(1, count + 1):
        publish(store, checkpoint := make_checkpoint(tmp_path / "run", step))
        publish(store, replace(checkpoint, name=f"exports/{checkpoint.name}"))
    return store


def read(tmp_path, store):
    inventory = Inventory(folder_to_publish(tmp_path / "run", store.url.removesuffix("/run")), None)
    inventory.scan(ended=False)
    inventory.read_store(store)
    return inventory


def states(inventory):
    return [f"{state.id.step} {state.uploaded} {state.export_uploaded}" for state in inventory.all()]


def needs(inventory):
    return [f"{need.task} {need.step}" for need in checkpoint_needs(inventory, Goal())]


@pytest.fixture
def store(tmp_path):
    return published(tmp_path, tmp_path / "store")


@pytest.mark.parametrize("is_local", [True, False])
def test_marks_and_unreadable_manifests_show_with_or_without_a_local_copy(store, tmp_path, is_local):
    for name in "opt_step-1", "exports/opt_step-2":
        store.backend.delete(f"{name}/model.bin")
        assert is_damaged(store, name)
    store.backend.write("manifests/opt_step-3.json", b"{")
    if not is_local:
        for path in (tmp_path / "run").iterdir():
            shutil.rmtree(path)
    assert states(read(tmp_path, store)) == ["1 damaged yes", "2 yes damaged", "3 damaged yes"]


@pytest.mark.parametrize(
    ("key", "needed"),
    [
        ("opt_step-3/model.bin", ["upload 3"]),
        ("manifests/opt_step-3.json", ["upload 3"]),
        ("manifests/opt_step-1.json", ["upload 1"]),
        ("exports/opt_step-3/model.bin", ["convert 3", "upload_export 3"]),
        ("manifests/exports/opt_step-3.json", ["convert 3", "upload_export 3"]),
    ],
)
def test_recheck_has_what_is_gone_sent_again(store, tmp_path, key, needed):
    inventory = read(tmp_path, store)
    inventory.recheck(store)
    assert not needs(inventory)
    store.backend.delete(key)
    inventory.recheck(store)
    assert needs(inventory) == needed


def test_recheck_follows_the_marks_of_others_also_once_the_checkpoint_is_no_longer_here(store, tmp_path):
    inventory = read(tmp_path, store)
    store.backend.delete("opt_step-1/model.bin")
    assert is_damaged(store, "opt_step-1")
    inventory.recheck(store)
    assert needs(inventory) == ["upload 1"]
    shutil.rmtree(tmp_path / "run/opt_step-1")
    inventory.scan(ended=False)
    assert states(inventory)[0] == "1 damaged yes"
    publish(store, make_checkpoint(tmp_path / "elsewhere", 1))
    inventory.recheck(store)
    assert states(inventory)[0] == "1 yes yes"


def test_upload_that_ends_during_a_recheck_has_not_vanished(store, tmp_path, monkeypatch):
    inventory, checkpoint, listing = read(tmp_path, store), make_checkpoint(tmp_path / "run", 4), store.listing()
    inventory.scan(ended=False)

    def overtaken():
        publish(store, checkpoint)
        inventory.add_upload(checkpoint.name, store.manifest_tag(checkpoint.name))
        return listing

    monkeypatch.setattr(store, "listing", overtaken)
    inventory.recheck(store)
    assert states(inventory)[-1] == "4 yes no"


def test_recheck_costs_three_listings_and_takes_no_outage_for_damage(minio, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "FIRST_DELAY", 0.001)
    with proxy_to(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store = published(tmp_path, f"s3://{minio.new_bucket()}", count=5)
        inventory = read(tmp_path, store)
        inventory.recheck(store)
        proxy.requests.clear()
        Inventory(inventory.folder, None).recheck(store)
        assert not proxy.requests
        inventory.recheck(store)
        assert [request.operation for request in proxy.requests] == ["list"] * 3
        proxy.fault = lambda request: "drop"
        with pytest.raises(TransientError):
            inventory.recheck(store)
    assert not needs(inventory)
