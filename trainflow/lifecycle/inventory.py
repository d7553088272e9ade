"""What the disk, the store and the evaluations hold of a folder's checkpoints.

Each is read once, and after that only told what has changed, so a run's thousandth checkpoint costs what its first
did. `pretrain`, `publish`, `evaluate`, `prune` and `status` all decide from this one view.
"""

import logging
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Self

from trainflow import disk
from trainflow.checkpoints import Checkpoint
from trainflow.evaluations.pairs import Pair
from trainflow.evaluations.scores import CheckpointId, Score, in_order, read_scores
from trainflow.export_check import Check, read_check
from trainflow.lifecycle import keys
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.lifecycle.own_tasks import own_tasks_of
from trainflow.lifecycle.states import (
    UNREADABLE,
    cannot_mend_export,
    current_uploads,
    fingerprint_of,
    holds,
    is_of_earlier_save,
    oldest_first,
    step_in,
    upload_names,
)
from trainflow.lifecycle.states import CheckpointState as CheckpointState
from trainflow.lifecycle.states import InStore as InStore
from trainflow.records import read_if_there, write_record
from trainflow.runs.run import Run
from trainflow.store.damage import is_damaged, read_manifest
from trainflow.store.errors import Overtaken
from trainflow.store.manifest import EXPORTS, DamagedRecord, Manifest, escape, export_name
from trainflow.store.pins import Pins
from trainflow.store.run_store import RunStore, StoreListing
from trainflow.store.thinning import read_thinned
from trainflow.store.verify import objects_tag
from trainflow.store.workers import Workers

log = logging.getLogger(__name__)


class Extent(Enum):
    """Which checkpoints to learn about. One that only the store has costs a request."""

    ALL = auto()
    LOCAL = auto()
    NEWEST_UPLOADED = auto()


class Inventory:
    """One folder's checkpoints. Tasks update it from their threads, so whoever iterates takes a copy first.

    With `recall`, an upload counts once a task's result speaks of the manifest that the store lists. Without, each
    manifest is read and compared with the files.
    """

    def __init__(self, folder: CheckpointFolder, recall: keys.Recall | None, scores: Iterable[Score] = ()) -> None:
        self.folder, self.recall, self.scanner = folder, recall, folder.scanner()
        self.checkpoints: dict[str, CheckpointState] = {}
        self.scores = {(score.evaluation, score.checkpoint.name): score for score in scores}
        self.tags: dict[str, str] = {}
        """The tag of each manifest in the store."""
        self.damaged: set[str] = set()
        """Those of the `tags` whose uploads are not whole."""
        self.thinned: set[str] = set()
        """The uploads that were deleted from the store on purpose, by their escaped names."""
        self.half_thinned: frozenset[str] = frozenset()
        self.pins = Pins()
        self.knows_store = False
        self.own_tasks = list(own_tasks_of(folder.run)) if folder.run else []
        """The names of the user's tasks that each export is to have."""
        self.changes = 0
        """Counts whatever may let another checkpoint be pruned."""
        self._local: dict[str, CheckpointState] = {}
        self._places: dict[str, int] = {}
        lost = {path.stem: read_if_there(path) for path in disk.glob(folder.work_dir / "lost", "*.json")}
        self._lost = {name: record["step"] for name, record in lost.items() if record}
        self._found_whole: dict[str, tuple[str, str]] = {}
        """The tags of the manifest and of the objects, of each upload that a check here has passed."""
        self._ended = False
        self._warned: set[str] = set()
        self._changing = threading.RLock()
        """Held to change a fingerprint, or to note what the store has of one: a listing runs beside the scans."""

    @classmethod
    def of_runs(cls, runs: Sequence[Run], recalls: Sequence[keys.Recall | None] | None = None) -> list[Self]:
        """One for each run, with its scores, for which Slurm is asked once."""
        scores = read_scores(runs)
        pairs = zip(runs, recalls or [None] * len(runs), strict=True)
        return [cls(CheckpointFolder.of(run), recall, scores[run.folder]) for run, recall in pairs]

    @property
    def newest_step(self) -> int:
        """Of any checkpoint, or 0."""
        return max((state.id.step for state in self.checkpoints.copy().values()), default=0)

    def all(self) -> list[CheckpointState]:
        """Those on the disk, in the store, or seen before they were deleted. Oldest first."""
        return oldest_first(self.checkpoints.copy().values())

    def in_use(self) -> list[CheckpointState]:
        """As `all`, less those that are set aside."""
        return [state for state in self.all() if state.name not in self.scanner.set_aside]

    def resumable(self) -> list[CheckpointState]:
        """As `in_use`, less those that thinning has left no copy of."""
        return [state for state in self.in_use() if state.local or state.uploaded is not InStore.THINNED]

    def local(self) -> list[CheckpointState]:
        """Those on the disk, oldest first."""
        return oldest_first(self._local.copy().values())

    def place(self, name: str) -> int:
        """Its number among the run's checkpoints, from 1, which `every` counts by. It takes `knows_store`."""
        places, names = self._places, self.checkpoints.copy()
        if len(places) != len(names) + len(self._lost.keys() - names.keys()):
            steps = self._lost | {name: state.id.step for name, state in names.items()}
            ordered = sorted(steps, key=lambda name: (steps[name], name))
            places = self._places = {name: place for place, name in enumerate(ordered, 1)}
        return places[name]

    def all_scores(self) -> list[Score]:
        """By step."""
        return in_order(self.scores.copy().values())

    def scan(self, ended: bool) -> None:
        """Look at the disk. `ended` means that no trainer is running."""
        found, self._ended = self.scanner.complete(ended), ended
        for checkpoint in found:
            # The scanner gives the very same object until the checkpoint changes. Only the last look goes deeper.
            if not (state := self._local.get(checkpoint.name)) or state.local is not checkpoint or ended:
                self._see(checkpoint)
        self.remove_local(self._local.keys() - {checkpoint.name for checkpoint in found})

    def look_again(self, name: str) -> None:
        """After a task found it gone. The trainer may have deleted only a part, and left it complete."""
        self.scanner = self.folder.scanner()
        self.checkpoints[name].export = None
        if checkpoint := next((one for one in self.scanner.complete(self._ended) if one.name == name), None):
            self._see(checkpoint)
        else:
            self.remove_local([name])

    def add_local(self, state: CheckpointState) -> None:
        """Take in a checkpoint that no scan would find, such as another run's."""
        self.checkpoints[state.name] = self._local[state.name] = state

    def remove_local(self, names: Iterable[str]) -> None:
        """These are no longer on the disk."""
        for name in names:
            if not (state := self._local.pop(name, None)):
                continue
            was_thinned = state.thinned is not None
            state.local = state.export = state.thinned = None
            state.when_last_local = state.uploaded, state.export_uploaded
            if was_thinned or escape(name) in self.tags:
                self._note_only_stored(state)  # Even if a scan took its deletion, half done, for a change.
            elif self.folder.run and disk.exists(self.folder.path) and name not in self.scanner.set_aside:
                log.warning("%s/%s: not uploaded, since it was deleted first", self.folder.name, name)
                # Nothing else is left of it, and a later flow has to count it as this one did.
                write_record(self.folder.work_dir / "lost" / f"{name}.json", {"step": state.id.step})

    def read_store(self, store: RunStore, extent: Extent = Extent.ALL, *, check_newest: bool = False) -> None:
        """Look at the store, after a `scan`. With `check_newest`, the newest upload's objects are listed too."""
        listing = self.follow_thinning(store)
        with self._changing:
            self.tags = listing.tags | self.tags
            self.thinned |= listing.thinned.difference(self.tags)
            self.damaged |= {name for name in listing.damaged if self.tags[name] == listing.tags[name]}
        local = self.local()
        if extent is Extent.NEWEST_UPLOADED:
            for state in reversed(local):
                self._compare(state, store)
                if state.uploaded is InStore.YES:
                    break
        else:
            with Workers() as workers:
                workers.files(lambda state: self._compare(state, store), local)
        has_uploaded = any(state.uploaded is InStore.YES for state in local)
        if extent is Extent.ALL or (extent is Extent.NEWEST_UPLOADED and not has_uploaded):
            stored = self.tags.keys() | (self.thinned if extent is Extent.ALL else ())
            others = stored - {escape(state.name) for state in local}
            with Workers() as workers:
                workers.files(lambda name: self._read_stored(name, store), (one for one in others if "/" not in one))
        if check_newest:
            self._check_newest(store, listing.tags, listing.tags)
        self.knows_store = True
        self.changes += 1

    def recheck(self, store: RunStore) -> None:
        """Take in the damage that others have marked, and check the newest upload. Any thread may call it.

        That is three listings while all is well. It raises the store's errors, and takes none of them for damage.
        """
        if not self.knows_store:
            return
        known = self.tags.copy()  # Before the listing, or an upload that ends in between would seem to have vanished.
        listing = self.follow_thinning(store)
        local = {name for state in self.local() for name in upload_names(state)}
        # The manifest of one that is not current goes while a task replaces it.
        vanished = {name for state in self.local() for name in current_uploads(state)} - listing.tags.keys()
        for name in (listing.damaged | vanished) & known.keys():
            self.add_damage(name, known[name], store)
        # Those that are here are settled by their upload.
        for name in (self.damaged & listing.tags.keys()) - listing.damaged - local:
            with suppress(Overtaken):
                if not is_damaged(store, name) and (state := self._state_of(name)):
                    self.add_upload(state.name, listing.tags[name], of_export=name != escape(state.name))
        self._check_newest(store, known, listing.tags)

    def follow_thinning(self, store: RunStore) -> StoreListing:
        """List the store, and take in what others have pinned, thinned, or uploaded again since it was thinned."""
        known, thinned = self.tags.copy(), self.thinned.copy()
        listing = store.listing()
        for name in listing.thinned & known.keys():
            self.add_thinned(name, known[name], store)
        for name in thinned & listing.tags.keys():
            if state := self._state_of(name):
                self.add_upload(state.name, listing.tags[name], of_export=name != escape(state.name), is_current=False)
        if listing.pins != self.pins or listing.half_thinned - self.half_thinned:
            self.changes += 1
        self.pins, self.half_thinned = listing.pins, listing.half_thinned
        for state in self.local():
            self._show_thinned(state)
        return listing

    def add_thinned(self, name: str, tag: str | None, store: RunStore) -> bool:
        """Ask whether the upload that had this escaped name and this tag has been thinned, and take that in."""
        if not (record := read_thinned(store, name)) or not (state := self._state_of(name)):
            return False
        fingerprint, is_own = state.fingerprint, name == escape(state.name)
        is_here = is_own and (local := state.local) is not None and record.was_of(local)
        with self._changing:
            if self.tags.get(name) == tag:
                self.tags.pop(name, None)
                self.damaged.discard(name)
                self.thinned.add(name)
                if is_here and state.local and state.fingerprint == fingerprint:
                    state.thinned = record
                self._show_thinned(state)
        self.changes += 1
        return True

    def add_damage(self, name: str, tag: str | None, store: RunStore) -> None:
        """The upload of this escaped name was found damaged while it had this tag. A later one stands."""
        if name in self.damaged or not tag or not (state := self._state_of(name)):
            return
        if self.add_thinned(name, tag, store):
            return  # Its manifest is missing on purpose.
        must_convert = name != escape(state.name) and cannot_mend_export(state, store)
        with self._changing:
            if self.tags.get(name) != tag:
                return
            if must_convert:
                state.export, state.must_convert = None, True
            self.damaged.add(name)
            self._show_damage(state)
        self.changes += 1

    def add_upload(self, name: str, tag: str, *, of_export: bool = False, is_current: bool = True) -> None:
        """A task has uploaded a checkpoint, or its export. It `is_current` unless the files have changed since."""
        state = self.checkpoints[name]
        key = escape(export_name(name) if of_export else name)
        with self._changing:
            self.tags[key] = tag
            self.damaged.discard(key)
            if key in self.thinned:
                self._note_uploaded_again(state, key)
            if is_current and of_export:
                self._note_export(state, InStore.YES)
            elif is_current:
                state.uploaded = InStore.YES
        self.changes += 1

    def add_export(self, name: str, export: Path) -> None:
        """A task has converted a checkpoint."""
        if (state := self.checkpoints[name]).local:
            state.export, state.must_convert, state.check = export, False, None

    def add_own_task(self, name: str, task: str) -> None:
        """A task of the user's has had a checkpoint's export."""
        self.checkpoints[name].own_tasks_done.add(task)
        self.changes += 1

    def has_had(self, name: str, task: str) -> bool:
        """Whether a result says now that a task of the user's, in any flow, has had a checkpoint's export."""
        return bool(self.recall and self.recall(keys.after_export_key(task, name, self.export_tag(name) or "")))

    def is_scored(self, pair: Pair) -> bool:
        """Whether it has its metrics."""
        score = self.scores.get((pair.evaluation.name, pair.checkpoint_id.name))
        return score is not None and score.state == "done"

    def forget_scores(self, pairs: Iterable[Pair]) -> None:
        """Have these run again."""
        for pair in pairs:
            self.scores.pop((pair.evaluation.name, pair.checkpoint_id.name), None)

    def replace_scores(self, evaluations: Collection[str], scores: Iterable[Score]) -> None:
        """The evaluations of these names have other settings now, and these are their scores."""
        for key in [key for key in self.scores.copy() if key[0] in evaluations]:
            del self.scores[key]
        for score in scores:
            self.add_score(score)

    def add_score(self, score: Score) -> None:
        """An evaluation has begun or ended."""
        self.scores[score.evaluation, score.checkpoint.name] = score
        if not score.is_under_way:
            self.changes += 1

    def forget_uploads(self) -> None:
        """Have every local checkpoint uploaded and converted again."""
        for state in self.local():
            state.uploaded = state.export_uploaded = InStore.NO
            state.export, state.must_convert, state.thinned = None, True, None

    def url_of(self, name: str) -> str:
        """Where the store has, or will have, an upload of this name."""
        return f"{self.folder.url}/{escape(name)}"

    def export_tag(self, name: str) -> str | None:
        """The tag of the manifest of a checkpoint's export, if the store lists one."""
        return self.tags.get(escape(export_name(name)))

    def check_of(self, state: CheckpointState) -> Check:
        """Of its export: as the store's manifest has it where that was read, or else as its conversion recorded."""
        check = state.check = state.check or read_check(state.work_dir, state.name)
        return check

    def warn_once(self, text: str, about: str | None = None) -> None:
        """Log a warning, unless it or another `about` the same thing has been given."""
        if (about or text) not in self._warned:
            self._warned.add(about or text)
            log.warning("%s", text)

    def _see(self, checkpoint: Checkpoint) -> None:
        new = CheckpointState(CheckpointId(checkpoint.name, checkpoint.step), self.folder.work_dir)
        state = self.checkpoints.get(checkpoint.name, new)
        if state.when_last_local:
            (state.uploaded, state.export_uploaded), state.when_last_local = state.when_last_local, None
        state.local, state.saved = checkpoint, checkpoint.saved_at()
        if self.recall and (fingerprint := fingerprint_of(checkpoint)) != state.fingerprint:
            if (record := state.thinned) and fingerprint != UNREADABLE and not record.was_of(checkpoint):
                state.thinned = None
            with self._changing:
                if state.export_uploaded is InStore.YES and escape(state.name) not in self.tags and not state.thinned:
                    state.export_uploaded = InStore.CHANGED  # It is of a version that the store will never have.
                state.fingerprint, state.uploaded = fingerprint, InStore.NO
            if settings := self.folder.convert:
                state.export = keys.standing_export(self.recall, state.name, fingerprint, settings)
            self.changes += 1
        self._show_thinned(state)
        self._show_damage(state)
        self.add_local(state)

    def _read_stored(self, name: str, store: RunStore) -> None:
        if name not in self.thinned and (manifest := self._manifest(name, store)):
            new = CheckpointState(CheckpointId(manifest.name, manifest.step), self.folder.work_dir, manifest.saved)
        elif name in self.damaged:
            new = CheckpointState(CheckpointId(name, step_in(name)), self.folder.work_dir)
        elif record := read_thinned(store, name):
            new = CheckpointState(CheckpointId(record.name, record.step), self.folder.work_dir, record.saved)
            with self._changing:
                self.tags.pop(name, None)  # It may have gone since the listing.
                self.thinned.add(name)
        else:
            return
        if not (state := self.checkpoints.setdefault(new.name, new)).local:
            self._note_only_stored(state)

    def _note_only_stored(self, state: CheckpointState) -> None:
        with self._changing:
            state.uploaded = InStore.YES
            if self.export_tag(state.name):
                self._note_export(state, InStore.YES)
            self._show_thinned(state)
            self._show_damage(state)

    def _note_uploaded_again(self, state: CheckpointState, name: str) -> None:
        """A copy here counts as uploaded only once its task has compared the two."""
        self.thinned.discard(name)
        in_store = InStore.NO if state.local else InStore.YES
        if name == escape(state.name):
            state.uploaded, state.thinned = in_store, None
        else:
            state.export_uploaded = in_store
        self._show_thinned(state)

    def _show_thinned(self, state: CheckpointState) -> None:
        """A copy here is owed to the store after all if it is another checkpoint, or has been pinned since."""
        own, export = upload_names(state)
        with self._changing:
            stays_out = not state.local or (state.thinned and not self.pins.reason(state.id.step))
            in_store = InStore.THINNED if stays_out else InStore.NO
            if own in self.thinned:
                state.uploaded = in_store
            if export in self.thinned:
                state.export_uploaded = in_store

    def _compare(self, state: CheckpointState, store: RunStore) -> None:
        """Learn whether what the store lists under a local checkpoint's name is that checkpoint, and its export."""
        fingerprint, uploaded, export_uploaded = state.fingerprint, None, None
        if not (checkpoint := state.local):
            return
        if escape(state.name) in self.thinned:
            self.add_thinned(escape(state.name), None, store)
        if tag := self.tags.get(escape(state.name)):
            if not self.recall:
                if manifest := self._manifest(state.name, store):
                    uploaded = InStore.YES if holds(manifest, checkpoint) else InStore.CHANGED
            elif self._upload_result(state, state.name).get("tag") == tag:
                uploaded = InStore.YES
        if self.export_tag(state.name):
            export_uploaded = InStore.YES if self._is_export_current(state, store) else InStore.CHANGED
        must_convert = escape(export_name(state.name)) in self.damaged and cannot_mend_export(state, store)
        with self._changing:
            if must_convert:
                state.export, state.must_convert = None, True
            if state.local and state.fingerprint == fingerprint:
                state.uploaded = uploaded or state.uploaded
                if export_uploaded:
                    self._note_export(state, export_uploaded)
            self._show_damage(state)

    def _is_export_current(self, state: CheckpointState, store: RunStore) -> bool:
        if not (settings := self.folder.convert):
            return True
        result = self._upload_result(state, export_name(state.name))
        if result.get("made_with") and result["tag"] == self.export_tag(state.name):
            return result["made_with"] == keys.made_with(settings)
        if self.recall and escape(state.name) not in self.tags and not state.thinned:
            return False  # It may be of an earlier save under this name.
        if not (manifest := self._manifest(export_name(state.name), store)):
            return False
        state.check = manifest.check or Check.from_json(None)
        if manifest.made_with:
            if self.recall and is_of_earlier_save(manifest, state.local):
                return False  # A flow was killed between the upload of the new save and that of its export.
            return manifest.made_with == keys.made_with(settings)
        # The first release did not record the settings. Its results and its exports on the disk tell them.
        if not self.recall:
            return True
        if state.export and not holds(manifest, Checkpoint(state.name, 0, state.export, "export")):
            state.export, state.must_convert = None, True
            return False
        return self.recall(keys.convert_key(state.name, state.fingerprint, settings)) is not None

    def _upload_result(self, state: CheckpointState, name: str) -> dict[str, str]:
        result = self.recall and self.recall(keys.upload_key(self.folder.url, name, state.fingerprint))
        return result if isinstance(result, dict) else {}

    def _note_export(self, state: CheckpointState, in_store: InStore) -> None:
        state.own_tasks_done = {task for task in self.own_tasks if self.has_had(state.name, task)}
        state.export_uploaded = in_store

    def _manifest(self, name: str, store: RunStore) -> Manifest | None:
        """One that cannot be read is damage, and the others are judged all the same."""
        try:
            return store.manifest(name) if escape(name) in self.damaged else read_manifest(store, name)
        except DamagedRecord:
            self.damaged.add(escape(name))
            return None

    def _state_of(self, upload: str) -> CheckpointState | None:
        name = upload.removeprefix(f"{EXPORTS}/")
        return self.checkpoints.get(name) or next((one for one in self.all() if escape(one.name) == name), None)

    def _show_damage(self, state: CheckpointState) -> None:
        own, export = upload_names(state)
        with self._changing:
            if own in self.damaged:
                state.uploaded = InStore.DAMAGED
            if export in self.damaged:
                state.export_uploaded = InStore.DAMAGED

    def _check_newest(self, store: RunStore, known: Mapping[str, str], listed: Mapping[str, str]) -> None:
        """`known` has the tags of manifests as they were before the store `listed` them."""
        for state in reversed(self.in_use()):
            if state.uploaded is InStore.YES and escape(state.name) in known:
                for name in current_uploads(state) & known.keys():
                    with suppress(Overtaken):
                        if not self._is_whole(state, name, listed.get(name, ""), store):
                            self.add_damage(name, known[name], store)
                return

    def _is_whole(self, state: CheckpointState, name: str, tag: str, store: RunStore) -> bool:
        """A store that another tool has copied has new tags, and a check then reads it. Once is enough for that."""
        objects, result = objects_tag(store.backend.entries(name)), self._upload_result(state, name)
        if objects and (tag, objects) in [self._found_whole.get(name), (result.get("tag"), result.get("objects"))]:
            return True
        if is_damaged(store, name):
            return False
        self._found_whole[name] = tag, objects
        return True
