"""Taking an upload out of the store on purpose, so that a kill at any point leaves no manifest over missing bytes.

1. `manifests/NAME.thinning` is written, with the upload's files.
2. The pins are read. Whoever pins writes first and then looks for that record, so one of the two sees the other.
3. The manifest is deleted. From here on the upload is thinned. Up to here, the next thinning withdraws the record.
4. The objects are deleted.
5. `manifests/NAME.thinned` takes the record's place, and keeps the upload from being sent again.

One run is thinned by one process at a time, which is its caller's to see to.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from trainflow import disk
from trainflow.checkpoints import Checkpoint, Scanner
from trainflow.checkpoints.aside import SetAside
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.store.damage import remove_mark
from trainflow.store.errors import StoreError
from trainflow.store.folder import Folder
from trainflow.store.manifest import DamagedRecord, Manifest, encode, escape, is_inside
from trainflow.store.pins import why_pinned
from trainflow.store.removing import delete_or_empty, remove_empty_folders
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify
from trainflow.store.workers import Progress


@dataclass(frozen=True)
class ThinnedUpload:
    """What is remembered of one."""

    name: str
    step: int
    files: Mapping[str, tuple[int, int]]
    """The size and the modification time of each."""
    thinned: str
    """When, in ISO 8601."""
    published: str
    """As its manifest said, which tells that one from a later."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        files = {name: (file.digest.size, file.mtime_ns) for name, file in manifest.files.items()}
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(manifest.name, manifest.step, files, now, manifest.published)

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())

    @property
    def saved(self) -> float:
        """When the last of its files was written."""
        return max(mtime_ns for _, mtime_ns in self.files.values()) / 1e9

    @property
    def sizes(self) -> dict[str, int]:
        """By key."""
        return {escape(f"{self.name}/{file}"): size for file, (size, _) in self.files.items()}

    def was_of(self, checkpoint: Checkpoint) -> bool:
        """Whether it had all these files. Otherwise this is another checkpoint, which was saved under its name."""
        try:
            stats = {name: disk.afresh(Path.stat, path) for name, path in checkpoint.files().items()}
        except (TrainflowError, OSError):
            return False
        return all(self.files.get(name) == (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())

    def to_json(self) -> dict[str, Any]:
        files = {name: {"size": size, "mtime_ns": mtime_ns} for name, (size, mtime_ns) in sorted(self.files.items())}
        times = {"published": self.published, "thinned": self.thinned}
        return {"name": self.name, "step": self.step, **times, "files": files}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        files = {name: (int(file["size"]), int(file["mtime_ns"])) for name, file in fields["files"].items()}
        if not files or not all(map(is_inside, [fields["name"], *files])):
            raise ValueError("it lists no files, or some outside its folder")
        return cls(fields["name"], int(fields["step"]), files, str(fields["thinned"]), str(fields.get("published", "")))


def thin_upload(
    store: RunStore, manifest: Manifest, why_keep: Callable[[], str | None], progress: Progress | None = None
) -> str | None:
    """Returns None once it is gone, or why it stays. `why_keep` is asked when no later pin can pass unnoticed."""
    name, record = manifest.name, ThinnedUpload.of(manifest)
    _require_no_links(store, record)
    store.backend.write(store.thinning_key(name), encode(record.to_json()))
    try:
        if not (reason := why_keep() or _why_changed(store, manifest)):
            _delete(store, store.manifest_key(name))
    except TrainflowError:
        with suppress(TrainflowError):
            withdraw(store, name)
        raise
    if reason:
        delete_or_empty(store.backend, store.thinning_key(name))
    else:
        _sweep(store, record, progress)
    return reason


def withdraw(store: RunStore, name: str) -> bool:
    """End a thinning that has not got as far as the manifest. Returns False where it has."""
    if has_manifest := bool(store.manifest_tag(name)):
        delete_or_empty(store.backend, store.thinning_key(name))
    return has_manifest


def finish(store: RunStore, name: str, progress: Progress | None = None) -> ThinnedUpload | None:
    """Go on with a thinning that was cut short. None where that had deleted nothing, and the upload stands."""
    with suppress(DamagedRecord):
        if record := _read(store, store.thinning_key(name), name):
            _drop_late_manifest(store, record)
    if withdraw(store, name):
        return None
    try:
        record = _read(store, store.thinning_key(name), name)
    except DamagedRecord as error:
        raise DamagedRecord(f"{error} Delete what is left under {store.url_of(name)}, and then that record.") from None
    if record:
        _require_no_links(store, record)
        _sweep(store, record, progress)
    return record


def read_thinned(store: RunStore, name: str) -> ThinnedUpload | None:
    """None unless a record that can be read says so, and there is no manifest."""
    with suppress(DamagedRecord):
        # In the order of their writing, or a thinning that ends in between would show in neither.
        record = _read(store, store.thinning_key(name), name) or _read(store, store.thinned_key(name), name)
        return record if record and not store.manifest_tag(name) else None
    return None


def stays_out(store: RunStore, checkpoint: Checkpoint) -> bool:
    """Whether these very files were thinned, and no pin has asked for them since."""
    record = read_thinned(store, checkpoint.name)
    return record is not None and record.was_of(checkpoint) and not why_pinned(store.backend, checkpoint.step)


def reopen(store: RunStore, name: str) -> None:
    """Before files are sent under a name. A thinning that has not ended would take them for its own."""
    if store.has(store.thinning_key(name)):
        raise TransientError(
            f"{store.url_of(name)} is being thinned, so nothing can be uploaded under that name yet. "
            "If no flow is at that, finish it with `trainflow prune RUN --yes`."
        )
    if store.has(store.thinned_key(name)):
        delete_or_empty(store.backend, store.thinned_key(name))


def set_thinned_aside(store: RunStore, scanner: Scanner, after: int, reason: str, attempt: int = 0) -> None:
    """When a run goes back to step `after`. The scores and the exports of later ones must pass for no new save's."""
    names = [name for name in store.listing().thinned if "/" not in name]
    with store.backend.workers() as workers:
        found = workers.files(lambda name: _name_and_step(store, name), names)
    for name, step in filter(None, found):
        here = step > after and any(one.name == name for one in scanner.complete(ended=True))
        if step > after and not here and not scanner.aside.has(name):
            scanner.aside.add(SetAside(name, step, reason, attempt))


def _name_and_step(store: RunStore, name: str) -> tuple[str, int] | None:
    return (record.name, record.step) if (record := read_thinned(store, name)) else None


def _read(store: RunStore, key: str, name: str) -> ThinnedUpload | None:
    if not store.has(key) or (fields := store.record(key)) is None:
        return None
    try:
        record = ThinnedUpload.from_json(fields)
        if escape(record.name) != escape(name):
            raise ValueError(f"it is the record of {record.name}")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedRecord(f"{store.backend.url_of(key)} is damaged: {error}.") from None
    return record


def _why_changed(store: RunStore, manifest: Manifest) -> str | None:
    present = store.manifest(manifest.name)
    return None if present and present.to_json() == manifest.to_json() else "it was being replaced just now"


def _sweep(store: RunStore, record: ThinnedUpload, progress: Progress | None) -> None:
    """Only what the manifest listed goes. Anything else under that name is someone's own."""
    backend, name, sizes = store.backend, record.name, record.sizes
    left = sorted(sizes.keys() & backend.entries(escape(name)).keys())

    def delete(key: str) -> None:
        _delete(store, key)
        workers.advance(sizes[key])

    with backend.workers(sum(sizes[key] for key in left), progress) as workers:
        workers.files(delete, left)
    remove_empty_folders(backend, sizes)
    _drop_late_manifest(store, record)
    remove_mark(store, name)
    backend.write(store.thinned_key(name), encode(record.to_json()))
    delete_or_empty(backend, store.thinning_key(name))


def _drop_late_manifest(store: RunStore, record: ThinnedUpload) -> None:
    """An upload that was about to commit when the record was written may have done so, over files that then went."""
    with suppress(DamagedRecord):
        standing = store.manifest(record.name)
        if standing and standing.published != record.published and verify(store, standing):
            _delete(store, store.manifest_key(record.name))


def _delete(store: RunStore, key: str) -> None:
    try:
        store.backend.delete(key)
    except StoreError as error:
        raise StoreError(
            f"{store.backend.url_of(key)} cannot be deleted: {str(error).removesuffix('.')}. "
            "Allow deleting there (s3:DeleteObject in a bucket), or unset store.keep_last and store.keep_every."
        ) from error


def _require_no_links(store: RunStore, record: ThinnedUpload) -> None:
    """Through a link, deleting would reach files that are not the store's, such as the checkpoint itself."""
    if not isinstance(store.backend, Folder):
        return
    root = Path(os.path.realpath(store.backend.root))
    for folder in {(root / key).parent for key in record.sizes}:
        if Path(os.path.realpath(folder)) != folder:
            raise InputError(f"{folder} is reached through a link, and nothing is deleted through one. Pin its step.")
