"""How long planning takes: `python -m benchmarks.shards`.

Each case runs in a fresh process, and is timed from reading the manifest to the plan's JSON text. open_lm is not a
dependency, so its row times only the part that its precount repeats 200 times: parsing and shuffling the manifest.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from trainflow.config.data import Data
from trainflow.shards import make_plan
from trainflow.shards.open_lm import get_string_for_epoch

SHARD_SAMPLES = 8192
CHECKPOINTS = 100
WORKERS, WORLD_SIZE = 1, 8
TARGETS = {100_000: (1, None), 1_000_000: (12, 1024)}  # shards: seconds, MiB


def samples_per_checkpoint(shards):
    return shards * SHARD_SAMPLES // CHECKPOINTS


def plan(manifest, shards, rules):
    data = Data(
        sources=[manifest],
        samples_per_checkpoint=samples_per_checkpoint(shards),
        checkpoints=CHECKPOINTS,
        global_batch_size=256,
        seq_len=2048,
        workers=WORKERS,
        rules=rules,
    )
    document = make_plan(data, WORLD_SIZE).to_json()
    json.dumps(document, indent=1)
    assert len(document["segments"]) == CHECKPOINTS
    assert document["sources"][0]["unused_shards"] == 0


def drop_in(manifest, shards):
    cursors = [0]
    for _ in range(CHECKPOINTS):
        arguments = samples_per_checkpoint(shards), cursors, [manifest], None, WORKERS, WORLD_SIZE
        _, _, cursors = get_string_for_epoch(*arguments, shard_shuffle_seed=0)
    assert cursors == [shards]


def parse_and_shuffle(manifest, times):
    for _ in range(times):
        np.random.default_rng(0).shuffle([json.loads(line) for line in Path(manifest).read_text().splitlines()])


def timed(work, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def report(shards, name, target, work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wall, cpu, peak = pool.submit(timed, work, *arguments).result()
    verdict = ""
    if target:
        seconds, memory = target
        met = wall <= seconds and peak <= (memory or peak)
        verdict = f"{seconds} s{f', {memory} MiB' if memory else ''}: {'met' if met else 'MISSED'}"
    print(f"{shards:>9,}  {name:<38}{wall:>7.2f}{cpu:>7.2f}{peak:>7.0f}  {verdict}", flush=True)


def main():
    print(f"{CHECKPOINTS} checkpoints; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print(f"{'shards':>9}  {'':<38}{'wall s':>7}{'CPU s':>7}{'MiB':>7}  target")
    with tempfile.TemporaryDirectory() as folder:
        for shards, target in TARGETS.items():
            manifest = f"{folder}/manifest.jsonl"
            with Path(manifest).open("w") as file:
                file.writelines(f'{{"shard": "{row:08}", "num_sequences": {SHARD_SAMPLES}}}\n' for row in range(shards))
            for rules in "weighted", "open_lm":
                report(shards, f"rules: {rules}", target, plan, manifest, shards, rules)
            report(shards, "get_string_for_epoch x 100", target, drop_in, manifest, shards)
            if shards == min(TARGETS):
                report(shards, "parse and shuffle x 200, as open_lm", None, parse_and_shuffle, manifest, 200)


if __name__ == "__main__":
    main()
