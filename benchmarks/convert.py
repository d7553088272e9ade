"""Conversion beside each trainer's own tool, as whole processes: `python -m benchmarks.convert [zero|dcp]`.

The first run installs DeepSpeed into a venv of its own under `.tools/`. It needs 8 GiB of disk and 12 GiB of memory.
"""

import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import python_with

TRAINFLOW = Path(sys.executable).with_name("trainflow")
ROUNDS = 3
SPEEDUP, MEMORY_MIB = 3, 512
ENVIRONMENT = os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0", "HF_HUB_OFFLINE": "1"}
SAME_WEIGHTS = """
import sys, torch
from safetensors.torch import load_file
ours, theirs = sys.argv[1:]
ours = load_file(ours)
theirs = load_file(theirs) if theirs.endswith("safetensors") else torch.load(theirs, mmap=True)["model"]
assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    anonymous_mib: float


def train(python, kind, size, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [python, "-P", Path(__file__).with_name("convert_inputs.py"), kind, size, folder]
    ranks = [
        subprocess.Popen(
            command, env=ENVIRONMENT | shared | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.DEVNULL
        )
        for rank in "01"
    ]
    if {rank.wait() for rank in ranks} != {0}:
        sys.exit(f"Saving the {kind} checkpoint failed.")


def measure(command, output):
    """Run with no earlier output in the way, and none of it waiting to be written."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    os.sync()
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, env=ENVIRONMENT, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if match := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(match[1]))
            time.sleep(0.005)
        wall, (_, process.returncode, usage) = time.perf_counter() - start, ended
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return Cost(wall, usage.ru_utime + usage.ru_stime, peak / 1024)


def compare(kind, size, scratch):
    source, ours, theirs, copy = (scratch / name for name in ("source", "ours", "theirs", "copy"))
    python = python_with("deepspeed") if kind == "zero" else sys.executable
    train(python, kind, size, source)
    export = ours / "model.safetensors"
    if kind == "zero":
        peer, their_file = "zero_to_fp32", theirs / "model.safetensors"
        their_command = [python, source / "zero_to_fp32.py", source, theirs, "--safe_serialization"]
    else:
        peer, their_file = "dcp_to_torch_save", theirs / "all.pt"
        their_command = [python, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", source, their_file]
    cases = {"trainflow convert": ([TRAINFLOW, "convert", source, ours], ours)}
    if size == "full":
        cases |= {
            peer: (their_command, theirs),
            "cp of the output": (["cp", "--reflink=never", export, copy], copy),
            "cp, then sync": (["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', export, copy / "file"], copy),
            "trainflow convert --dtype bf16": ([TRAINFLOW, "convert", source, copy, "--dtype", "bf16"], copy),
        }
    rounds = [{name: measure(*case) for name, case in cases.items()} for _ in range(ROUNDS)]
    costs = {name: Cost(*map(statistics.median, zip(*(one[name] for one in rounds), strict=True))) for name in cases}

    read = sum(file.stat().st_size for file in source.rglob("*")) / 2**30
    print(f"\n{kind}: {export.stat().st_size / 4e6:.0f}M parameters, {read:.2f} GiB, load {os.getloadavg()[0]:.1f}")
    for name, cost in costs.items():
        print(f"  {name:32}{cost.wall:6.2f} s wall {cost.cpu:6.2f} s CPU {cost.anonymous_mib:6.0f} MiB anonymous")
    memory = max(one["trainflow convert"].anonymous_mib for one in rounds)
    met = [report(f"{memory:.0f} MiB at most", f"under {MEMORY_MIB}", memory < MEMORY_MIB)]
    if size == "full":
        subprocess.run([sys.executable, "-c", SAME_WEIGHTS, export, their_file], check=True)
        wall = costs["trainflow convert"].wall
        speedup = costs[peer].wall / wall
        met.append(report(f"{speedup:.1f}x as fast as {peer}, equal weights", f"{SPEEDUP}x", speedup >= SPEEDUP))
        print(f"  {wall / costs['cp of the output'].wall:.1f}x the time of cp", end=", ")
        print(f"{wall / costs['cp, then sync'].wall:.1f}x that of cp and sync (only trainflow flushes its output)")
    return all(met)


def report(figure, target, met):
    print(f"  {figure} (target: {target}){'' if met else '  MISSED'}", flush=True)
    return met


def main():
    met = []
    for kind in sys.argv[1:] or ("zero", "dcp"):
        for size in "small", "full":
            with tempfile.TemporaryDirectory(prefix="trainflow-benchmark-") as scratch:
                met.append(compare(kind, size, Path(scratch)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
