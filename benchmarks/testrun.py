"""200 test files on 4 and 8 slots, beside equal chunks, pytest-split and pytest-xdist. Then the flow's start-up.

Every contender runs real pytest on files that sleep. So that all twenty runs fit into three minutes they overlap,
and start a few seconds apart.
"""

import contextlib
import hashlib
import io
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flows import server
from tests.support.services import isolate
from trainflow.testrun.pool import Pool
from trainflow.testrun.session import plan_session
from trainflow.testrun.settings import Settings

FILES, SIGMA, TOTAL_SECONDS, APART = 200, 1.5, 320, 5
UNUSED_PLUGINS = "cacheprovider", "hypothesispytest", "anyio", "timeout"
PYTEST = [sys.executable, "-m", "pytest", "-q", *(f"-pno:{name}" for name in UNUSED_PLUGINS)]
PLAIN = [*PYTEST, "-pno:xdist", "-pno:xdist.looponfail", "-pno:pytest-split"]
# The xdist controller runs no tests, so it is spared the start-up.
CONFTEST = """
import time

def pytest_configure(config):
    if hasattr(config, "workerinput") or not getattr(config.option, "numprocesses", None):
        time.sleep({})
"""


def write_suite(folder, startup):
    generator = random.Random(0)
    draws = [generator.lognormvariate(0, SIGMA) for _ in range(FILES)]
    durations = {f"test_{n:03}.py": draw * TOTAL_SECONDS / sum(draws) for n, draw in enumerate(draws)}
    folder.mkdir()
    (folder / "pytest.ini").touch()
    (folder / "conftest.py").write_text(CONFTEST.format(startup))
    for file, seconds in durations.items():
        (folder / file).write_text(f"import time\n\ndef test_it():\n    time.sleep({seconds})\n")
    (folder / ".test_durations").write_text(json.dumps({f"{file}::test_it": s for file, s in durations.items()}))
    together(folder, [[*PLAIN, "--collect-only"]])  # Compiles the files, so that no contender has to.
    return durations


def together(folder, commands):
    processes = [subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) for command in commands]
    assert [process.wait() for process in processes] == [0] * len(commands)


def equal_chunks(folder, slots):
    files = sorted((path.name for path in folder.glob("test_*.py")), key=lambda f: hashlib.md5(f.encode()).digest())
    size = FILES // slots
    together(folder, [[*PLAIN, *files[start : start + size]] for start in range(0, FILES, size)])


def pytest_split(folder, slots):
    split = [*PYTEST, "-pno:xdist", "-pno:xdist.looponfail", "--splitting-algorithm=least_duration"]
    together(folder, [[*split, f"--splits={slots}", f"--group={group + 1}"] for group in range(slots)])


def xdist(folder, slots):
    together(folder, [[*PYTEST, "-pno:pytest-split", f"-n{slots}", "--dist=loadfile"]])


def no_history(folder, slots, state="first"):
    session = plan_session(["test_*.py"], PLAIN, folder, Settings(devices=slots, state_dir=f"{state}-{slots}"))
    session.open()
    with session.round() as round_folder:
        Pool(session.suite, session.pending(), round_folder).run()
    assert session.close().ok


def with_history(folder, slots):
    (folder / f"second-{slots}").mkdir()
    shutil.copy(folder / "first-8/history.json", folder / f"second-{slots}")
    no_history(folder, slots, "second")


def race(folders):
    """Seconds by contender, slots and start-up. The 8-slot runs without history go first, and record it."""
    peers = equal_chunks, pytest_split, xdist
    entries = [(no_history, 8), (no_history, 4), *((peer, 4) for peer in peers), (equal_chunks, 8)]
    entries += [(with_history, 4), (with_history, 8), (pytest_split, 8), (xdist, 8)]
    runs = {}

    def timed(contender, folder, slots):
        began = time.monotonic()
        contender(folder, slots)
        return time.monotonic() - began

    with contextlib.redirect_stdout(io.StringIO()), ThreadPoolExecutor(20) as threads:
        for contender, slots in entries:
            for startup, folder in folders.items():
                if contender is with_history:
                    runs[no_history, 8, startup].result()
                runs[contender, slots, startup] = threads.submit(timed, contender, folder, slots)
                time.sleep(APART)
    return {key: run.result() for key, run in runs.items()}


def flow_overhead(folder):
    """Seconds from the call to the first test command, and to the exit, on a warm server."""
    call = [
        sys.executable,
        "-m",
        "flows.test_parallel",
        "--working-dir",
        folder,
        "--files",
        "test_000.py",
        "--devices=1",
    ]
    began = time.time()
    subprocess.run([*call, "--", "touch", "started"], check=True, capture_output=True)
    return (folder / "started").stat().st_mtime - began, time.time() - began


def check(holds):
    return "met" if holds else "MISSED"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        isolate(Path(scratch, "home"))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        folders = {startup: Path(scratch, f"startup-{startup}") for startup in (0, 1)}
        durations, _ = [write_suite(folder, startup) for startup, folder in folders.items()]
        load = os.getloadavg()[0]
        seconds = race(folders)
        print(f"{FILES} files, {TOTAL_SECONDS} s in all, the longest {max(durations.values()):.1f} s; load {load:.1f}")
        contenders = with_history, no_history, equal_chunks, pytest_split, xdist
        print("slots  start-up  bound " + "".join(f"{contender.__name__:>16}" for contender in contenders))
        for slots, startup in (4, 0), (4, 1), (8, 0), (8, 1):
            bound = startup + max(TOTAL_SECONDS / slots, *durations.values())
            warm, cold, *peers = times = [seconds[contender, slots, startup] for contender in contenders]
            print(
                f"{slots:5} {startup:7} s {bound:4.0f} s "
                + "".join(f"{taken:8.1f} s {taken / bound:4.2f}x" for taken in times)
                + f"\n    with history: within 1.05x {check(warm <= 1.05 * bound)}, no later than any peer "
                + f"{check(warm <= min(peers))}; without: no later than equal chunks {check(cold <= peers[0])}"
            )
        try:
            server.start()
            first, whole = map(statistics.median, zip(*(flow_overhead(folders[0]) for _ in range(3)), strict=True))
        finally:
            server.stop()
        print(f"The flow starts its first command after {first:.1f} s (under 6 s: {check(first < 6)}),", end=" ")
        print(f"and adds {whole:.1f} s in all; load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
