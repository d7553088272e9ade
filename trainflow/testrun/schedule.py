"""Which files a free slot runs next. Nothing here knows of processes or the clock, so it can be simulated."""

import heapq
import random
from collections import deque
from collections.abc import Sequence

from trainflow.testrun.history import Timings

_MOST_FILES = 500  # One argument may hold 128 KiB, and a shell command takes all the names in one.
_SHORTEST = 0.005  # Files that take no time are still spread evenly.
_PARTS = 8


def order(files: Sequence[str], timings: Timings, seed: int | None = None) -> list[str]:
    """New files first, since any of them may be the longest, and then the longest. A seed shuffles instead."""
    if seed is not None:
        return random.Random(seed).sample(sorted(files), len(files))
    return sorted(files, key=lambda file: (-timings.durations.get(file, float("inf")), file))


def deal(files: Sequence[str], timings: Timings, free_in: Sequence[float]) -> list[list[str]]:
    """Give each file in turn to whoever is free first, as if they pulled the files one by one."""
    typical = timings.typical()
    shares: list[list[str]] = [[] for _ in free_in]
    heap = sorted((seconds, index) for index, seconds in enumerate(free_in))
    for file in files:
        seconds, index = heap[0]
        shares[index].append(file)
        heapq.heapreplace(heap, (seconds + max(timings.durations.get(file, typical), _SHORTEST), index))
    return shares


class FileQueue:
    """The files that no slot has yet."""

    def __init__(self, files: Sequence[str], timings: Timings, batch_size: int | None, timeout: float | None) -> None:
        self._timings = timings
        self._files = list(files)
        self._rank = {file: rank for rank, file in enumerate(files)}
        self._parts: deque[list[str]] = deque()
        self._batch_size = min(batch_size or _MOST_FILES, _MOST_FILES)
        self._timeout = timeout or float("inf")

    def __bool__(self) -> bool:
        return bool(self._files or self._parts)

    def take(self, others_free_in: Sequence[float], divisible: bool) -> list[str]:
        """The next batch: the head of the queue, and the files that this slot would have pulled after it.

        A `divisible` batch can hand files over while it runs, so it takes its whole share and starts only once.
        """
        if self._parts:
            return self._parts.popleft()
        share = deal(self._files, self._timings, [0.0, *others_free_in])[0]
        batch = (share if divisible else self._safe_part(share))[: self._batch_size]
        chosen = set(batch)
        self._files = [file for file in self._files if file not in chosen]
        return batch

    def put_back(self, files: Sequence[str]) -> None:
        self._files = sorted([*self._files, *files], key=self._rank.__getitem__)

    def split(self, files: Sequence[str]) -> None:
        """Run these in several smaller batches, to find the one at fault."""
        self._parts.extend(list(files[start::_PARTS]) for start in range(min(_PARTS, len(files))))

    def take_over(self, waiting: Sequence[str], busy_for: float) -> list[str]:
        """Which of a running batch's `waiting` files a free slot should take, so that both end sooner."""
        typical, startup = self._timings.typical(), self._timings.startup or 0.0
        seconds = {file: max(self._timings.durations.get(file, typical), _SHORTEST) for file in waiting}
        ours, theirs, taken = startup, busy_for, list[str]()
        for file in sorted(waiting, key=seconds.__getitem__)[::-1]:
            if ours + seconds[file] <= theirs - seconds[file]:
                ours, theirs = ours + seconds[file], theirs - seconds[file]
                taken.append(file)
        if not taken:
            taken = [file for file in waiting if startup + seconds[file] < busy_for][-1:]
        return sorted(taken, key=self._rank.__getitem__)

    def _safe_part(self, share: list[str]) -> list[str]:
        """Leave enough in the queue to even out wrong guesses, while start-up stays a small part of each batch."""
        durations, typical, startup = self._timings.durations, self._timings.typical(), self._timings.startup or 0.0
        seconds = [durations.get(file, typical) for file in share]
        if share[0] in durations:
            budget = max(0.75 * sum(seconds), 8 * startup)
        else:
            budget = min(0.5 * sum(seconds), 20 * startup)
        # Such a batch shows no progress, so all of it has to fit into the timeout.
        budget = min(budget, self._timeout / 2 - startup)
        count, total = 1, seconds[0]
        while count < len(share) and (total := total + seconds[count]) <= budget:
            count += 1
        return share[:count]
