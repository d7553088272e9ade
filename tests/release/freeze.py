"""Makes `format-1.tar.xz` with the code of release d90eef9: `python -m tests.release.freeze`, as root on Linux.

That archive is what the release stored, so it is never made again. A later format gets one of its own.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = Path("/tmp/trainflow-format-1")
"""Records and result keys hold absolute paths, so the archive is made here, and unpacked here again."""


def unpack_source(folder):
    """Returns the environment in which Python imports the release, and not this checkout."""
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-xf", HERE / "d90eef9-source.tar.xz", "-C", folder], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def make_runs():
    from tests.support import services
    from tests.support.project import Project, evaluation

    services.isolate(ROOT / "home")
    environment = unpack_source(ROOT / "source")

    def trainflow(*arguments, status=0):
        command = [sys.executable, "-c", "import sys, flows.cli; sys.exit(flows.cli.main())", *arguments]
        done = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        assert done.returncode == status
        return done.stdout

    def project(name, **settings):
        made = Project(ROOT / name)
        made.configure(name=name, store={"url": str(ROOT / "store")}, **settings)
        return made

    bf16 = {"convert": {"dtype": "bf16"}}
    trainflow("pretrain", project("finished", checkpoints=bf16).config)
    trainflow("pretrain", project("pruned", checkpoints=bf16 | {"keep_last": 1}).config)
    trainflow("pretrain", project("sweep", sweep={"trainer.params.lr": [1, 2]}).config)
    best = {"best": {"metric": "score/loss", "mode": "min"}}
    trainflow("pretrain", project("evaluated", checkpoints=bf16 | best, evaluations=[evaluation(every=2)]).config)

    failed = project("failed", recovery={"max_failures": 1})
    failed.script(crash={"step": 3})
    trainflow("pretrain", failed.config, status=1)

    stopped = project("stopped")
    stopped.script(hold=2)
    flow = stopped.start(env=environment)
    stopped.await_hold()
    trainflow("stop", stopped.config)
    assert flow.wait() == 0

    shutil.copytree(ROOT / "finished/runs/finished/checkpoints", ROOT / "foreign")
    trainflow("publish", ROOT / "foreign", "--to", ROOT / "store", "--dtype", "bf16")

    orphaned = project("orphaned")  # Its flow is killed, and leaves its record for `reconcile`.
    orphaned.script(hold=2)
    flow = orphaned.start(env=environment)
    orphaned.run_dir = ROOT / "orphaned/runs/orphaned"
    orphaned.await_upload("opt_step-1")
    flow.send_signal(signal.SIGKILL)
    orphaned.script(hold=None)
    orphaned.jobs = type(orphaned.jobs)(orphaned.run_dir)
    orphaned.await_end()

    runs = json.loads(trainflow("status", "--json"))["runs"]
    reports = {run["name"]: json.loads(trainflow("report", run["folder"], "--json")) for run in runs}
    (ROOT / "said.json").write_text(json.dumps({"status": runs, "report": reports}, indent=1))
    trainflow("server", "stop")


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir()
    (ROOT / "venv").symlink_to(sys.prefix)  # So that no record names the machine that made it.
    inside = [ROOT / "venv/bin/python", "-m", "tests.release.freeze", "inside"]
    subprocess.run(["unshare", "--uts", *inside], check=True)
    left_out = "./venv", "./source", "./home/server-*", "./home/client", "events.jsonl", "flow-*.log", "__pycache__"
    # Fingerprints and a folder store's tags are times in nanoseconds, which the pax format keeps.
    tar = ["tar", "--format=pax", "--sort=name", *(f"--exclude={name}" for name in left_out)]
    subprocess.run([*tar, "-cJf", HERE / "format-1.tar.xz", "-C", ROOT, "."], check=True)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    if sys.argv[1:]:
        socket.sethostname("login-1")
        make_runs()
    else:
        main()
