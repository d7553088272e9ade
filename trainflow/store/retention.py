"""Which local checkpoints may go. Nothing here deletes from the store."""

import secrets
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trainflow import disk
from trainflow.checkpoints import Checkpoint, CheckpointGone, Scanner
from trainflow.errors import InputError, TrainflowError
from trainflow.store.content import LocalFile
from trainflow.store.damage import check_upload, read_manifest
from trainflow.store.errors import Archived, Overtaken, SourceChanged
from trainflow.store.manifest import DamagedRecord, escape, export_name
from trainflow.store.run_store import RunStore
from trainflow.store.verify import differing

_ABSENT = "it is not in the store"


@dataclass(frozen=True)
class PruneDecision:
    """Whether one local checkpoint goes, and why."""

    checkpoint: str
    step: int
    delete: bool
    reason: str
    size: int = 0
    """The bytes that deleting it frees."""
    in_doubt: bool = False
    """It stays only because the store could not be shown to have it."""
    damaged: str = ""
    """The name of its upload, or its export's, that the store was found to have no longer whole."""
    unchecked: bool = False
    """The store did not answer, or refused to."""


class _Doubt(NamedTuple):
    """Why the store cannot stand in for local files."""

    reason: str
    damaged: str = ""
    unchecked: bool = False


def kept_by_policy(checkpoints: Sequence[Checkpoint], keep_last: int | None, keep_every: int | None) -> dict[str, str]:
    """Why each checkpoint stays whatever the store holds. They come oldest first."""
    if not keep_last and not keep_every:
        return {checkpoint.name: "retention is off" for checkpoint in checkpoints}
    kept = {
        one.name: f"its step is a multiple of {keep_every}"
        for one in checkpoints
        if keep_every and not one.step % keep_every
    }
    if keep_last:
        kept |= {checkpoint.name: f"one of the newest {keep_last}" for checkpoint in checkpoints[-keep_last:]}
    return kept | {checkpoint.name: "the newest" for checkpoint in checkpoints[-1:]}


def prune(
    scanner: Scanner,
    store: RunStore,
    *,
    keep_last: int | None,
    keep_every: int | None,
    needed: Mapping[str, str] | None = None,
    among: Collection[str] | None = None,
    listed: Collection[str] | None = None,
    exports: Path | None = None,
    preview: bool = False,
) -> list[PruneDecision]:
    """Delete the checkpoints that the policy lets go, no one needs, and the store has whole, each with its export.

    Args:
        needed: Why each of these stays.
        among: The only ones that may go, where `needed` was worked out for no others.
        listed: The manifests that the store is known to have. It is not asked about any other.
    """
    checkpoints = [one for one in scanner.complete() if one.written_ns is None]  # Nothing piles up of a rolling one.
    kept = {**(needed or {}), **kept_by_policy(checkpoints, keep_last, keep_every)}
    if among is not None:
        kept = {one.name: "it has not been looked at yet" for one in checkpoints if one.name not in among} | kept
    decisions = []
    for checkpoint in checkpoints:
        name, size, doubt = checkpoint.name, 0, None
        try:
            reason = kept.get(name)
            if not reason and listed is not None and escape(name) not in listed:
                reason = _ABSENT
            if not reason:
                files = checkpoint.files()
                # A damaged export is mended from its checkpoint.
                if doubt := _doubt(store, name, files, listed) or _doubt_of_export(store, name, listed):
                    reason = doubt.reason
                elif checkpoint.files() != files:
                    reason = "it changed just now"
            if not reason:
                size = _size(files)
                if not preview:
                    scanner.delete(checkpoint)
                size += _prune_export(store, name, exports / name, preview) if exports else 0
        except CheckpointGone:
            continue
        except OSError as error:
            reason = f"it cannot be deleted: {error}"
        in_doubt = bool(reason) and name not in kept
        decision = PruneDecision(name, checkpoint.step, not reason, reason or "the store has it whole", size, in_doubt)
        decisions.append(replace(decision, damaged=doubt.damaged, unchecked=doubt.unchecked) if doubt else decision)
    return decisions


def _doubt(
    store: RunStore, name: str, files: Mapping[str, Path], listed: Collection[str] | None = None
) -> _Doubt | None:
    """The store is asked now: no record of ours is reason enough to delete."""
    try:
        if not (manifest := read_manifest(store, name)):
            return _Doubt(_ABSENT, damaged=name if listed else "")
        store.require_apart(name, files.items())
        sources = {file: LocalFile.at(path) for file, path in files.items()}
        if others := sorted(sources.keys() - manifest.files.keys()) or differing(manifest, sources):
            return _Doubt(f"the store does not have this {others[0]}")
        for file, problem in check_upload(store, manifest).items():
            return _Doubt(f"in the store, {file} {problem}", damaged=name)
        for source in sources.values():
            source.require_unchanged()
    except TrainflowError as error:
        reason = f"the store could not vouch for it: {error}"
        if isinstance(error, Archived):
            return _Doubt("in the store it is archived, and cannot be read")
        if isinstance(error, DamagedRecord):
            return _Doubt(reason, damaged=name)
        return _Doubt(reason, unchecked=not isinstance(error, SourceChanged | Overtaken | InputError))
    return None


def _doubt_of_export(store: RunStore, checkpoint: str, listed: Collection[str] | None) -> _Doubt | None:
    name = export_name(checkpoint)
    if listed is not None and escape(name) not in listed:
        return None
    doubt = _doubt(store, name, {}, listed)
    if not doubt or (listed is None and doubt.reason == _ABSENT):
        return None
    return doubt._replace(reason=f"of its export: {doubt.reason}")


def _prune_export(store: RunStore, name: str, folder: Path, preview: bool) -> int:
    files = {str(path.relative_to(folder)): path for path in disk.glob(folder, "**/*") if not disk.is_dir(path)}
    if not files or disk.is_symlink(folder) or _doubt(store, export_name(name), files):
        return 0
    size = _size(files)
    if not preview:
        with suppress(OSError):
            shutil.rmtree(folder.rename(folder.with_name(f".trainflow-deleting-{secrets.token_hex(4)}")))
    return size


def _size(files: Mapping[str, Path]) -> int:
    return sum(path.stat().st_size for path in files.values())
