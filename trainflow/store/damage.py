"""Damage that someone has seen in an upload, kept as a mark beside its manifest so that everyone sees it."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from trainflow.errors import TrainflowError
from trainflow.store.errors import Overtaken, StoreError
from trainflow.store.manifest import DamagedRecord, Manifest, encode
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify
from trainflow.store.workers import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DamageMark:
    """What was wrong with an upload when it was last checked."""

    files: Mapping[str, str] = field(default_factory=dict)
    """The problem of each bad file."""
    manifest: str = ""
    """Why its manifest could not be read."""

    def suspects(self, files: Collection[str]) -> set[str]:
        """Those of these files that neither a tag nor a stored checksum speaks for."""
        return set(files) if self.manifest or not self.files else self.files.keys() & files


def read_mark(store: RunStore, name: str) -> DamageMark | None:
    """One that cannot be read still says that something was wrong."""
    try:
        if (fields := store.record(store.mark_key(name))) is None:
            return None
        return DamageMark(dict(fields["files"]), str(fields.get("manifest", "")))
    except (DamagedRecord, KeyError, TypeError, ValueError):
        return DamageMark() if is_marked(store, name) else None


def is_marked(store: RunStore, name: str) -> bool:
    """An empty object is what is left of a mark that could not be deleted."""
    return bool((entry := store.backend.stat(store.mark_key(name))) and entry.size)


def remove_mark(store: RunStore, name: str) -> None:
    """This fails no upload."""
    try:
        if is_marked(store, name):
            try:
                store.backend.delete(store.mark_key(name))
            except StoreError:  # Many a policy allows no deleting.
                store.backend.write(store.mark_key(name), b"")
    except TrainflowError as error:
        log.warning("%s is still marked as damaged, since the mark could not be removed: %s", store.url_of(name), error)


def read_manifest(store: RunStore, name: str) -> Manifest | None:
    """As `RunStore.manifest`, and one that cannot be read is marked."""
    try:
        return store.manifest(name)
    except DamagedRecord as error:
        _write_mark(store, name, DamageMark(manifest=str(error)))
        problem = error
    # Whoever replaced it meanwhile may have looked for a mark before ours was there.
    with suppress(DamagedRecord):
        manifest = store.manifest(name)
        remove_mark(store, name)
        return manifest
    raise problem


def check_upload(
    store: RunStore,
    manifest: Manifest,
    *,
    deep: bool = False,
    suspects: Collection[str] = (),
    progress: Progress | None = None,
    may_be_archived: bool = False,
) -> dict[str, str]:
    """As `verify`, and the upload's mark then says what was found. The files that it named are read in full.

    Raises `Overtaken` where the upload was replaced meanwhile, since its files then say nothing of this manifest.
    Raises `Archived` where nothing else is wrong and a file cannot be read just now, unless it `may_be_archived`.
    """
    name, mark = manifest.name, read_mark(store, manifest.name)
    in_full = {*suspects, *(mark.suspects(manifest.files) if mark else ())}
    problems = verify(store, manifest, deep=deep, in_full=in_full, progress=progress, may_be_archived=may_be_archived)
    if not problems:
        if mark and read_mark(store, name) == mark:  # Another check may have found more meanwhile.
            remove_mark(store, name)
        return problems
    if _stands(store, manifest):
        if mark and mark.files == problems:
            return problems
        newer = read_mark(store, name)
        _write_mark(store, name, DamageMark({**(newer.files if newer and newer != mark else {}), **problems}))
        # An upload removes the mark after it has written its manifest, so one of the two sees the other.
        if _stands(store, manifest):
            return problems
        remove_mark(store, name)
    raise Overtaken(f"{store.url_of(name)} was being replaced while it was checked.")


def is_damaged(store: RunStore, name: str) -> bool:
    """A shallow check of an upload that the store is known to have had, so a missing manifest counts."""
    try:
        manifest = read_manifest(store, name)
        return not manifest or bool(check_upload(store, manifest, may_be_archived=True))
    except DamagedRecord:
        return True


def _stands(store: RunStore, manifest: Manifest) -> bool:
    with suppress(DamagedRecord):
        return (present := store.manifest(manifest.name)) is not None and present.to_json() == manifest.to_json()
    return False


def _write_mark(store: RunStore, name: str, mark: DamageMark) -> None:
    fields = {"seen": datetime.now(UTC).isoformat(timespec="seconds"), "files": dict(mark.files)}
    try:
        store.backend.write(
            store.mark_key(name), encode(fields | {"manifest": mark.manifest} if mark.manifest else fields)
        )
    except TrainflowError as error:
        log.warning("%s is damaged, and that could not be recorded in the store: %s", store.url_of(name), error)
