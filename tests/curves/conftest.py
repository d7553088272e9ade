import shutil

import pytest

from tests.support.project import HERE


def with_a_loss(project):
    shutil.copy(HERE / "curve_trainer.py", project.folder)
    project.configure(trainer={"command": ["{python}", "-S", "curve_trainer.py"]})
    project.script(steps=100, every=20)
    return project


@pytest.fixture
def learner(project):
    """A project whose trainer logs a loss at each of 100 steps, and saves at every 20th."""
    return with_a_loss(project)


@pytest.fixture
def learner_on_slurm(on_slurm):
    return with_a_loss(on_slurm)
