"""One run's place in the store, `URL/NAME`: who owns it, and what is published there."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from trainflow import disk
from trainflow.errors import InputError
from trainflow.store.backend import Access, Backend, Entry
from trainflow.store.errors import Conflict, NotFound
from trainflow.store.folder import Folder
from trainflow.store.manifest import EXPORTS, DamagedRecord, Manifest, decode, encode, escape
from trainflow.store.owner import Owner, another_runs, history_key
from trainflow.store.pins import Pins
from trainflow.store.urls import open_backend

log = logging.getLogger(__name__)

MANIFESTS, OWNER, SYNCED = "manifests", "owner.json", "synced.json"
SUMMARY = "summary.json"
RESERVED = {EXPORTS, MANIFESTS, OWNER, SYNCED}
_THINNING, _THINNED = ".thinning", ".thinned"


class StoreListing(NamedTuple):
    """A run's uploads, by their escaped names."""

    tags: dict[str, str]
    """The tag of each one's manifest."""
    damaged: set[str]
    """Those of them that are marked as damaged."""
    thinned: frozenset[str] = frozenset()
    """Those that were deleted on purpose, and so have no manifest."""
    half_thinned: frozenset[str] = frozenset()
    """Those whose thinning has begun and not ended, with a manifest or without."""
    pins: Pins = Pins()


class RunStore:
    """Reads and claims one run's place. `trainflow.store.upload` writes to it."""

    def __init__(self, url: str | Backend, access: Access | None = None) -> None:
        self.backend = url if isinstance(url, Backend) else open_backend(url, access)
        self.url = self.backend.url

    @classmethod
    def locate(cls, url: str, access: Access | None = None) -> tuple[Self, str | None]:
        """Split `URL/NAME[/exports][/CHECKPOINT]` into the run's store, and the upload's name if there is one."""
        url = url.rstrip("/") if "://" in url else os.path.normpath(Path(url).expanduser().absolute())
        if (store := cls(url, access)).published():
            return store, None
        parent, _, name = url.rpartition("/")
        places = [(parent, name)]
        if parent.endswith(f"/{EXPORTS}"):
            places.insert(0, (parent.removesuffix(f"/{EXPORTS}"), f"{EXPORTS}/{name}"))
        for parent, name in places:
            if not parent or parent.endswith(":/"):
                continue
            listing = (store := cls(parent, access)).listing()
            if name in listing.tags:
                return store, name
            if name in listing.thinned:
                export = f" Its export is still there: {store.url_of(f'{EXPORTS}/{name}')}"
                raise NotFound(
                    f"{url} was deleted by the run's store.keep_last or store.keep_every. "
                    f"`trainflow ls {store.url}` lists what is left.{export * (f'{EXPORTS}/{name}' in listing.tags)}"
                )
        raise NotFound(
            f"Nothing is published at {url}: there is no manifest for it. "
            "Give URL/NAME or URL/NAME/CHECKPOINT of an upload that has finished."
        )

    @classmethod
    def find(cls, url: str, access: Access | None = None) -> tuple[Self, Manifest]:
        """The upload at a URL, or the newest checkpoint of the run there."""
        store, name = cls.locate(url, access)
        if not (manifest := store.manifest(name) if name else store.newest()):
            raise NotFound(f"No checkpoint is published at {url}. Name an export as URL/NAME/exports/CHECKPOINT.")
        return store, manifest

    def url_of(self, name: str) -> str:
        return self.backend.url_of(escape(name))

    def owner(self) -> Owner | None:
        """The present one. `owner.json` only says where to start looking, so deleting it frees nothing of a run's."""
        found = self._owner_at(OWNER)
        while later := self._owner_at(history_key(found.number + 1 if found else 1, OWNER)):
            if found and later.number <= found.number:
                raise DamagedRecord(f"{self.backend.url_of(history_key(found.number + 1, OWNER))} is damaged.")
            found = later
        return found

    def claim(self, owner: str) -> Owner:
        """Take the NAME for a run, or confirm that it is that run's."""
        if not (found := self.owner()):
            self.backend.write(OWNER, encode({"owner": owner}), exclusive=True)
            found = self.owner()
        self._require_owner(found, owner)
        return found or Owner(owner)

    def require_free_for(self, owner: str) -> None:
        """As `claim`, without writing."""
        self._require_owner(self.owner(), owner)

    def record_owner(self, owner: Owner) -> None:
        """Under its number, unless another has that."""
        self.backend.write(history_key(owner.number, OWNER), encode(owner.to_json()), exclusive=True)

    def pass_on(self, old: Owner, new: Owner) -> None:
        """Of any number of processes that try this at once, one succeeds. The others get `Conflict`."""
        if old.number == 1:
            self.record_owner(old)
        self.record_owner(new)
        if (found := self.owner()) != new:
            raise Conflict(f"{self.url} has just been taken over by {found}. Nothing was submitted here.")
        self.backend.write(OWNER, encode(new.to_json()))  # All that the first release reads.

    def summary(self, owner: Owner | None = None) -> dict[str, Any] | None:
        """What the last owner that has written one said of the run."""
        owner = owner or self.owner()
        keys = (history_key(number, SUMMARY) for number in range(owner.number if owner else 0, 0, -1))
        return next(filter(None, map(self.record, keys)), None)

    def set_aside(self) -> set[str]:
        """The checkpoints that the run has gone back from."""
        return set((self.summary() or {}).get("set_aside", ()))

    def _owner_at(self, key: str) -> Owner | None:
        try:
            return None if (fields := self.record(key)) is None else Owner.from_json(fields)
        except (KeyError, TypeError, ValueError):
            raise DamagedRecord(f"{self.backend.url_of(key)} is damaged, or was not written by trainflow.") from None

    def _require_owner(self, found: Owner | None, owner: str) -> None:
        if found and found.owner != owner:
            raise another_runs(self.url, found, owner)

    def published(self) -> dict[str, str]:
        """The name of each upload, with its manifest's tag. This is one listing, however many there are."""
        return self.listing().tags

    def listing(self) -> StoreListing:
        """As `published`, with the marks that the same listing shows."""
        entries = self.backend.entries(MANIFESTS)
        names = {key.removeprefix(f"{MANIFESTS}/"): entry for key, entry in entries.items() if key.endswith(".json")}
        tags = {name.removesuffix(".json"): _version(entry) for name, entry in names.items()}
        marks = {key for key, entry in entries.items() if entry.size}

        def marked(suffix: str) -> frozenset[str]:
            return frozenset(key[len(MANIFESTS) + 1 : -len(suffix)] for key in marks if key.endswith(suffix))

        damaged, begun = {name for name in tags if self.mark_key(name) in marks}, marked(_THINNING)
        return StoreListing(tags, damaged, (marked(_THINNED) | begun).difference(tags), begun, Pins.among(entries))

    def manifest_tag(self, name: str) -> str | None:
        """What `published` gives for this name."""
        entry = self.backend.stat(self.manifest_key(name))
        return _version(entry) if entry else None

    def manifest(self, name: str) -> Manifest | None:
        key = self.manifest_key(name)
        if (fields := self.record(key)) is None:
            return None
        try:
            manifest = Manifest.from_json(fields)
            if escape(manifest.name) != escape(name):
                raise ValueError(f"it is the manifest of {manifest.name}")
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            raise DamagedRecord(f"{self.backend.url_of(key)} is damaged: {error}.") from None
        return manifest

    def manifests(self, *, exports: bool = True, among: Iterable[str] | None = None) -> list[Manifest]:
        """Every upload, oldest step first. One whose manifest is damaged is left out, with a warning."""

        def read(name: str) -> Manifest | None:
            try:
                return self.manifest(name)
            except DamagedRecord as error:
                log.warning("%s", error)
                return None

        names = self.published() if among is None else among
        with self.backend.workers() as workers:
            found = workers.files(read, (name for name in names if exports or "/" not in name))
        return sorted(filter(None, found), key=lambda one: (one.step, one.is_export, one.published, one.name))

    def newest(self) -> Manifest | None:
        """Of those that are not set aside."""
        set_aside = self.set_aside()
        return next((one for one in reversed(self.manifests(exports=False)) if one.name not in set_aside), None)

    def manifest_key(self, name: str) -> str:
        return f"{MANIFESTS}/{escape(name)}.json"

    def mark_key(self, name: str) -> str:
        """The first release takes only `.json` for a manifest, and so passes over this."""
        return f"{MANIFESTS}/{escape(name)}.damaged"

    def thinning_key(self, name: str) -> str:
        return f"{MANIFESTS}/{escape(name)}{_THINNING}"

    def thinned_key(self, name: str) -> str:
        return f"{MANIFESTS}/{escape(name)}{_THINNED}"

    def has(self, key: str) -> bool:
        """Of a record. An empty object is what is left of one that could not be deleted."""
        return bool((entry := self.backend.stat(key)) and entry.size)

    def record(self, key: str) -> dict[str, Any] | None:
        try:
            with suppress(DamagedRecord):  # Once may be the network's doing.
                return decode(self.backend.read(key), self.backend.url_of(key))
            return decode(self.backend.read(key), self.backend.url_of(key))
        except NotFound:
            return None

    def require_apart(self, name: str, files: Iterable[tuple[str, Path]]) -> None:
        """A folder that is its own store would pass every check, and pruning would then delete the only copy."""
        if not isinstance(self.backend, Folder):
            return
        for file, path in files:
            stored = self.backend.root / escape(f"{name}/{file}")
            if disk.is_symlink(stored) or os.path.realpath(stored) == os.path.realpath(path):
                raise InputError(f"{stored} is {path} itself, or a link, and no second copy. Choose another store.")


def _version(entry: Entry) -> str:
    return entry.tag or str(entry.size)
