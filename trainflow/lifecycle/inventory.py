"""What the disk, the store and the evaluations hold of a folder's checkpoints.

Each is read once, and after that only told what has changed, so a run's thousandth checkpoint costs what its first
did. `pretrain`, `publish`, `evaluate`, `prune` and `status` all decide from this one view.
"""

import logging
import re
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Self

from trainflow import disk
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.errors import TrainflowError
from trainflow.evaluations.pairs import Pair
from trainflow.evaluations.scores import CheckpointId, Score, in_order, read_scores
from trainflow.export_check import Check, read_check
from trainflow.lifecycle import keys
from trainflow.lifecycle.folder import CheckpointFolder
from trainflow.lifecycle.own_tasks import own_tasks_of
from trainflow.records import read_if_there, write_record
from trainflow.runs.run import Run
from trainflow.store.damage import is_damaged, read_manifest
from trainflow.store.errors import Overtaken
from trainflow.store.manifest import EXPORTS, DamagedRecord, Manifest, escape, export_name
from trainflow.store.run_store import RunStore
from trainflow.store.upload import written_before
from trainflow.store.verify import objects_tag
from trainflow.store.workers import Workers

log = logging.getLogger(__name__)


class InStore(StrEnum):
    """Whether the store has a checkpoint, or an export."""

    NO = "no"
    YES = "yes"
    CHANGED = "changed"
    """It has the name, but the checkpoint here has changed since, or the settings that make the export have."""
    DAMAGED = "damaged"
    """It was uploaded, and has since been found not to be whole."""


class Extent(Enum):
    """Which checkpoints to learn about. One that only the store has costs a request."""

    ALL = auto()
    LOCAL = auto()
    NEWEST_UPLOADED = auto()


@dataclass(eq=False)
class CheckpointState:
    """All that is known of one checkpoint."""

    id: CheckpointId
    work_dir: Path
    """Gets its export, and its tasks' results."""
    saved: float | None = None
    local: Checkpoint | None = None
    """None once it is no longer on the disk."""
    fingerprint: str = ""
    uploaded: InStore = InStore.NO
    export: Path | None = None
    """Its export on the disk, where that is known to be made with the present settings."""
    export_uploaded: InStore = InStore.NO
    check: Check | None = None
    """Of its export, once that has been read."""
    must_convert: bool = False
    """An export on the disk is not to be trusted, whatever a result says."""
    own_tasks_done: set[str] = field(default_factory=set)
    """The names of the user's tasks that have had its export."""
    passed_over: bool = False
    """The flow was asked to leave it alone."""
    when_last_local: tuple[InStore, InStore] | None = None
    """`uploaded` and `export_uploaded`. Off the disk they go by its name alone, which will not do if it returns."""

    @property
    def name(self) -> str:
        """Its name on the disk and in the store."""
        return self.id.name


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
        return _oldest_first(self.checkpoints.copy().values())

    def in_use(self) -> list[CheckpointState]:
        """As `all`, less those that are set aside."""
        return [state for state in self.all() if state.name not in self.scanner.set_aside]

    def local(self) -> list[CheckpointState]:
        """Those on the disk, oldest first."""
        return _oldest_first(self._local.copy().values())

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
            state.local = state.export = None
            state.when_last_local = state.uploaded, state.export_uploaded
            if escape(name) in self.tags:
                self._note_only_stored(state)  # Even if a scan took its deletion, half done, for a change.
            elif self.folder.run and disk.exists(self.folder.path) and name not in self.scanner.set_aside:
                log.warning("%s/%s: not uploaded, since it was deleted first", self.folder.name, name)
                # Nothing else is left of it, and a later flow has to count it as this one did.
                write_record(self.folder.work_dir / "lost" / f"{name}.json", {"step": state.id.step})

    def read_store(self, store: RunStore, extent: Extent = Extent.ALL, *, check_newest: bool = False) -> None:
        """Look at the store, after a `scan`. With `check_newest`, the newest upload's objects are listed too."""
        listing = store.listing()
        with self._changing:
            self.tags = listing.tags | self.tags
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
            others = self.tags.keys() - {escape(state.name) for state in local}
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
        listing = store.listing()
        local = {name for state in self.local() for name in _upload_names(state)}
        # The manifest of one that is not current goes while a task replaces it.
        vanished = {name for state in self.local() for name in _current_uploads(state)} - listing.tags.keys()
        for name in (listing.damaged | vanished) & known.keys():
            self.add_damage(name, known[name], store)
        # Those that are here are settled by their upload.
        for name in (self.damaged & listing.tags.keys()) - listing.damaged - local:
            with suppress(Overtaken):
                if not is_damaged(store, name) and (state := self._state_of(name)):
                    self.add_upload(state.name, listing.tags[name], of_export=name != escape(state.name))
        self._check_newest(store, known, listing.tags)

    def add_damage(self, name: str, tag: str | None, store: RunStore) -> None:
        """The upload of this escaped name was found damaged while it had this tag. A later one stands."""
        if name in self.damaged or not tag or not (state := self._state_of(name)):
            return
        must_convert = name != escape(state.name) and self._cannot_mend_export(state, store)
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
            state.export, state.must_convert = None, True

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
        if self.recall and (fingerprint := _fingerprint(checkpoint)) != state.fingerprint:
            with self._changing:
                if state.export_uploaded is InStore.YES and escape(state.name) not in self.tags:
                    state.export_uploaded = InStore.CHANGED  # It is of a version that the store will never have.
                state.fingerprint, state.uploaded = fingerprint, InStore.NO
            if settings := self.folder.convert:
                state.export = keys.standing_export(self.recall, state.name, fingerprint, settings)
            self.changes += 1
        self._show_damage(state)
        self.add_local(state)

    def _read_stored(self, name: str, store: RunStore) -> None:
        if manifest := self._manifest(name, store):
            new = CheckpointState(CheckpointId(manifest.name, manifest.step), self.folder.work_dir, manifest.saved)
        elif name in self.damaged:
            new = CheckpointState(CheckpointId(name, _step_in(name)), self.folder.work_dir)
        else:
            return
        if not (state := self.checkpoints.setdefault(new.name, new)).local:
            self._note_only_stored(state)

    def _note_only_stored(self, state: CheckpointState) -> None:
        with self._changing:
            state.uploaded = InStore.YES
            if self.export_tag(state.name):
                self._note_export(state, InStore.YES)
            self._show_damage(state)

    def _compare(self, state: CheckpointState, store: RunStore) -> None:
        """Learn whether what the store lists under a local checkpoint's name is that checkpoint, and its export."""
        fingerprint, uploaded, export_uploaded = state.fingerprint, None, None
        if not (checkpoint := state.local):
            return
        if tag := self.tags.get(escape(state.name)):
            if not self.recall:
                if manifest := self._manifest(state.name, store):
                    uploaded = InStore.YES if _holds(manifest, checkpoint) else InStore.CHANGED
            elif self._upload_result(state, state.name).get("tag") == tag:
                uploaded = InStore.YES
        if self.export_tag(state.name):
            export_uploaded = InStore.YES if self._is_export_current(state, store) else InStore.CHANGED
        must_convert = escape(export_name(state.name)) in self.damaged and self._cannot_mend_export(state, store)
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
        if self.recall and escape(state.name) not in self.tags:
            return False  # It may be of an earlier save under this name.
        if not (manifest := self._manifest(export_name(state.name), store)):
            return False
        state.check = manifest.check or Check.from_json(None)
        if manifest.made_with:
            if self.recall and _is_of_earlier_save(manifest, state.local):
                return False  # A flow was killed between the upload of the new save and that of its export.
            return manifest.made_with == keys.made_with(settings)
        # The first release did not record the settings. Its results and its exports on the disk tell them.
        if not self.recall:
            return True
        if state.export and not _holds(manifest, Checkpoint(state.name, 0, state.export, "export")):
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
        own, export = _upload_names(state)
        with self._changing:
            if own in self.damaged:
                state.uploaded = InStore.DAMAGED
            if export in self.damaged:
                state.export_uploaded = InStore.DAMAGED

    def _cannot_mend_export(self, state: CheckpointState, store: RunStore) -> bool:
        """Whether there is an export here that is not the one that was sent, and so may be damaged as well."""
        if not (export := state.export):
            return False
        with suppress(DamagedRecord, CheckpointGone, OSError):
            if manifest := store.manifest(export_name(state.name)):
                here = Checkpoint(state.name, 0, export, "export")
                return here.files().keys() != manifest.files.keys() or not _holds(manifest, here)
        return True

    def _check_newest(self, store: RunStore, known: Mapping[str, str], listed: Mapping[str, str]) -> None:
        """`known` has the tags of manifests as they were before the store `listed` them."""
        for state in reversed(self.in_use()):
            if state.uploaded is InStore.YES and escape(state.name) in known:
                for name in _current_uploads(state) & known.keys():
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


def _upload_names(state: CheckpointState) -> tuple[str, str]:
    """Its own and its export's, as the store lists them."""
    return escape(state.name), escape(export_name(state.name))


def _current_uploads(state: CheckpointState) -> set[str]:
    standing = zip(_upload_names(state), (state.uploaded, state.export_uploaded), strict=True)
    return {name for name, in_store in standing if in_store is InStore.YES}


def _step_in(name: str) -> int:
    """For a checkpoint of which nothing else can be read. 0 where the name leaves a doubt."""
    numbers = re.findall(r"\d+", name)
    return int(numbers[0]) if len(numbers) == 1 else 0


def _oldest_first(states: Iterable[CheckpointState]) -> list[CheckpointState]:
    return sorted(states, key=lambda state: (state.id.step, state.name))


def _fingerprint(checkpoint: Checkpoint) -> str:
    with suppress(TrainflowError, OSError):
        return checkpoint.fingerprint()
    return "unknown"  # Its tasks meet the same error, and report it as this checkpoint's.


def _is_of_earlier_save(export: Manifest, checkpoint: Checkpoint | None) -> bool:
    with suppress(TrainflowError, OSError):
        return checkpoint is not None and written_before(export, checkpoint.files)
    return False  # Its upload meets the same error, and reports it.


def _holds(manifest: Manifest, checkpoint: Checkpoint) -> bool:
    try:
        stats = {name: disk.afresh(Path.stat, path) for name, path in checkpoint.files().items()}
    except (CheckpointGone, OSError):
        return True  # It is being deleted here, and the store's copy stands.
    stored = {name: (file.digest.size, file.mtime_ns) for name, file in manifest.files.items()}
    return all(stored.get(name) == (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
