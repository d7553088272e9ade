"""Uploads and restores as Slurm jobs, on several nodes and with keys that expire."""

import base64
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from prefect import flow
from prefect_aws import AwsCredentials

from tasks.credentials import Destination
from tasks.upload import upload
from tests.store.nodes import bytes_fetched
from tests.store.proxy import proxy_to
from tests.store.samples import MIB, PART, make_checkpoint, stored, tree
from tests.support import services
from tests.support.waiting import wait_for
from trainflow.config.store import Store
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import observe
from trainflow.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("prefect_server")
ROLE = "arn:aws:iam::000000000000:role/uploader"


@pytest.fixture
def proxy(minio, monkeypatch):
    with proxy_to(minio.endpoint) as proxy:
        proxy.bucket = minio.new_bucket()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
        yield proxy


@contextmanager
def losing_a_node(slurm, proxy, is_its_request, others_are_done):
    """The second node's requests hang. It fails when the first has done its share, and is mended."""
    is_lost = threading.Event()

    def fault(request):
        if is_its_request(request) and not is_lost.is_set():
            is_lost.wait()
            return "drop"
        return None

    def lose():
        try:
            wait_for(others_are_done, "the first node's share", 100)
            with slurm.node_down("127.0.0.2"):
                wait_for(lambda: "RUNNING" not in slurm.queue().values(), "the job to be requeued")
        finally:
            proxy.requests.clear()
            is_lost.set()

    proxy.fault = fault
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(lose)
        yield
    lost.result()


def test_lost_node_costs_only_its_share_up_and_down(slurm, proxy, tmp_path, trainflow_cli):
    checkpoint = make_checkpoint(tmp_path / "run", 1, {"model.bin": 8 * PART})
    settings = Store(url=f"s3://{proxy.bucket}", resources={"executor": "slurm", "nodes": 2})

    def parts_on_record():
        return sum(path.read_text().count('"part"') for path in tmp_path.glob("work/publishing/*/journal/*"))

    def is_of_the_first_half(request):
        return request.operation == "part" and not request.is_probe and int(request.query["partNumber"][0]) <= 4

    with losing_a_node(slurm, proxy, is_of_the_first_half, lambda: parts_on_record() == 4):
        done = flow(lambda: upload(Destination(settings, "run", "me"), checkpoint, tmp_path / "work"), name="send")()
    assert done["committed"] and sum(request.size for request in proxy.seen("part")) == 4 * PART
    [place] = tmp_path.glob("work/publishing/*")
    attempts = JobFolder(place).attempts()
    assert [attempt.nodes for attempt in attempts] == [["127.0.0.1", "127.0.0.2"]] * 2
    assert len({attempt.job_id for attempt in attempts}) == 1
    assert stored(RunStore(settings.url_of("run")), "opt_step-1") == tree(checkpoint.path)

    back, second_half = tmp_path / "back" / "here", tree(checkpoint.path)["model.bin"][4 * PART :]

    def is_for_the_first_half(request):
        return "model.bin" in request.path and int(request.headers["range"][6:].partition("-")[0]) < 4 * PART

    def has_the_second_half():
        assert not back.exists()
        return any(path.read_bytes()[4 * PART :] == second_half for path in back.parent.glob(".*/model.bin"))

    with losing_a_node(slurm, proxy, is_for_the_first_half, has_the_second_half):
        done = trainflow_cli("restore", settings.url_of("run"), back, "--set", "store.resources.nodes=2")
    assert done.returncode == 0 and "as a job on 2 nodes" in done.stderr, done.stderr
    assert bytes_fetched(proxy.seen("get", "model.bin")) == 20 * MIB
    assert tree(back) == tree(checkpoint.path) and list(back.parent.iterdir()) == [back]


def test_flow_that_is_killed_while_its_restore_is_queued_leaves_one_job_for_the_next(on_slurm, slurm, trainflow_cli):
    on_slurm.script(steps=2, hold=2, handler=False)
    first = on_slurm.start()
    on_slurm.await_upload("opt_step-1")
    assert trainflow_cli("cancel", on_slurm.config).returncode == 0
    first.wait()
    shutil.rmtree(on_slurm.run_dir / "checkpoints")
    on_slurm.script(hold=None)
    on_slurm.configure(
        store={"resources": {"executor": "slurm", "nodes": 2, "setup": ["until [ -e go ]; do sleep .1; done"]}}
    )

    killed = on_slurm.start("--retry")
    [place] = wait_for(lambda: [path.parents[1] for path in on_slurm.run_dir.glob("publishing/restore-*/logs/job.log")])
    killed.kill()
    (place / "go").touch()
    wait_for(lambda: observe([JobFolder(place)])[0].phase.is_over, "the restore")
    assert on_slurm.on_disk() == []

    on_slurm.configure(store={"resources": {"executor": "slurm", "nodes": 2}})
    done = trainflow_cli("pretrain", on_slurm.config, "--retry")
    assert done.returncode == 0, done.stderr
    assert on_slurm.jobs.attempts()[-1].resume_step == 1 and JobFolder(place).last("submission") == 1
    assert not list(on_slurm.run_dir.glob("checkpoints/.trainflow-restoring-*"))


def expiry_of(request):
    """MinIO's session token is a JWT."""
    token = request.headers.get("x-amz-security-token")
    return token and json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"]


def test_job_that_outwaits_its_roles_keys_makes_its_own_with_no_flow_alive(on_slurm, slurm, proxy, monkeypatch):
    keys = {"aws_access_key_id": services.ACCESS_KEY, "aws_secret_access_key": services.SECRET_KEY}
    AwsCredentials(**keys, assume_role_arn=ROLE, assume_role_kwargs={"DurationSeconds": 900}).save(proxy.bucket)
    held = {"executor": "slurm", "sbatch": {"hold": True}}
    on_slurm.script(steps=1)
    on_slurm.configure(store={"url": f"s3://{proxy.bucket}", "credentials": proxy.bucket, "resources": held})
    with monkeypatch.context() as without_keys:
        without_keys.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
        dying = on_slurm.start()
    wait_for(lambda: "upload-" in slurm.run("squeue", "-o", "%j") and len(slurm.queue()) == 1, "the upload's job")
    [job] = slurm.queue()
    dying.kill()
    dying.wait()

    now = int(time.time()) + 1
    proxy.fault = lambda request: "expired" if 0 < (expiry_of(request) or 0) <= now + 900 else None
    wait_for(lambda: time.time() > now + 1)
    slurm.run("scontrol", "release", job)
    [answer] = wait_for(lambda: list(on_slurm.run_dir.glob("publishing/*/answer.json")), "the job's answer")
    assert json.loads(answer.read_text()).get("message") is None
    tokens = {request.headers["x-amz-security-token"] for request in proxy.seen("put", "opt_step-1")}
    written = b"".join(tree(on_slurm.folder).values())
    assert tokens and not any(secret.encode() in written for secret in [services.SECRET_KEY, *tokens])
    assert list(RunStore(f"s3://{proxy.bucket}/toy").published()) == ["opt_step-1"]
