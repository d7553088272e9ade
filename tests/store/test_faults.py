"""Publishers that are killed at random, two at a time, through a proxy that misbehaves, with their state wiped."""

import os
import random
import shutil
import subprocess
import sys
import threading

import pytest

from tests.store.samples import MIB, make_checkpoint, tree
from tests.support.waiting import wait_for
from trainflow.checkpoints import Scanner
from trainflow.store.backend import Access
from trainflow.store.restore import restore
from trainflow.store.retention import prune
from trainflow.store.run_store import RunStore

# Each publisher has leases of its own, as if the server were wiped for it, so nothing but the store keeps two apart.
# Their results are shared, until the test wipes those too.
PUBLISHER = """
import os, sys
from flows.cli import main
from tasks.policy import leases
from trainflow.store import content, errors
content.PART_SIZE, errors.FIRST_DELAY = 5 * 2**20, 0.01
leases.PREFIX += f"{os.getpid()}-"
sys.exit(main(["publish", *sys.argv[1:], "--no-convert"]))
"""
FAULTS = ["corrupt", "drop", "throttle", "lose-reply", "cut-reply", "server-error"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SEEDS", 1))))
def test_no_manifest_is_ever_untrue_and_no_only_copy_is_pruned(proxy, minio, prefect_server, tmp_path, seed):
    chance, lock, folder = random.Random(seed), threading.Lock(), tmp_path / "run"
    direct = RunStore(proxy.store.url, Access(keys=lambda: {"endpoint_url": minio.endpoint}))
    originals, publishers, fuses = {}, [], []

    def fault(request):
        with lock:
            for fuse in fuses:
                fuse[1] -= request.method in {"PUT", "POST"} and not request.is_probe
                if fuse[1] == 0:
                    fuse[0].kill()
            return chance.choice(FAULTS) if chance.random() < 0.15 else None

    def check():
        for manifest in direct.manifests():
            assert {name: direct.backend.read(manifest.key(name)) for name in manifest.files} == originals[
                manifest.name
            ]
        prune(Scanner(folder), proxy.store, keep_last=1, keep_every=None)
        assert {one.name for one in Scanner(folder).complete()} | direct.published().keys() == originals.keys()

    def publisher():
        publishers.append(subprocess.Popen([sys.executable, "-c", PUBLISHER, folder, "--to", f"s3://{proxy.bucket}"]))
        return publishers[-1]

    proxy.fault = fault
    try:
        for round_ in range(4):
            for step in 2 * round_ + 1, 2 * round_ + 2:
                checkpoint = make_checkpoint(folder, step, {"model.bin": 11 * MIB, "a b/é+%": 999, "empty": 0}, seed)
                originals[checkpoint.name] = tree(checkpoint.path)
            if round_ % 2:
                shutil.rmtree(folder / ".trainflow", ignore_errors=True)
            fuses[:] = [[publisher(), chance.randint(1, 30)] for _ in range(2)]
            wait_for(lambda: None not in [one.poll() for one in publishers], "the publishers", 400)
            check()
        fuses.clear()
        assert publisher().wait() == 0
        check()
        # What is left here is known by its result, and costs no request. With the results wiped, the store is asked.
        proxy.fault, results = lambda _: None, folder / ".trainflow" / "results"
        for is_wiped in False, True:
            if is_wiped:
                shutil.rmtree(results)
            proxy.requests.clear()
            assert publisher().wait() == 0
            assert bool(proxy.seen("get", "manifests/opt_step-8.json")) == is_wiped
            assert not proxy.seen("put", "opt_step-")
        check()
    finally:
        for one in publishers:
            one.kill()
    assert len(set(proxy.faults)) >= 4 and sum(one.returncode == -9 for one in publishers) >= 2
    assert [one.step for one in Scanner(folder).complete()] == [8]
    for name, content in originals.items():
        restore(direct, direct.manifest(name), tmp_path / "back" / name)
        assert tree(tmp_path / "back" / name) == content
