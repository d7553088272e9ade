"""The starter's trainer, slowed down to last through a drill, and watched for a twin."""

import fcntl
import os
import time
from pathlib import Path

import train  # First, for its signal handlers.

home, rank = Path(os.environ["TRAINFLOW_RUN_DIR"]), os.environ["RANK"]
lock = (home / f"rank-{rank}.lock").open("w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    (home / "two-trainers").touch()
(home / f"rank-{rank}.pid").write_text(str(os.getpid()))


def paced(plan, *arguments, batches=train.batches, **options):
    for step, batch in batches(plan, *arguments, **options):
        if Path(os.environ["TRAINFLOW_CONFIG_DIR"], "slow").exists():
            time.sleep(0.25 if step < 0.6 * plan["segments"][-1]["step"] else 2)
        yield step, batch


train.batches = paced
train.main()
os._exit(0)  # Before a late signal could look like a crash.
