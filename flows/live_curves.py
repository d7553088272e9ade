"""Keeping the training curves of a flow's runs current, in their folders and in the Prefect UI."""

import threading
import time
from pathlib import Path

from tasks.watch import Watch
from trainflow.curves.standing import Standing
from trainflow.lifecycle.curve_files import write_curve, write_sweep_plot

_VISIBLE_GROWTH = 1.001
"""Less would not show in the picture, and a long run's table takes many seconds to write and to sync."""


class LiveCurves:
    """A single run's artifact is its own picture, and a sweep's is one of all its members."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._runs = [(folder, folder.job) for folder in watch.folders.values() if folder.job]
        self._written: dict[Path, Standing] = {}
        self._written_at: dict[Path, float] = {}
        self._in_sweep_plot = [Standing()] * len(self._runs)
        self._drawing_sweep = threading.Lock()

    def write_the_stalest(self) -> None:
        due = [
            (folder, job)
            for folder, job in self._runs
            if not folder.is_closing and has_visible_news(job.standing, self._written.get(folder.path, Standing()))
        ]
        if not due:
            return
        folder, job = min(due, key=lambda one: self._written_at.get(one[0].path, 0))
        self._written[folder.path], self._written_at[folder.path] = job.standing, time.monotonic()
        with folder.refreshing() as may:
            image = write_curve(job.run) if may and job.run.is_still_here() else None
        if len(self._runs) == 1:
            self._watch.artifacts.curve(image)

    def draw_sweep(self) -> None:
        with self._drawing_sweep:
            standings = [job.standing for _, job in self._runs]
            if len(standings) > 1 and any(map(has_visible_news, standings, self._in_sweep_plot)):
                self._watch.artifacts.curve(write_sweep_plot([job.run for _, job in self._runs]))
                self._in_sweep_plot = standings


def has_visible_news(now: Standing, shown: Standing) -> bool:
    if now.step is None or shown.step is None:
        return now.step is not None
    has_grown = now.step > _VISIBLE_GROWTH * shown.step
    return has_grown or (now.attempt, now.divergences) != (shown.attempt, shown.divergences)
