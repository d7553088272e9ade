"""A trainer that knows nothing of trainflow, as nanoGPT does. It resumes only when told to, and has no signal handler.

`--saves` is the name that it saves each step by. One with no `{}` is a file that it overwrites, and any other is a
folder with no marker. `script.json`, in the folder `--home`, may say:

steps     how many
hold      wait, before this step, until the key is changed
torn      stop for good in the middle of saving this step
broken    the steps whose checkpoints crash whoever loads them
marker    a file to write last into each folder
"""

import argparse
import io
import json
import os
import pickle
import time
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser()
for name in "--home", "--out", "--resume", "--init", "--plan":
    parser.add_argument(name, type=Path)
parser.add_argument("--saves", default="ckpt.pt")
parser.add_argument("--lr", default="1")
arguments = parser.parse_args()
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1


def script():
    return json.loads((arguments.home / "script.json").read_text())


def note(event, **facts):
    with (arguments.home / "events.jsonl").open("a") as events:
        facts |= {"event": event, "attempt": attempt, "rank": rank, "out": str(arguments.out)}
        events.write(json.dumps(facts) + "\n")


def load(path):
    with zipfile.ZipFile(path / "state.pt" if path.is_dir() else path) as archive:
        return pickle.loads(archive.read("archive/data.pkl"))


def save(state):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(state, protocol=2))
    place = arguments.out / arguments.saves.format(state["iter_num"])
    file = place / "state.pt" if "{}" in arguments.saves else place
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb", buffering=0) as output:
        output.write(buffer.getvalue()[:50])
        if script().get("torn") == state["iter_num"]:
            note("holding", step=state["iter_num"], pid=os.getpid())
            time.sleep(600)
        output.write(buffer.getvalue()[50:])
    if marker := script().get("marker"):
        (place / marker).touch()


def main():
    state = {"iter_num": 0, "history": load(arguments.init)["history"] if arguments.init else []}
    if arguments.resume:
        state = load(arguments.resume)
    note("start", resumed=state["iter_num"], lr=arguments.lr, history=state["history"])
    if state["iter_num"] in script().get("broken", []):
        raise SystemExit("this checkpoint cannot be loaded")
    segments = json.loads(arguments.plan.read_text())["segments"] if arguments.plan else []
    steps = [one["step"] for one in segments] + script().get("also", []) or range(1, script()["steps"] + 1)
    for step in sorted(step for step in steps if step > state["iter_num"]):
        if (script().get("hold") or 10**9) <= step:
            note("holding", step=step, pid=os.getpid())
        while (script().get("hold") or 10**9) <= step:
            time.sleep(0.02)
        shards = [shard for one in segments if one["step"] == step for shard in one["sources"][0]["shards"]]
        state = {"iter_num": step, "history": state["history"] + (shards if segments else [step]), "attempt": attempt}
        if rank == 0:
            save(state)
            print(f"saved step {step}")
        time.sleep(script().get("pause", 0))


main()
