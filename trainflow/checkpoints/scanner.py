"""The one answer to "which checkpoints are here, and which are complete?"."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.checkpoints.aside import Aside, SetAside, free_name, split_repeat
from trainflow.checkpoints.candidate import NOT_THERE, Candidate, candidates_for
from trainflow.checkpoints.checkpoint import SLASH, Checkpoint, age, naturally
from trainflow.checkpoints.completion import Unsettled
from trainflow.checkpoints.layouts import Layout, is_weights, layouts_for, names_of
from trainflow.checkpoints.listing import FolderListing
from trainflow.checkpoints.naming import Naming
from trainflow.checkpoints.rolling import Wholeness, is_same_version, wholeness
from trainflow.checkpoints.strays import Found, strays
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.placeholders import fill
from trainflow.records import write_atomically

_DELETING = ".trainflow-deleting-"


class Scanner:
    """Watches one folder. Keep it between polls: it opens a checkpoint again only after that has changed."""

    def __init__(self, directory: str | os.PathLike[str], layout: str | Mapping[str, Any] = "auto") -> None:
        self.directory = Path(directory).absolute()
        self._layouts = layouts_for(layout)
        self._listing = FolderListing(self.directory, self._layouts)
        self._naming = Naming(self.directory, self._layouts)
        self.versions, self.aside = self._naming.versions, self._naming.aside
        self._known: dict[Path, tuple[object, Found]] = {}
        self.is_settling = False
        """Whether the last look met one that will count as complete once it has lain still for long enough."""

    @property
    def set_aside(self) -> Mapping[str, SetAside]:
        """As the last look found them, by name."""
        return self._naming.set_aside

    def complete(self, ended: bool = False) -> list[Checkpoint]:
        """The complete checkpoints, oldest first.

        Of a rolling file, those are its kept versions. The file itself counts only if `ended`: no trainer is running.
        """
        return self.survey(ended)[0]

    def incomplete(self, ended: bool = False) -> list[str]:
        """The names of checkpoints that are being written, or that a crash cut short."""
        return self.survey(ended)[1]

    def survey(self, ended: bool = False) -> tuple[list[Checkpoint], list[str]]:
        """`complete` and `incomplete` in one look. Of two looks, both may miss a save that ends between them."""
        scanned = self._scan(ended)
        incomplete = [name for name, checkpoint in scanned.items() if not checkpoint]
        return sorted(filter(None, scanned.values()), key=age), sorted(incomplete, key=naturally)

    def candidates(self) -> dict[str, list[Candidate]]:
        """Each name that fits a layout, complete or not, by its path below the folder."""
        return disk.patiently(self._listing.candidates)

    def new_version(self, candidate: Candidate, is_latest: bool = False) -> Checkpoint | None:
        """What a rolling file holds now, under the name that it is to be kept by. None if that is torn, or not new.

        With `is_latest`, it comes after all that are kept, whatever step it holds.
        """
        self._read_names()
        self.is_settling = False
        found = self._first_complete([candidate])
        return found and self._naming.of_rolling(found[1], is_latest)

    def describe(self) -> str:
        """Say what is there, as in `3 complete checkpoints (hf), 1 incomplete`."""
        scanned = self._scan(ended=True)
        found = [checkpoint.layout for checkpoint in scanned.values() if checkpoint]
        if not scanned:
            return f"no checkpoints (looked for {names_of(self._layouts)})"
        text = f"{len(found)} complete checkpoint{'' if len(found) == 1 else 's'}"
        text += f" ({', '.join(sorted(set(found)))})" if found else ""
        return text + (f", {len(scanned) - len(found)} incomplete" if len(scanned) > len(found) else "")

    def delete(self, checkpoint: Checkpoint) -> None:
        """Remove a checkpoint so that, wherever this is killed, what is left does not look complete."""
        path, home = checkpoint.path, checkpoint.directory
        if home.resolve() != self.directory.resolve():
            raise TrainflowError(f"{path} is not in {self.directory}, so it was not deleted.")
        if checkpoint.is_kept_version:
            path = path.parent
        if checkpoint.written_ns is not None and disk.exists(path):
            checkpoint.require_present()  # The same path may hold a later step by now.
        if checkpoint.marker and not checkpoint.marker.startswith(f"{path.name}/"):
            (path.parent / checkpoint.marker).unlink(missing_ok=True)
        if disk.is_dir(path) and not disk.is_symlink(path):
            disk.patiently(path.rename, self.directory / f"{_DELETING}{secrets.token_hex(4)}")
        for name in (path.name, *checkpoint.companions):
            (path.parent / name).unlink(missing_ok=True)
        for subfolder in path.relative_to(home).parents[: -3 if checkpoint.is_kept_version else -1]:
            with suppress(OSError):  # It holds others.
                (home / subfolder).rmdir()
        for remnant in disk.glob(self.directory, f"{_DELETING}*"):
            shutil.rmtree(remnant, ignore_errors=True)

    def install(self, folder: Path, name: str) -> Checkpoint:
        """Move a copy of a checkpoint's `files()` into place, and write the pointer that its trainer resumes by.

        `folder` is used up, and must be on the same file system: a name with a leading dot in this directory will do.
        It may also be the checkpoint's own place, if it is a folder. An incomplete checkpoint there is replaced.
        """
        place = _place_of(name, self._layouts)
        target = self.directory / place
        fits = any(re.fullmatch(one.pattern, place, re.ASCII) and one.is_shown_by(folder) for one in self._layouts)
        if not fits or "/" in name or {"", ".", ".."} & set(place.split("/")):
            raise InputError(f"{name} does not fit the layout of {self.directory}. Set checkpoints.layout.")
        self.directory.mkdir(parents=True, exist_ok=True)
        is_file = disk.is_file(folder / target.name)
        if is_file and any(layout.rolls_as_a_file(place) for layout in self._layouts) and "@" in name:
            return self._install_version(folder, name, place)
        self._naming.leave_room_for(name)
        if folder.absolute() == target and is_file:
            folder = folder.rename(self.directory / f".{secrets.token_hex(4)}")
        if folder.absolute() != target:
            if self._first_complete(self._candidates(place)):
                raise InputError(f"{target} exists and is complete, so it was not replaced.")
            if any(map(Candidate.examined, self._candidates(place))):
                # Whole as far as its files show, and lacking only the pointer: it may be someone's only copy.
                target.rename(self.directory / f"{target.name}.replaced-{secrets.token_hex(4)}")
            self.delete(Checkpoint(name, 0, target, "unknown"))
            target.parent.mkdir(parents=True, exist_ok=True)
            if is_file:
                # No layout sees the other files until the one that gives the name is there.
                for file in sorted(folder.iterdir(), key=lambda file: file.name == target.name):
                    file.replace(target.parent / file.name)
                folder.rmdir()
            else:
                folder.rename(target)
        for candidate in self._candidates(place):
            if candidate.marker and "/" not in candidate.marker and not is_file:
                (self.directory / candidate.marker).touch()  # A marker beside a folder is not among its files.
            if checkpoint := candidate.examined():
                if not self._points_past(checkpoint):
                    self._point_at(candidate, checkpoint)
                self._read_names()
                return replace(checkpoint, name=free_name(checkpoint.name, self.set_aside))
        raise TrainflowError(f"{target} is in place, but it is not a complete checkpoint.")

    def make_newest(self, checkpoint: Checkpoint) -> None:
        """Have a trainer that looks for its newest checkpoint find this one. Only for when no trainer runs."""
        place = checkpoint.trainers_path.relative_to(self.directory).as_posix()
        if checkpoint.is_kept_version:
            if not (disk.is_file(live := checkpoint.trainers_path) and is_same_version(live, checkpoint.path)):
                self.versions.put_back(checkpoint, live)
        elif found := next((one for one in self._candidates(place) if one.examined()), None):
            self._point_at(found, checkpoint)

    def remove_pointer(self, checkpoint: Checkpoint) -> None:
        """Before the last one is taken away, so that its trainer starts from nothing."""
        for layout in self._layouts:
            if layout.name == checkpoint.layout and layout.pointer:
                (self.directory / layout.pointer.file).unlink(missing_ok=True)

    def _point_at(self, candidate: Candidate, checkpoint: Checkpoint) -> None:
        if candidate.layout.among_others:
            self.aside.write_complete_up_to(checkpoint.step)
        if pointer := candidate.layout.pointer:
            content = fill(pointer.content, {"name": candidate.place, "step": checkpoint.step, "path": candidate.path})
            write_atomically(self.directory / pointer.file, content.encode())

    def _install_version(self, folder: Path, name: str, place: str) -> Checkpoint:
        if any(map(self.new_version, self._candidates(place))):
            raise InputError(f"{self.directory / place} exists and is complete, so it was not replaced.")
        if folder.absolute() == self.directory / place:
            folder = folder.rename(self.directory / f".{secrets.token_hex(4)}")
        if not (version := self.versions.adopt(folder, name)):
            raise TrainflowError(f"{self.versions.folder / name} is in place, but it is not a complete checkpoint.")
        shutil.rmtree(folder, ignore_errors=True)
        if version != max((one for one in self.versions.all() if one.trainers_path == version.trainers_path), key=age):
            return version
        self.make_newest(version)
        return replace(version, path=version.trainers_path, written_ns=version.trainers_path.stat().st_mtime_ns)

    def _candidates(self, place: str) -> list[Candidate]:
        path = self.directory / place
        if not disk.exists(path, follow_links=False):
            return []
        return candidates_for(self.directory, place, self._layouts, [one.name for one in path.parent.iterdir()])

    def _points_past(self, checkpoint: Checkpoint) -> bool:
        """Whether the trainer's pointer names a checkpoint after this one that is still there."""
        others = (other for candidates in self._listing.candidates().values() for other in candidates)
        alike = (other for other in others if other.layout.name == checkpoint.layout)
        if any(layout.among_others for layout in self._layouts if layout.name == checkpoint.layout):
            vouched = self.aside.complete_up_to()
            return any(checkpoint.step < int(other.number or 0) == vouched for other in alike)
        reached = (other for other in alike if other.layout.pointer and other.is_behind_pointer())
        return any(other.step > checkpoint.step for other in filter(None, map(Candidate.examined, reached)))

    def _read_names(self) -> None:
        if self._naming.read():
            self._known = {}

    def _scan(self, ended: bool) -> dict[str, Checkpoint | None]:
        self.is_settling = False
        try:
            listed = self.candidates()
            self._read_names()
            places = [place for place in listed if ended or not disk.patiently(listed[place][0].may_be_changing)]
            complete = {place: found for place in places if (found := self._first_complete(listed[place], ended))}
            left_out = strays(complete, self._listing.pointers)
            scanned = {place: complete[place][1] if place in complete else None for place in places}
            for place, (candidate, checkpoint) in complete.items():
                if candidate.is_rolling_file():
                    scanned[place] = None
                    with suppress(*NOT_THERE):
                        if not (version := self._naming.of_rolling(checkpoint)):
                            left_out.add(place)
                        elif self._shows_its_end(version):
                            scanned[place] = version
        except OSError as error:
            # Calling them incomplete would resume the run from an older checkpoint, or from nothing.
            raise TransientError(f"Cannot read the checkpoints in {self.directory}: {error}") from error
        scanned = {place: found for place, found in scanned.items() if place not in left_out}
        scanned |= {version.name: version for version in self._naming.kept if version.name not in self.set_aside}
        if any(found and found.layout != "rolling" for found in scanned.values()):
            # Beside a trainer's own checkpoints, a ckpt.pt is something else.
            return {place: found for place, found in scanned.items() if not found or found.layout != "rolling"}
        return scanned

    def _shows_its_end(self, live: Checkpoint) -> bool:
        """Any other lies as still when its trainer was killed. Where a node runner has watched, that decides."""
        versions = self.versions
        return not versions.are_kept() or wholeness(live.path) is Wholeness.WHOLE or versions.is_vouched_for(live)

    def _first_complete(self, candidates: Iterable[Candidate], ended: bool = True) -> Found | None:
        for candidate in candidates:
            try:
                if found := disk.patiently(self._judge, candidate, ended):
                    return found
            except NOT_THERE:
                pass
            except Unsettled:
                self.is_settling = True
        return None

    def _judge(self, candidate: Candidate, ended: bool) -> Found | None:
        stamp = candidate.stamp(current=ended)
        known_stamp, known = self._known.get(candidate.path, (None, None))
        if stamp == known_stamp:
            return known
        if not candidate.is_committed() or not (checkpoint := candidate.examine()):
            return None
        if not candidate.is_rolling_file() and not (checkpoint := self._naming.of_numbered(checkpoint)):
            return None
        self._known[candidate.path] = stamp, (candidate, checkpoint)
        return candidate, checkpoint


def identify(path: str | os.PathLike[str]) -> Checkpoint:
    """The checkpoint at a path that a user named, where it was written or as a restored copy.

    Its own files decide, since a copy comes without the trainer's pointer. A path that fits no layout is taken on
    trust, as step 0 of the layout `unknown`.
    """
    path = Path(os.path.normpath(Path(path).absolute()))
    if not disk.exists(path):
        raise InputError(f"{path} does not exist.")
    layouts = layouts_for("auto")
    if disk.is_file(inner := path / Path(_place_of(path.name, layouts)).name):
        path = inner
    siblings = [sibling.name for sibling in path.parent.iterdir()] if disk.is_file(path) else []
    candidates = candidates_for(path.parent, path.name, layouts, siblings)
    if checkpoint := next(filter(None, map(Candidate.examined, candidates)), None):
        return replace(checkpoint, name=free_name(checkpoint.name, Aside(path.parent).set_aside()))
    # A file copied away from its companions is as good as ever, and its reader checks it.
    if disk.is_file(path) or not (candidates := [one for one in candidates if _is_sure_of(one)]):
        return Checkpoint(path.name, 0, path, "unknown")
    raise InputError(
        f"{path} is not a complete {candidates[0].layout.name} checkpoint: it is still being written, or it was cut "
        "short. Choose another. If a different trainer wrote it, name the weights file inside it."
    )


def _is_sure_of(candidate: Candidate) -> bool:
    """Whether its name says which trainer's it is. All kinds of trainers write `step_100`."""
    if candidate.layout.name == "dcp":
        return any(disk.glob(candidate.path, "*.distcp")) or not any(map(is_weights, os.listdir(candidate.path)))  # noqa: PTH208
    return not candidate.layout.signs and candidate.layout.name not in {"accelerate", "olmo"}


def _place_of(name: str, layouts: Iterable[Layout]) -> str:
    """The path below the checkpoint folder that a checkpoint's name stands for."""
    place = split_repeat(name)[0].replace(SLASH, "/")
    unversioned = re.sub(r"@\d+$", "", place)
    return unversioned if any(layout.is_rolling(unversioned) for layout in layouts) else place
