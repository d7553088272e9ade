"""The starter's trainer, for the drill: it waits where it is told to, fails on request, and is watched for a twin.

They talk through the folder `control`, beside the starter's. The undisturbed run finds no order there.
Rank 0 records when each step and save began and ended.
"""

import fcntl
import json
import os
import threading
import time
import traceback
from pathlib import Path

import_began, env = time.time(), os.environ
control = Path(env["TRAINFLOW_CONFIG_DIR"]).with_name("control") / Path(env["TRAINFLOW_RUN_DIR"]).name
rank, attempt, heartbeat = env["RANK"], int(env["TRAINFLOW_ATTEMPT"]), Path(env["TRAINFLOW_HEARTBEAT"])
control.mkdir(parents=True, exist_ok=True)
is_ready, step_now, step_began, waited = threading.Event(), 0, 0.0, 0.0
STEP_SECONDS, WRITE_SECONDS = (0.15, 0.3) if (control / "order.json").exists() else (0, 0)
"""As if a GPU took this long for a step, and a disk that much longer for a save. Their own times are milliseconds."""


def tell(**facts):
    facts |= {"attempt": attempt, "pid": os.getpid(), "node": env["SLURMD_NODENAME"], "started": import_began}
    facts["step"] = step_now
    facts["allocation"] = [env["SLURM_CONF"], env["SLURM_JOB_ID"], env.get("SLURM_RESTART_COUNT", "0")]
    (staged := control / f".{rank}-{attempt}").write_text(json.dumps(facts))
    staged.replace(control / f"rank-{rank}.json")


def record(what, began, **facts):
    if rank == "0":
        line = json.dumps({"what": what, "step": step_now, "began": began, "ended": time.time(), **facts})
        with (control / f"record-{attempt}.jsonl").open("a") as file:
            file.write(line + "\n")


def order():
    return json.loads(path.read_text()) if (path := control / "order.json").exists() else {}


def fail_on_request():
    """In a thread, since the main one may be inside a collective."""
    while not (request := control / f"fail-{attempt}-{rank}").exists():
        if not is_ready.is_set():
            heartbeat.touch()
        time.sleep(0.1)
    text = request.read_text()
    if text.startswith("terminate called"):
        print(text)
        os.abort()
    try:
        raise RuntimeError(text)
    except RuntimeError:
        traceback.print_exc()
    os._exit(1)


def is_held(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


# No rank of any other attempt may be alive, nor this one twice.
own = control / f"lock-{attempt}-{rank}"
if any(is_held(path) for path in control.glob("lock-*") if path == own or path.name.split("-")[1] != str(attempt)):
    (control / "two-trainers").touch()
lock = own.open("w")
fcntl.flock(lock, fcntl.LOCK_EX)
threading.Thread(target=fail_on_request, daemon=True).start()

import train  # noqa: E402  First, for its signal handlers.
from torch.distributed.checkpoint import FileSystemWriter  # noqa: E402

ready = {}


def wait_if_told(in_save):
    """An order to wait in a save names one attempt. The next waits before that step."""
    global waited
    has_told = None
    while (wish := order()) and (wish["in_save"] == attempt) == in_save:
        if step_now < wish["step"] or train.received:
            return
        began = time.time()
        if has_told != wish:
            tell(**ready, waits_for=(has_told := wish))
        heartbeat.touch()
        time.sleep(0.05)
        waited += time.time() - began


def paced(*arguments, batches=train.batches, **options):
    """It never waits before its first step, where nobody could tell a wait from the start-up."""
    global step_now, step_began, waited
    step_began = time.time()
    for step_now, batch in batches(*arguments, **options):
        heartbeat.touch()
        if is_ready.is_set():
            wait_if_told(in_save=False)
        else:
            is_ready.set()
            ready["ready"] = time.time()
        tell(**ready)
        yield step_now, batch
        step_began, waited = time.time(), 0.0


def end_step(line, log=train.log):
    if not line.startswith("step "):
        return log(line)
    if rank == "0":
        time.sleep(max(0, step_began + waited + STEP_SECONDS - time.time()))
    train.dist.barrier()  # So that no rank is a step ahead when the order comes.
    log(line)
    return record("step", step_began, waited=waited)


def recorded_save(*arguments, save=train.checkpoint.save, **options):
    began, folder = time.time(), save(*arguments, **options)
    record("save", began)
    return folder


def write_and_wait(writer, *arguments, write=FileSystemWriter.write_data):
    """The ranks' files are then there, and `.metadata` is not."""
    written = write(writer, *arguments)
    time.sleep(WRITE_SECONDS)
    wait_if_told(in_save=True)
    return written


train.batches, FileSystemWriter.write_data = paced, write_and_wait
train.log, train.checkpoint.save = end_step, recorded_save
train.main()
os._exit(0)  # Before a late signal could look like a crash.
