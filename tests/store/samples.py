"""Checkpoints to upload, and ways to look at and damage what is stored."""

import random
from pathlib import Path

from trainflow.checkpoints import Scanner
from trainflow.store.upload import upload

MIB = 2**20
PART = 5 * MIB
"""S3's smallest part."""

SMALL = {"model.bin": 70_000, "state/rank 0.pt": 1000, "state/empty": 0}
LARGE = {**SMALL, "model.bin": 2 * PART + 12345}


def make_checkpoint(folder, step, sizes=SMALL, seed=0):
    """A complete checkpoint in M4's layout, of random bytes."""
    path = Path(folder, f"opt_step-{step}")
    for name, size in sizes.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(random.Random(f"{seed} {step} {name!r}").randbytes(size))
    (path / "finished-saving").touch()
    return next(checkpoint for checkpoint in Scanner(folder).complete() if checkpoint.step == step)


def publish(store, checkpoint, **options):
    return upload(store, checkpoint.name, checkpoint.step, checkpoint.files, **options)


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stored(store, name):
    """The objects under a name, read without the help of a manifest."""
    return {key.removeprefix(f"{name}/"): store.backend.read(key) for key in store.backend.entries(name)}


def flip_a_bit(store, key):
    content = store.backend.read(key)
    store.backend.write(key, content[:-1] + bytes([content[-1] ^ 1]))
