"""Watching what a trainer saves, in a thread of the job's leader."""

import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from trainflow.checkpoints import Checkpoint, CheckpointGone, Scanner
from trainflow.checkpoints.going_back import move_started_over
from trainflow.checkpoints.keeper import Keeper, TrainerState
from trainflow.checkpoints.listing import like
from trainflow.errors import TrainflowError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Training
from trainflow.node.starting import accept_last_save
from trainflow.records import warn_once

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class SaveWatcher:
    """Keeps each version of a rolling file, and sees whether the trainer went on from the checkpoint it was given.

    A copy may take minutes, in which the leader has to heed signals.
    """

    def __init__(
        self, folder: JobFolder, training: Training, at_start: Sequence[Checkpoint], is_running: Callable[[], bool]
    ) -> None:
        self._folder, self._is_running = folder, is_running
        self._scanner = Scanner(training.checkpoint_dir, training.layout)
        self._keeper = Keeper(self._scanner, self._accepts)
        self._last_saved = max(map(_written, at_start), default=0)
        self._reached = {_kind(one): one.step for one in at_start}
        """For each kind of checkpoint, until a new one has shown that the trainer went on from there."""
        self._kinds = set(self._reached)
        self._names: set[str] = set()
        self._has_saved = bool(at_start)
        self._next_scan = 0.0
        self._end: TrainerState | None = None
        self._ending, self._abandoned = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.lower: Checkpoint | None = None
        """The checkpoint that shows that it started over."""

    def start(self) -> None:
        self._thread.start()

    def finish(self, trainer: TrainerState, must_end: Callable[[], bool]) -> None:
        """Take in the last save. Whatever is left undone, the next attempt does first."""
        self._end = trainer
        self._ending.set()
        while self._thread.is_alive() and not must_end():
            self._thread.join(_SHORTEST_PAUSE)
        self._abandoned.set()

    def explain(self) -> str:
        assert self.lower
        return (
            f"the trainer was given step {self._given(self.lower)}, and then saved step {self.lower.step}, so "
            "it did not resume. Put its flag for that into trainer.resume_args, and accept that change"
        )

    def undo(self, attempt: int) -> None:
        """Leave the folder as it was before the trainer started over, as far as that can be done."""
        for checkpoint in self._scanner.complete(ended=True):
            if self._is_lower(checkpoint):
                move_started_over(self._scanner, checkpoint, attempt)
        for newest in self._scanner.complete(ended=True)[-1:]:
            self._scanner.make_newest(newest)

    def _watch(self) -> None:
        while not self._ending.wait(self._pause()):
            self._bearing_errors(self._look)
        self._bearing_errors(self._look_for_the_last_time)

    def _pause(self) -> float:
        """A trainer that saves every second is looked at often, and one that saves hourly spares the file server."""
        return min(max(_SHORTEST_PAUSE, (time.monotonic() - self._keeper.last_change) / 30), _LONGEST_PAUSE)

    def _bearing_errors(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (OSError, TrainflowError) as error:  # A file system that stalls must not end the training.
            warn_once(f"Cannot keep or read the checkpoints just now: {getattr(error, 'strerror', None) or error}")
            self._ending.wait(5)

    def _look(self) -> None:
        self._keeper.look(TrainerState.RUNNING if self._is_running() else TrainerState.FAILED)
        if (self._reached or not self._has_saved) and (began := time.monotonic()) >= self._next_scan:
            self._scan()
            self._next_scan = time.monotonic() + max(0.5, 50 * (time.monotonic() - began))

    def _look_for_the_last_time(self) -> None:
        assert self._end
        if self._end is TrainerState.EXITED_WELL:
            accept_last_save(self._scanner, self._keeper, self._end, self._abandoned.is_set)
        else:
            self._keeper.look(self._end)
        self._scan()

    def _scan(self) -> None:
        complete = self._scanner.complete()
        for checkpoint in complete:
            self._accepts(checkpoint)
        # A trainer that keeps one save without a marker deletes each as soon as it counts.
        candidates = self._scanner.candidates() if not self._has_saved else {}
        self._names |= {place for place, found in candidates.items() if found[0].layout.name == "custom"}
        if not self._has_saved and (complete or len(self._names) > 1):
            self._folder.note_saved()
            self._has_saved = True

    def _accepts(self, checkpoint: Checkpoint) -> bool:
        """Judge a checkpoint, if it is the first new one of its kind."""
        if self._is_lower(checkpoint):
            self.lower = self.lower or checkpoint
            return False
        if not self.lower and _kind(checkpoint) in self._reached and self._is_new(checkpoint):
            self._reached.pop(_kind(checkpoint), None)
        return not self.lower

    def _is_lower(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step < self._given(checkpoint) and self._is_new(checkpoint)

    def _given(self, checkpoint: Checkpoint) -> int:
        """A rolling file that was not there at the start is compared with the numbered ones of its layout."""
        kind = _kind(checkpoint)
        return self._reached.get(kind if kind in self._kinds else checkpoint.layout, 0)

    def _is_new(self, checkpoint: Checkpoint) -> bool:
        """By its largest file, since trainers and people add to old checkpoints, and take from them."""
        if _written(checkpoint) <= self._last_saved:
            return False
        with suppress(CheckpointGone, OSError, ValueError):
            largest = max((path.stat() for path in checkpoint.files().values()), key=lambda stat: stat.st_size)
            return largest.st_mtime_ns / 1e9 > self._last_saved
        return False


def _kind(checkpoint: Checkpoint) -> str:
    """Steps are compared only where they count the same thing."""
    if checkpoint.is_rolling:
        # A Lightning that finds last.ckpt taken writes last-v1.ckpt.
        return re.sub(r"-v\d+(?=\.ckpt$)", "", str(checkpoint.trainers_path))
    # Accelerate's examples save both step_N and epoch_N.
    return like(checkpoint.path.name) if checkpoint.layout == "accelerate" else checkpoint.layout


def _written(checkpoint: Checkpoint) -> float:
    return checkpoint.saved_at() or 0
