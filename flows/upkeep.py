"""What goes on beside a flow's tasks, too often for each time to be a task run: artifacts, scores, logs, records."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from flows.live_curves import LiveCurves
from flows.showing import draw
from tasks.credentials import Destination
from tasks.policy.stopping import repeating
from tasks.sync_logs import records_after, send_logs, send_records, sync_logs
from tasks.watch import Watch
from tasks.watched_folder import WatchedFolder
from trainflow import disk
from trainflow.config.connection import Connection
from trainflow.errors import TrainflowError
from trainflow.evaluations.reports import write_scores
from trainflow.store.errors import Overtaken, SourceChanged
from trainflow.store.owner import TakenOver
from trainflow.store.sync import pause_after
from trainflow.stored.life import BEAT_SECONDS

log = logging.getLogger("trainflow")

SHORTEST_PAUSE = 3
_LONGEST_REST = 30
"""Between two changes of one run that are sent."""
_BETWEEN_RUNS = 0.1
"""A sweep's thousand leave the flow most of its time, and each still shows life when it is due."""


@contextmanager
def upkeep(watch: Watch) -> Iterator[None]:
    """Keep the artifacts, the reports of scores and curves, and the store's logs fresh while the block runs.

    If it is interrupted, the logs are synced once more.
    """
    began, curves = time.monotonic(), LiveCurves(watch)
    first_in_store: dict[tuple[str | None, Connection], Destination] = {}
    files = []
    for folder in watch.folders.values():
        store = folder.destination.store
        files.append(_Files(folder, first_in_store.setdefault((store.url, store.connection), folder.destination)))

    def paced(work: Callable[[], None]) -> AbstractContextManager[None]:
        """Every few seconds at first and later once a minute, but never for more than a tenth of the time."""

        def once() -> float:
            started = time.monotonic()
            work()
            return max(SHORTEST_PAUSE, min((started - began) / 100, 60), 10 * (time.monotonic() - started))

        return repeating(once)

    def write_all_scores() -> None:
        for one in files:
            one.write_scores()

    def sync_the_next() -> float:
        next_due = min(open_files(), key=lambda one: one.due_at(), default=None)
        if next_due and next_due.due_at() <= time.monotonic():
            started = time.monotonic()
            next_due.send()
            return min(2 * (time.monotonic() - started), _BETWEEN_RUNS)
        return min(max(0, next_due.due_at() - time.monotonic()), 1) if next_due else 60

    def open_files() -> list[_Files]:
        return [one for one in files if not one.watched.is_closing]

    try:
        with (
            paced(lambda: draw(watch)),
            paced(write_all_scores),
            paced(curves.write_the_stalest),
            paced(curves.draw_sweep),
            repeating(sync_the_next),
        ):
            yield
    except BaseException:
        _sync_in_haste(files)
        raise
    with suppress(Exception):  # A server that is down must not turn a finished run into a failed flow.
        draw(watch, has_ended=True)
    with suppress(Exception):
        curves.draw_sweep()


class _Files:
    """One folder's scores, logs and records."""

    def __init__(self, watched: WatchedFolder, first: Destination) -> None:
        self._destination = watched.destination.through(first)
        self.watched, self.folder = watched, watched.inventory.folder
        self._sync_at = time.monotonic() + self.folder.store.logs.interval
        self._beat_at = min(self._sync_at, time.monotonic() + BEAT_SECONDS)
        self._rested_at = time.monotonic()
        self._told: object = None
        self._is_end_synced, self._is_end_tried = not watched.job, False
        self._failures, self._scores = 0, watched.inventory.scores.copy()

    def write_scores(self) -> None:
        if self.folder.run and (scores := self.watched.inventory.scores.copy()) != self._scores:
            with self.watched.refreshing() as may:
                if may:
                    write_scores(self.folder.run)
                    self._scores = scores

    def due_at(self) -> float:
        """A run's records follow each change of its state, and its logs its end, whatever is still to be evaluated."""
        if self._has_just_ended():
            return self._rested_at if self._is_end_tried or self._failures else 0
        if self.watched.job and self._news() != self._told:
            return min(self._rested_at, self._sync_at, self._beat_at)
        return min(self._sync_at, self._beat_at)

    def send(self) -> None:
        began, news, interval = time.monotonic(), self._news(), self.folder.store.logs.interval
        has_ended, is_beat = self._has_just_ended(), began >= self._beat_at
        with_logs = has_ended or began >= self._sync_at
        try:
            with self.watched.refreshing() as may:
                if may and disk.exists(self.folder.path):
                    self._send(with_logs, is_beat, has_ended)
            self._failures, self._told = 0, news
            self._is_end_synced |= has_ended
        except (SourceChanged, Overtaken):
            self._failures = 0  # The store is well, and the next round takes that file.
        except (TrainflowError, OSError) as error:
            self._failures += 1
            if isinstance(error, TakenOver):
                self.watched.let_go(error)
            elif with_logs:
                log.warning("%s: the logs were not synced, and will be later. %s", self.folder.name, error)
        finally:
            now, pause = time.monotonic(), pause_after(self._failures, interval)
            self._is_end_tried |= has_ended
            rest = pause if self._failures else 10 * (now - began)
            self._rested_at = now + max(SHORTEST_PAUSE, min(rest, _LONGEST_REST))
            self._sync_at = now + pause if with_logs else self._sync_at
            self._beat_at = now + min(pause, BEAT_SECONDS) if is_beat else self._beat_at

    def _send(self, with_logs: bool, is_beat: bool, has_ended: bool) -> None:
        watched, folder, destination = self.watched, self.folder, self._destination
        if watched.job and not has_ended:
            send_records(destination, folder.path, is_attended=True)  # First, since a log may take long, or fail.
        if is_beat:
            watched.inventory.recheck(destination.open())
        if with_logs:
            with records_after(destination, folder.path, is_attended=True) if has_ended else nullcontext():
                send_logs(destination, folder.path, folder.scanner(), False, self._give_way)

    def _has_just_ended(self) -> bool:
        return not self._is_end_synced and bool(self.watched.job and self.watched.job.is_over)

    def _news(self) -> object:
        job, inventory = self.watched.job, self.watched.inventory
        return job and (job.status.phase, job.status.submissions, len(job.status.attempts), inventory.changes)

    def _give_way(self, *_: int) -> None:
        if self.watched.is_closing:
            raise SourceChanged("The last sync takes over.")


def _sync_in_haste(files: list[_Files]) -> None:
    for one in files:
        watched, folder = one.watched, one.folder
        try:
            if watched.end_refreshes(wait=True) and disk.exists(folder.path):
                sync_logs(watched.destination, folder.path, folder.scanner(), ended=watched.has_ended(), retry=False)
        except (TrainflowError, OSError) as error:
            log.warning("%s: the logs were not synced. %s", folder.name, error)
            return  # Someone who pressed Ctrl-C is waiting.
