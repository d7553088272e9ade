"""Does the store have what a manifest lists, and is that what we have here?"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping

from trainflow.store.backend import Backend, Entry
from trainflow.store.content import Digest, LocalFile
from trainflow.store.errors import Archived, NotFound
from trainflow.store.manifest import Manifest, escape
from trainflow.store.run_store import RunStore
from trainflow.store.workers import Progress, Workers


def verify(
    store: RunStore,
    manifest: Manifest,
    *,
    deep: bool = False,
    in_full: Collection[str] = (),
    progress: Progress | None = None,
    may_be_archived: bool = True,
) -> dict[str, str]:
    """What is wrong with each file that is not whole.

    Unless `deep`, an object that still has the tag that it was checked under counts as whole, which takes one listing
    for all of them. Only `deep` finds damage that the store itself knows nothing of. The files `in_full` are
    read as `deep` reads all. An archived object counts as whole by its tag alone, and only if it `may_be_archived`.
    Otherwise it raises `Archived`, once no other file has a problem.
    """
    backend = store.backend
    entries = backend.entries(escape(manifest.name))
    archived: list[str] = []

    def must_read(name: str) -> bool:
        return deep or name in in_full

    def is_as_checked(name: str, entry: Entry | None) -> bool:
        file = manifest.files[name]
        if entry and may_be_archived:
            entry = entry._replace(is_archived=False)
        return bool(file.tag) and not must_read(name) and entry == Entry(file.digest.size, file.tag)

    def problem(name: str) -> str | None:
        key, file = manifest.key(name), manifest.files[name]
        if not (entry := backend.stat(key)):
            return "is missing"
        if is_as_checked(name, entry):
            workers.advance(file.digest.size)
            return None
        if entry.size != file.digest.size:
            return f"has {entry.size} bytes, not {file.digest.size}"
        if entry.is_archived and not deep:  # A deep check tries, since someone may have asked for it back.
            archived.append(key)
            return None
        try:
            if must_read(name):
                whole = backend.holds(key, file.digest, workers)
            else:
                whole = has_bytes(backend, key, file.digest, workers)
        except Archived:
            archived.append(key)
            return None
        except NotFound:
            return "is missing"
        return None if whole else "has other bytes than were uploaded"

    in_doubt = [name for name in manifest.files if not is_as_checked(name, entries.get(manifest.key(name)))]
    with backend.workers(sum(manifest.files[name].digest.size for name in in_doubt), progress) as workers:
        problems = workers.files(problem, in_doubt)
    if archived and not any(problems):
        raise Archived.at(backend.url_of(min(archived)))
    return {name: found for name, found in zip(in_doubt, problems, strict=True) if found}


def objects_tag(entries: Mapping[str, Entry]) -> str:
    """One tag for all of an upload's objects, so that a listing alone shows them unchanged. Empty if one has none."""
    if not all(entry.tag for entry in entries.values()):
        return ""
    described = sorted((key, (entry.size, entry.tag)) for key, entry in entries.items())
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def has_bytes(backend: Backend, key: str, digest: Digest, workers: Workers) -> bool:
    """Whether an object of the right size has these bytes: by the store's own checksum, or else by reading it."""
    if backend.known_crc(key) == digest.crc:
        workers.advance(digest.size)
        return True
    return backend.holds(key, digest, workers)


def differing(
    manifest: Manifest,
    sources: Mapping[str, LocalFile],
    read: Callable[[Mapping[str, LocalFile]], Mapping[str, Digest]] | None = None,
) -> list[str]:
    """Of the files that are both here and in the manifest, those whose bytes differ. `read` gives their digests."""
    stored = {name: file for name, file in manifest.files.items() if name in sources}
    touched = {name: file.digest for name, file in stored.items() if not file.came_from(sources[name])}
    digests = (read or _digests)({name: sources[name] for name in touched if sources[name].size == touched[name].size})
    return sorted(name for name in touched if name not in digests or not touched[name].same_bytes(digests[name]))


def _digests(sources: Mapping[str, LocalFile]) -> dict[str, Digest]:
    with Workers() as workers:
        return dict(zip(sources, workers.files(lambda source: source.digest(workers), sources.values()), strict=True))
