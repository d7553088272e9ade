"""Buckets with a policy, an archive, or another server's habits."""

import json
import re
from pathlib import Path

import boto3
import pytest

from flows.cli import main
from tests.store.samples import LARGE, MIB, make_checkpoint, publish, stored, tree
from tests.support.services import KMS_KEY
from trainflow.checkpoints import Scanner
from trainflow.config.connection import Connection
from trainflow.errors import InputError, TransientError
from trainflow.store import content, exists, load, save
from trainflow.store.backend import Access
from trainflow.store.content import LocalFile
from trainflow.store.damage import check_upload, is_damaged
from trainflow.store.errors import Archived, StoreError
from trainflow.store.restore import restore
from trainflow.store.retention import prune
from trainflow.store.run_store import RunStore
from trainflow.store.s3 import probe
from trainflow.store.s3.policy import policy_of
from trainflow.store.s3.small import FEW
from trainflow.store.sync import sync
from trainflow.store.verify import verify

pytestmark = pytest.mark.slow

MIXED = LARGE | {f"small-{number}": 10 for number in range(2 * FEW)}
SETTINGS = {"kms_key": KMS_KEY, "storage_class": "REDUCED_REDUNDANCY", "tags": {"team": "a b+c"}, "acl": "private"}


def demanding(header, value):
    condition = {"StringNotEquals": {f"s3:{header}": value}}
    return {"Effect": "Deny", "Action": "s3:PutObject", "Resource": "arn:aws:s3:::*", "Condition": condition}


@pytest.fixture
def governed(minio, proxy, monkeypatch):
    """Gives the proxy's bucket the least policy of the docs, less some actions and with more statements."""

    def govern(*statements, without=""):
        page = (Path(__file__).parents[2] / "docs/buckets.md").read_text()
        policy = json.loads(
            re.search(r"```json\n(.*?)```", page, re.DOTALL)[1].replace("lab-checkpoints", proxy.bucket)
        )
        denial = [{"Effect": "Deny", "Action": without, "Resource": "arn:aws:s3:::*"}] if without else []
        policy["Statement"] += [*statements, *denial]
        role = {"RoleArn": "arn:aws:iam::000000000000:role/lab", "RoleSessionName": "lab", "Policy": json.dumps(policy)}
        keys = boto3.client("sts", endpoint_url=minio.endpoint).assume_role(**role)["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
        return f"s3://{proxy.bucket}/runs/large"

    return govern


def test_least_policy_of_the_docs_is_enough_to_resume_replace_and_restore(governed, proxy, tmp_path):
    store, checkpoint = RunStore(governed()), make_checkpoint(tmp_path, 1, LARGE)
    store.claim("owner")
    proxy.fail("server-error", "complete", times=99)
    with pytest.raises(TransientError):
        publish(store, checkpoint)
    proxy.fail(None, "")
    assert publish(store, checkpoint).manifest.level == "crc64nvme"
    assert len(proxy.seen("part")) == 3

    manifest = publish(store, checkpoint := make_checkpoint(tmp_path / "again", 1, seed=1), force=True).manifest
    restore(store, manifest, tmp_path / "back")
    assert tree(tmp_path / "back") == tree(checkpoint.path)
    assert store.backend.above().folders() == ["large"]
    assert not [key for key in store.backend.entries("") if "probe" in key]


@pytest.mark.parametrize("action", ["s3:PutObject", "s3:GetObject", "s3:ListBucket", "s3:DeleteObject"])
def test_denial_names_the_action(governed, proxy, tmp_path, action):
    publish(RunStore(f"s3://{proxy.bucket}/runs/large"), checkpoint := make_checkpoint(tmp_path, 1))
    with pytest.raises(StoreError, match=f"These credentials need {action} here"):
        publish(RunStore(governed(without=action)), checkpoint, force=True)


def test_policy_that_demands_headers_gets_them_on_every_object(governed, proxy, tmp_path):
    tagging = {"Effect": "Allow", "Action": "s3:PutObjectTagging", "Resource": "arn:aws:s3:::*"}
    url = governed(
        tagging,
        demanding("x-amz-server-side-encryption", "aws:kms"),
        demanding("x-amz-storage-class", "REDUCED_REDUNDANCY"),
    )
    checkpoint = make_checkpoint(tmp_path, 1, MIXED)
    with pytest.raises(StoreError, match=r"need s3:PutObject here.*store\.encryption"):
        publish(RunStore(url), checkpoint)

    store = RunStore(url, Access(Connection(**SETTINGS)))
    store.claim("owner")
    manifest = publish(store, checkpoint).manifest
    sync(store, {"logs/job.log": checkpoint.path / "small-0"})
    save({"step": 1}, f"{url}/saved.pt", store=SETTINGS)

    assert manifest.level == "crc64nvme"
    assert not verify(RunStore(url), manifest, deep=True)
    assert load(f"{url}/saved.pt") == {"step": 1}
    for key in store.backend.entries(""):
        where = {"Bucket": proxy.bucket, "Key": f"runs/large/{key}"}
        head = proxy.client.head_object(**where)
        assert (head["SSEKMSKeyId"], head["StorageClass"]) == (f"arn:aws:kms:{KMS_KEY}", "REDUCED_REDUNDANCY")
        assert proxy.client.get_object_tagging(**where)["TagSet"] == [{"Key": "team", "Value": "a b+c"}]


def test_parts_go_without_the_headers_that_aws_refuses_on_them(proxy, tmp_path):
    publish(RunStore(proxy.store.url, Access(Connection(**SETTINGS))), make_checkpoint(tmp_path, 1, MIXED))
    ours = {"x-amz-acl", "x-amz-tagging", "x-amz-storage-class", "x-amz-server-side-encryption"}
    for request in proxy.requests:
        assert ours & request.headers.keys() == (ours if request.operation in {"put", "create"} else set())


def test_node_that_joins_an_upload_learns_of_the_policy_before_its_first_large_part(proxy, tmp_path):
    def judge(request):
        if request.operation in {"part", "complete"} and "x-amz-server-side-encryption" not in request.headers:
            return "drop" if request.size > MIB else "denied"
        return None

    proxy.fault, access = judge, Access(Connection(kms_key=KMS_KEY))
    ticket = RunStore(proxy.store.url, access).backend.shared_parts("model.bin", None).ticket
    policy_of.cache_clear()
    probe._known.clear()
    source = LocalFile.at(make_checkpoint(tmp_path, 1, LARGE).path / "model.bin")
    joined = RunStore(proxy.store.url, access).backend.shared_parts("model.bin", None, ticket)
    assert joined.send(source, source.parts()[0]).tag
    assert "drop" not in proxy.faults


def test_copy_that_follows_reading_back_is_encrypted_too(careless):
    save({"step": 1}, f"{careless.store.url}/saved.pt", store={"encryption": "aes256"})
    [copy] = careless.seen("put", "saved.pt")
    assert copy.headers["x-amz-server-side-encryption"] == "AES256"


def test_requester_pays_is_on_every_request_of_every_command(proxy, prefect_server, tmp_path, capsys):
    proxy.fault = lambda request: None if request.headers.get("x-amz-request-payer") == "requester" else "denied"
    checkpoint, url, paying = make_checkpoint(tmp_path / "run", 1, MIXED), proxy.store.url, "store.requester_pays=true"
    assert main(["restore", url, str(tmp_path / "back")]) == 1
    assert "store.requester_pays" in capsys.readouterr().err

    proxy.faults.clear()
    for command in (
        ["publish", str(tmp_path / "run"), "--to", f"s3://{proxy.bucket}", "--no-convert"],
        ["verify", url, "--deep"],
        ["ls", url],
        ["restore", url, str(tmp_path / "back")],
    ):
        assert not main([*command, "--set", paying])
    assert exists(f"{url}/owner.json", store={"requester_pays": True})
    assert not proxy.faults
    assert tree(tmp_path / "back") == tree(checkpoint.path)


def test_python_refuses_a_setting_that_it_would_drop(tmp_path):
    with pytest.raises(InputError, match="kms_key"):
        exists(tmp_path / "w.pt", store={"kmskey": "x"})
    with pytest.raises(InputError, match="Prefect block"):
        exists(tmp_path / "w.pt", store={"credentials": "lab"})


@pytest.mark.parametrize("unsupported", [(), ("crc64nvme", "crc32")])
def test_empty_etag_of_ceph_costs_no_reading_back(proxy, tmp_path, unsupported):
    headers = {f"x-amz-checksum-{name}" for name in unsupported}
    proxy.fault = lambda request: "unsupported" if headers & request.headers.keys() else None

    def edit(request, status, headers, content):
        if request.operation != "complete":
            return status, headers, content
        return status, [one for one in headers if one[0] != "ETag"], re.sub(b"<ETag>.*</ETag>", b"<ETag/>", content)

    proxy.edit = edit
    manifest = publish(proxy.store, make_checkpoint(tmp_path, 1, LARGE)).manifest
    assert manifest.files["model.bin"].tag.endswith("-3")
    assert not check_upload(proxy.store, manifest)
    assert not proxy.seen("get", "model.bin")


def test_403_of_ceph_for_a_missing_key_is_told_from_a_denial(proxy, tmp_path):
    def edit(request, status, headers, content):
        if status == 404 and request.operation in {"get", "head"}:
            return 403, headers, content.replace(b"NoSuchKey", b"AccessDenied")
        return status, headers, content

    proxy.edit, store = edit, proxy.store
    store.claim("owner")
    manifest = publish(store, checkpoint := make_checkpoint(tmp_path, 1)).manifest
    assert stored(store, "opt_step-1") == tree(checkpoint.path)
    assert store.backend.stat("opt_step-1/model") is None
    store.backend.delete("opt_step-1/state/empty")
    assert verify(store, manifest) == {"state/empty": "is missing"}

    proxy.fault = lambda request: "denied" if request.operation in {"get", "head"} else None
    for ask in store.backend.stat, store.backend.read:
        with pytest.raises(StoreError, match="need s3:GetObject") as raised:
            ask("owner.json")
        assert not isinstance(raised.value, FileNotFoundError)


def archive(proxy, key, kind, header):
    """As AWS shows an object that was moved long ago."""

    def edit(request, status, headers, content):
        def moved(found):
            old = re.sub(b"<LastModified>....", b"<LastModified>2020", found[0])
            return old.replace(b"STANDARD", kind.encode())

        content = re.sub(b"<Key>run/" + key.encode() + b"</Key>.*?</Contents>", moved, content)
        return status, [*headers, *header.items()] if request.path.endswith(key) else headers, content

    proxy.edit = edit
    proxy.fault = lambda request: (
        "archived" if header and (request.operation, request.path[-len(key) :]) == ("get", key) else None
    )


@pytest.mark.parametrize(
    ("kind", "header"),
    [
        ("GLACIER", {"x-amz-storage-class": "GLACIER"}),
        ("DEEP_ARCHIVE", {"x-amz-storage-class": "DEEP_ARCHIVE"}),
        ("INTELLIGENT_TIERING", {"x-amz-archive-status": "ARCHIVE_ACCESS"}),
    ],
)
def test_archived_checkpoint_is_uploaded_but_no_ground_for_pruning(proxy, tmp_path, capsys, kind, header):
    store, [old, *_] = proxy.store, (checkpoints := [make_checkpoint(tmp_path / "run", step) for step in (1, 2, 3)])
    manifest, *_ = [publish(store, checkpoint).manifest for checkpoint in checkpoints]
    archive(proxy, "opt_step-1/model.bin", kind, header)

    for flags in [], ["--deep"]:
        assert main(["verify", store.url, *flags]) == 1
        assert re.search(r"ARCHIVED opt_step-1\n.*model.bin is archived.*\nwhole", capsys.readouterr().out)
    with pytest.raises(Archived, match=r"model\.bin is archived.*restore-object"):
        restore(store, manifest, tmp_path / "back")
    assert not is_damaged(store, old.name) and not store.listing().damaged
    assert not publish(store, old).committed

    first, second, _ = prune(Scanner(tmp_path / "run"), store, keep_last=1, keep_every=None)
    assert (first.delete, first.damaged, first.unchecked, second.delete) == (False, "", False, True)
    assert "archived" in first.reason


def test_object_that_was_asked_back_is_read_by_a_deep_check_and_is_still_no_ground_for_pruning(proxy, tmp_path):
    manifest = publish(proxy.store, make_checkpoint(tmp_path, 1)).manifest
    archive(proxy, "opt_step-1/model.bin", "GLACIER", {"x-amz-storage-class": "GLACIER"})
    proxy.fail(None, "")
    assert not check_upload(proxy.store, manifest, deep=True)
    with pytest.raises(Archived):
        check_upload(proxy.store, manifest)


def test_object_that_intelligent_tiering_has_not_archived_is_whole(proxy, tmp_path):
    manifest = publish(proxy.store, make_checkpoint(tmp_path, 1)).manifest
    archive(proxy, "opt_step-1/model.bin", "INTELLIGENT_TIERING", {})
    assert not check_upload(proxy.store, manifest)
    assert proxy.seen("head", "model.bin") and not proxy.seen("get", "model.bin")


def test_damage_beside_an_archived_object_is_still_damage(proxy, tmp_path):
    manifest = publish(proxy.store, make_checkpoint(tmp_path, 1)).manifest
    archive(proxy, "opt_step-1/model.bin", "GLACIER", {"x-amz-storage-class": "GLACIER"})
    proxy.store.backend.delete("opt_step-1/state/empty")
    assert check_upload(proxy.store, manifest) == {"state/empty": "is missing"}


def test_saved_object_has_parts_of_one_size_for_r2_however_large(proxy, monkeypatch):
    import torch

    monkeypatch.setattr(content, "MAX_PARTS", 4)
    model = torch.nn.Linear(2**10, 6 * 2**10)
    save({"model": model, "tied": model.weight}, f"{proxy.store.url}/w.pt")
    sizes = sorted((int(part.query["partNumber"][0]), part.size) for part in proxy.seen("part"))
    assert [size for _, size in sizes[:-1]] == [7 * MIB] * 3
    assert load(f"{proxy.store.url}/w.pt", weights_only=False)["tied"].equal(model.weight)
