"""Many small objects take another client, which must keep every promise of the first."""

import datetime
import gc
import ipaddress
import os

import psutil
import pytest
from botocore.credentials import RefreshableCredentials

from tests.store.samples import make_checkpoint, publish, stored, tree
from tests.support import services
from tests.support.waiting import wait_for
from trainflow.config.connection import Connection
from trainflow.store.backend import Access
from trainflow.store.errors import DamagedUpload, StoreError
from trainflow.store.restore import restore
from trainflow.store.run_store import RunStore
from trainflow.store.s3.small import FEW, SMALL

pytestmark = pytest.mark.slow

ODD = ["a b+c", "é/猫", "100%2F", "q?x=1&y#z", "w[1]*~'(", "line\nbreak", "back\\slash"]
SIZES = {f"plain-{n}": 2000 for n in range(FEW + 5)} | dict.fromkeys(ODD, 100) | {"empty": 0, "edge": SMALL}


def by_the_crt(requests):
    return [request for request in requests if "botocore" not in request.headers["user-agent"].lower()]


def one_at_a_time(url, keys=None, **settings):
    """The largest files go first, so the odd names are past the first few."""
    return RunStore(url, Access(Connection(concurrency=1, **settings), keys))


def test_any_name_goes_up_and_comes_back_with_its_checksum_and_its_condition(proxy, tmp_path):
    checkpoint, store = make_checkpoint(tmp_path, 1, SIZES), one_at_a_time(proxy.store.url)
    manifest = publish(store, checkpoint).manifest
    restore(store, manifest, tmp_path / "back")

    assert tree(tmp_path / "back") == tree(checkpoint.path)
    puts, gets = (proxy.seen(operation, "/opt_step-1/") for operation in ("put", "get"))
    assert len(puts) == len(SIZES) + 1
    assert by_the_crt(gets) == gets
    assert len(by_the_crt(puts)) >= len(ODD) + 2
    assert all({"x-amz-checksum-crc64nvme", "if-none-match"} <= put.headers.keys() for put in puts)
    assert not proxy.seen("head", "/opt_step-1/")
    listed = store.backend.entries("opt_step-1")
    assert all(listed[manifest.key(name)].tag == file.tag for name, file in manifest.files.items())


@pytest.mark.parametrize("fault", ["corrupt", "drop", "lose-reply", "throttle", "expired", "server-error"])
def test_faults_are_ridden_out(proxy, tmp_path, fault):
    checkpoint = make_checkpoint(tmp_path, 1, SIZES)
    proxy.fail(fault, "put", "a b+c")
    manifest = publish(one_at_a_time(proxy.store.url), checkpoint).manifest
    proxy.fail(fault, "get", "w[1]")
    restore(one_at_a_time(proxy.store.url), manifest, tmp_path / "back")
    assert proxy.faults == [fault, fault]
    assert by_the_crt(proxy.seen("put", "a b+c")[:1]) and by_the_crt(proxy.seen("get", "w[1]")[:1])
    assert tree(tmp_path / "back") == tree(checkpoint.path)


def test_denial_and_a_missing_object_mean_what_they_always_do(proxy, tmp_path):
    checkpoint, store = make_checkpoint(tmp_path, 1, SIZES), one_at_a_time(proxy.store.url)
    manifest = publish(store, checkpoint).manifest
    store.backend.delete("opt_step-1/a b+c")
    with pytest.raises(DamagedUpload, match="is missing"):
        restore(store, manifest, tmp_path / "back")
    proxy.fail("denied", "put", "a b+c", times=99)
    with pytest.raises(StoreError, match="need s3:PutObject"):
        publish(store, checkpoint)
    assert by_the_crt(proxy.seen("get", "a b+c")) and by_the_crt(proxy.seen("put", "a b+c")[1:])


def test_keys_that_renew_themselves_are_used(proxy, tmp_path):
    renewals = []

    def renew():
        renewals.append(True)
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=30)
        keys = {"access_key": services.ACCESS_KEY, "secret_key": services.SECRET_KEY, "token": None}
        return keys | {"expiry_time": soon.isoformat()}

    keys = RefreshableCredentials.create_from_metadata(renew(), renew, "test")
    publish(one_at_a_time(proxy.store.url, lambda: {"credentials": keys}), make_checkpoint(tmp_path, 1, SIZES))
    assert by_the_crt(proxy.requests)
    assert len(renewals) > len(proxy.requests)


def test_nothing_goes_round_an_http_proxy(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.endpoint)
    publish(one_at_a_time(proxy.store.url), make_checkpoint(tmp_path, 1, SIZES))
    assert not by_the_crt(proxy.requests)


def write_certificate(folder):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={os.urandom(4).hex()}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .add_extension(x509.BasicConstraints(True, None), True)
        .sign(key, hashes.SHA256())
    )
    folder.mkdir(parents=True)
    pem = serialization.Encoding.PEM
    unlocked = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "private.key").write_bytes(key.private_bytes(pem, *unlocked))
    (folder / "public.crt").write_bytes(certificate.public_bytes(pem))
    return str(folder / "public.crt")


def test_https_trusts_the_certificates_that_botocore_does_and_no_other(minio, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", write_certificate(tmp_path / "minio/certs"))
    with services.minio_server(tmp_path / "minio") as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint)
        checkpoint, store = make_checkpoint(tmp_path, 1, SIZES), one_at_a_time(f"s3://{secure.new_bucket()}/run")
        publish(store, checkpoint)
        assert stored(store, "opt_step-1").keys() >= {"a b+c", "edge"}
        small = store.backend._client._session.small
        assert small.send("GetObject", "run/opt_step-1/a b+c", {}).body == tree(checkpoint.path)["a b+c"]

        monkeypatch.setattr("trainflow.store.s3.small._TIMEOUT", 2)
        small._verify, small._crt = write_certificate(tmp_path / "other"), None
        assert small.send("GetObject", "run/opt_step-1/a b+c", {}) is None


def test_store_that_is_let_go_hangs_up_with_no_garbage_collection(minio, tmp_path, monkeypatch):
    def connections():
        port = int(minio.endpoint.rpartition(":")[2])
        return {one.laddr for one in psutil.Process().net_connections() if one.raddr and one.raddr.port == port}

    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    store, before = RunStore(f"s3://{minio.new_bucket()}/run"), connections()
    publish(store, make_checkpoint(tmp_path, 1, {f"{number}": 10 for number in range(200)}))
    gc.collect()
    gc.disable()
    try:
        assert len(connections() - before) > 2
        del store
        wait_for(lambda: not connections() - before, "its sockets to close", 20)
    finally:
        gc.enable()
