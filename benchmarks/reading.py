"""How fast a curve is read from a log: `python -m benchmarks.reading [MIB]`.

Each log is written to a temporary folder, read from the page cache in a fresh process, and deleted. The peers do less:
grep only counts the lines, and the plain Python loop only searches each line for the step and the loss.
"""

import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trainflow.curves.reading import open_reader
from trainflow.jobs.spec import CurveSource

TARGET_MIB_S = 50
PATTERN = r"\[train\] step=(?P<step>\d+) loss=(?P<loss>\S+) lr=(?P<lr>\S+)"
NOISE = (
    "node017:48211:48390 [3] NCCL INFO Channel 07/0 : 27[3] -> 28[4] via P2P/CUMEM/read\n"
    "[rank3]:[W301 10:00:00.123456789 reducer.cpp:1400] Warning: a bucket was rebuilt in this iteration\n"
    "2025-03-01 10:00:00,123 INFO data.loader: opened shard 004211 of source web, 8192 samples, queue depth 14\n"
)


def megatron(step, loss):
    return (
        f" [2025-03-01 10:00:00] iteration {step:8}/{9999999:8} | consumed samples: {step * 512:12} | "
        "elapsed time per iteration (ms): 812.4 | throughput per GPU (TFLOP/s/GPU): 412.7 | "
        f"learning rate: 3.000000E-04 | global batch size:   512 | lm loss: {loss:.6E} | loss scale: 1.0 | "
        f"grad norm: {loss / 3:.3f} | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def hugging_face(point, loss):
    """A bar for each step, and the loss at every tenth."""
    bars = [f"\r 42%|████▏     | {point * 10 - ago}/99999999 [1:02:03<9:08:07,  1.25it/s]" for ago in range(9, -1, -1)]
    values = {"loss": f"{loss:.4g}", "grad_norm": f"{loss / 3:.4g}", "learning_rate": "3e-04", "epoch": "0.42"}
    return f"{''.join(bars)}\r{' ' * 60}\r{values}\n{bars[-1]}"


def torchtitan(step, loss):
    return (
        f"[rank0]:[titan] 2025-03-01 10:00:00,123 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8.5f}  "
        f"\x1b[38;2;180;60;0mgrad_norm: {loss / 3:7.4f}  \x1b[38;2;54;234;195mmemory: 61.39GiB(77.46%)  "
        "\x1b[34mtps: 12,345  \x1b[36mtflops: 420.50  \x1b[35mmfu: 41.50%\x1b[39m\n"
    )


def own(step, loss):
    return f"2025-03-01 10:00:00,123 INFO [train] step={step} loss={loss:.4f} lr=3.0e-04 tokens/s=181234\n{NOISE}"


def starter(step, loss):
    return f"step {step}/99999999  loss {loss:.4f}\n"


CASES = {  # What is written for a point, the user's pattern, and the peers' pattern.
    "Megatron, every line a point": (megatron, None, r"iteration +(\d+)/.*lm loss: (\S+)"),
    "torchtitan, every line a point": (torchtitan, None, r"step: +(\d+) .*loss: +(\S+)"),
    "Hugging Face, with bars": (hugging_face, None, r"'loss': '([^']+)"),
    "a pattern, one line in four": (own, PATTERN, PATTERN),
    "nothing that matches": (lambda step, loss: NOISE, None, PATTERN),
    "worst case: only the starter's lines": (starter, None, r"step (\d+)/\d+  loss (\S+)"),
}


def write(path, text_of, size):
    """Returns the number of steps."""
    noise, step = random.Random(0), 0
    with path.open("wb") as file:
        while file.tell() < size:
            file.write("".join(text_of(step + one, 2 + noise.random()) for one in range(1, 1001)).encode())
            step += 1000
    return step


def peak_mib():
    """`getrusage` would count the parent's too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def read(name, path, steps):
    """Returns the seconds, the points, the growth of the peak memory, and the seconds of a poll with one more point."""
    text_of, pattern, _ = CASES[name]
    reader = open_reader(CurveSource(pattern), [path], began=time.time() - 86400)
    before, start = peak_mib(), time.perf_counter()
    count = len(reader.read())
    while reader.is_behind:
        count += len(reader.read())
    seconds, polls = time.perf_counter() - start, []
    for step in range(steps + 1, steps + 102):
        with path.open("ab") as file:
            file.write(text_of(step, 2.0).encode())
        polls.append(timed(reader.read))
    return seconds, count, peak_mib() - before, sorted(polls)[50]


def plain_python(path, pattern):
    search = re.compile(pattern).search
    with path.open(errors="replace") as file:
        return sum(1 for line in file if search(line))


def timed(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def stall(path):
    path.write_text(("a" * 80 + "\n") * 100_000)
    reader = open_reader(CurveSource(r"(a+)+ (?P<step>\d+) (?P<loss>\S+)"), [path])
    seconds = timed(reader.read)
    assert "given up" in reader.problem
    print(f"\nA pattern that would never end is given up after {seconds:.1f} s.")


def main(mib=1024):
    print("| log | points | MiB/s | more memory, MiB | later poll, µs | plain `re`, MiB/s | `grep -cP`, MiB/s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    slow = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rank-0.log")
        for name, (text_of, _, peer) in CASES.items():
            steps = write(path, text_of, mib * 2**20)
            size = path.stat().st_size / 2**20
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, count, memory, poll = pool.submit(read, name, path, steps).result()
            assert count == (0 if name.startswith("nothing") else steps)
            python = timed(plain_python, path, peer)
            grep = timed(subprocess.run, ["grep", "-cP", peer, path], capture_output=True)
            figures = count, size / seconds, memory, poll * 1e6, size / python, size / grep
            print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)
            if size / seconds < TARGET_MIB_S and text_of is not starter:
                slow.append(name)
        stall(path)
    return f"Below {TARGET_MIB_S} MiB/s: {'; '.join(slow)}" if slow else None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
