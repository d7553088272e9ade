"""A project around the trainer that knows nothing of trainflow."""

import os
import pickle
import shutil
import signal
import zipfile

from tests.support.project import HERE
from tests.support.waiting import wait_for
from trainflow.runs.run import Run


def use_plain_trainer(project, saves="ckpt.pt", *arguments, resumes=True, layout="auto"):
    shutil.copy(HERE / "plain_trainer.py", project.folder)
    places = ["--home={config_dir}", "--out={checkpoint_dir}", f"--saves={saves}"]
    trainer = {"command": ["{python}", "-S", "plain_trainer.py", *places, *arguments]}
    project.configure(trainer=trainer | {"resume_args": ["--resume", "{resume_from}"] * resumes})
    project.configure(checkpoints={"layout": layout})


def names(project):
    return [checkpoint.name for checkpoint in Run.open(project.run_dir).scanner().complete()]


def advance(project, step):
    """Let it save the steps up to this one, each once the last has been kept."""
    for one in range(1, step + 1):
        if not project.events("holding", step=one + 1):
            project.script(hold=one + 1)
            project.await_hold(step=one + 1)
        wait_for(lambda one=one: any(name.endswith(f"@{one}") for name in names(project)), f"step {one} to be kept")


def kill_trainer(project):
    os.kill(project.events("holding", rank=0)[-1]["pid"], signal.SIGKILL)


def state_in(path):
    with zipfile.ZipFile(path / "state.pt" if path.is_dir() else path) as archive:
        return pickle.loads(archive.read("archive/data.pkl"))
