"""Uploads and restores beside `s5cmd sync`, on MinIO: `python -m benchmarks.store`.

It needs minio and s5cmd on PATH, and 30 GiB of disk. The contenders take turns, and each figure is a median.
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
from pathlib import Path

from benchmarks.convert import TRAINFLOW, report
from flows import server
from tests.support import services

MIB, ROUNDS = 2**20, 5
CASES = {"4 files of 512 MiB": (4, 512 * MIB), "2,000 files of 16 KiB": (2000, 16 * 1024)}


def transfer(direction, folder, url):
    """In a process of its own: what the transfer alone costs, once the modules are loaded and the client is made."""
    from trainflow.checkpoints import Scanner
    from trainflow.store.restore import restore
    from trainflow.store.run_store import RunStore
    from trainflow.store.upload import upload

    store = RunStore(url)
    store.published()
    wall, cpu, before = time.perf_counter(), time.process_time(), memory("VmRSS")
    if direction == "up":
        [checkpoint] = Scanner(folder).complete()
        upload(store, checkpoint.name, checkpoint.step, checkpoint.files)
    else:
        restore(store, store.newest(), Path(folder))
    added = memory("VmHWM") - before
    print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, added]))


def memory(field):
    """In MiB. `getrusage` would count what the parent had when it forked."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def alone(*arguments):
    os.sync()
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.store", *map(str, arguments)]))


def whole(*command):
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert not process.returncode, command
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, 0


def write_checkpoint(folder, count, size):
    (path := folder / "opt_step-1").mkdir(parents=True)
    for number in range(count):
        with (path / f"part-{number}").open("wb") as file:
            file.writelines(os.urandom(min(size, 16 * MIB)) for _ in range(max(1, size // (16 * MIB))))
    (path / "finished-saving").touch()
    return path


def compare(minio, scratch, name):
    source, back = scratch / "run", scratch / "back"
    checkpoint, s5cmd = write_checkpoint(source, *CASES[name]), ["s5cmd", "--endpoint-url", minio.endpoint, "sync"]
    rounds = []
    for _ in range(ROUNDS):
        url = f"s3://{minio.new_bucket()}"
        shutil.rmtree(source / ".trainflow", ignore_errors=True)
        costs = {
            "upload: s5cmd sync": whole(*s5cmd, f"{checkpoint}/", f"{url}/theirs/"),
            "upload: the transfer": alone("up", source, f"{url}/ours"),
            "upload: trainflow publish": whole(TRAINFLOW, "publish", source, "--to", url, "--no-convert"),
            "restore: s5cmd sync": whole(*s5cmd, f"{url}/theirs/*", f"{back}/theirs/"),
            "restore: the transfer": alone("down", back / "ours", f"{url}/ours"),
            "restore: trainflow restore": whole(TRAINFLOW, "restore", f"{url}/ours", back / "command"),
        }
        subprocess.run(["diff", "-r", checkpoint, back / "ours"], check=True)
        whole(*s5cmd[:-1], "rm", f"{url}/*")
        shutil.rmtree(back)
        rounds.append(costs)
    shutil.rmtree(source)
    costs = {key: [*map(statistics.median, zip(*(one[key] for one in rounds), strict=True))] for key in rounds[0]}
    print(f"\n{name}")
    for key, (wall, cpu, added) in costs.items():
        theirs = costs[f"{key.partition(':')[0]}: s5cmd sync"]
        ratios = f"{wall / theirs[0]:5.2f}x wall {cpu / theirs[1]:5.2f}x CPU"
        print(f"  {key:28}{wall:6.2f} s {cpu:6.2f} s CPU {ratios}" + f" {added:4.0f} MiB added" * ("transfer" in key))
    return costs


def main():
    with tempfile.TemporaryDirectory(prefix="trainflow-benchmark-") as name:
        services.isolate(f"{name}/home")
        with services.minio_server(scratch := Path(name)) as minio:
            os.environ["AWS_ENDPOINT_URL"] = minio.endpoint
            server.start()
            try:
                large, _ = (compare(minio, scratch, case) for case in CASES)
            finally:
                server.stop()
            (path := write_checkpoint(scratch / "huge", 0, 0)).joinpath("sparse").touch()
            os.truncate(path / "sparse", 20 * 2**30)
            added = [large["upload: the transfer"][2], alone("up", path.parent, f"s3://{minio.new_bucket()}/huge")[2]]
    ours, theirs = large["upload: the transfer"], large["upload: s5cmd sync"]
    wall, cpu = ours[0] / theirs[0], ours[1] / theirs[1]
    back = large["restore: the transfer"][0] / large["restore: s5cmd sync"][0]
    print()
    met = [
        report(f"upload: {wall:.2f}x s5cmd's wall time", "0.9x", wall <= 0.9),
        report(f"upload: {cpu:.2f}x its CPU", "0.4x", cpu <= 0.4),
        report(f"upload: {added[0]:.0f} MiB added at 2 GiB, {added[1]:.0f} at 20 GiB", "128", max(added) <= 128),
        report(f"restore: {back:.2f}x its wall time", "1.2x", back <= 1.2),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(transfer(*sys.argv[1:]) if sys.argv[1:] else main())
