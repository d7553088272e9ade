"""Giving a run the checkpoint that it is to start from."""

import shutil
from pathlib import Path

from trainflow.checkpoints import Checkpoint
from trainflow.errors import InputError
from trainflow.runs.run import Origin, Run
from trainflow.store.manifest import Manifest
from trainflow.store.run_store import RunStore


def local_origin(origin: Origin) -> Checkpoint | None:
    checkpoints = Run.open(Path(origin.folder)).scanner().complete(ended=True)
    return next((checkpoint for checkpoint in checkpoints if checkpoint.step == origin.step), None)


def stored_origin(origin: Origin, store: RunStore) -> Manifest:
    manifests = store.manifests(exports=False)
    if found := next((manifest for manifest in manifests if manifest.step == origin.step), None):
        return found
    local = Run.open(Path(origin.folder)).scanner().complete(ended=True)
    steps = sorted({*(one.step for one in local), *(one.step for one in manifests)})
    near = sorted(sorted(steps, key=lambda step: abs(step - origin.step))[:10])
    choice = f"The nearest are {', '.join(map(str, near))}." if near else "It has none at all."
    raise InputError(f"--from: {origin.folder} has no checkpoint of step {origin.step}, here or in its store. {choice}")


def copy_in(checkpoint: Checkpoint, run: Run) -> Checkpoint:
    """A real copy: a trainer that saves in place would write through a link into the other run."""
    scanner = run.scanner()
    staged = scanner.directory / ".trainflow-copying"
    shutil.rmtree(staged, ignore_errors=True)
    for name, path in checkpoint.files().items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, staged / name)
    checkpoint.require_present()
    return scanner.install(staged, checkpoint.name)
