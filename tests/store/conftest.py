import os

import pytest

from tests.store import samples
from tests.store.nodes import team_of
from tests.store.proxy import proxy_to
from tests.store.samples import PART
from trainflow.store import content, errors
from trainflow.store.run_store import RunStore
from trainflow.store.upload import upload


@pytest.fixture(autouse=True)
def small_parts_and_short_delays(monkeypatch):
    monkeypatch.setattr(content, "PART_SIZE", PART)
    monkeypatch.setattr(errors, "FIRST_DELAY", 0.001)


@pytest.fixture(params=["folder", "fsspec", pytest.param("minio", marks=pytest.mark.slow)])
def url(request, tmp_path):
    """An empty place in each kind of store. The brackets would be a pattern to fsspec."""
    if request.param == "minio":
        return f"s3://{request.getfixturevalue('minio').new_bucket()}/runs/run[1]"
    return f"{tmp_path}/store/run[1]" if request.param == "folder" else f"memory://{os.urandom(6).hex()}/run[1]"


@pytest.fixture
def store(url):
    return RunStore(url)


def _uploads(proxy):
    return proxy.client.list_multipart_uploads(Bucket=proxy.bucket).get("Uploads", [])


def _through_proxy(server, monkeypatch):
    bucket = server.new_bucket()
    with proxy_to(server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.bucket, proxy.client, proxy.store = bucket, server.client(), RunStore(f"s3://{bucket}/run")
        # MinIO lists the unfinished uploads of every bucket, which includes those that earlier tests left on purpose.
        earlier = {upload["UploadId"] for upload in _uploads(proxy)}
        proxy.unfinished = lambda: [upload["Key"] for upload in _uploads(proxy) if upload["UploadId"] not in earlier]
        yield proxy


@pytest.fixture
def proxy(minio, monkeypatch):
    """A store on MinIO behind a proxy that injects faults."""
    yield from _through_proxy(minio, monkeypatch)


@pytest.fixture
def careless(moto, monkeypatch):
    """The same on moto, which accepts any bytes with any checksum."""
    yield from _through_proxy(moto, monkeypatch)


@pytest.fixture(params=[1, 3], ids=["one node", "three nodes"])
def nodes(request, monkeypatch, tmp_path_factory):
    """Has `publish` do each upload with a team of this size."""

    def upload_with_a_team(store, *arguments, **options):
        with team_of(request.param, store, tmp_path_factory.mktemp("job")) as team:
            return upload(store, *arguments, team=team, **options)

    if request.param > 1:
        monkeypatch.setattr(samples, "upload", upload_with_a_team)
