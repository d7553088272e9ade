"""The curve in a folder of TensorBoard's event files."""

import math
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.curves.events import EventFile, ScalarEvent
from trainflow.curves.keys import LOSS_KEYS, SeenKeys, find_key, is_evaluation, is_overdue, other_values
from trainflow.curves.points import Point
from trainflow.curves.series import RisingSteps
from trainflow.curves.values import unfiltered

SKEW_SECONDS = 5
"""How far the clock of the trainer's node may be behind."""
_VISITS_IN_A_POLL = 16
_VISITS_AT_THE_END = 256
_SEARCH_SECONDS = 30
"""Between searches for a newer file, once one has the loss."""
_DEEPEST = 10
_STEPS_HELD = 4
_OTHER_AXES = " vs samples", " vs tokens", " vs gigaflos (without embeddings)"
"""Megatron writes its tags again with these endings, and with another count in the place of the step."""


class _LossFile:
    """Puts together the scalars of each step, which are records of their own."""

    def __init__(self, path: Path, wanted: str | None, began: float, *, is_in_evaluation: bool) -> None:
        self.file = EventFile(path)
        self.tag: str | None = None
        self.created = math.nan
        self._wanted, self._began, self._is_in_evaluation = wanted, began, is_in_evaluation
        self._steps: dict[int, dict[str, float]] = {}
        self._times: dict[int, float] = {}

    def read(self, is_last: bool, seen: SeenKeys) -> list[Point]:
        events = self._of_this_attempt(self.file.read())
        if not self.tag:
            tags = [tag for event in events for tag in event.scalars]
            seen.add(tags)
            self.tag = find_key(filter(self._may_be_training, dict.fromkeys(tags)), self._wanted, LOSS_KEYS)
        for when, step, scalars in events:
            for tag, value in scalars.items():
                if tag == self.tag:
                    self._times.setdefault(step, when)
                if tag == self.tag or not tag.endswith(_OTHER_AXES):
                    self._steps.setdefault(step, {}).setdefault(tag, value)
        points = self._take_points(self.tag, is_last) if self.tag else []
        held = [*self._times, *list(self._steps)[-_STEPS_HELD:]]
        self._steps = {step: self._steps[step] for step in held}
        return points

    def _of_this_attempt(self, events: list[ScalarEvent]) -> list[ScalarEvent]:
        if events and math.isnan(self.created):
            self.created = events[0].time
        since = self._began
        # The attempt before may have ended a moment ago. But its file is older, and has not been written since.
        if events and since - SKEW_SECONDS <= self.created < since:
            is_written_since = self.file.modified - disk.lead(self.file.path.parent) >= since
            since -= SKEW_SECONDS if is_written_since else 0
        return [event for event in events if since <= event.time < math.inf]

    def _may_be_training(self, tag: str) -> bool:
        """Some trainers write one tag in two folders, of which one is the evaluation's."""
        return not self._is_in_evaluation or "train" in tag.lower()

    def _take_points(self, tag: str, is_last: bool) -> list[Point]:
        points, newest = [], next(reversed(self._times), None)
        for step in list(self._times):
            loss, others = self._steps[step][tag], other_values(self._steps[step], tag)
            # The rest of this step may be unread. Only its gradient's norm tells whether a loss of 0 stands for NaN.
            if step == newest and (self.file.is_behind or (loss == 0 and "grad_norm" not in others and not is_last)):
                break
            points.append(Point(step, self._times.pop(step), unfiltered(loss, others), others))
            del self._steps[step]
        return points


class TensorBoardReader:
    """Visits a few folders and files at each poll, until a file has the loss.

    It then stays with that file, since other ranks may write the same tag, and leaves it only for one begun later.
    """

    final_step = None

    def __init__(self, folder: Path, loss: str | None, began: float) -> None:
        self.name = ""
        self.is_behind = False
        self._top, self._wanted, self._began = folder, loss, began
        self._steps, self._seen = RisingSteps(), SeenKeys()
        self._files: dict[Path, _LossFile] = {}
        self._ruled_out: set[Path] = set()
        self._chosen: _LossFile | None = None
        self._latest = began
        self._files_due: deque[Path] = deque()
        self._folders_due: deque[Path] = deque()
        self._next_search = -math.inf
        self._has_ended = False

    @property
    def problem(self) -> str:
        if self._chosen:
            return self._steps.problem
        if self._seen.are_enough(self._has_ended):
            lacking = f"the tag {self._wanted!r}" if self._wanted else "a usual tag for the training loss"
            return (
                f"no event file in {self._top} has {lacking}, outside the folders of evaluations. "
                f"They have {self._seen}. Name the right one in metrics.loss."
            )
        if not self._files and not self.is_behind and is_overdue(self._began):
            return f"no event file is written in {self._top}. Set metrics.tensorboard to the trainer's folder for them."
        return ""

    def read(self, is_last: bool = False) -> list[Point]:
        if is_last and not self._has_ended:
            self._has_ended = True
            self._begin_search()
        points = self._accepted(self._chosen.read(is_last, self._seen)) if self._chosen else []
        if not points and not (self._chosen and self._chosen.file.is_behind):
            points = self._search(is_last)
        due = [self._chosen, *(self._files.get(path) for path in list(self._files_due)[:1])]
        is_searching = is_last and bool(self._files_due or self._folders_due)
        self.is_behind = is_searching or any(one.file.is_behind for one in due if one)
        return points

    def _begin_search(self) -> None:
        self._files_due, self._folders_due = deque(), deque([self._top])
        self._next_search = time.monotonic() + _SEARCH_SECONDS

    def _search(self, is_last: bool) -> list[Point]:
        is_idle = not (self._files_due or self._folders_due or is_last)
        if is_idle and (not self._chosen or time.monotonic() >= self._next_search):
            self._begin_search()
        for _ in range(_VISITS_AT_THE_END if is_last else _VISITS_IN_A_POLL):
            if self._files_due:
                if points := self._visit(self._files_due[0], is_last):
                    self._files_due.popleft()
                    return points
                if (file := self._files.get(self._files_due[0])) and file.file.is_behind:
                    break
                self._files_due.popleft()
            elif self._folders_due:
                self._list(self._folders_due[0])
                self._folders_due.popleft()
        return []

    def _list(self, folder: Path) -> None:
        files, folders = [], []
        with suppress(PermissionError):
            for entry in disk.entries(folder):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry))
                elif "tfevents" in entry.name and not entry.name.startswith("."):
                    files.append(Path(entry))
        self._files_due.extend(path for path in files if path not in self._ruled_out)
        if len(folder.parts) - len(self._top.parts) < _DEEPEST:
            self._folders_due.extend(sorted(folders, key=lambda path: (len(path.name), path.name)))

    def _visit(self, path: Path, is_last: bool) -> list[Point]:
        if path not in self._files:
            if not self._is_recent(path):
                self._ruled_out.add(path)
                return []
            is_in_evaluation = is_evaluation(str(path.parent.relative_to(self._top)))
            self._files[path] = _LossFile(path, self._wanted, self._began, is_in_evaluation=is_in_evaluation)
        file = self._files[path]
        points = file.read(is_last, self._seen)
        is_parallel = self._chosen is not None and file.created < self._latest
        if points or is_parallel:
            self._ruled_out.add(path)
            del self._files[path]
        if not points or is_parallel:
            return []
        self._chosen, self.name = file, f"the tag {file.tag!r} in {path}"
        return self._accepted(points)

    def _is_recent(self, path: Path) -> bool:
        """An earlier attempt's file is never opened again."""
        try:
            modified = disk.current_stat(path).st_mtime
            return not self._began or modified - disk.sure_lead(path.parent) >= self._began - SKEW_SECONDS
        except (FileNotFoundError, PermissionError):
            return False
        except OSError as error:
            if disk.is_full(error):  # Its clock is unknown then, and the events' own times decide.
                return True
            raise

    def _accepted(self, points: list[Point]) -> list[Point]:
        accepted = []
        for point in points:
            if self._steps.accepts(point.step):
                self._latest = max(self._latest, point.time)
                accepted.append(point._replace(time=self._latest))
        return accepted
