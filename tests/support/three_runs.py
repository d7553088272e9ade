"""What a user may come back to: a run that has crashed, one that is queued, and one whose uploads fail."""

import os
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

from tests.support.project import Project

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"


@contextmanager
def three_runs(folder, slurm):
    """Their projects, not launched yet. Unlinking `blocker` mends the store."""
    with ExitStack() as stack:
        runs = {}
        for name, executor in ("large", "local"), ("small", "slurm"), ("long", "local"):
            runs[name] = project = stack.enter_context(closing(Project(folder / name, executor)))
            project.configure(name=name)
            project.run_dir = project.folder / "runs" / name
            project.jobs = type(project.jobs)(project.run_dir)
        crashed, queued, uploading = runs.values()
        crashed.configure(resources={"tasks_per_node": 2}, recovery={"max_failures": 1, "fall_back": 0})
        crashed.script(hold=3, crash={"step": 3, "rank": 1, "error": OUT_OF_MEMORY})
        queued.configure(resources={"time": "1h"})
        slurm.run("sbatch", "-N", "2", "--exclusive", "-t", "150", "-o", os.devnull, "--wrap", "sleep 9000")
        uploading.script(hold=2)
        uploading.configure(store={"retries": 0})
        blocker = uploading.folder / "store" / "long" / "opt_step-1"
        blocker.parent.mkdir(parents=True)
        blocker.touch()  # A file, where the upload needs a folder.
        yield SimpleNamespace(crashed=crashed, queued=queued, uploading=uploading, blocker=blocker)
