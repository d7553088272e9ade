"""The keys that a job signs with, from each kind of block. This process stands for the flow, and then for the job."""

import json
import os
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

import pytest
from prefect_aws import AwsCredentials

from tasks import job_keys
from tasks.credentials import access_to
from tasks.job_keys import client_for_job, keys_for_job
from tasks.policy.stopping import Stopped
from tests.store.proxy import proxy_to
from tests.support import services
from tests.support.waiting import wait_for
from trainflow.config.connection import Connection
from trainflow.errors import InputError, TransientError
from trainflow.secret_values import masked_text
from trainflow.store import errors, keys
from trainflow.store.backend import Access
from trainflow.store.errors import StoreError
from trainflow.store.urls import open_backend

pytestmark = pytest.mark.usefixtures("prefect_server")
LONG_LIVED = {"aws_access_key_id": services.ACCESS_KEY, "aws_secret_access_key": services.SECRET_KEY}
ROLE = {"assume_role_arn": "arn:aws:iam::000000000000:role/uploader", "assume_role_kwargs": {"DurationSeconds": 900}}


class Site:
    def __init__(self, minio, proxy, folder, monkeypatch):
        self.minio, self.proxy, self.folder, self.monkeypatch = minio, proxy, folder, monkeypatch
        self.block = minio.new_bucket()

    def save(self, **fields):
        AwsCredentials(**fields).save(self.block, overwrite=True)

    def temporary_keys(self):
        import boto3

        sts = boto3.client("sts", endpoint_url=self.minio.endpoint, **LONG_LIVED)
        return sts.assume_role(RoleArn=ROLE["assume_role_arn"], RoleSessionName="test")["Credentials"]

    def save_pasted_token(self):
        made = self.temporary_keys()
        names = {"aws_access_key_id": "AccessKeyId", "aws_secret_access_key": "SecretAccessKey"}
        self.save(**{ours: made[theirs] for ours, theirs in names.items()}, aws_session_token=made["SessionToken"])
        return made["AccessKeyId"]

    def log_in(self, seconds, profile="default"):
        """As SSO or an instance role would, this machine's chain gives keys that expire."""
        made = self.temporary_keys() | {"Expiration": datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()}
        (self.folder / "session.json").write_text(json.dumps({"Version": 1, **made}))
        (self.folder / "config").write_text(f"[{profile}]\ncredential_process = cat {self.folder}/session.json")
        self.monkeypatch.setenv("AWS_CONFIG_FILE", str(self.folder / "config"))
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            self.monkeypatch.delenv(name, raising=False)
        return made["AccessKeyId"]

    def submit(self):
        """The secrets of a job whose flow has then died."""
        with suppress(Stopped), keys_for_job(self.block, self.folder) as secrets:
            raise Stopped
        return secrets

    @contextmanager
    def job(self, secrets, **node):
        """Gives a function that makes a request, and tells which access key it was signed with."""
        access = Access(keys=partial(keys.options_in_job, client_for_job(self.block)))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (secrets | node).items():
                patch.setenv(name, value)
            yield partial(self.signer, open_backend(f"s3://{self.block}", access))

    def signer(self, backend):
        assert backend.entries("") == {}
        return self.proxy.requests[-1].headers["authorization"].partition("Credential=")[2].partition("/")[0]

    def expire(self, key):
        self.proxy.fault = lambda request: "expired" if key in request.headers["authorization"] else None

    def files(self):
        return list(self.folder.glob("home/keys/*"))


@pytest.fixture
def site(prefect_server, minio, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(job_keys, "home", lambda: tmp_path / "home")
    with proxy_to(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
        yield Site(minio, proxy, tmp_path, monkeypatch)


def test_long_lived_keys_go_by_the_environment_alone(site):
    site.save(**LONG_LIVED)
    secrets = site.submit()
    assert keys.VARIABLE not in secrets and not site.files()
    with site.job(secrets) as signer:
        assert signer() == services.ACCESS_KEY


@pytest.mark.parametrize("base", [LONG_LIVED, {}], ids=["the block's keys", "the environment's"])
def test_role_is_assumed_by_the_job_and_again_when_the_store_refuses_its_keys(site, base):
    site.save(**base, **ROLE)
    with site.job(secrets := site.submit()) as signer:
        first = signer()
        assert first not in {secrets["AWS_ACCESS_KEY_ID"], services.ACCESS_KEY}
        assert signer() == first
        site.expire(first)
        assert signer() not in {first, secrets["AWS_ACCESS_KEY_ID"]}
        assert services.SECRET_KEY not in masked_text(os.environ[keys.VARIABLE])
    [file] = site.files()
    assert file.stat().st_mode & 0o077 == 0 and services.SECRET_KEY not in file.read_text()


def test_role_is_renewed_before_its_keys_expire_in_a_job_and_in_a_flow(site, monkeypatch):
    site.save(**LONG_LIVED, **ROLE)
    monkeypatch.setattr(keys, "RENEWED_BEFORE", 899)
    in_flow = partial(site.signer, open_backend(f"s3://{site.block}", access_to(Connection(credentials=site.block))))
    first_in_flow = in_flow()
    with site.job(site.submit()) as in_job:
        first_in_job = in_job()
        wait_for(lambda: in_job() != first_in_job, "the job's renewal", 20)
    wait_for(lambda: in_flow() != first_in_flow, "the flow's renewal", 20)


def test_node_with_no_way_to_sts_uses_the_keys_that_it_was_handed(site, monkeypatch):
    site.save(**LONG_LIVED, **ROLE)
    monkeypatch.setattr(keys, "_IMPATIENT", keys.Config(retries={"total_max_attempts": 1}))
    with site.job(secrets := site.submit(), AWS_ENDPOINT_URL_STS="http://127.0.0.1:1") as signer:
        assert signer() == secrets["AWS_ACCESS_KEY_ID"]


def test_token_that_someone_rotates_in_the_block_reaches_a_running_job(site, monkeypatch):
    monkeypatch.setattr(job_keys, "LOOK_SECONDS", 0.05)
    old = site.save_pasted_token()
    with keys_for_job(site.block, site.folder) as secrets, site.job(secrets) as signer:
        assert signer() == old
        new = site.save_pasted_token()
        wait_for(lambda: new in site.files()[0].read_text(), "the flow to read the block", 20)
        site.expire(old)
        assert signer() == new
    assert not site.files()


@pytest.mark.parametrize(("block", "profile"), [({}, "default"), ({"profile_name": "sso"}, "profile sso")])
def test_keys_that_only_the_login_node_can_make_come_from_a_flow(site, block, profile):
    site.save(**block)
    first = site.log_in(3600, profile)
    secrets, node = site.submit(), {"AWS_CONFIG_FILE": os.devnull}
    with site.job(secrets, **node) as signer:
        assert signer() == first

    [file] = site.files()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"expires": time.time() - 1}))
    with site.job(secrets, **node) as signer, pytest.raises(TransientError, match="keep a flow running"):
        signer()

    later = site.log_in(3600, profile)
    with keys_for_job(site.block, site.folder), site.job(secrets, **node) as signer:
        assert signer() == later


@pytest.mark.parametrize(("seconds_left", "uses_its_own"), [(3600, False), (200, True)])
def test_nodes_own_chain_is_used_only_once_the_handed_keys_run_out(site, seconds_left, uses_its_own):
    site.save()
    handed = site.log_in(seconds_left)
    secrets = site.submit()
    own = site.log_in(3600)
    with site.job(secrets) as signer:
        assert signer() == (own if uses_its_own else handed)


@pytest.mark.parametrize(
    ("block", "error", "words"),
    [
        (LONG_LIVED | ROLE | {"aws_secret_access_key": "wrong-secret"}, StoreError, "the role arn:.* gave no keys"),
        ({"profile_name": "absent"}, StoreError, "absent"),
        ({"aws_access_key_id": "half"}, InputError, "only half"),
    ],
)
def test_block_that_gives_no_keys_is_named_before_any_job(site, block, error, words):
    site.save(**block)
    with pytest.raises(error, match=f"store.credentials: .*{words}") as raised:
        site.submit()
    assert "wrong-secret" not in str(raised.value)


def test_keys_are_removed_after_a_job_that_failed(site):
    site.save_pasted_token()
    with pytest.raises(TransientError), keys_for_job(site.block, site.folder):
        assert site.files()
        raise TransientError("The job ended without an answer.")
    assert not site.files()
