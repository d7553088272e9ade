"""From a fault to the trainer's next start, and the load on the disk: `python -m benchmarks.recovery [ROUNDS]`.

No flow is alive, and another user's job waits for the same nodes.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from tests.support import nfs, services
from tests.support.project import Project
from tests.support.waiting import wait_for
from trainflow.node.silence import NODES_A_SECOND
from trainflow.processes import free_port

TRAINER = Path(__file__).with_name("recovery_trainer.py")
HANG_TIMEOUT, WAITING_JOB_SECONDS, OTHER_USER = 10, 20, "nobody"
SHAPES = (2, 4, 0), (2, 32, 0), (8, 8, 0), (2, 4, 1)
"""Nodes, ranks on each, and spares."""
KINDS = "task", "logs", "beats", "else", "record"
SETTLING, COUNTING = 65, 45
"""Seconds. At first, the leader looks for a checkpoint that is overwritten more often than it does later."""


def noted(notes, event):
    found = map(json.loads, notes.read_text().split("\n")[:-1]) if notes.exists() else []
    return [one for one in found if one["event"] == event]


def seconds_to_restart(notes, fault):
    """`fault` is given rank 1's note. It may return a context that undoes it."""
    wait_for(lambda: len(noted(notes, "step")) == 2, "both ranks' first step")
    time.sleep(3)
    [victim] = [one for one in noted(notes, "step") if one["rank"] == 1]
    began = time.time()
    with fault(victim) or nullcontext():
        wait_for(lambda: len(noted(notes, "start")) >= 4, "the next start")
    return max(one["started"] for one in noted(notes, "start")[2:4]) - began


def sending(number):
    return lambda victim: os.kill(victim["pid"], number)


def with_torchrun(folder):
    notes, place = folder / "notes.jsonl", ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *place]
    with subprocess.Popen([*command, TRAINER, notes], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as agent:
        try:
            return seconds_to_restart(notes, sending(signal.SIGKILL)), False
        finally:
            agent.terminate()


def with_trainflow(slurm, fault, recovery, folder):
    """Returns the seconds, and whether the waiting job got the nodes."""
    project, notes = Project(folder, "slurm"), folder / "notes.jsonl"
    nodes = ",".join(f"127.0.0.{number + 1}" for number in range(2 + recovery.get("spare_nodes", 0)))
    project.configure(trainer={"command": ["{python}", str(TRAINER), str(notes)]}, recovery=recovery)
    project.configure(resources={"nodes": 2, "nodelist": nodes, "sbatch": {"exclusive": True}})
    project.submit()
    wait_for(lambda: noted(notes, "start"))
    flags = f"--uid={OTHER_USER}", "--parsable", "--chdir=/", "-N", "1", "-w", "127.0.0.1", "-o", os.devnull
    waiting = slurm.run("sbatch", *flags, "--wrap", f"sleep {WAITING_JOB_SECONDS}")

    def then_resubmit(victim):
        """As a flow would, at once."""
        fault(victim)
        project.await_end()
        project.submit()

    seconds = seconds_to_restart(notes, fault if recovery.get("in_place", True) else then_resubmit)
    has_lost_nodes = slurm.queue().get(waiting) != "PENDING"
    slurm.run("scancel", f"--user={OTHER_USER}")
    slurm.run("scancel", "--me")
    for pid in (one["pid"] for one in noted(notes, "start")[2:]):
        wait_for(lambda pid=pid: not Path(f"/proc/{pid}").exists())
    return seconds, has_lost_nodes


def one_round(scratch):
    """On a cluster of its own. After a job has lost a node that was set down, Slurm 22.05 may count one as taken."""
    with services.slurm_cluster(SANDBOX_NODES="3") as slurm:
        os.environ["SLURM_CONF"] = slurm.conf
        slurm.admit(OTHER_USER)
        ours, spare = partial(partial, with_trainflow, slurm), {"spare_nodes": 1}
        hang = {"hang_timeout": f"{HANG_TIMEOUT}s", "startup_timeout": f"{HANG_TIMEOUT}s"}
        cases = {
            "killed rank, torchrun on one node": with_torchrun,
            "killed rank": ours(sending(signal.SIGKILL), {}),
            "killed rank, in_place: false": ours(sending(signal.SIGKILL), {"in_place": False}),
            "hang": ours(sending(signal.SIGSTOP), hang),
            "node that dies with a reset": ours(lambda victim: slurm.node_dead(victim["node"], signal.SIGKILL), spare),
            "node that dies in silence": ours(lambda victim: slurm.node_dead(victim["node"]), spare),
            "node that Slurm sets down": ours(lambda victim: slurm.node_down(victim["node"]), spare),
        }
        for name, case in cases.items():
            yield name, case(Path(tempfile.mkdtemp(dir=scratch)))
            slurm.clear()


def time_recovery(scratch, rounds):
    found = defaultdict(list)
    for _ in range(rounds):
        for name, result in one_round(scratch):
            found[name].append(result)
            print(f"{name}: {result[0]:.1f} s", flush=True)
    medians = {name: statistics.median(seconds for seconds, _ in results) for name, results in found.items()}
    targets = {name: 10 for name in found if name.startswith("node")}
    targets |= {"killed rank": medians["killed rank, torchrun on one node"] + 2, "hang": HANG_TIMEOUT + 10}
    print(f"\n{'seconds to the next start after a':36}{'median':>7}{'most':>7}{'target':>8}  the waiting job ran")
    for name, results in found.items():
        target, lost = targets.get(name), sum(has_lost for _, has_lost in results)
        missed = "  MISSED" * bool(target and (medians[name] > target or lost))
        shown = f"{target:8.1f}" if target else " " * 8
        print(f"{name:36}{medians[name]:7.1f}{max(results)[0]:7.1f}{shown}  {lost} of {rounds} times{missed}")


@contextmanager
def training_on_nfs(folder, nodes, ranks, spares):
    project = Project(folder, "slurm")
    project.configure(resources={"nodes": nodes, "tasks_per_node": ranks}, recovery={"spare_nodes": spares})
    save = 'mkdir -p "$0/opt_step-1" && touch "$0/opt_step-1/model.pt" "$0/opt_step-1/finished-saving"'
    train = 'for step in $(seq 999); do echo "step $step/999  loss 2.5"; sleep 5; done'
    script = f'test "$RANK" != 0 && exec sleep 999; {save}; {train}'
    project.configure(trainer={"command": ["sh", "-c", script, "{checkpoint_dir}"]})
    with nfs.mounted(project.run_dir.parent, folder.with_name(f"{folder.name}-server")) as mount:
        try:
            project.submit()
            wait_for(lambda: len(list(project.run_dir.glob("logs/*/rank-*"))) == nodes * ranks, "every rank")
            yield mount
        finally:
            subprocess.run(["scancel", "--me"], check=True)
            project.await_end()


def count_operations(scratch):
    """Those that would reach an NFS server. Of the leader's, those on the ranks' logs and the nodes' beats grow."""
    print("\noperations a second\n ranks nodes spares   tasks   leader: logs   beats    else  recorder     all")
    with services.slurm_cluster(SANDBOX_NODES="8", SANDBOX_CPUS="32") as slurm:
        os.environ["SLURM_CONF"] = slurm.conf
        a_node = []
        for nodes, ranks, spares in SHAPES:
            with training_on_nfs(scratch / f"{nodes}x{ranks}+{spares}", nodes, ranks, spares) as mount:
                time.sleep(SETTLING)
                calls = Counter(kind_of(*call) for call in mount.calls_in(COUNTING))
            tasks, logs, beats, fixed, recorder = (calls[kind] / COUNTING for kind in KINDS)
            a_node.append((tasks + logs) / nodes)
            rates = f"{tasks:8.1f}{logs:15.1f}{beats:8.1f}{fixed:8.1f}{recorder:10.1f}{calls.total() / COUNTING:8.1f}"
            print(f"{nodes * ranks:6}{nodes:6}{spares:7}{rates}", flush=True)
    total, missed = 2048 * a_node[2] + fixed + recorder, "  MISSED" * (a_node[1] > 1.25 * a_node[0])
    print(f"{a_node[2]:.1f} for each node, so {total:.0f} for 16,384 ranks on 2,048.{missed}")
    a_beat = beats / (2 * nodes)  # In a small job, each is read twice a second.
    print(f"With spares, up to {a_beat * NODES_A_SECOND:.0f} more, for {NODES_A_SECOND} beats a second.")


def kind_of(role, path):
    if role != "job":
        return role
    return "logs" if "/rank-" in path else "beats" if "/beat-" in path else "else"


def main(rounds=5):
    with tempfile.TemporaryDirectory(prefix="trainflow-recovery-") as scratch:
        services.isolate(Path(scratch, "home"))
        if rounds:
            time_recovery(scratch, rounds)
        count_operations(Path(scratch))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
