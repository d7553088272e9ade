"""Small real test suites, and a way to run them without Prefect."""

import sys
import textwrap

import psutil

from trainflow.testrun.pool import Pool
from trainflow.testrun.session import plan_session
from trainflow.testrun.settings import Settings

# The plugins of this project's own environment would double each start-up.
LEAN = [
    "-p",
    "no:cacheprovider",
    "-p",
    "no:hypothesispytest",
    "-p",
    "no:anyio",
    "-p",
    "no:timeout",
    "-p",
    "no:pytest-split",
]
PYTEST = [sys.executable, "-m", "pytest", "-q", *LEAN, "-p", "no:xdist", "-p", "no:xdist.looponfail"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *PYTEST[1:]]

PRELUDE = """
import os, pathlib, signal, subprocess, sys, time

def note(text):
    with open("notes", "a") as notes:
        print(text, file=notes)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""
PASS = "note(__name__)"
FAIL = "note(__name__); assert 1 + 1 == 3"
SEGFAULT = "import ctypes; ctypes.string_at(0)"
HANG = "subprocess.Popen(['sleep', '600'], start_new_session=True); pathlib.Path('hanging').touch(); time.sleep(600)"

DISTRIBUTED_CONFTEST = """
import fcntl, os, pytest, torch.distributed as dist

@pytest.fixture(scope="session", autouse=True)
def group():
    held = []
    if os.environ["RANK"] == "0":
        for device in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
            held.append(open(f"device-{os.environ.get('SLURMD_NODENAME')}-{device}", "w"))
            fcntl.flock(held[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert len(held) == 2
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()
"""
ALL_REDUCE = "import torch, torch.distributed as dist; x = torch.ones(1); dist.all_reduce(x); assert x.item() == 2"


def write_suite(folder, **bodies):
    """Write `test_NAME.py` for each name, with one test of that body."""
    (folder / "pytest.ini").touch()
    for name, body in bodies.items():
        (folder / f"test_{name}.py").write_text(f"{PRELUDE}\ndef test_it():\n{textwrap.indent(body, '    ')}\n")


def write_distributed_suite(folder):
    """Write two-rank tests, of which one rank fails, hangs or crashes. Returns the right outcomes."""
    on_rank = "if os.environ['RANK'] == '{}': {}\n"
    write_suite(
        folder,
        a=ALL_REDUCE,
        b_segfault=on_rank.format(1, SEGFAULT) + ALL_REDUCE,
        c_fail=f"{ALL_REDUCE}\n" + on_rank.format(1, FAIL),
        d=ALL_REDUCE,
        e_hang=on_rank.format(0, HANG) + ALL_REDUCE,
        f=ALL_REDUCE,
    )
    (folder / "conftest.py").write_text(DISTRIBUTED_CONFTEST)
    special = {"b_segfault": "crashed", "c_fail": "failed", "e_hang": "timed out"}
    return {f"test_{name}.py": special.get(name, "passed") for name in ["a", "d", "f", *special]}


def run(folder, command=PYTEST, files=("test_*.py",), **settings):
    session = plan_session(files, command, folder, Settings(**{"devices": 1, **settings}))
    session.open()
    while pending := session.pending():
        with session.round() as round_folder:
            Pool(session.suite, pending, round_folder).run()
    return session.close()


def outcomes(summary):
    return {result.file.removeprefix("test_").removesuffix(".py"): str(result.outcome) for result in summary.results}


def notes(folder):
    return (folder / "notes").read_text().splitlines()


def batches(summary):
    return len(list(summary.folder.glob("*/*/batch.json")))


def processes_in(folder):
    """Whatever still runs with that working directory."""
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]
