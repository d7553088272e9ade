"""What our flows cost beside an empty Prefect flow, on one warm server: `python -m benchmarks.overhead [CASE...]`.

Commands are timed as whole processes, in turn with the empty flow. The checkpoints are the toy trainer's.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product

import psutil

from benchmarks.convert import TRAINFLOW, report
from benchmarks.flows import run_cases
from flows import server
from tests.store.proxy import proxy_to
from tests.support.project import evaluation
from tests.support.waiting import wait_for

ROUNDS = 5
EMPTY = "from prefect import flow\n\n@flow\ndef empty():\n    pass\n\nempty()\n"


def await_quiet_server():
    """The server records a flow's task runs after the flow has ended, which the next contender must not pay for."""
    process = psutil.Process(server.find().process.pid)
    wait_for(lambda: process.cpu_percent(0.5) < 15, "a quiet server", 600)


def timed(*command):
    await_quiet_server()
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def empty_flow(project):
    (script := project.folder.parent / "empty.py").write_text(EMPTY)
    return timed(sys.executable, script)


def trained(project, steps):
    project.script(steps=steps)
    project.submit()
    project.await_end()
    return shutil.copytree(project.run_dir / "checkpoints", project.folder / "theirs")


def publishing(project, minio, count, rounds):
    """The median seconds of the empty flow, and of a first `publish` in each way."""
    folder = trained(project, count)
    stores = {"a folder": lambda: tempfile.mkdtemp(dir=project.folder), "MinIO": lambda: f"s3://{minio.new_bucket()}"}
    flags = {"as it is": ["--no-convert"], "with its export": ["--dtype", "bf16"]}
    empty, ours = [], defaultdict(list)
    for _ in range(rounds):
        for store, how in product(stores, flags):
            empty.append(empty_flow(project))
            shutil.rmtree(folder / ".trainflow", ignore_errors=True)
            ours[f"to {store}, {how}"].append(timed(TRAINFLOW, "publish", folder, "--to", stores[store](), *flags[how]))
    return statistics.median(empty), {way: statistics.median(seconds) for way, seconds in ours.items()}


def one(project, slurm, minio):
    empty, ours = publishing(project, minio, 1, ROUNDS)
    met = []
    for name, took in ours.items():
        text = f"publish of one {name}: {took:.2f} s, {took / empty:.2f}x {empty:.2f} s"
        met.append(report(text, "1.25x the empty flow", took <= 1.25 * empty))
    return all(met)


def many(project, slurm, minio, count=200):
    empty, ours = publishing(project, minio, count, 1)
    met = []
    for name, took in ours.items():
        each = took / count
        text = f"first publish of {count} {name}: {each:.3f} s each, 1/{empty / each:.1f} of {empty:.2f} s"
        met.append(report(text, "1/20 of the empty flow", each <= empty / 20))
    return all(met)


def launch(project, slurm, minio):
    empty, ours = [], []
    for number in range(ROUNDS):
        empty.append(empty_flow(project))
        project.configure(name=f"run-{number}", store={"url": f"s3://{minio.new_bucket()}"})
        project.configure(resources={"sbatch": {"hold": True}})
        await_quiet_server()
        began, flow = time.time(), project.start()
        receipt = project.folder / "runs" / f"run-{number}" / "jobs" / "receipt-1.json"
        wait_for(receipt.exists, "sbatch's answer")
        ours.append(receipt.stat().st_mtime - began)
        assert len(slurm.queue()) == number + 1
        flow.kill()
    empty, ours = statistics.median(empty), statistics.median(ours)
    text = f"command to queued job: {ours:.2f} s, {ours - empty:+.2f} s on {empty:.2f} s"
    return report(text, "1 s more than the empty flow", ours - empty <= 1)


def growth(project, slurm, minio, early=100, late=1000, span=40):
    """One checkpoint at a time over the `span` that ends at each mark, and ten at a time between."""
    costs = {}
    with proxy_to(minio.endpoint) as proxy:
        project.configure(store={"url": f"s3://{minio.new_bucket()}"}, resources={"executor": "local"})
        # In bf16, the weights of neighbouring steps would be equal, and the earlier one would stay as the best.
        project.configure(checkpoints={"convert": {"dtype": "fp32"}, "keep_last": 1}, evaluations=[evaluation()])
        project.configure(checkpoints={"best": {"metric": "score/loss", "mode": "min"}})
        project.script(steps=late + 1, hold=1)
        flow = project.start(env=os.environ | {"AWS_ENDPOINT_URL": proxy.endpoint})
        process = psutil.Process(flow.pid)

        def train_to(step):
            """Until that checkpoint is scored and exported, and all before it are pruned."""
            project.script(hold=step + 1)
            lines = f"score of toy/opt_step-{step}:", f"exports/opt_step-{step}: uploaded"
            wait_for(lambda: project.on_disk() == [step] and all(line in flow.said() for line in lines), step, 600)

        reached = 0
        for mark in early, late:
            for step in range(reached + 10, mark - span + 1, 10):
                train_to(step)
            await_quiet_server()
            began, cpu, requests = time.perf_counter(), sum(process.cpu_times()[:2]), len(proxy.requests)
            for step in range(mark - span + 1, mark + 1):
                train_to(step)
            costs[mark], reached = (
                {
                    "seconds": (time.perf_counter() - began) / span,
                    "CPU seconds": (sum(process.cpu_times()[:2]) - cpu) / span,
                    "store requests": (len(proxy.requests) - requests) / span,
                    "MiB": process.memory_info().rss / 2**20,
                },
                mark,
            )
        project.script(hold=None)
        assert flow.wait() == 0
    met = []
    for unit, before in costs[early].items():
        now = costs[late][unit]
        text = f"checkpoint {late}: {now:.2f} {unit}, {now / before:.2f}x checkpoint {early}'s {before:.2f}"
        met.append(report(text, "1.5x", now <= 1.5 * before))
    return all(met)


if __name__ == "__main__":
    sys.exit(run_cases([one, launch, many, growth], sys.argv[1:]))
