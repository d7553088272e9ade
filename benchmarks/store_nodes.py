"""One checkpoint on one node and on four, each behind a capped link: `python -m benchmarks.store_nodes`.

It needs minio and Slurm, and takes about five minutes. Each figure is one run of the whole task, from the call to its
result, with a real job. Give `up` or `down` for one direction only.
"""

import filecmp
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.convert import report
from tests.support import services
from tests.support.link import narrow_link

MIB, NODES, LINK = 2**20, 4, 10
FILES = {"optimizer.pt": 700 * MIB, "model.pt": 290 * MIB, **{f"rng-{rank}.pt": MIB for rank in range(10)}}


def write_checkpoint(folder):
    from trainflow.checkpoints import Scanner

    (path := folder / "opt_step-1").mkdir(parents=True)
    for name, size in FILES.items():
        with (path / name).open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(size // MIB))
    (path / "finished-saving").touch()
    [checkpoint] = Scanner(folder).complete()
    return checkpoint


def write_wrapper(path, links):
    """srun starts each task through this, which gives it its node's link."""
    cases = "".join(f"127.0.0.{node}) link={link.endpoint};; " for node, link in enumerate(links, 1))
    path.write_text(f'#!/bin/sh\ncase $SLURMD_NODENAME in {cases}esac\nAWS_ENDPOINT_URL=$link exec "$@"\n')
    path.chmod(0o755)
    return path


@contextmanager
def peak_memory(scratch):
    """Gives the MiB of each of our jobs' processes, by its id."""
    peaks, is_over = {}, threading.Event()

    def watch():
        while not is_over.wait(0.5):
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, TypeError):
                    if f"trainflow.store.job\0{scratch}".encode() in (process / "cmdline").read_bytes():
                        peaks[process.name] = (
                            int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024
                        )

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        is_over.set()
        watcher.join()


def measure(directions, minio, scratch, wrapper):
    """The seconds and the peak MiB, by direction and number of nodes."""
    from prefect import flow

    from flows.base import connected
    from tasks.credentials import Destination
    from tasks.restore import restore_upload
    from tasks.upload import upload
    from trainflow.config.store import Store

    checkpoint, url, costs = write_checkpoint(scratch / "run"), f"s3://{minio.new_bucket()}", {}

    def send(settings, name):
        assert upload(Destination(settings, name, "benchmark"), checkpoint, scratch / name)["committed"]

    def fetch(settings, name):
        restore_upload(f"{url}/source", scratch / name, settings)

    @flow(name="store-nodes")
    def run():
        send(Store(url=url), "source")
        for direction in directions:
            for nodes in NODES, 1:
                settings = Store(url=url, resources={"executor": "slurm", "nodes": nodes, "srun_args": [str(wrapper)]})
                os.sync()
                with peak_memory(scratch) as peaks:
                    began = time.perf_counter()
                    {"up": send, "down": fetch}[direction](settings, name := f"{direction}-{nodes}")
                    seconds = time.perf_counter() - began
                assert len(peaks) == nodes
                costs[direction, nodes] = seconds, max(peaks.values())
                print(f"{direction:5}{nodes} node(s) {seconds:6.1f} s {max(peaks.values()):4.0f} MiB", flush=True)
                if direction == "down":
                    back = scratch / name / checkpoint.name
                    assert filecmp.cmpfiles(checkpoint.path, back, FILES, shallow=False)[0] == list(FILES)
                    shutil.rmtree(back)

    with connected():
        run()
    return costs


def main(directions):
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainflow-benchmark-")))
        services.isolate(scratch / "home")
        from prefect.logging.handlers import APILogWorker

        from flows import server

        minio = stack.enter_context(services.minio_server(scratch))
        slurm = stack.enter_context(services.slurm_cluster(SANDBOX_NODES=str(NODES)))
        os.environ.update(AWS_ENDPOINT_URL=minio.endpoint, SLURM_CONF=slurm.conf)
        links = [stack.enter_context(narrow_link(minio.endpoint, in_all=LINK)) for _ in range(NODES)]
        stack.callback(server.stop)
        stack.callback(APILogWorker.drain_all)  # Or Python's exit waits for a server that has stopped.
        print(f"{sum(FILES.values()) // MIB} MiB in {len(FILES)} files, at {LINK} MiB/s a node")
        costs = measure(directions, minio, scratch, write_wrapper(scratch / "on-its-link", links))
    met = []
    for direction in directions:
        gain = costs[direction, 1][0] / costs[direction, NODES][0]
        met.append(report(f"{direction}: {NODES} nodes are {gain:.2f}x as fast as one", "3.5x", gain >= 3.5))
    memory = max(peak for _, peak in costs.values())
    met.append(report(f"a node's process: {memory:.0f} MiB", "256", memory <= 256))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["up", "down"]))
