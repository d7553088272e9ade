"""Scores the toy trainer's model: toy_evaluation.py MODEL NAME. `script.json` may give other output for a step."""

import json
import os
import struct
import sys
import time
from pathlib import Path

home, output = Path(os.environ["TRAINFLOW_CONFIG_DIR"]), Path(os.environ["TRAINFLOW_OUTPUT_DIR"])
[weight] = struct.unpack("<f", next(Path(sys.argv[1]).rglob("model.safetensors")).read_bytes()[-4:])
facts = {"event": "evaluate", "name": sys.argv[2], "step": int(weight), "version": Path("version.txt").read_text()}
with (home / "events.jsonl").open("a") as events:
    events.write(json.dumps(facts) + "\n")
while (answer := json.loads((home / "script.json").read_text()).get("answers", {}).get(str(int(weight)))) == "wait":
    time.sleep(0.05)
print("the evaluation's last words")
if answer == "crash":
    sys.exit(4)
if answer != "nothing":
    (output / "metrics.json").write_text(answer or json.dumps({"loss": 1 / weight}))
