import pytest

from trainflow.config.connection import Connection
from trainflow.config.store import Store
from trainflow.config.store_overrides import TO_TRANSFER, store_with
from trainflow.errors import InputError


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        *[("max_bandwidth", typed, 200 * 2**20) for typed in ("200M", "200M/s", "200 MB/s", "200MiB/sec", "200m")],
        *[("encryption", typed, "aws:kms") for typed in ("aws:kms", "AWS:KMS", "SSE-KMS", " kms ")],
        *[("encryption", typed, "AES256") for typed in ("AES256", "aes256", "SSE-S3")],
        *[("storage_class", typed, "STANDARD_IA") for typed in ("STANDARD_IA", "standard-ia", "Standard IA")],
        ("acl", "BUCKET_OWNER_FULL_CONTROL", "bucket-owner-full-control"),
        ("kms_key", "arn:aws:kms:eu-west-1:1234:key/ab-cd", "arn:aws:kms:eu-west-1:1234:key/ab-cd"),
        ("tags", "{centre: 0042, year: 2026, live: true}", {"centre": "0042", "year": "2026", "live": "true"}),
        ("concurrency", "8", 8),
    ],
)
def test_setting_is_read_as_people_type_it_and_as_it_is_stored(key, typed, meant):
    connection = store_with([f"store.{key}={typed}"])
    assert getattr(connection, key) == meant
    assert Store.model_validate(connection.model_dump(mode="json")) == connection
    assert store_with(["store.requester_pays=false"], connection) == connection


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["store.max_bandwidth=200"], "with a unit"),
        *[([f"store.max_bandwidth={bits}"], "reads as bits") for bits in ("1Gbit", "100 Mbps", "1Gb/s", "5 Mbit/s")],
        (["store.max_bandwidth=1K"], "at least 64K/s"),
        (["store.concurrency=0"], "concurrency"),
        (["store.concurrency=1000"], "256"),
        (["store.storage_class=glacier"], "cannot be read back"),
        (["store.encryption=rot13"], "aws:kms"),
        (["store.encryption=AES256", "store.kms_key=alias/lab"], "takes no kms_key"),
        (["store.url=s3://other"], "only store.KEY"),
        (["store.resources.nodes=2"], "only store.KEY"),
        (["concurrency=4"], "only store.KEY"),
    ],
)
def test_bad_setting_is_refused_with_its_cause(overrides, message):
    with pytest.raises(InputError, match=message):
        store_with(overrides)


def test_overrides_change_a_runs_own_settings_and_keep_the_rest():
    store = Store(url="s3://bucket", kms_key="alias/lab", tags={"team": "vision"}, resources={"time": "2h"})
    changed = store_with(["store.tags.run=7", "store.concurrency=4", "store.resources.nodes=2"], store, TO_TRANSFER)
    assert (changed.url, changed.resources.time, changed.resources.nodes) == ("s3://bucket", 120, 2)
    assert changed.connection == Connection(kms_key="alias/lab", tags={"team": "vision", "run": "7"}, concurrency=4)
    assert len({store, store.connection, Store(url="s3://other", **dict(store.connection)).connection}) == 2
