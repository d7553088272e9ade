"""Uploads and restores beside `s5cmd sync`, on MinIO: `python -m benchmarks.store [CASE ...]`.

It needs minio and s5cmd on PATH, both from conda-forge, and 45 GiB of disk.
The contenders take turns, and each figure is a median.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.convert import TRAINFLOW, report
from flows import server
from tests.support import services
from tests.support.link import narrow_link

MIB = 2**20
MOST_MEMORY = 256
NARROW = {"each": 1, "milliseconds": 30}


@dataclass(frozen=True)
class Case:
    title: str
    files: int
    size: int
    wall: float
    """The target, of s5cmd's wall time."""
    cpu: float | None = None
    link: dict = field(default_factory=dict)
    rounds: int = 6


CASES = {
    "narrow": Case("48 files of 8 MiB at 1 MiB/s a connection", 48, 8 * MIB, 1.0, link=NARROW, rounds=3),
    "single": Case("one file of 400 MiB at 1 MiB/s a connection", 1, 400 * MIB, 0.3, link=NARROW, rounds=1),
    "small": Case("2,000 files of 16 KiB with 30 ms of latency", 2000, 2**14, 1.0, link={"milliseconds": 30}),
    "loopback": Case("4 files of 512 MiB on loopback", 4, 512 * MIB, 0.85, cpu=0.25),
}


class Cost(NamedTuple):
    wall: float
    cpu: float
    memory: float = 0
    """The whole process's peak, in MiB."""


def transfer(direction, folder, url):
    """In a process of its own: what the transfer alone costs, once the modules are loaded and the client is made."""
    from trainflow.checkpoints import Scanner
    from trainflow.store.restore import restore
    from trainflow.store.run_store import RunStore
    from trainflow.store.upload import upload

    store = RunStore(url)
    store.published()
    wall, cpu = time.perf_counter(), time.process_time()
    if direction == "up":
        [checkpoint] = Scanner(folder).complete()
        upload(store, checkpoint.name, checkpoint.step, checkpoint.files)
    else:
        restore(store, store.newest(), Path(folder))
    # `getrusage` would count what the parent had when it forked.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, peak]))


def alone(*arguments):
    os.sync()
    command = [sys.executable, "-m", "benchmarks.store", *map(str, arguments)]
    return Cost(*json.loads(subprocess.check_output(command)))


def whole(*command):
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert not process.returncode, command
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime)


def write_checkpoint(folder, count, size):
    (path := folder / "opt_step-1").mkdir(parents=True)
    for number in range(count):
        with (path / f"part-{number}").open("wb") as file:
            file.writelines(os.urandom(min(size, 16 * MIB)) for _ in range(max(1, size // (16 * MIB))))
    (path / "finished-saving").touch()
    return path


def way_to(minio, link):
    return narrow_link(minio.endpoint, **link) if link else nullcontext(minio)


def one_round(minio, endpoint, checkpoint, back, number):
    url, source = f"s3://{minio.new_bucket()}", checkpoint.parent
    s5cmd = ["s5cmd", "--endpoint-url", endpoint, "sync"]
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    up = {
        "upload: s5cmd sync": partial(whole, *s5cmd, f"{checkpoint}/", f"{url}/theirs/"),
        "upload: the transfer": partial(alone, "up", source, f"{url}/ours"),
        "upload: trainflow publish": partial(whole, TRAINFLOW, "publish", source, "--to", url, "--no-convert"),
    }
    down = {
        "restore: s5cmd sync": partial(whole, *s5cmd, f"{url}/theirs/*", f"{back}/theirs/"),
        "restore: the transfer": partial(alone, "down", back / "ours", f"{url}/ours"),
        "restore: trainflow restore": partial(whole, TRAINFLOW, "restore", f"{url}/ours", back / "command"),
    }
    costs = dict.fromkeys(up | down)
    for runs in up, down:
        keys = deque(runs)
        keys.rotate(number)  # On a virtual machine, whoever first touches new memory pays for it.
        costs |= {key: runs[key]() for key in keys}
    for copy in "theirs", "ours", "command":
        subprocess.run(["diff", "-r", checkpoint, back / copy], check=True)
    whole("s5cmd", "--endpoint-url", minio.endpoint, "rm", f"{url}/*")
    shutil.rmtree(back)
    shutil.rmtree(source / ".trainflow")
    return costs


def compare(minio, scratch, case):
    checkpoint = write_checkpoint(scratch / "run", case.files, case.size)
    with way_to(minio, case.link) as way:
        rounds = [one_round(minio, way.endpoint, checkpoint, scratch / "back", n) for n in range(case.rounds)]
    shutil.rmtree(checkpoint.parent)
    costs = {key: Cost(*map(statistics.median, zip(*(one[key] for one in rounds), strict=True))) for key in rounds[0]}
    print(f"\n{case.title}")
    met = []
    for key, cost in costs.items():
        theirs = costs[f"{key.partition(':')[0]}: s5cmd sync"]
        wall, cpu = cost.wall / theirs.wall, cost.cpu / theirs.cpu
        print(f"  {key:28}{cost.wall:7.2f} s {cost.cpu:6.2f} s CPU {wall:5.2f}x wall {cpu:5.2f}x CPU")
        if cost.memory:
            met.append(report(f"    {wall:.2f}x s5cmd's wall time", f"{case.wall}x", wall <= case.wall))
            if case.cpu:
                met.append(report(f"    {cpu:.2f}x its CPU", f"{case.cpu}x", cpu <= case.cpu))
            met.append(within_memory(max(one[key].memory for one in rounds)))
    return all(met)


def within_memory(peak):
    return report(f"    {peak:.0f} MiB at most", str(MOST_MEMORY), peak <= MOST_MEMORY)


def memory_at_scale(minio, scratch):
    """The largest input, the most requests in flight, and the most bytes that they hold whole."""
    met = []
    for title, files, size, link in (
        ("one file of 20 GiB on loopback", 1, 20 * 2**30, {}),
        ("4 GiB at 1 MiB/s a connection", 16, 256 * MIB, NARROW),
        ("20,000 files of 128 KiB with 100 ms of latency", 20_000, 2**17, {"milliseconds": 100}),
    ):
        path, url = write_checkpoint(scratch / "run", 0, 0), f"s3://{minio.new_bucket()}/run"
        for number in range(files):
            (sparse := path / f"part-{number}").touch()
            os.truncate(sparse, size)
        print(f"\n{title}, up and down")
        with way_to(minio, link) as way:
            os.environ["AWS_ENDPOINT_URL"] = way.endpoint
            costs = alone("up", path.parent, url), alone("down", scratch / "back", url)
        met += [within_memory(cost.memory) for cost in costs]
        whole("s5cmd", "--endpoint-url", minio.endpoint, "rm", f"{url}/*")
        shutil.rmtree(path.parent)
        shutil.rmtree(scratch / "back")
    return all(met)


def main(names):
    with tempfile.TemporaryDirectory(prefix="trainflow-benchmark-") as name:
        services.isolate(f"{name}/home")
        with services.minio_server(scratch := Path(name)) as minio:
            server.start()
            try:
                met = [compare(minio, scratch, CASES[one]) for one in names if one != "memory"]
            finally:
                server.stop()
            if "memory" in names:
                met.append(memory_at_scale(minio, scratch))
    return 0 if all(met) else 1


if __name__ == "__main__":
    if sys.argv[1:2] in (["up"], ["down"]):
        sys.exit(transfer(*sys.argv[1:]))
    sys.exit(main(sys.argv[1:] or [*CASES, "memory"]))
