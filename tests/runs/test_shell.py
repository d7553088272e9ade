"""`trainflow shell`, through a real terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.waiting import wait_for
from trainflow.config.resources import Resources
from trainflow.jobs.watch import Phase
from trainflow.shell.request import for_one_rank, srun_flags

DEBUGGED = """
import os, pathlib, sys
resumed = os.environ["TRAINFLOW_RESUME_STEP"]
breakpoint()
sys.exit(7)
"""
# It resumes from the one file that it overwrites, in a folder that its command names.
ROLLING = """
import pathlib, sys, zipfile
file = pathlib.Path(sys.argv[1], "ckpt.pt")
step = int(zipfile.ZipFile(file).read("step")) + 1 if file.exists() else 1
with zipfile.ZipFile(file, "w") as saved:
    saved.writestr("step", str(step))
pathlib.Path(sys.argv[2]).write_text(f'{{"step": {step}, "loss": 1}}\\n')
print("saved", step)
"""
WRITES = """
import os, pathlib, sys
from trainflow.node import read_only
top = pathlib.Path(sys.argv[2])
try:
    getattr(read_only, sys.argv[1])([top / "run"], top / "run/own")
except OSError:
    sys.exit(77)
file = top / "run/file"
tries = {
    "write": lambda: file.write_text("x"), "truncate": lambda: os.truncate(file, 0), "delete": file.unlink,
    "make": (top / "run/new").mkdir, "move": lambda: file.rename(top / "other/file"), "read": file.read_text,
    "through a link": lambda: (top / "run/own/link").write_text("x"),
    "own": (top / "run/own/new").touch, "other": (top / "other/new").touch,
}
for name, act in tries.items():
    try:
        act()
        print(name)
    except OSError:
        pass
"""


class Terminal:
    def __init__(self, *arguments):
        self.master, slave = pty.openpty()
        command = [sys.executable, "-m", "flows.cli", "shell", *map(str, arguments)]
        self.process = subprocess.Popen(command, preexec_fn=lambda: self._log_in(slave))
        os.close(slave)
        self.screen = ""

    @staticmethod
    def _log_in(slave):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.login_tty(slave)

    def read(self):
        with suppress(OSError):
            while select.select([self.master], [], [], 0.05)[0] and (chunk := os.read(self.master, 2**16)):
                self.screen += chunk.decode(errors="replace")
        return self.screen

    def expect(self, pattern):
        return wait_for(lambda: re.search(pattern, self.read()), pattern)

    def type(self, text):
        os.write(self.master, text.encode())

    def wait(self):
        wait_for(lambda: self.read() is not None and self.process.poll() is not None, "the shell's end")
        return self.process.returncode


@pytest.fixture
def terminal():
    opened = []
    yield lambda *arguments: opened.append(Terminal(*arguments)) or opened[-1]
    for one in opened:
        print(one.read())
        os.close(one.master)
        one.process.kill()
        one.process.wait()


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def finished(project):
    project.submit()
    assert project.await_end().phase is Phase.FINISHED


def test_breakpoint_works_beside_a_live_job_which_notices_nothing(anywhere, terminal):
    (anywhere.folder / "debugged.py").write_text(DEBUGGED)
    anywhere.script(hold=3)
    trainer = {"env": {"LR": "{params.lr}"}, "params": {"lr": 0.5}}
    anywhere.configure(trainer=trainer, resources={"setup": ["export FROM_SETUP=yes"], "srun_args": ["env", "BY=srun"]})
    anywhere.submit()
    anywhere.await_rest()
    (anywhere.folder / "version.txt").write_text("two")
    before = contents(anywhere.run_dir / "checkpoints", anywhere.run_dir / "code")

    shell = terminal(anywhere.run_dir)
    shell.expect(r"(?s)-S toy_trainer\.py.*\(toy-shell\) \$ ")
    shell.type('echo "<$RANK $WORLD_SIZE $LR $FROM_SETUP $(cat version.txt) $BY>"; echo edited >version.txt\n')
    shell.expect(f"<0 1 0.5 yes one {'srun' * (anywhere.settings['resources']['executor'] == 'slurm')}>")
    shell.type("echo sleep$((1 + 1)); sleep 600\n")
    shell.expect("sleep2")
    wait_for(lambda: shell.type("\x03") or shell.read().count("(toy-shell) $") > 2, "the prompt after Ctrl-C")
    shell.type('rm -r "$TRAINFLOW_RESUME_FROM"; "$TRAINFLOW_PYTHON" debugged.py; exit $?\n')
    shell.expect(r"\(Pdb\)")
    shell.type("p 'resumed ' + resumed\n")
    shell.expect("'resumed 2'")
    assert anywhere.status().phase is Phase.RUNNING
    shell.type("c\n")
    assert shell.wait() == 7

    assert contents(anywhere.run_dir / "checkpoints", anywhere.run_dir / "code") == before
    assert not list(anywhere.run_dir.glob(".trainflow/shells/*"))
    anywhere.script(hold=None)
    assert anywhere.await_end().phase is Phase.FINISHED
    assert [anywhere.jobs.last(kind) for kind in ("submission", "claim", "attempt")] == [1, 1, 1]


def test_queued_shell_says_why_and_leaves_no_job_after_ctrl_c(on_slurm, slurm, terminal, trainflow_cli):
    finished(on_slurm)
    done = trainflow_cli("shell", on_slurm.run_dir, "--set", "resources.partition=none", "--", "true")
    assert done.returncode == 2 and "Slurm did not start the shell" in done.stderr
    assert (
        trainflow_cli("shell", on_slurm.run_dir, "--", "sh", "-c", "exit $SLURM_NTASKS$SLURM_NNODES").returncode == 11
    )
    slurm.run("sbatch", "--exclusive", "-w", "127.0.0.1", "--output=/dev/null", "--wrap", "sleep 600")
    wait_for(lambda: list(slurm.queue().values()) == ["RUNNING"])
    shell = terminal(on_slurm.run_dir, "--set", "resources.nodelist=127.0.0.1")
    shell.expect(r"waits in the queue \(\w+")
    assert trainflow_cli("shell", on_slurm.run_dir, "--local", "--", "true").returncode == 0
    shell.type("\x03")
    assert shell.wait() == 130
    wait_for(lambda: list(slurm.queue().values()) == ["RUNNING"])


def test_trainer_with_its_folder_written_out_resumes_and_overwrites_only_a_copy(project, trainflow_cli, tmp_path):
    outside, curve = tmp_path / "outside", project.folder / "curve.jsonl"
    (project.folder / "rolling.py").write_text(ROLLING)
    trainer = {"command": ["{python}", "rolling.py", str(outside), "{params.log}"]}
    project.configure(trainer=trainer | {"params": {"log": "{config_dir}/curve.jsonl"}})
    project.configure(checkpoints={"dir": str(outside)}, metrics={"jsonl": str(curve)})
    finished(project)
    before = contents(outside), curve.read_text()
    done = trainflow_cli("shell", project.run_dir, "--train", "--keep")
    assert (done.returncode, done.stdout) == (0, "saved 2\n"), done.stderr
    assert (contents(outside), curve.read_text()) == before
    assert len(list(project.run_dir.glob(".trainflow/shells/*/metrics/curve.jsonl"))) == 1


def test_path_that_no_setting_shows_cannot_be_written_nor_a_linked_checkpoint(project, trainflow_cli, monkeypatch):
    finished(project)
    monkeypatch.setattr("trainflow.shell.scratch.LARGEST_COPY", 0)
    if "NOT read-only" in trainflow_cli("shell", project.run_dir, "--", "true").stderr:
        pytest.skip("needs user namespaces or Landlock")
    before = contents(project.run_dir)
    script = """f="$TRAINFLOW_RESUME_FROM/unwrapped_model/config.json"; test -L "$f" && cat "$f"; echo x >"$f"
        touch "$TRAINFLOW_HEARTBEAT" && rm -r "$0/checkpoints" "$0/code" "$0/jobs" "$0/logs\""""
    done = trainflow_cli("shell", project.run_dir, "--", "sh", "-c", script, project.run_dir)
    assert (done.returncode, done.stdout) == (1, "{}") and contents(project.run_dir) == before


@pytest.mark.parametrize("way", ["by_mounts", "by_landlock"])
def test_each_way_stops_every_write_and_nothing_else(tmp_path, way):
    for name in "run/own", "other":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "run/file").write_text("kept")
    (tmp_path / "run/own/link").symlink_to(tmp_path / "run/file")
    done = subprocess.run([sys.executable, "-c", WRITES, way, tmp_path], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this machine lacks it")
    assert done.stdout.splitlines() == ["read", "own", "other"], done.stderr


def test_printed_command_can_be_pasted_and_shows_no_secret(project, trainflow_cli):
    words = ["it's $(id)", "", "--hf-token=in-command1", "--password={params.password}", "{run_id}"]
    command = ["{python}", "-c", "import sys; print(sys.argv[1:])", *words]
    project.configure(trainer={"command": command, "params": {"password": "a b"}, "start_args": ["--new"]})
    [run] = project.submit()
    project.await_end()
    said = trainflow_cli("shell", project.run_dir, "--", "true").stderr
    line = said.partition("The trainer's command:")[2].strip()
    assert "in-command1" not in said and "a b" not in line
    *given, run_id, new = eval(trainflow_cli("shell", project.run_dir, "--", "bash", "-c", line).stdout)
    assert [*given, new] == [*words[:3], "--password=a b", "--new"] and run_id != run.id


def test_status_is_the_commands_and_bad_input_is_explained(project, trainflow_cli):
    finished(project)
    (project.folder / "version.txt").write_text("two")

    def shell(*arguments):
        done = trainflow_cli("shell", project.config, *arguments)
        return done.returncode, done.stdout

    assert shell("--new-code", "--", "cat", "version.txt") == (0, "two")
    assert shell("--", "printf", "%s,", "--help", "--", "{rank}", "--local") == (0, "--help,--,{rank},--local,")
    assert shell("--", "sh", "-c", "kill -9 $$")[0] == 137 and shell("--", "no-such-program")[0] == 127
    for bad in ["--time", "soon"], ["--train", "--", "true"], ["--set", "resources.setup=['false']"]:
        assert shell(*bad) == (2, "")
    assert not list(project.run_dir.glob(".trainflow/shells/*"))


@pytest.mark.parametrize(
    ("resources", "flags"),
    [
        (
            {"nodes": 4, "gpus_per_node": "a100:8", "mem": "800G", "cpus_per_task": 12, "time": "2-0", "qos": "q"},
            "gpus-per-node=a100:1 qos=q nodes=1 ntasks-per-node=1 cpus-per-task=12 mem=100G time=60",
        ),
        (
            {"tasks_per_node": 1, "cpus_per_task": 96, "mem": 0, "sbatch": {"gres": "gpu:8", "exclusive": True}},
            "nodes=1 ntasks-per-node=1 cpus-per-task=12 time=60 gres=gpu:1",
        ),
        ({"gpus": 16, "mem_per_gpu": "9G", "time": 5}, "gpus-per-task=1 ntasks=1 mem-per-gpu=9G time=5"),
    ],
)
def test_resources_are_cut_down_to_one_rank(resources, flags):
    small = for_one_rank(Resources(executor="slurm", **resources), None)
    assert srun_flags(small) == ["--export=ALL", *(f"--{flag}" for flag in flags.split())]
