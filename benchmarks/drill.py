"""Random faults against the starter on Slurm, MinIO and a worker: `python -m benchmarks.drill [FAULTS] [SEED]`.

The next fault comes as soon as the trainer takes steps again. Outages and dead flows last on into it.
"""

import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from flows import cli, server
from tests.support import services
from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.evaluations.scores import read_scores
from trainflow.jobs.folder import JobFolder, tail
from trainflow.jobs.watch import Phase, observe
from trainflow.processes import free_port
from trainflow.runs.flow_records import flow_records
from trainflow.runs.run import Run, pair_folders
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify

ON_THE_JOB = "preemption", "time limit", "node down", "killed rank", "frozen rank"
AROUND_IT = "killed flow", "killed worker", "prefect restart", "s3 outage", "controller down", "accounting down"
PATIENCE, OUTAGE, STEPS_PER_FAULT = 600, 25, 48


class Drill:
    """Each fault is the method of its name."""

    def __init__(self, folder, stack, seed):
        self.folder, self.chance = folder, random.Random(seed)
        self.config, self.run_dir = starter.create(folder / "starter"), folder / "starter" / "runs" / "drill"
        shutil.copy(Path(__file__).with_name("drill_trainer.py"), self.config.parent)
        self.jobs, self.outages, self.flowless = JobFolder(self.run_dir), {}, []
        self.slurm = stack.enter_context(services.slurm_cluster(SANDBOX_NODES="3"))
        self.s3_port, self.s3 = free_port(), stack.enter_context(ExitStack())
        minio = self.s3.enter_context(services.minio_server(folder, self.s3_port))
        os.environ.update(SLURM_CONF=self.slurm.conf, AWS_ENDPOINT_URL=minio.endpoint)
        self.url, self.worker = f"s3://{minio.new_bucket()}", services.Worker(folder / "worker.log")
        stack.callback(server.stop)
        assert cli.main(["deploy"]) == 0
        self.worker.start()
        stack.callback(self.worker.stop)
        self.ended, self.pool = threading.Event(), stack.enter_context(ThreadPoolExecutor(16))
        stack.callback(self.ended.set)

    def overrides(self, faults):
        return [
            'trainer.command=["{python}", drill_trainer.py]',
            "trainer.params={width: 32, layers: 1, heads: 4, lr: 3e-3, warmup_steps: 16, log_every: 1}",
            *(
                "data.seq_len=32",
                f"data.checkpoints={-(-STEPS_PER_FAULT * faults // 32)}",
                "data.samples_per_checkpoint=512",
            ),
            "resources={executor: slurm, nodes: 2, time: 10h}",
            "recovery={max_failures: 99, max_requeues: 999, hang_timeout: 20s, startup_timeout: 45s}",
            *(f"store.url={self.url}", "store.logs.interval=30s"),
        ]

    def stand_by(self):
        """Restart the worker, as its service unit would, and time how long the run is without a flow."""
        since = None
        while not self.ended.wait(1):
            if self.worker.process.poll() is not None:
                self.worker.start()
            if not self.flow():
                since = since or time.time()
            elif since:
                self.flowless.append(time.time() - since)
                since = None

    def flow(self):
        return next((one.process for one in flow_records() if one.is_alive), None)

    def progress(self):
        """The attempt and its last line, while that is a step."""
        attempt = self.jobs.last("attempt")
        line = tail(self.jobs.rank_log(attempt, 0), 1)
        return (attempt, line) if line.startswith("step ") else None

    def inject(self, fault):
        """Returns the seconds until the trainer next takes a step."""
        attempt, line = wait_for(self.progress, "training", PATIENCE)
        if fault == "killed flow":
            wait_for(self.flow, "a flow to kill", PATIENCE)
        if fault in (*ON_THE_JOB, "controller down") and (outage := self.outages.get("controller")):
            outage.result()
        began = time.time()
        getattr(self, fault.replace(" ", "_"))(self.jobs.attempt(attempt))
        at_least = attempt + (fault in ON_THE_JOB)
        line = tail(self.jobs.rank_log(attempt, 0), 1)
        wait_for(
            lambda: (now := self.progress()) and now[0] >= at_least and now != (attempt, line),
            f"training after the {fault}",
            PATIENCE,
        )
        return time.time() - began

    def preemption(self, attempt):
        self.slurm.preempt()

    def time_limit(self, attempt):
        self.slurm.run("scontrol", "update", f"job={attempt.job_id}", "timelimit=1")
        wait_for(lambda: self.slurm.queue().get(attempt.job_id) in {"PENDING", None}, "the time limit", PATIENCE)
        if attempt.job_id in self.slurm.queue():
            self.slurm.run("scontrol", "update", f"job={attempt.job_id}", "timelimit=600")

    def node_down(self, attempt):
        with self.slurm.node_down(self.chance.choice(attempt.nodes)):
            wait_for(lambda: self.slurm.queue().get(attempt.job_id) in {"PENDING", None}, "the requeue", PATIENCE)

    def killed_rank(self, attempt, number=signal.SIGKILL):
        pid = int((self.run_dir / f"rank-{self.chance.randrange(2)}.pid").read_text())
        os.kill(pid, number)

    def frozen_rank(self, attempt):
        self.killed_rank(attempt, signal.SIGSTOP)

    def killed_flow(self, attempt):
        if flow := self.flow():
            flow.signal(signal.SIGKILL)

    def killed_worker(self, attempt):
        with suppress(ProcessLookupError):
            os.killpg(self.worker.process.pid, signal.SIGKILL)

    def prefect_restart(self, attempt):
        self.in_background("prefect", lambda: (server.stop(), server.start()))

    def s3_outage(self, attempt):
        def outage():
            self.s3.close()
            time.sleep(OUTAGE)
            self.s3.enter_context(services.minio_server(self.folder, self.s3_port))

        self.in_background("s3", outage)

    def controller_down(self, attempt, daemon="slurmctld", name="controller"):
        def outage():
            with self.slurm.without(daemon):
                time.sleep(OUTAGE)

        self.in_background(name, outage)

    def accounting_down(self, attempt):
        self.controller_down(attempt, "slurmdbd", "accounting")

    def in_background(self, name, outage):
        before = self.outages.get(name)
        self.outages[name] = self.pool.submit(lambda: (before and before.result(), outage()))

    def run(self, faults):
        from prefect import get_client

        from flows.base import connected

        overrides, seconds = self.overrides(len(faults)), defaultdict(list)
        calm = [*overrides, "name=calm", "evaluations=[]", "checkpoints.convert=false"]
        assert cli.main(["pretrain", str(self.config), *(f"--set={one}" for one in calm)]) == 0
        (slow := self.config.with_name("slow")).touch()
        with connected(), get_client(sync_client=True) as client:
            parameters = {"config": str(self.config), "overrides": [*overrides, "name=drill"]}
            client.create_flow_run_from_deployment(
                client.read_deployment_by_name("pretrain/trainflow").id, parameters=parameters
            )
        wait_for(self.flow, "the flow", PATIENCE)
        standing_by = self.pool.submit(self.stand_by)
        for number, fault in enumerate(faults, 1):
            seconds[fault].append(self.inject(fault))
            print(
                f"{number:3} {fault:16} training again after {seconds[fault][-1]:5.1f} s, {self.progress()}", flush=True
            )
            time.sleep(self.chance.uniform(0, 4))
        for outage in self.outages.values():
            outage.result()
        slow.unlink()
        wait_for(lambda: not flow_records(), "the last flow to end", 3 * PATIENCE)
        self.ended.set()
        standing_by.result()
        return seconds

    def check(self):
        """Returns how many checkpoints there were."""
        run, calm = Run.open(self.run_dir), Run.open(self.run_dir.with_name("calm"))
        store, checkpoints = RunStore(run.store_url), run.scanner().complete(ended=True)
        assert observe([self.jobs])[0].phase is Phase.FINISHED
        assert not (self.run_dir / "two-trainers").exists()
        assert cli.main(["convert", str(calm.scanner().complete()[-1].path), str(self.folder / "calm")]) == 0
        weights = store.backend.read(f"exports/{checkpoints[-1].name}/model.safetensors")
        assert weights == (self.folder / "calm" / "model.safetensors").read_bytes()
        for name in (key for one in checkpoints for key in (one.name, f"exports/{one.name}")):
            assert (manifest := store.manifest(name)) and not verify(store, manifest, deep=True), name
        scores = [(score.checkpoint.name, score.state) for score in read_scores([run])[run.folder]]
        assert scores == [(checkpoint.name, "done") for checkpoint in checkpoints]
        assert all([str(one.outcome) for one in pair.attempts()] == ["finished"] for pair in pair_folders(run.folder))
        return len(checkpoints)


def main(count=55, seed=0):
    kinds, chance = [*ON_THE_JOB, *AROUND_IT], random.Random(seed)
    faults = [fault for _ in range(-(-count // len(kinds))) for fault in chance.sample(kinds, len(kinds))][:count]
    folder = Path(tempfile.mkdtemp(prefix="trainflow-drill-"))
    print(f"The drill's files are in {folder}, and stay there if it fails.", flush=True)
    services.isolate(folder / "home")
    with ExitStack() as stack:
        drill = Drill(folder, stack, seed)
        seconds = drill.run(faults)
        checkpoints = drill.check()
        cli.main(["report", str(drill.run_dir)])
        print(f"\n{'fault':18}{'count':>6}{'median s':>10}{'most s':>8}   to the trainer's next step")
        for fault in filter(seconds.get, kinds):
            print(
                f"{fault:18}{len(seconds[fault]):6}{statistics.median(seconds[fault]):10.0f}{max(seconds[fault]):8.0f}"
            )
        if drill.flowless:
            median, most = statistics.median(drill.flowless), max(drill.flowless)
            print(f"Without a flow {len(drill.flowless)} times: {median:.0f} s in the median, {most:.0f} s at most.")
        print(f"{count} faults, {drill.jobs.last('attempt')} attempts. Equal weights, never two trainers.")
        print(f"All {checkpoints} checkpoints and their exports pass a deep verify, and each was evaluated once.")
    if not os.environ.get("KEEP_DRILL"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
