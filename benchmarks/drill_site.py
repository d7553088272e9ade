"""The drill's cluster, store and worker, and the faults that they can be dealt. Each is the method of its name."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from uuid import UUID

from flows import cli, server
from tests.support import services
from tests.support.waiting import wait_for
from trainflow.jobs.culprit import Cause
from trainflow.processes import free_port
from trainflow.records import write_atomically
from trainflow.runs.flow_records import flow_records

NODES, PATIENCE, OUTAGE = 8, 600, 25
_SLURM_NOTICES = 12
"""Seconds after which a dead node is set down, where Slurm would take five minutes."""
CAUSES = {
    "broken gpu": Cause.GPU_OR_NETWORK,
    "gpu error": Cause.GPU_OR_NETWORK,
    "network error": Cause.GPU_OR_NETWORK,
    "exception": Cause.EXCEPTION,
    "frozen rank": Cause.HANG,
    "killed rank": Cause.SIGNAL,
}
"""What the runner is to make of each."""


def live_flow():
    return next((one.process for one in flow_records() if one.is_alive), None)


def _forget_flows():
    """Those from before a stop. One that took their place could come before the launch, and see the run as stopped."""
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from flows.base import connected

    for record in flow_records():
        with connected(), get_client(sync_client=True) as client, suppress(ObjectNotFound):
            client.delete_flow_run(UUID(record.flow_run))
        record.remove()


class Site:
    """A fault is given what its rank has told of itself. What it breaks is repaired once `recovered` is set."""

    def __init__(self, folder, control, stack):
        self.folder, self.control, self.flowless = folder, control, []
        self.slurm = stack.enter_context(services.slurm_cluster(SANDBOX_NODES=str(NODES)))
        self._s3_port, self._s3 = free_port(), stack.enter_context(ExitStack())
        minio = self._s3.enter_context(services.minio_server(folder, self._s3_port))
        os.environ.update(SLURM_CONF=self.slurm.conf, AWS_ENDPOINT_URL=minio.endpoint)
        if not minio.client().list_buckets()["Buckets"]:
            minio.client().create_bucket(Bucket="drill")
        stack.callback(server.stop)
        assert cli.main(["deploy"]) == 0
        _forget_flows()
        self._worker = services.Worker(folder / "worker.log")
        self._worker.start()
        self._pool, self._under_way = stack.enter_context(ThreadPoolExecutor(32)), {}
        self.recovered, self._ended, self._keepers = threading.Event(), threading.Event(), []
        stack.callback(self.end_flows)

    def keep_the_worker(self):
        """Restart it, as its service unit would, and time how long the run is without a flow."""

        def keep():
            since = None
            while not self._ended.wait(1):
                if self._worker.process.poll() is not None:
                    self._worker.start()
                if not live_flow():
                    since = since or time.time()
                elif since:
                    self.flowless.append(time.time() - since)
                    since = None

        self._keepers.append(self._pool.submit(keep))

    def end_flows(self):
        """With the worker, so that none takes their place."""
        if not self._ended.is_set():
            self._ended.set()
            wait(self._keepers)
            self._worker.stop()
        for process in filter(None, (record.process for record in flow_records())):
            process.signal(signal.SIGKILL)

    def settle(self, *kinds):
        """Wait for the outages and repairs of these kinds, or for all."""
        for name in [name for name in self._under_way if not kinds or name.split()[0] in kinds]:
            self._under_way.pop(name).result()

    def rank(self, number):
        path = self.control / f"rank-{number}.json"
        return json.loads(path.read_text()) | {"rank": number} if path.exists() else {"attempt": 0}

    def deal(self, fault, rank=None):
        getattr(self, fault.replace(" ", "_"))(*filter(None, [rank]))

    def broken_gpu(self, rank):
        (mark := self.control / f"broken-{rank['node']}").touch()
        self._fail(rank, "CUDA error: unspecified launch failure")
        self._in_background(f"gpu {rank['node']}", lambda recovered: (recovered.wait(_SLURM_NOTICES), mark.unlink()))

    def gpu_error(self, rank):
        self._fail(rank, "CUDA error: uncorrectable ECC error encountered")

    def exception(self, rank):
        self._fail(rank, f"the bug of attempt {rank['attempt']}")

    def network_error(self, rank):
        self._fail(rank, "terminate called after throwing an instance of 'c10::DistBackendError'\nncclSystemError")

    def killed_rank(self, rank):
        os.kill(rank["pid"], signal.SIGKILL)

    def frozen_rank(self, rank):
        with suppress(ProcessLookupError):  # The other fault of a pair was quicker.
            os.kill(rank["pid"], signal.SIGSTOP)
            (self.control / f"frozen-{rank['attempt']}").write_text(str(time.time()))

    def node_down(self, rank):
        def maintain(recovered):
            with self.slurm.node_down(rank["node"]):
                recovered.wait()
                with self.slurm.node_dead(rank["node"], signal.SIGKILL):
                    pass  # It is rebooted.

        self._in_background(f"node {rank['node']}", maintain)

    def node_dead(self, rank):
        def die(recovered):
            with ExitStack() as noticed, self.slurm.node_dead(rank["node"], signal.SIGKILL):
                if not recovered.wait(_SLURM_NOTICES):
                    noticed.enter_context(self.slurm.node_down(rank["node"]))
                recovered.wait()

        self._in_background(f"node {rank['node']}", die)

    def preemption(self, rank):
        self.slurm.run("sbatch", "-p", "high", "-w", rank["node"], "--exclusive", "-o", os.devnull, "--wrap", "true")

    def time_limit(self, rank):
        job = rank["allocation"][1]
        self.slurm.run("scontrol", "update", f"job={job}", "timelimit=1")
        wait_for(lambda: self.slurm.queue().get(job) in {"PENDING", None}, "the time limit", PATIENCE)
        if job in self.slurm.queue():
            self.slurm.run("scontrol", "update", f"job={job}", "timelimit=600")

    def killed_flow(self):
        wait_for(live_flow, "a flow to kill", PATIENCE).signal(signal.SIGKILL)

    def killed_worker(self):
        with suppress(ProcessLookupError):
            os.killpg(self._worker.process.pid, signal.SIGKILL)

    def prefect_restart(self):
        self._in_background("prefect", lambda _: (server.stop(), server.start()))

    def s3_outage(self):
        def outage(_):
            self._s3.close()
            time.sleep(OUTAGE)
            self._s3.enter_context(services.minio_server(self.folder, self._s3_port))

        self._in_background("s3", outage)

    def controller_down(self, daemon="slurmctld"):
        is_down = threading.Event()

        def outage(_):
            with self.slurm.without(daemon):
                is_down.set()
                time.sleep(OUTAGE)

        self.settle("node", "slurmctld", "slurmdbd")
        self._in_background(daemon, outage)
        is_down.wait(PATIENCE)

    def accounting_down(self):
        self.controller_down("slurmdbd")

    def _fail(self, rank, text):
        write_atomically(self.control / f"fail-{rank['attempt']}-{rank['rank']}", text.encode())

    def _in_background(self, name, work):
        if before := self._under_way.pop(name, None):
            before.result()
        self._under_way[name] = self._pool.submit(work, self.recovered)
