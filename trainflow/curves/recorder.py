"""Following one attempt's curve: it is written down, and judged together with what survives of the earlier ones."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from trainflow import disk
from trainflow.checkpoints import Scanner
from trainflow.curves import traces
from trainflow.curves.guard import Alarm, Guard
from trainflow.curves.outline import CurveOutline
from trainflow.curves.placing import good_checkpoints, next_step
from trainflow.curves.points import Point
from trainflow.curves.reading import open_reader
from trainflow.curves.saves import SeenSaves
from trainflow.curves.speed import SpeedWatch
from trainflow.curves.standing import read_standing, write_standing
from trainflow.errors import TransientError
from trainflow.jobs.divergence import Divergence
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Guarding, Training
from trainflow.records import warn_once

OUTAGE = 60
"""Seconds for which a disk that fails is waited for, where there is no later look."""
_RECALLED = 200
"""Finite losses of earlier attempts, beyond the longest that a spike may last."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_WRITE_SECONDS = 1.0
_LONGEST_SILENCE, _SILENT_GAPS = 1800, 10
"""Without a logged step: seconds, and times the usual wait for one."""
_UNKNOWN_GAP = 1800
_TRY_IT = "Try `metrics` with `trainflow doctor CONFIG --sample LOG`."


@dataclass(frozen=True)
class Assignment:
    """What a recorder is told."""

    attempt: int
    began: float
    resume_step: int | None
    tasks: int
    training: Training
    guarding: Guarding
    skip: int = 0
    """As for `open_reader`."""
    last_rollback: Divergence | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        last = fields["last_rollback"] and Divergence.from_json(fields["last_rollback"])
        parts = {"training": Training(**fields["training"]), "guarding": Guarding.from_json(fields["guarding"])}
        return cls(**{**fields, **parts, "last_rollback": last})


class Recorder:
    """It writes nothing for a trainer whose steps it cannot read, and goes on judging while the disk is full."""

    def __init__(self, folder: JobFolder, assignment: Assignment, tell: Callable[[Divergence], None]) -> None:
        """`tell` is given the divergence that is to end the attempt, as soon as that is known."""
        self._folder, self._assignment, self._tell = folder, assignment, tell
        number, guarding, training = assignment.attempt, assignment.guarding, assignment.training
        logs = [folder.rank_log(number, rank) for rank in range(assignment.tasks)]
        self._reader = open_reader(
            guarding.source, logs, began=assignment.began, resume_step=assignment.resume_step, skip=assignment.skip
        )
        self._standing = self._written = standing = read_standing(folder)
        self._guard, self._outline = Guard(guarding.spike, guarding.patience), CurveOutline(standing.outline)
        self._speed = SpeedWatch(number, standing.usual_pace if standing.tasks == assignment.tasks else None)
        self._saves = SeenSaves(Scanner(training.checkpoint_dir, training.layout), traces.read_saves(folder))
        self._steps_file, self._saves_file = (
            _Appender(traces.path_of(folder, number, name)) for name in (traces.STEPS, traces.SAVES)
        )
        self._recent = deque[Point](maxlen=4096)
        self._untaken: list[Point] = []
        """They are read, and wait while the earlier attempts' cannot be."""
        self._has_begun = False
        self._does_not_join = ""
        """Why this attempt's steps are no part of the run's curve."""
        self._seen_at, self._gap, self._next_write = time.monotonic(), 0.0, 0.0
        self._alarms: list[Alarm] = []
        """They wait until every checkpoint has been seen, or they are due. The standing stays before them."""
        self._alarms_due = 0.0
        self._told: Divergence | None = None

    @property
    def is_behind(self) -> bool:
        return self._reader.is_behind or bool(self._alarms)

    def pause(self) -> float:
        """A small part of the time between two logged steps, which their times are then known to."""
        gap = max(self._gap, time.monotonic() - self._seen_at)
        return 0 if self.is_behind else min(max(_SHORTEST_PAUSE, gap / 20), _LONGEST_PAUSE)

    def look(self, is_last: bool = False) -> None:
        self._untaken = points = self._untaken + self._reader.read(is_last)
        if points and not self._has_begun:
            self._does_not_join = self._does_not_join or self._why_not_joining(points[0].step)
        if points and not self._does_not_join:
            self._take(points)
            with suppress(OSError):  # At once, since this node may be lost, and no later attempt reads that log.
                self._steps_file.flush()
        self._untaken = []
        if self._alarms:
            if self._scan(at_once=True) or time.monotonic() > self._alarms_due:
                self._act_on_alarms()
        elif self._has_begun or self._is_silent():
            self._scan()
        if time.monotonic() >= self._next_write:
            self._write()

    def finish(self, until: float, *, by_itself: bool = False, gave_up: bool = False) -> None:
        """The trainer has ended: `by_itself`, and maybe with an error that says it `gave_up` on a NaN.

        An outage of the disk is waited out `until` that monotonic time.
        """
        while (self._has_begun or gave_up) and not self._scan(at_once=True, ended=True) and time.monotonic() < until:
            pass
        self._act_on_alarms()
        if gave_up and not self._told and not self._problem():
            self._add_unlogged_nan()
            self._act_on_alarms()
        if by_itself and self._has_begun and (alarm := self._guard.at_the_end(gave_up)):
            # One that saves after a single NaN may have skipped that step, as any other time.
            has_gone_on = any(save.logged_step >= alarm.found_at for save in self._saves.in_use(self._recent))
            self._on_alarm(alarm, is_in_doubt=alarm.first_bad == alarm.found_at and has_gone_on and not gave_up)
        while (error := self._write()) and disk.is_passing(error) and time.monotonic() < until:
            pass
        if error:
            warn_once(f"The end of this attempt's curve is not on record: {error.strerror or error}")

    def _take(self, points: Sequence[Point]) -> None:
        if self._has_begun:
            self._gap = (time.monotonic() - self._seen_at) / len(points)
        else:
            for save in self._saves.place_before(points[0].step, self._assignment.resume_step or 0):
                self._saves_file.add(traces.save_line(save))
            self._begin(points[0].step)
        self._seen_at = time.monotonic()
        self._steps_file.add(traces.points_line(points))
        self._recent.extend(points)
        for step, when, loss, _ in points:
            self._outline.add(step, loss)
            if alarm := self._guard.add(step, loss):
                self._queue(alarm)
            if slowdown := self._speed.add(step, when):
                self._standing = replace(self._standing, slowdowns=[*self._standing.slowdowns, slowdown])

    def _begin(self, first: int) -> None:
        """Take up the curve where this attempt's first step joins it."""
        after = min(self._resumed_at(first), first - 1)
        history = _history(self._folder, self._assignment, after)
        self._recent.extend(history)
        judged = self._standing.step
        for step, _, loss, _ in history:
            if (alarm := self._guard.add(step, loss)) and judged is not None and step > judged:
                self._queue(alarm)  # Its own recorder was killed before it could act.
        self._guard.is_nan_for_good = False  # If it still is, this attempt has its own alarm.
        self._outline.go_back(after)
        still_there = [one for one in self._standing.divergences if one.action != "notify" or one.first_bad <= after]
        self._standing = replace(self._standing, divergences=still_there)
        self._steps_file.add(traces.header_line(after))
        self._has_begun, self._next_write = True, 0

    def _resumed_at(self, first: int) -> int:
        given, last_rollback = self._assignment.resume_step, self._assignment.last_rollback
        if given is not None:
            # Where checkpoints count something else, and this one has no known place, no step is given up for it.
            return self._given_place() or (given if given >= first // 2 else first - 1)
        earlier = self._standing.outline
        # One that is given no checkpoint may have its own, out of our sight.
        return first - 1 if earlier and first > earlier[0][0] and not last_rollback else 0

    def _given_place(self) -> int:
        """The logged step of the checkpoint that this attempt was given, or 0 if that is not known."""
        given = self._assignment.resume_step
        return max((save.logged_step for save in self._saves.in_use(()) if save.step == given), default=0)

    def _why_not_joining(self, first: int) -> str:
        given = self._assignment.resume_step or 0
        reached = max((save.logged_step for save in self._saves.in_use(()) if save.step <= given), default=0)
        if first >= (place := min(reached, self._standing.step or 0)) // 2:
            return ""
        return (
            f"the trainer was given a checkpoint of step {place} or later, and has logged step {first}. "
            "If it has resumed, have `metrics` read a counter of the whole run."
        )

    def _is_silent(self) -> bool:
        """Whether a step is overdue, of a trainer that has logged one before or is to be guarded."""
        is_expected = self._standing.step is not None or self._assignment.guarding.on_divergence != "notify"
        gap = self._gap or self._standing.gap or _UNKNOWN_GAP
        return is_expected and time.monotonic() - self._seen_at > max(_LONGEST_SILENCE, _SILENT_GAPS * gap)

    def _trains_unread(self) -> bool:
        """One save may follow the last logged step at any distance, as after an evaluation. Two take training."""
        since = self._recent[-1].time if self._recent else self._assignment.began
        since += 2 * (self._gap or self._standing.gap)  # It may save more often than it logs.
        return len({save.step for save in self._saves.in_use(()) if save.time > since}) > 1

    def _problem(self) -> str:
        if problem := self._does_not_join or self._reader.problem:
            return problem
        if not (self._is_silent() and self._trains_unread()):
            return ""
        since = f"since step {self._recent[-1].step}" if self._recent else "in this attempt"
        return f"the trainer goes on saving, and no loss has been read {since}. {_TRY_IT}"

    def _add_unlogged_nan(self) -> None:
        """It came before the next step that would have been logged."""
        if not self._has_begun and self._standing.step is not None:
            self._begin((self._given_place() or self._assignment.resume_step or 0) + 1)
        recent = self._recent
        if recent and math.isfinite(recent[-1].loss) and not self._trains_unread():
            self._take([Point(next_step(recent), max(time.time(), recent[-1].time), math.nan, {})])

    def _queue(self, alarm: Alarm) -> None:
        if not self._alarms:
            self._alarms_due = time.monotonic() + OUTAGE
        self._alarms.append(alarm)

    def _act_on_alarms(self) -> None:
        while self._alarms:
            self._on_alarm(self._alarms.pop(0))

    def _on_alarm(self, alarm: Alarm, is_in_doubt: bool = False) -> None:
        if self._told:
            return
        checkpoint, proven = good_checkpoints(self._saves.in_use(self._recent), alarm.last_good)
        if (last := self._assignment.last_rollback) and last.checkpoint == checkpoint:
            checkpoint = proven  # If no good loss has come of it a second time, the fault is in it.
        earlier = proven if proven != checkpoint else None
        attempt, action = self._assignment.attempt, "notify" if is_in_doubt else self._assignment.guarding.on_divergence
        found = Divergence(attempt, **asdict(alarm), action=action, checkpoint=checkpoint, earlier=earlier)
        known = self._standing.divergences
        if action != "notify":
            self._told = found
            self._tell(found)
        elif any(one.action == "notify" and found.last_good < one.found_at for one in known[-1:]):
            return  # No good loss has come since that one was told of.
        self._standing, self._next_write = replace(self._standing, divergences=[*known, found]), 0

    def _scan(self, *, at_once: bool = False, ended: bool = False) -> bool:
        """Returns False if an outage has hidden what another scan would see."""
        try:
            self._saves.scan(at_once=at_once, ended=ended)
        except (OSError, TransientError) as error:
            return not disk.is_passing(error)
        return True

    def _write(self) -> OSError | None:
        """Returns its error. The next call tries all of it again."""
        self._next_write = time.monotonic() + _WRITE_SECONDS
        if self._recent:
            for save in self._saves.news(self._recent):
                self._saves_file.add(traces.save_line(save))
            if not self._alarms:
                self._update_standing()
        self._standing = replace(self._standing, problem=self._problem())
        try:
            self._steps_file.flush()
            self._saves_file.flush()
            if self._standing != self._written and not self._folder.has_attempt(self._assignment.attempt + 1):
                write_standing(self._folder, self._standing)
                self._written = self._standing
        except OSError as error:
            return error
        return None

    def _update_standing(self) -> None:
        last, last_good = self._recent[-1], self._guard.last_good
        if self._told and last_good is not None:
            # The trainer logs on until it is ended, and by then the guard may take a spike's loss for the usual one.
            last_good = min(last_good, self._told.last_good)
        proven = None if last_good is None else good_checkpoints(self._saves.in_use(self._recent), last_good)[1]
        self._standing = replace(
            self._standing,
            attempt=self._assignment.attempt,
            source=self._reader.name or self._standing.source,
            step=last.step,
            loss=last.loss if math.isfinite(last.loss) else str(last.loss),
            time=None if math.isnan(last.time) else last.time,
            steps_per_second=self._speed.steps_per_second or self._standing.steps_per_second,
            final_step=self._reader.final_step,
            usual_pace=self._speed.usual,
            tasks=self._assignment.tasks,
            proven=proven.step if proven else None,
            gap=self._gap or self._standing.gap,
            outline=self._outline.to_json(),
        )


class _Appender:
    """A write that fails halfway is repeated over itself, so no line is there twice."""

    def __init__(self, path: Path) -> None:
        self._path, self._size, self._unwritten = path, 0, bytearray()

    def add(self, line: str) -> None:
        self._unwritten += line.encode()

    def flush(self) -> None:
        if self._unwritten:
            disk.patiently(self._write)
            self._size += len(self._unwritten)
            self._unwritten.clear()

    def _write(self) -> None:
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._size)
            file.write(self._unwritten)


def _history(folder: JobFolder, assignment: Assignment, until: int) -> list[Point]:
    """The end of the curve that an attempt goes on from."""
    newest_first, lacking = list[Point](), _RECALLED + 10 * assignment.guarding.patience
    for trace in traces.traces_before(folder, assignment.attempt, until):
        for index in reversed(range(trace.surviving)):
            newest_first.append(Point(trace.steps[index], trace.times[index], trace.losses[index], {}))
            if not (lacking := lacking - math.isfinite(trace.losses[index])):
                return newest_first[::-1]
    return newest_first[::-1]
