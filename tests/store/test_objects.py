import pickle

import pytest

from tests.store.samples import PART
from trainflow.errors import InputError, TransientError
from trainflow.store import exists, load, save
from trainflow.store.run_store import RunStore

pytestmark = pytest.mark.slow  # Importing torch takes seconds.


class Custom:
    pass


def weights(seed=0):
    import torch

    return {"step": seed, "w": torch.randn(PART // 2 + 7, generator=torch.Generator().manual_seed(seed))}


def assert_loads(url, seed):
    loaded = load(url, "cpu")
    assert loaded["step"] == seed
    assert loaded["w"].equal(weights(seed)["w"])


def test_saved_object_exists_and_loads(url):
    assert not exists(f"{url}/w[1].pt")
    with pytest.raises(FileNotFoundError):
        load(f"{url}/w[1].pt")
    save(weights(), f"{url}/w[1].pt")
    assert exists(f"{url}/w[1].pt")
    assert not exists(f"{url}/w1.pt")
    assert_loads(f"{url}/w[1].pt", 0)


def test_failed_save_leaves_the_old_object(url):
    save(weights(), f"{url}/w.pt")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        save({**weights(1), "bad": lambda: None}, f"{url}/w.pt")
    assert_loads(f"{url}/w.pt", 0)
    assert list(RunStore(url).backend.entries("")) == ["w.pt"]


def test_code_is_loaded_only_when_asked_for(url):
    save({"custom": Custom()}, f"{url}/w.pt")
    with pytest.raises(pickle.UnpicklingError):
        load(f"{url}/w.pt")
    assert isinstance(load(f"{url}/w.pt", weights_only=False)["custom"], Custom)


@pytest.mark.parametrize(("server", "fault", "times"), [("proxy", "drop", 999), ("careless", "corrupt", 1)])
def test_save_that_fails_halfway_leaves_the_old_object_and_no_parts(request, server, fault, times):
    proxy = request.getfixturevalue(server)
    url = f"{proxy.store.url}/w.pt"
    save(weights(), url)
    proxy.fail(fault, "part", times=times)
    with pytest.raises(TransientError):
        save(weights(1), url)
    assert_loads(url, 0)
    assert list(proxy.store.backend.entries("")) == ["w.pt"]
    assert not proxy.unfinished()


def test_load_rides_out_a_dropped_connection(proxy):
    save(weights(), f"{proxy.store.url}/w.pt")
    proxy.fail("cut-reply", "get", times=3)
    assert_loads(f"{proxy.store.url}/w.pt", 0)


def test_store_that_is_down_is_not_a_missing_file(proxy):
    proxy.fault = lambda request: "drop"
    with pytest.raises(TransientError):
        exists(f"{proxy.store.url}/w.pt")


def test_relative_path_and_mmap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(weights(), "w.pt")
    assert load(tmp_path / "w.pt", mmap=True)["w"].equal(weights()["w"])


@pytest.mark.parametrize("bad", ["s3://bucket", "s3://bucket/folder/"])
def test_url_without_a_file_name_is_bad_input(bad):
    with pytest.raises(InputError, match="names no file"):
        exists(bad)
