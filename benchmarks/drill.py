"""Llama 3's faults against the starter on Slurm, MinIO and a worker: `python -m benchmarks.drill [FAULTS] [SEED]`.

Ctrl-C stops it, and the same command goes on from there. DRILL_DIR says where its files are kept until it has passed.
DRILL_UNTIMED=1 is for a machine that stalls: the report's times are then shown beside the drill's, and not judged.
"""

import json
import math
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
from contextlib import ExitStack
from pathlib import Path

from benchmarks import productive
from benchmarks.drill_plan import LLAMA_3, ON_A_NODE, PLANNED, STEPS_A_SAVE, plan
from benchmarks.drill_site import CAUSES, PATIENCE, Site, live_flow
from benchmarks.drill_times import PARTS, print_comparison, recorded_times
from flows import cli
from tests.support import services
from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.evaluations.scores import read_scores
from trainflow.jobs import control
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Phase, observe
from trainflow.records import write_atomically
from trainflow.runs.flow_records import flow_records
from trainflow.runs.run import Run, pair_folders
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify

HANG_TIMEOUT, EVALUATED_EVERY = 15, 20


class Drill:
    def __init__(self, folder, events, stack):
        self.folder, self.events, self.journal = folder, events, folder / "dealt.jsonl"
        self.config, self.run_dir = folder / "starter/experiment.yaml", folder / "starter/runs/drill"
        if not self.config.exists():
            starter.create(self.config.parent)
        shutil.copy(Path(__file__).with_name("drill_trainer.py"), self.config.parent)
        self.control, self.jobs = folder / "control/drill", JobFolder(self.run_dir)
        self.control.mkdir(parents=True, exist_ok=True)
        for mark in self.control.glob("broken-*"):
            mark.unlink()
        self.site = Site(folder, self.control, stack)
        stack.callback(self.stop)

    def dealt(self):
        return [json.loads(line) for line in self.journal.read_text().splitlines()] if self.journal.exists() else []

    def overrides(self):
        health_check = ["sh", "-c", 'test ! -e "$0/broken-$SLURMD_NODENAME"', str(self.control)]
        recovery = {"spare_nodes": 5, "health_check": health_check, "max_failures": 10, "bad_node_expiry": "15s"}
        recovery |= {"hang_timeout": f"{HANG_TIMEOUT}s", "startup_timeout": f"{HANG_TIMEOUT}s"}
        return [
            'trainer.command=["{python}", drill_trainer.py]',
            "trainer.params={width: 32, layers: 1, heads: 4, lr: 3e-3, warmup_steps: 16, log_every: 1}",
            "data.seq_len=32",
            f"data.checkpoints={self.events[-1].step // STEPS_A_SAVE + 2}",
            f"data.samples_per_checkpoint={16 * STEPS_A_SAVE}",
            f"evaluations.0.every={EVALUATED_EVERY}",
            "resources={executor: slurm, nodes: 2, time: 10h}",
            f"recovery={json.dumps(recovery)}",
            *("store.url=s3://drill", "store.logs.interval=60s"),
        ]

    def launch(self, next_event):
        """The one step by hand, at the start and after each stop."""
        from prefect import get_client

        from flows.base import connected

        phase = observe([self.jobs])[0].phase
        assert phase is not Phase.FAILED, f"The run has failed. Delete {self.folder} to start again."
        # A job that was killed along with its cluster has left no trace, which passes for a cancel.
        mode = "retry" if phase is Phase.CANCELLED else "launch"
        self.order(next_event)
        with connected(), get_client(sync_client=True) as client:
            parameters = {"config": str(self.config), "overrides": [*self.overrides(), "name=drill"]}
            deployment = client.read_deployment_by_name("pretrain/trainflow").id
            client.create_flow_run_from_deployment(deployment, parameters=parameters | {"mode": mode})
        wait_for(live_flow, "the flow", PATIENCE)
        self.site.keep_the_worker()

    def stop(self):
        """For Ctrl-C. A run that is over is left as it is."""
        self.site.recovered.set()
        self.site.end_flows()  # One that saw the stop would begin to evaluate its checkpoint, as the run's last.
        self.site.settle()
        if not (status := observe([self.jobs])[0]).phase.is_over and status.submission:
            control.stop([status])
            control.await_ends([self.jobs])

    def order(self, event, step=None, attempt=False):
        """Have the trainer wait at a step, or in that step's save in this attempt. With no event, it runs on."""
        wish = {"step": step or event.step, "in_save": attempt} if event else {}
        write_atomically(self.control / "order.json", json.dumps(wish).encode())
        return wish

    def await_ranks(self, condition, what):
        def ranks():
            both = [self.site.rank(0), self.site.rank(1)]
            if both[0]["attempt"] == both[1]["attempt"] == self.jobs.last("attempt") and all(map(condition, both)):
                return both
            return None

        return wait_for(lambda: self.jobs.last("attempt") and ranks(), what, PATIENCE)

    def inject(self, number, event):
        """Returns the seconds until the trainer's next start and next step, and what the runner made of it."""
        site, here = self.site, self.site.slurm.conf
        [first, _] = self.await_ranks(lambda rank: rank["allocation"][0] == here, "training")
        wish = self.order(event, attempt=event.in_save and first["attempt"])
        ranks = self.await_ranks(lambda rank: rank.get("waits_for") == wish, f"step {event.step}")
        random.Random(number).shuffle(ranks)
        if set(event.faults) & {*ON_A_NODE, *PLANNED}:
            site.settle("slurmctld", "node")
        if event.beside:
            site.deal(event.beside)
        if not event.in_save:  # So that a step ends the wait, and the next is under way.
            self.order(event, step=ranks[0]["step"] + 2)
            self.await_ranks(lambda rank: rank["step"] > ranks[0]["step"], f"the step after {event.step}")
        site.recovered, began = threading.Event(), time.time()
        for fault, rank in zip(event.faults, ranks, strict=False):
            site.deal(fault, rank)
        if event.in_save:
            wait_for(lambda: self.jobs.attempt(first["attempt"]).outcome, "the attempt's end", PATIENCE)
            self.order(event)
        after = self.await_ranks(lambda rank: rank["attempt"] > ranks[0]["attempt"], f"training after {event}")
        site.recovered.set()
        return {
            "start": max(rank["started"] for rank in after) - began,
            "step": max(rank["ready"] for rank in after) - began,
            "requeued": after[0]["allocation"] != ranks[0]["allocation"],
            "named": self.names_the_culprit(event, ranks[0]),
            "attempt": ranks[0]["attempt"],
        }

    def names_the_culprit(self, event, victim):
        """None where no one answer is right."""
        attempt, fault = self.jobs.attempt(victim["attempt"]), event.faults[0]
        if len(event.faults) > 1 or fault in PLANNED:
            return None
        if fault in ON_A_NODE:
            return victim["node"] in attempt.bad_nodes
        culprit, expected = attempt.culprit, (victim["rank"], victim["node"], CAUSES[fault])
        return bool(culprit) and (culprit.rank, culprit.node, culprit.cause) == expected

    def run(self):
        done = len(self.dealt())
        self.launch(self.events[done] if self.events[done:] else None)
        for number, event in list(enumerate(self.events, 1))[done:]:
            found = self.inject(number, event)
            with self.journal.open("a") as journal:
                journal.write(json.dumps(found) + "\n")
            what = " + ".join(filter(None, [*event.faults, event.beside])) + " in a save" * event.in_save
            notes = ", requeued" * found["requeued"] + ", WRONG CULPRIT" * (found["named"] is False)
            print(
                f"{number:3}/{len(self.events)} {what:44} next start after {found['start']:5.1f} s{notes}", flush=True
            )
        self.site.settle()
        self.order(None)
        wait_for(lambda: not flow_records(), "the last flow to end", 3 * PATIENCE)

    def check(self):
        """Returns how many checkpoints there were."""
        calm = [*self.overrides(), "name=calm", "evaluations=[]", "checkpoints.convert=false", "recovery={}"]
        assert cli.main(["pretrain", str(self.config), *(f"--set={one}" for one in calm)]) == 0
        run, calm = Run.open(self.run_dir), Run.open(self.run_dir.with_name("calm"))
        store, checkpoints = RunStore(run.store_url), run.scanner().complete(ended=True)
        assert observe([self.jobs])[0].phase is Phase.FINISHED and len(calm.jobs.attempts()) == 1
        assert not (self.control / "two-trainers").exists()
        assert {checkpoint.step for checkpoint in checkpoints} >= set(run.steps)
        with tempfile.TemporaryDirectory() as export:
            assert cli.main(["convert", str(calm.scanner().complete()[-1].path), f"{export}/calm"]) == 0
            weights = store.backend.read(f"exports/{checkpoints[-1].name}/model.safetensors")
            assert weights == Path(export, "calm/model.safetensors").read_bytes()
        for name in (key for one in checkpoints for key in (one.name, f"exports/{one.name}")):
            assert (manifest := store.manifest(name)) and not verify(store, manifest, deep=True), name
        scores = [(score.checkpoint.name, score.state) for score in read_scores([run])[run.folder]]
        due = {one.name for one in [*checkpoints[EVALUATED_EVERY - 1 :: EVALUATED_EVERY], checkpoints[-1]]}
        assert scores == [(one.name, "done") for one in checkpoints if one.name in due], scores
        assert all([str(one.outcome) for one in pair.attempts()] == ["finished"] for pair in pair_folders(run.folder))
        assert not (wrong := [found for found in self.dealt() if found["named"] is False]), wrong
        return len(checkpoints)

    def check_report(self):
        """Returns the parts of the report that differ too much from the trainer's own record."""
        assert cli.main(["report", str(self.run_dir)]) == 0
        report, attempts = json.loads((self.run_dir / "reports/goodput.json").read_text()), self.jobs.attempts()
        parts, wall = report["parts"], attempts[-1].ended - self.jobs.submission(1).created
        assert math.isclose(sum(part["seconds"] for part in parts.values()), wall, abs_tol=1e-3), (parts, wall)
        assert attempts[-1].number in report["measured_attempts"], report
        assert not any(part["seconds"] for name, part in parts.items() if name not in {*PARTS, "queued", "no job"})
        missed = print_comparison(recorded_times(self.control, attempts, HANG_TIMEOUT), report)
        print(
            f"With the time in the queue and without a job, the report's parts add up to the {wall:.2f} s of wall time."
        )
        assert parts["productive"]["steps"] == Run.open(self.run_dir).final_step, parts
        return missed


def print_times(events, dealt):
    """Returns the mean seconds to the next start, for each kind of fault that came alone and cost no requeue."""
    rows = defaultdict(list)
    for event, found in zip(events, dealt, strict=True):
        kind = "two at once" if event.faults[1:] else event.faults[0]
        if event.beside == "controller down":
            kind = "any, with the controller down"
        elif found["requeued"] and kind not in PLANNED:
            kind = "any that took a requeue"
        rows[kind].append(found)
    print(f"\n{'seconds from a fault to':32}{'count':>6}{'next start: median':>20}{'most':>6}{'next step: median':>19}")
    for kind in [*filter(rows.get, LLAMA_3), *sorted(rows.keys() - LLAMA_3.keys())]:
        starts, steps = ([found[key] for found in rows[kind]] for key in ("start", "step"))
        print(
            f"{kind:32}{len(starts):6}{statistics.median(starts):20.1f}{max(starts):6.0f}{statistics.median(steps):19.1f}"
        )
    return {kind: statistics.mean(found["start"] for found in rows[kind]) for kind in LLAMA_3 if kind in rows}


def main(count=55, seed=0):
    events = plan(count, seed)
    folder = Path(os.environ.get("DRILL_DIR") or tempfile.gettempdir(), f"trainflow-drill-{count}-{seed}").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    print(f"The drill's files are in {folder}, and stay there if it is stopped or fails.", flush=True)
    services.isolate(folder / "home")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        drill = Drill(folder, events, stack)
        drill.run()
        checkpoints = drill.check()
        missed = drill.check_report()
        measured = print_times(events, dealt := drill.dealt())
        if missing := [kind for kind in LLAMA_3 if kind not in measured]:
            print(f"\nThe productive share needs a recovery in place from each fault. None of: {', '.join(missing)}.")
        else:
            productive.print_shares(measured | {"frozen rank": measured["frozen rank"] - HANG_TIMEOUT})
        if flowless := drill.site.flowless:
            median, most = statistics.median(flowless), max(flowless)
            print(f"Without a flow {len(flowless)} times: {median:.0f} s in the median, {most:.0f} s at most.")
        pairs, in_saves = sum(len(one.faults) > 1 for one in events), sum(one.in_save for one in events)
        others = sum(bool(one.beside) or one.faults[0] in PLANNED for one in events)
        print(f"\n{count} faults ({pairs} pairs, {in_saves} times in a save), and {others} interruptions and outages.")
        print(f"{drill.jobs.last('attempt')} attempts, {drill.jobs.last('submission')} submissions.", end=" ")
        print(f"The culprit was named each of {sum(bool(one['named']) for one in dealt)} times that there was one.")
        print(f"Equal weights, never two trainers. All {checkpoints} checkpoints and their exports pass a deep verify.")
    if missed and not os.environ.get("DRILL_UNTIMED"):
        sys.exit(f"The report differs too much from the drill's own record in: {', '.join(missed)}.")
    if not os.environ.get("KEEP_DRILL"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.")
        sys.exit(130)
