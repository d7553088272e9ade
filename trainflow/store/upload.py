"""Publish a set of files under a name. The manifest is written last, and only if every byte is there and checked."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from trainflow.advice import option
from trainflow.checkpoints import CheckpointGone
from trainflow.errors import InputError, TrainflowError
from trainflow.export_check import Check
from trainflow.store.backend import Entry
from trainflow.store.content import LocalFile, cut_together
from trainflow.store.damage import check_upload, is_marked, read_manifest, read_mark, remove_mark
from trainflow.store.errors import Conflict, Overtaken, SourceChanged, StoreError, os_errors
from trainflow.store.manifest import EXPORTS, DamagedRecord, Manifest, StoredFile, encode, escape, export_name
from trainflow.store.run_store import RESERVED, RunStore
from trainflow.store.team import Team
from trainflow.store.thinning import reopen
from trainflow.store.transfer import Transfer
from trainflow.store.verify import differing, objects_tag, verify
from trainflow.store.workers import Progress

log = logging.getLogger(__name__)

Files = Callable[[], Mapping[str, Path]]
"""Lists the files by their names in the upload. It is asked again before the commit."""

ABANDONED_AFTER = 24 * 3600
_swept: dict[str, float] = {}
"""When this process last looked for abandoned uploads, by the store's URL."""


@dataclass(frozen=True)
class Upload:
    """What one call of `upload` did."""

    manifest: Manifest
    committed: bool
    """False where it was published already."""
    sent: int = 0
    adopted: int = 0
    """How many files were in the store without a manifest, and proved to be right."""

    def to_json(self) -> dict[str, Any]:
        manifest = self.manifest
        entries = {manifest.key(name): Entry(file.digest.size, file.tag) for name, file in manifest.files.items()}
        facts = {"size": manifest.size, "level": str(manifest.level), "objects": objects_tag(entries)}
        return {"committed": self.committed, **facts, "sent": self.sent, "adopted": self.adopted}


def upload(
    store: RunStore,
    name: str,
    step: int,
    files: Files,
    *,
    force: bool = False,
    progress: Progress | None = None,
    made_with: str = "",
    check: Check | None = None,
    owner: str | None = None,
    team: Team | None = None,
) -> Upload:
    """Safe to repeat, to kill, and to run twice at once. `force` sends every file again, over whatever is there.

    Of a damaged upload, the bad files are sent again. A damaged export is replaced by one that was converted again.
    An export gives the digest of the settings that it was `made_with`, and replaces one that others made.
    Its `check` goes into the manifest. With an `owner`, nothing is committed once the run is another's.
    A `team` has other nodes, which share the reading and the sending.
    """
    if name in RESERVED:
        raise InputError(f"The store needs the name {name} for itself. Rename that checkpoint.")
    team = team or Team()
    try:
        result = _upload(Transfer(store, name, team), step, files, force, progress, made_with, check, owner)
    except Overtaken:
        _withdraw_if_untrue(store, name)
        raise
    except (SourceChanged, CheckpointGone):
        try:
            files()
        except CheckpointGone:
            _tidy(store, name)  # No later upload will resume these parts.
            raise
        raise
    team.journal.clear()
    if result.committed:
        _tidy(store, name)
    return result


def standing(store: RunStore, name: str, files: Files, made_with: str = "") -> Upload | None:
    """The upload of these very files, where that shows without reading any of them."""
    sources = _snapshot(store, name, files)
    with suppress(DamagedRecord):
        if (manifest := store.manifest(name)) and manifest.files.keys() == sources.keys():
            untouched = all(manifest.files[file].came_from(source) for file, source in sources.items())
            if untouched and not _needs_label(manifest, made_with) and not is_marked(store, name):
                return (
                    None if check_upload(store, manifest, may_be_archived=True) else Upload(manifest, committed=False)
                )
    return None


def require_not_taken(store: RunStore, name: str, files: Files) -> None:
    """Refuse where the name stands for another checkpoint than this one, whose export must then not go beside it."""
    with suppress(CheckpointGone, SourceChanged, DamagedRecord):
        if (manifest := store.manifest(name)) and (different := differing(manifest, _snapshot(store, name, files))):
            raise _conflict(store, name, different[0])


def predates(store: RunStore, name: str, files: Files) -> bool:
    """Whether all that is published under this name was written before the last of these files."""
    with suppress(DamagedRecord):
        if manifest := store.manifest(name):
            return written_before(manifest, files)
    return False


def written_before(manifest: Manifest, files: Files) -> bool:
    """Whether all of its files were written before the last of these."""
    written = max(file.mtime_ns for file in manifest.files.values())
    with suppress(CheckpointGone, FileNotFoundError):
        return any(path.stat().st_mtime_ns > written for path in files().values())
    return False


def _conflict(store: RunStore, name: str, file: str) -> Conflict:
    return Conflict(
        f"{store.url_of(name)} is published with other content ({file} differs). "
        f"Publish with {option('--force')} to replace it, or choose another name."
    )


def _upload(
    transfer: Transfer,
    step: int,
    files: Files,
    force: bool,
    progress: Progress | None,
    made_with: str,
    check: Check | None,
    owner: str | None,
) -> Upload:
    store, name = transfer.store, transfer.name
    sources = _snapshot(store, name, files)
    kept: dict[str, StoredFile] = {}
    try:
        old = read_manifest(store, name)
        was_published = old is not None
    except DamagedRecord as error:
        old, was_published = None, True
        if not force and not (kept := _recognized(transfer, sources)):
            if not name.startswith(f"{EXPORTS}/"):
                raise Conflict(f"{error} Publish with {option('--force')} to replace it.") from None
            force = True
    problems = check_upload(store, old, may_be_archived=True) if old and not force else {}
    if old and not force and (reason := _why_replace(transfer, old, sources, made_with, is_damaged=bool(problems))):
        log.warning("%s %s. Replacing it.", store.url_of(name), reason)
        force = True
    if old and not force:
        kept = _still_good(transfer, old, sources, problems)
        if kept.keys() >= sources.keys() | old.files.keys() and not _needs_label(old, made_with):
            return Upload(old, committed=False)
    with store.backend.workers() as workers:
        _, mark, level = workers.together(
            lambda: reopen(store, name),
            # A mark outlasts its manifest, and an object that has rotted still has the checksum that the store kept.
            lambda: None if old and not force else read_mark(store, name),
            lambda: store.backend.level,
        )
    # Files that are only added or mended make the old manifest no less true, so it stands until the new one does.
    if force:
        store.backend.delete(store.manifest_key(name))

    missing = {file: source for file, source in sources.items() if file not in kept}
    damaged = {*problems, *(mark.suspects(missing) if mark else ())}
    done = transfer.get_in(missing, force=force, damaged=damaged, published=was_published, progress=progress)
    # A check tells a manifest from the one before by its content, and a mended one may differ in nothing else.
    now = datetime.now(UTC).isoformat(timespec="microseconds" if was_published else "seconds")
    manifest = Manifest(name, step, level, now, kept | done.files, made_with, check)

    if files().keys() != sources.keys():
        raise SourceChanged(f"Files came or went in {name} during its upload.")
    for source in sources.values():
        source.require_unchanged()
    if owner:
        store.require_free_for(owner)  # Hours may have passed since it was claimed.
    if old and force and not old.is_export and not old.same_bytes(manifest):
        store.backend.delete(store.manifest_key(export_name(name)))  # It was made from what we have just replaced.
    manifest = _commit(store, manifest, replace=was_published and not force)
    if was_published or mark:
        remove_mark(store, name)
    for file in old.files.keys() - manifest.files.keys() if old else ():
        store.backend.delete(manifest.key(file))  # Or a plain S3 client would fetch a mix of the two versions.
    return Upload(manifest, True, len(done.sent), len(done.adopted))


def _needs_label(manifest: Manifest, made_with: str) -> bool:
    """Whether it names other settings, which gave the same bytes. One that names none is left as it is."""
    return bool(made_with) and manifest.made_with not in ("", made_with)


def _snapshot(store: RunStore, name: str, files: Files) -> dict[str, LocalFile]:
    with os_errors(name):
        paths = files()
    if not paths:
        raise StoreError(f"{name} has no files, so there is nothing to publish.")
    if len({escape(file) for file in paths}) < len(paths):
        raise StoreError(f"Two files of {name} would have one key, as `a\\n` and `a%0A` do. Rename one.")
    store.require_apart(name, paths.items())
    return cut_together({file: LocalFile.at(path) for file, path in paths.items()})


def _why_replace(
    transfer: Transfer, old: Manifest, sources: Mapping[str, LocalFile], made_with: str, *, is_damaged: bool
) -> str | None:
    """Why an export with other bytes takes the place of the published one."""
    # Where some files are still those that were sent, the others were damaged here, and not converted again.
    is_new = not any(file in old.files and old.files[file].came_from(source) for file, source in sources.items())
    if made_with and old.made_with != made_with:
        reason = "was converted with other settings"
    elif old.is_export and is_damaged and is_new:
        reason = "is damaged, and converting it again gave other bytes"
    else:
        return None
    return reason if old.files.keys() != sources.keys() or differing(old, sources, transfer.digests) else None


def _recognized(transfer: Transfer, sources: Mapping[str, LocalFile]) -> dict[str, StoredFile]:
    """The objects behind a manifest that cannot be read, if all are these files. Only that shows whose it was."""
    backend = transfer.store.backend
    entries = backend.entries(escape(transfer.name))
    with backend.workers() as workers:
        found = transfer.copies(sources, entries, workers)
    return found if len(found) == len(entries) else {}


def _still_good(
    transfer: Transfer, old: Manifest, sources: Mapping[str, LocalFile], problems: Mapping[str, str]
) -> dict[str, StoredFile]:
    """The published files that need no upload. A checkpoint may have gained files since, or lost some, but not both."""
    store = transfer.store
    added, lost = sorted(sources.keys() - old.files.keys()), old.files.keys() - sources.keys()
    if different := differing(old, sources, transfer.digests) or (lost and added):
        raise _conflict(store, old.name, different[0])
    for file, problem in problems.items():
        if file in lost:
            raise Conflict(
                f"{store.url_of(old.name)}/{file} {problem}, and is no longer here to be sent again. "
                f"Publish with {option('--force')} to keep only what is here."
            )
        log.warning("%s/%s %s. Sending it again.", store.url_of(old.name), file, problem)
    return {file: stored for file, stored in old.files.items() if file not in problems}


def _commit(store: RunStore, manifest: Manifest, *, replace: bool) -> Manifest:
    """Write the manifest, and return the one that stands: another process may have been first with the same bytes."""
    key = store.manifest_key(manifest.name)
    # Hours may have passed since the first file was checked.
    with store.backend.workers() as workers:
        problems, _ = workers.together(
            lambda: verify(store, manifest), lambda: _require_not_being_thinned(store, manifest.name)
        )
    if problems:
        file, problem = next(iter(problems.items()))
        raise Overtaken(f"{store.backend.url_of(manifest.key(file))} {problem}, though it was sent whole.")
    store.backend.write(key, encode(manifest.to_json()), exclusive=not replace)
    _require_not_being_thinned(store, manifest.name)  # Before the files are checked again, since it deletes those.
    with store.backend.workers() as workers:
        found, problems = workers.together(lambda: store.manifest(manifest.name), lambda: verify(store, manifest))
    standing: Manifest | None = found
    if not standing or not standing.same_bytes(manifest) or problems:
        raise Overtaken(f"Another process was publishing other content as {store.url_of(manifest.name)}.")
    return standing


def _require_not_being_thinned(store: RunStore, name: str) -> None:
    if store.has(store.thinning_key(name)):
        raise Overtaken(f"{store.url_of(name)} was being thinned during its upload.")


def _withdraw_if_untrue(store: RunStore, name: str) -> None:
    """Two uploads of different content may have written over each other's files. Both look, after they have written."""
    with suppress(DamagedRecord):
        if (standing := store.manifest(name)) and verify(store, standing):
            store.backend.delete(store.manifest_key(name))


def _tidy(store: RunStore, name: str) -> None:
    """Unfinished uploads cost money, and no listing shows them."""
    cleanings = [partial(store.backend.clean, escape(name))]
    # This goes through all of a run's objects in some stores, so not after each upload.
    if time.monotonic() - _swept.get(store.url, -math.inf) > ABANDONED_AFTER:
        _swept[store.url] = time.monotonic()
        cleanings.append(partial(store.backend.clean, "", older_than=ABANDONED_AFTER))
    with suppress(TrainflowError), store.backend.workers() as workers:
        workers.together(*cleanings)
