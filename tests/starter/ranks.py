"""Run the starter's ranks as plain processes, in the environment that the node runner gives a trainer."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from trainflow.processes import free_port

# Runs train.py as it is, and notes which samples each step got. A rank sends itself the test's signals, so that
# the step at which training is disturbed does not depend on the machine's speed.
OBSERVER = """
import hashlib, json, os, runpy, signal
import shards

def observed(*args, batches=shards.batches, **kwargs):
    for step, batch in batches(*args, **kwargs):
        with open(os.environ["SAMPLE_LOG"], "a") as log:
            print(json.dumps([step, [hashlib.md5(bytes(row)).hexdigest() for row in batch.tolist()]]), file=log)
        for name in json.loads(os.environ["SIGNALS"]).get(str(step), []):
            os.kill(os.getpid(), signal.Signals[name])
        yield step, batch

shards.batches = observed
runpy.run_path("train.py", run_name="__main__")
"""


@dataclass
class Run:
    project: Path
    folder: Path
    plan: dict
    params: dict

    @property
    def checkpoints(self):
        return self.folder / "checkpoints"

    def steps(self):
        return sorted(int(path.parent.name.removeprefix("step-")) for path in self.checkpoints.glob("*/.metadata"))

    def samples(self):
        """Every (step, rank, digests of its samples) that was trained on, repeats included."""
        logs = sorted(self.folder.glob("samples-*"))
        rows = ((rank, json.loads(line)) for rank, log in enumerate(logs) for line in log.read_text().splitlines())
        return sorted((step, rank, digests) for rank, (step, digests) in rows)

    def output(self, rank=0):
        return (self.folder / f"output-{rank}").read_text()

    def train(self, signals=None):
        """One attempt. `signals` names those that the last rank alone gets during a step."""
        with self.started(["-c", OBSERVER], signals) as ranks:
            self.finish(ranks)

    def finish(self, ranks):
        for rank, process in enumerate(ranks):
            assert process.wait(timeout=300) == 0, self.output(rank)

    @contextmanager
    def started(self, arguments, signals=None):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "plan.json").write_text(json.dumps(self.plan))
        (self.folder / "params.yaml").write_text(yaml.safe_dump(self.params))
        world_size, steps = self.plan["world_size"], self.steps()
        shared = {
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "CUDA_VISIBLE_DEVICES": "",
            "TRAINFLOW_PLAN": str(self.folder / "plan.json"),
            "TRAINFLOW_PARAMS": str(self.folder / "params.yaml"),
            "TRAINFLOW_CHECKPOINT_DIR": str(self.checkpoints),
            "TRAINFLOW_RESUME_FROM": str(self.checkpoints / f"step-{steps[-1]}") if steps else "",
        }
        ranks = []
        try:
            for rank in range(world_size):
                own = {
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank),
                    "SAMPLE_LOG": str(self.folder / f"samples-{rank}"),
                    "SIGNALS": json.dumps(signals if signals and rank == world_size - 1 else {}),
                }
                with (self.folder / f"output-{rank}").open("a") as output:
                    command, env = [sys.executable, *arguments], os.environ | shared | own
                    ranks.append(subprocess.Popen(command, cwd=self.project, env=env, stdout=output, stderr=output))
            yield ranks
        finally:
            for process in ranks:
                process.kill()
                process.wait()
