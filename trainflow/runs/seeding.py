"""Giving a run the checkpoint that it is to start from."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.advice import option
from trainflow.checkpoints import Checkpoint, CheckpointGone, Scanner, identify
from trainflow.checkpoints.aside import split_repeat
from trainflow.checkpoints.checkpoint import SLASH
from trainflow.errors import InputError
from trainflow.runs.run import Origin, Run, read_identity
from trainflow.store.manifest import Manifest
from trainflow.store.run_store import RunStore


def local_origin(origin: Origin) -> Checkpoint | None:
    if not read_identity(Path(origin.folder)):
        return None
    checkpoints = Run.open(Path(origin.folder)).scanner().complete(ended=True)
    return next((checkpoint for checkpoint in reversed(checkpoints) if checkpoint.step == origin.step), None)


def stored_origin(origin: Origin, store: RunStore) -> Manifest:
    folder = Path(origin.folder)
    return stored_step(option("--from"), origin.step, store, Run.open(folder) if read_identity(folder) else None)


def stored_step(asker: str, step: int | None, store: RunStore, run: Run | None = None) -> Manifest:
    """The checkpoint of this step, or else the newest. `run` is the one whose store it is, if that is known."""
    scanner = run and run.scanner()
    local = scanner.complete(ended=True) if scanner else []
    set_aside = scanner.set_aside if scanner else store.set_aside()
    manifests = [one for one in store.manifests(exports=False) if one.name not in set_aside]
    if found := [manifest for manifest in manifests if step in (None, manifest.step)]:
        return found[-1]
    steps = sorted({*(one.step for one in local), *(one.step for one in manifests)})
    near = sorted(sorted(steps, key=lambda other: abs(other - (step or 0)))[:10])
    choice = f"The nearest are {', '.join(map(str, near))}." if near else "It has none at all."
    wanted = "checkpoint" if step is None else f"checkpoint of step {step}"
    where = f"{run.folder} has no {wanted}, here or in its store" if run else f"{store.url} has no {wanted}"
    raise InputError(f"{asker}: {where}. {choice}")


def copy_in(checkpoint: Checkpoint, run: Run, copy: Callable[[Path, Path], object] = shutil.copy2) -> Checkpoint:
    """By default a real copy: a trainer that saves in place would write through a link into the other run."""
    scanner = run.scanner()
    staged = scanner.directory / ".trainflow-copying"
    shutil.rmtree(staged, ignore_errors=True)
    for name, path in checkpoint.files().items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        copy(path, staged / name)
    checkpoint.require_present()
    return scanner.install(staged, split_repeat(checkpoint.name)[0])


def init_folder(run: Run, source: str, name: str) -> Path:
    """`init_from` may be corrected, to a checkpoint that has the same name in another run or store."""
    digest = hashlib.sha256(os.fsencode(f"{source}/{name}")).hexdigest()[:8]
    return run.folder / "init" / digest / split_repeat(Path(name).name)[0]


def link_init(checkpoint: Checkpoint, run: Run) -> Path:
    """Give a run the checkpoint that it only reads. Hard links take no room, and outlast the original's pruning."""
    folder = init_folder(run, str(checkpoint.directory), checkpoint.name)
    staged = folder.with_name(f".{secrets.token_hex(4)}")
    try:
        for name, path in checkpoint.files().items():
            disk.make_folder((staged / name).parent)
            _link_or_copy(path, staged / name, is_overwritten=checkpoint.written_ns is not None)
        checkpoint.require_present()
        if not disk.exists(folder):
            staged.rename(folder)
    except FileNotFoundError:
        raise CheckpointGone(f"{checkpoint.path} was deleted.") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return point_at_init(folder)


def point_at_init(folder: Path) -> Path:
    """Write the pointer that its trainer loads by, if any. Returns the folder, or the file that it is named for."""
    if disk.is_file(file := folder / Path(re.sub(r"@\d+$", "", folder.name).replace(SLASH, "/")).name):
        return file
    Scanner(folder.parent).make_newest(Checkpoint(folder.name, _step_of(folder), folder, "unknown"))
    return folder


def _step_of(folder: Path) -> int:
    with suppress(InputError):
        return identify(folder).step
    return 0


def _link_or_copy(source: Path, dest: Path, *, is_overwritten: bool) -> None:
    if not is_overwritten:
        with suppress(OSError):  # It is on another disk, or another user's.
            dest.hardlink_to(source.resolve())
            return
    shutil.copy2(source, dest)
