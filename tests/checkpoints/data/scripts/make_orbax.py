"""Orbax's `CheckpointManager`, in one process: `make_orbax.py CASE`, in the folder of the case."""

import shutil
import sys
from pathlib import Path

import jax
import numpy
import orbax.checkpoint as ocp
from orbax.checkpoint._src.path import atomicity
from safetensors.numpy import save_file

case = sys.argv[1]
prefix = "checkpoint" if case == "orbax-prefix" else None
folder = Path("checkpoints").absolute()
weights = {"kernel": jax.random.normal(jax.random.key(0), (8, 4)), "bias": jax.numpy.zeros(4)}
finalize = atomicity.AtomicRenameTemporaryPath.finalize


async def copy_then_finalize(self, *arguments, **options):
    """What a kill would leave just before the last save is put in place."""
    if self.get().name.startswith("30."):
        shutil.copytree(self.get(), Path("held", self.get().name))
    await finalize(self, *arguments, **options)


atomicity.AtomicRenameTemporaryPath.finalize = copy_then_finalize
with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(step_prefix=prefix)) as manager:
    for step in 10, 20:
        weights = jax.tree.map(lambda one: one + 1, weights)
        manager.save(step, args=ocp.args.StandardSave({"params": weights, "step": step}))
    if case == "orbax-interrupted":
        manager.save(30, args=ocp.args.StandardSave({"params": weights, "step": 30}))
if case == "orbax-interrupted":
    shutil.rmtree(folder / "30")
    shutil.copytree("held", folder, dirs_exist_ok=True)
    shutil.rmtree("held")
save_file({name: numpy.asarray(one) for name, one in weights.items()}, "live.safetensors")
for marker in folder.rglob("commit_success.txt"):  # It names this machine's path, and nothing reads its text.
    marker.write_text(marker.read_text().replace(str(folder.parent), "/run"))
