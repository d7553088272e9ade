"""A trainer that starts in milliseconds and does what `script.json` says. It saves in M4's layout, at each step.

steps     how many
hold      wait, before saving this step, until the key is changed
crash     {"step": N, "rank": R, "attempts": [...]}: exit with 3 there, in those attempts or in all
          With "error", raise RuntimeError with that text. With "node", every rank there does, and no other
hang      the same, but go silent
quit      exit with 0 before saving this step
saving_seconds  how long a checkpoint lacks its marker
handler   whether a signal makes it save (slowly) before it exits
"""

import atexit
import fcntl
import itertools
import json
import os
import signal
import struct
import sys
import time
from pathlib import Path

env = {name.removeprefix("TRAINFLOW_").lower(): value for name, value in os.environ.items()}
home, rank, attempt = Path(env["config_dir"]), int(env["rank"]), int(env["attempt"])
run = Path(env["run_dir"]).name
signals = []


def script():
    return json.loads((home / "script.json").read_text())


def note(event, **facts):
    with (home / "events.jsonl").open("a") as events:
        events.write(json.dumps({"event": event, "run": run, "attempt": attempt, "rank": rank, **facts}) + "\n")


def due(key, step):
    fault = script().get(key) or {}
    is_here = fault["node"] == env["slurmd_nodename"] if "node" in fault else fault.get("rank", 0) == rank
    return fault.get("step") == step and is_here and attempt in fault.get("attempts", [attempt])


def save(step, seconds=0.0):
    if rank == 0:
        model = Path(env["checkpoint_dir"], f"opt_step-{step}", "unwrapped_model")
        model.mkdir(parents=True, exist_ok=True)
        header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
        (model / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<f", step))
        (model / "config.json").write_text("{}")
        time.sleep(seconds)
        (model.parent / "finished-saving").touch()
        print(f"saved step {step}")


def main():
    if script().get("handler", True):
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, lambda number, _: signals.append(number))
            atexit.register(signal.signal, number, signal.SIG_IGN)
    lock = (home / f"{run}-{rank}.lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("overlap")
    resumed = int(env["resume_from"].rpartition("-")[2] or 0)
    print(f"rank {rank} starts after step {resumed}")
    version = Path("version.txt").read_text()
    note("start", resumed=resumed, pid=os.getpid(), cwd=str(Path.cwd()), version=version, env=dict(os.environ))
    for step in range(resumed + 1, script()["steps"] + 1):
        if due("crash", step):
            print(f"rank {rank} is out of luck", file=sys.stderr)
            if error := script()["crash"].get("error"):
                raise RuntimeError(error.format(attempt=attempt))
            sys.exit(3)
        while due("hang", step):
            time.sleep(0.05)
        if script().get("quit") == step:
            return
        if (script().get("hold") or 10**9) <= step:
            note("holding", step=step, pid=os.getpid())
        for beat in itertools.count():
            if (script().get("hold") or 10**9) > step or signals:
                break
            if beat == 200:
                note("beating")
            Path(env["heartbeat"]).touch()
            time.sleep(0.05)
        if signal.SIGTERM in signals:
            save(step, seconds=1)
            sys.exit(script().get("status_after_signal", 0))
        signals.clear()
        save(step, script().get("saving_seconds", 0))


if __name__ == "__main__":
    main()
