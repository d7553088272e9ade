"""Work that Slurm has turned away for now, and asking after room for it without a submission for each try."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from trainflow.config.resources import Resources
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.precedence import THROTTLED, room_for
from trainflow.jobs.slurm_request import resource_flags
from trainflow.jobs.slurm_room import placed
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.watcher import poll_seconds

Waiter = tuple[Resources, Status]

_LIMITED_BY = "clusters", "account", "partition", "qos", "reservation"


class WaitingLine:
    """Asks at once, and then less and less often up to twice the polling interval, until one of its jobs ends."""

    def __init__(self, runs: Callable[[], Sequence[JobFolder]], *, is_training: bool) -> None:
        """`runs` gives those whose room is not to be taken."""
        self._runs, self._is_training = runs, is_training
        self._asked, self._pause = -float("inf"), 1.0
        self._counts = 0, 0

    def admit(self, works: Sequence[Waiter]) -> list[Status]:
        """Those of the waiting works that are to be submitted now. Give the others too, since they count."""
        waiting = [(resources, one) for resources, one in works if one.phase is Phase.WAITING and not one.is_held]
        live = [resources for resources, status in works if status.phase.is_live]
        if len(waiting) > self._counts[0] or len(live) < self._counts[1]:
            self._pause = 1
        self._counts = len(waiting), len(live)
        if not waiting or time.monotonic() < self._asked + self._pause:
            return []
        admitted: list[Status] = []
        for group in _by_limits(_unthrottled(waiting, live)):
            statuses = [status for _, status in group]
            room = room_for(placed(*group[0]), statuses, self._runs(), is_training=self._is_training)
            admitted += statuses[: room.jobs]
            for status in statuses[room.jobs :]:
                _keep_reason_true(status, room.reason)
        self._asked, self._pause = time.monotonic(), min(2 * self._pause, 2 * poll_seconds())
        return admitted


def _unthrottled(waiting: Sequence[Waiter], live: Sequence[Resources]) -> Iterator[Waiter]:
    """They go in as several arrays, whose throttles would add up. A run that has started is not held back."""
    busy = Counter(resources.model_dump_json() for resources in live)
    for resources, status in waiting:
        busy[key := resources.model_dump_json()] += 1
        if status.attempts or busy[key] <= resources.array_parallelism:
            yield resources, status
        else:
            _keep_reason_true(status, THROTTLED)


def _by_limits(waiting: Iterable[Waiter]) -> list[list[Waiter]]:
    """One question serves all that the same limits bind, whatever their sizes. Runs that have started go first."""
    groups: dict[object, list[Waiter]] = defaultdict(list)
    for resources, status in sorted(waiting, key=lambda one: not one[1].attempts):
        flags, before = resource_flags(resources), status.submission and status.submission.cluster
        groups[bool(status.attempts), before, *map(flags.get, _LIMITED_BY)].append((resources, status))
    return list(groups.values())


def _keep_reason_true(status: Status, reason: str) -> None:
    if status.submission and not status.detail.endswith(reason):
        with suppress(OSError):
            status.folder.defer(status.submission.number, reason)
