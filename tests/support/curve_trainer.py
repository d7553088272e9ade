"""A trainer with a loss, which finds its own newest checkpoint and does what `script.json` says.

steps, every   how many, and how often it saves
bad       {"step": N, "loss": "nan" or a number, "rollbacks": [...]}: from that step on, its weights give this loss.
          With "rollbacks", only after so many. With "late", that step's own loss is still good
skipped   steps whose loss alone is NaN
crash     {"step": N, "error": TEXT}: raise that before this step, in the first attempt
keep      delete all but so many checkpoints; with `keep_first`, the first stays too
layout    "m4", "megatron" or "rolling"
hold      wait before this step, until the key is changed
line      how it prints a step, and `jsonl` where it appends one
"""

import json
import os
import shutil
import struct
import time
import zipfile
from pathlib import Path

env = {name.removeprefix("TRAINFLOW_").lower(): value for name, value in os.environ.items()}
home, folder = Path(env["config_dir"]), Path(env["checkpoint_dir"])
attempt, rollbacks = int(env["attempt"]), int(env["rollbacks"])


def script():
    return json.loads((home / "script.json").read_text())


def note(event, **facts):
    with (home / "events.jsonl").open("a") as events:
        events.write(json.dumps({"event": event, "attempt": attempt, "rank": 0, **facts}) + "\n")


def numbered():
    return sorted(folder.glob("opt_step-*"), key=lambda path: int(path.name.rpartition("-")[2]))


def load(layout):
    if layout == "rolling":
        path = folder / "state.json"
    elif layout == "megatron":
        tracker = folder / "latest_checkpointed_iteration.txt"
        if tracker.exists():
            with zipfile.ZipFile(folder / f"iter_{int(tracker.read_text()):07}/mp_rank_00/model_optim_rng.pt") as file:
                return json.loads(file.read("state.json"))
        return None
    else:
        path = numbered()[-1] / "state.json" if numbered() else folder / "none"
    return json.loads(path.read_text()) if path.exists() else None


def save(state, layout, keep, keep_first):
    folder.mkdir(exist_ok=True)
    if layout == "rolling":
        (folder / "state.json").write_text(json.dumps(state))
        while not list(folder.glob(f".trainflow/versions/state.json@{state['step']}*")):
            time.sleep(0.02)
    elif layout == "megatron":
        (place := folder / f"iter_{state['step']:07}/mp_rank_00").mkdir(parents=True)
        with zipfile.ZipFile(place / "model_optim_rng.pt", "w") as file:
            file.writestr("state.json", json.dumps(state))
        (folder / "latest_checkpointed_iteration.txt").write_text(str(state["step"]))
    else:
        (model := folder / f"opt_step-{state['step']}/unwrapped_model").mkdir(parents=True)
        header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
        weight = struct.pack("<f", state["step"] if state["bad"] is None else 10**6)
        (model / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + weight)
        (model / "config.json").write_text("{}")
        (model.parent / "state.json").write_text(json.dumps(state))
        (model.parent / "finished-saving").touch()
        for old in numbered()[keep_first:-keep] if keep else ():
            shutil.rmtree(old)


def main():
    plan = script()
    layout, bad, crash = plan.get("layout", "m4"), plan.get("bad") or {}, plan.get("crash") or {}
    state = load(layout) or {"step": 0, "bad": None}
    note("start", resumed=state["step"], **{key: env[key] for key in ("rollbacks", "diverged_steps", "run_id")})
    for step in range(state["step"] + 1, plan["steps"] + 1):
        if script().get("hold") == step:
            note("holding", step=step)
        while script().get("hold") == step:
            time.sleep(0.05)
        if crash.get("step") == step and attempt == 1:
            raise RuntimeError(crash["error"])
        loss = 2 + 10 / (step + 10) if state["bad"] is None else float(state["bad"])
        if bad.get("step") == step and rollbacks in bad.get("rollbacks", [rollbacks]):
            state["bad"], loss = bad["loss"], loss if bad.get("late") else float(bad["loss"])
        loss = float("nan") if step in plan.get("skipped", ()) else loss
        print(plan.get("line", "step {step}/{steps}  loss {loss:.4f}").format(**plan, step=step, loss=loss))
        if path := plan.get("jsonl"):
            with Path(path).open("a") as file:
                file.write(json.dumps({"step": step, "loss": loss, "lr": 0.1}) + "\n")
        if not step % plan["every"]:
            save(state | {"step": step, "attempt": attempt}, layout, plan.get("keep"), plan.get("keep_first", 0))


if __name__ == "__main__":
    main()
