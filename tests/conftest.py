import os
import re
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import settings

from flows import server
from tests.support import services
from tests.support.services import require
from trainflow.processes import spare_the_collector

spare_the_collector()  # As each command does. Commands run in this process, among torch's and Prefect's objects.

# The xdist workers inherit this folder, and so share one Prefect server. Set it to keep that server between runs.
OWNS_HOME = "TRAINFLOW_TEST_HOME" not in os.environ
if OWNS_HOME:
    os.environ["TRAINFLOW_TEST_HOME"] = tempfile.mkdtemp(prefix="trainflow-tests-")
services.isolate(os.environ["TRAINFLOW_TEST_HOME"])
os.environ["TRAINFLOW_POLL_INTERVAL"] = "10s"
pytest.register_assert_rewrite("tests.support.project")

LONGEST = [
    f"test_{name}"
    for name in (
        "deployments",
        "drill",
        "network_disk",
        "busy_site",
        "torn_records",
        "sites",
        "one_job",
        "interruptions",
        "in_place",
        "spares",
        "ui",
        "long_runs",
        "stages",
        "starter",
        "pretrain",
        "format_1",
        "test_parallel",
        "faults",
        "watching",
    )
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    if OWNS_HOME:
        # A flow that has only just ended has lines left to send, which would be retried for minutes at exit.
        if handlers := sys.modules.get("prefect.logging.handlers"):
            handlers.APILogWorker.drain_all(timeout=10)
        if events := sys.modules.get("prefect.events.worker"):
            events.EventsWorker.drain_all(timeout=10)
        server.stop()
        shutil.rmtree(os.environ["TRAINFLOW_TEST_HOME"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest files first, so that none is left to run alone at the end.
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))
    for item in items:
        if {"prefect_server", "slurm", "minio", "moto"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "slurm" in item.fixturenames:
            item.add_marker(pytest.mark.slurm)


@pytest.fixture
def prefect_server():
    """The local server, which flows find by themselves, in this process and in its children."""
    from flows.base import connected

    with connected():
        yield server.find()


@pytest.fixture(scope="session")
def slurm_session():
    require(services.SLURM_INSTALL, "slurmctld", "slurmdbd", "munged", "mariadbd")
    with services.slurm_cluster() as cluster:
        version = re.search(r"SLURM_VERSION += (\S+)", cluster.run("scontrol", "show", "config"))[1]
        assert version.startswith(os.environ.get("TEST_SLURM_VERSION", ""))
        yield cluster


@pytest.fixture
def slurm(slurm_session, monkeypatch):
    """A cluster that this test has to itself."""
    monkeypatch.setenv("SLURM_CONF", slurm_session.conf)
    yield slurm_session
    slurm_session.clear()


@pytest.fixture(scope="session")
def minio_session(tmp_path_factory):
    require(services.MINIO_INSTALL, "minio")
    with services.minio_server(tmp_path_factory.mktemp("minio")) as s3:
        yield s3


@pytest.fixture
def minio(minio_session, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_session.endpoint)
    return minio_session


@pytest.fixture(scope="session")
def moto_session():
    with services.moto_server() as s3:
        yield s3


@pytest.fixture
def moto(moto_session, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_session.endpoint)
    return moto_session


@pytest.fixture
def trainflow_cli(capfd):
    """Run a command in this process, which saves the seconds that importing Prefect takes."""
    from flows.cli import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        sys.stdout.flush()
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return run


def _project(tmp_path, executor):
    from tests.support.project import Project

    project = Project(tmp_path / "a project", executor)
    yield project
    project.close()


@pytest.fixture
def project(tmp_path):
    """The toy trainer on the local executor. It fails the test if two of its trainers ever ran at once."""
    yield from _project(tmp_path, "local")


@pytest.fixture
def launch(project, trainflow_cli):
    """Run `pretrain` on the project, in this process, and expect this exit status."""

    def run(*arguments, status=0):
        done = trainflow_cli("pretrain", project.config, *arguments)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def on_slurm(tmp_path, slurm):
    yield from _project(tmp_path, "slurm")


@pytest.fixture(
    params=[
        pytest.param("local", marks=pytest.mark.slow),
        pytest.param("slurm", marks=[pytest.mark.slow, pytest.mark.slurm]),
    ]
)
def anywhere(request):
    """The same on each executor."""
    return request.getfixturevalue("on_slurm" if request.param == "slurm" else "project")


@pytest.fixture
def fake_command(tmp_path, monkeypatch):
    """Put a shell script in front of a program. In it, `real` runs that program."""
    folder = tmp_path / "bin"
    folder.mkdir()

    def install(name, script):
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(f'#!/bin/bash\nreal() {{ {shutil.which(name)} "$@"; }}\n{script}\n')
        (folder / name).chmod(0o755)
        return folder / name

    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return install


@pytest.fixture
def inbox(prefect_server):
    """A notification block's name as `inbox.block`, and the subjects that it was sent as `inbox.kinds()`."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    with services.webhook() as (url, posted):
        name, body = f"inbox-{os.urandom(4).hex()}", {"subject": "{{subject}}", "body": "{{body}}"}
        CustomWebhookNotificationBlock(name=name, url=url, json_data=body).save(name)
        yield SimpleNamespace(
            block=f"custom-webhook/{name}",
            posted=posted,
            kinds=lambda: sorted(message["subject"].rpartition(" ")[2] for message in posted),
        )


@pytest.fixture
def nfs(on_slurm, tmp_path):
    """The project's runs are on a network file system."""
    from tests.support import nfs

    if not nfs.is_possible():
        pytest.skip("needs /dev/fuse")
    require("apt-get install fuse3", "fusermount3")
    with nfs.mounted(on_slurm.run_dir.parent, tmp_path / "file server") as mount:
        yield mount
        mount.set(full=False, stuck=False, faults=False)
        on_slurm.close()
