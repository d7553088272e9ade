"""What only S3 has: checksum levels, errors, and multipart uploads."""

import base64
import os

import pytest
from awscrt.checksums import crc64nvme

from tests.store.samples import LARGE, PART, make_checkpoint, publish, stored, tree
from trainflow.errors import TransientError
from trainflow.store import upload as uploading
from trainflow.store.backend import Access
from trainflow.store.errors import StoreError
from trainflow.store.restore import restore
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify

UNSUPPORTED = {"crc64nvme": (), "crc32": ("crc64nvme",), "md5": ("crc64nvme", "crc32")}


@pytest.fixture(params=[*UNSUPPORTED, pytest.param("read-back", marks=pytest.mark.slow)])
def endpoint(request, minio):
    """A server for each level: MinIO with the better checksums taken away, and moto."""
    if request.param == "read-back":
        proxy = request.getfixturevalue("careless")
    else:
        proxy = request.getfixturevalue("proxy")
        headers = {f"x-amz-checksum-{name}" for name in UNSUPPORTED[request.param]}
        proxy.fault = lambda request: "unsupported" if headers & request.headers.keys() else None
    assert proxy.store.backend.level == request.param
    return proxy


def insist(store, checkpoint):
    """One retry, as the task would make."""
    try:
        return publish(store, checkpoint)
    except TransientError:
        assert not store.published()
        return publish(store, checkpoint)


@pytest.mark.usefixtures("nodes")
def test_server_keeps_the_checksum_of_the_whole_object(proxy, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    publish(proxy.store, checkpoint)
    head = proxy.client.head_object(Bucket=proxy.bucket, Key="run/opt_step-1/model.bin", ChecksumMode="ENABLED")
    assert base64.b64decode(head["ChecksumCRC64NVME"]) == crc64nvme(tree(checkpoint.path)["model.bin"]).to_bytes(8)
    assert not proxy.seen("get", "opt_step-1/")
    writes = [request.path for request in proxy.requests if request.method in {"PUT", "POST"}]
    assert writes[-1].endswith("manifests/opt_step-1.json")


@pytest.mark.parametrize(("operation", "path"), [("part", ""), ("put", "rank 0"), ("put", "manifests/")])
@pytest.mark.usefixtures("nodes")
def test_corruption_on_the_way_never_reaches_a_commit(endpoint, tmp_path, operation, path):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    endpoint.fail("corrupt", operation, path)
    manifest = insist(endpoint.store, checkpoint).manifest
    assert endpoint.faults[-1] == "corrupt"
    assert manifest.level == endpoint.store.backend.level
    assert stored(endpoint.store, "opt_step-1") == tree(checkpoint.path)
    assert not verify(endpoint.store, manifest)


@pytest.mark.usefixtures("nodes")
def test_broken_off_upload_resumes_with_the_parts_that_match(endpoint, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    endpoint.fail("drop", "complete", times=99)
    with pytest.raises(TransientError):
        publish(endpoint.store, checkpoint)
    assert not endpoint.store.published()
    with (checkpoint.path / "model.bin").open("r+b") as file:
        file.seek(PART + 1)
        file.write(b"the second part is now another")

    endpoint.fail(None, "")
    endpoint.requests.clear()
    publish(endpoint.store, checkpoint)
    assert [request.query["partNumber"] for request in endpoint.seen("part")] == [["2"]]
    assert stored(endpoint.store, "opt_step-1") == tree(checkpoint.path)
    assert not endpoint.unfinished()


@pytest.mark.parametrize(
    ("fault", "operation", "path"),
    [
        *[(fault, "part", "") for fault in ("throttle", "bare-429", "server-error", "invalid-digest", "drop")],
        *[("lose-reply", operation, "opt_step-1") for operation in ("create", "part", "complete", "put")],
        ("lose-reply", "put", "manifests/"),
        ("error-in-200", "complete", ""),
        ("cut-reply", "list", ""),
        ("cut-reply", "get", "manifests/"),
        ("corrupt", "get", "manifests/"),
    ],
)
def test_hiccups_are_ridden_out_within_one_upload(proxy, tmp_path, fault, operation, path):
    checkpoint = make_checkpoint(tmp_path, 1, {"model.bin": PART + 1})
    proxy.fail(fault, operation, path, times=2)
    publish(proxy.store, checkpoint)
    assert fault in proxy.faults
    assert stored(proxy.store, "opt_step-1") == tree(checkpoint.path)
    assert not proxy.unfinished()


def test_lasting_checksum_errors_are_a_failure_and_never_a_success(proxy, tmp_path):
    proxy.fail("invalid-digest", "put", "model.bin", times=99)
    with pytest.raises(TransientError, match="InvalidDigest"):
        publish(proxy.store, make_checkpoint(tmp_path, 1))
    assert not proxy.store.published()


def test_expired_credentials_are_fetched_again(proxy, tmp_path):
    keys = iter(["stale-key", os.environ["AWS_ACCESS_KEY_ID"]])
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    store = RunStore(
        proxy.store.url, Access(keys=lambda: {"aws_access_key_id": next(keys), "aws_secret_access_key": secret})
    )
    proxy.fault = lambda request: "expired" if "stale-key" in request.headers["authorization"] else None
    assert publish(store, make_checkpoint(tmp_path, 1)).committed
    assert proxy.faults == ["expired"]


def test_missing_bucket_fails_at_once_with_its_cause(proxy, tmp_path):
    with pytest.raises(StoreError, match=r"NoSuchBucket.*Create the bucket"):
        publish(RunStore("s3://no-such-bucket/run"), make_checkpoint(tmp_path, 1))
    assert len(proxy.requests) == 1


def test_wrong_secret_fails_at_once_and_is_not_shown(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(StoreError, match="SignatureDoesNotMatch") as raised:
        publish(proxy.store, make_checkpoint(tmp_path, 1))
    assert len(proxy.requests) == 1
    assert "wrong-secret" not in str(raised.value)


def test_denied_writes_are_an_error_and_no_reason_to_step_down(proxy, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    proxy.fault = lambda request: None if request.method in {"GET", "HEAD"} else "denied"
    with pytest.raises(StoreError, match="AccessDenied"):
        publish(proxy.store, checkpoint)
    proxy.fail(None, "")
    assert publish(proxy.store, checkpoint).manifest.level == "crc64nvme"


def test_reading_needs_no_right_to_write(proxy, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1)
    publish(proxy.store, checkpoint)
    proxy.requests.clear()
    store, name = RunStore.locate(f"{proxy.store.url}/opt_step-1")
    assert not verify(store, store.manifest(name), deep=True)
    restore(store, store.manifest(name), tmp_path / "back")
    assert {request.method for request in proxy.requests} == {"GET", "HEAD"}


def test_objects_of_another_tool_are_read_and_adopted(proxy, tmp_path):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    for name, content in tree(checkpoint.path).items():
        proxy.client.put_object(Bucket=proxy.bucket, Key=f"run/opt_step-1/{name}", Body=content)
    proxy.requests.clear()
    result = publish(proxy.store, checkpoint)
    assert (result.sent, result.adopted) == (0, 4)
    assert sum(request.headers.get("range", "") != "" for request in proxy.seen("get", "model.bin")) == 3


@pytest.mark.usefixtures("nodes")
def test_abandoned_uploads_are_cleaned_up_but_not_those_of_others(proxy, tmp_path, monkeypatch):
    for key in "run/opt_step-1/model.bin", "run/opt_step-1/gone.bin", "run/opt_step-10/model.bin", "run2/model.bin":
        upload_id = proxy.client.create_multipart_upload(Bucket=proxy.bucket, Key=key)["UploadId"]
        proxy.client.upload_part(Bucket=proxy.bucket, Key=key, UploadId=upload_id, PartNumber=1, Body=b"stale")
    publish(proxy.store, make_checkpoint(tmp_path, 1, LARGE))
    assert sorted(proxy.unfinished()) == ["run/opt_step-10/model.bin", "run2/model.bin"]

    monkeypatch.setattr(uploading, "ABANDONED_AFTER", 1e-6)
    publish(proxy.store, make_checkpoint(tmp_path, 2))
    assert proxy.unfinished() == ["run2/model.bin"]


@pytest.mark.parametrize("fault", ["corrupt", "cut-reply", "drop", "throttle"])
def test_restore_fetches_again_only_the_part_that_came_badly(proxy, tmp_path, fault):
    checkpoint = make_checkpoint(tmp_path, 1, LARGE)
    manifest = publish(proxy.store, checkpoint).manifest
    proxy.fail(fault, "get", "model.bin")
    restore(proxy.store, manifest, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(checkpoint.path)
    assert len(proxy.seen("get", "model.bin")) == 3 + 1


def test_deep_verify_does_not_blame_the_store_for_the_network(proxy, tmp_path):
    manifest = publish(proxy.store, make_checkpoint(tmp_path, 1)).manifest
    proxy.fail("corrupt", "get", "model.bin")
    assert not verify(proxy.store, manifest, deep=True)
    assert proxy.faults == ["corrupt"]
