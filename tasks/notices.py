"""What about a run needs someone's attention."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress

from rich.filesize import decimal

from tasks.ledger import Ledger
from tasks.notify import Notice
from trainflow.errors import TrainflowError
from trainflow.jobs.watch import Phase
from trainflow.runs.training import remedy

_BEHIND = 3
"""Checkpoints that wait for their upload."""


class Notices:
    """Gives each notice of a run once, and one about a lasting state again only after that has passed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._given = ledger, set[tuple[str, str]]()
        self._behind_since: str | None = None
        self._newest: str | None = None
        self._backlog: set[str] | None = None

    def new(self) -> list[Notice]:
        found = [notice for notice in self._current() if (notice.kind, notice.occasion) not in self._given]
        self._given |= {(notice.kind, notice.occasion) for notice in found}
        return found

    def _current(self) -> Iterator[Notice]:
        ledger = self._ledger
        run, status, attempts = ledger.run, ledger.status, ledger.status.attempts
        series = str(status.submission.series if status.submission else 0)
        if len(attempts) > 1 and attempts[-2].series == attempts[-1].series:
            before, start = attempts[-2], f"attempt {attempts[-1].number}"
            yield Notice("restarted", start, f"{run.name} restarted, as {start}. The one before: {before}.")
        if ledger.is_settled and status.phase is Phase.FINISHED:
            problems = "".join(f"\n{problem}" for problem in ledger.problems())
            yield Notice("finished", series, f"{run.name} finished. Its store is {run.store_url}.{problems}")
        elif ledger.problem or status.phase in {Phase.FAILED, Phase.STOPPED_EARLY}:
            advice = remedy(run, status, [entry.checkpoint.step for entry in ledger.entries.values()])
            yield Notice("gave-up", series, f"{run.name} cannot go on: {ledger.problem or status}\n{advice}")
        yield from self._uploads()
        yield from self._disk()

    def _uploads(self) -> Iterator[Notice]:
        ledger = self._ledger
        states = {name: entry.state("upload") for name, entry in ledger.entries.items() if name in ledger.local}
        if self._backlog is None and states:
            self._backlog = set(states)  # What a flow finds at its start has not fallen behind under it.
        waiting = [name for name, state in states.items() if state != "yes"]
        if not waiting:
            self._behind_since = None
        elif "failed" in states.values() or len(set(waiting) - (self._backlog or set())) >= _BEHIND:
            self._behind_since = self._behind_since or waiting[0]
            text = f"Uploads of {ledger.run.name} are falling behind. Not in the store: {', '.join(waiting[:10])}."
            yield Notice("uploads-behind", self._behind_since, text)

    def _disk(self) -> Iterator[Notice]:
        ledger = self._ledger
        if ledger.is_over or (newest := next(reversed(ledger.entries), None)) in (None, self._newest):
            return
        self._newest, checkpoint = newest, ledger.entries[str(newest)].checkpoint
        with suppress(TrainflowError, OSError):
            size = sum(path.stat().st_size for path in checkpoint.files().values())
            if (free := shutil.disk_usage(checkpoint.path).free) < size * 1.1:
                text = f"{checkpoint.path.parent} has {decimal(free)} free, and a checkpoint takes {decimal(size)}."
                yield Notice("disk-full", time.strftime("%F"), f"{text} Make room, or set checkpoints.keep_last.")
