"""The way from this process to one store. All its transfers share the requests in flight, and the bandwidth."""

import functools
import math
import os
import resource
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from trainflow.config.connection import MOST_REQUESTS, Connection
from trainflow.store.throughput import LARGE, Opening, Sample
from trainflow.store.tuning import Tuning

STEADY = 12
"""The number in flight for a store whose requests are not measured."""
_SETTLING_SECONDS = 0.1
"""New connections take a moment to open, and then fill their buffers at once."""
_MOMENT = 0.05
_IDLE_SECONDS = 10
_REQUEST_BYTES = 2**14
"""What a request counts as by itself, so that those which carry nothing have a throughput too."""
_SLOWEST_REQUEST = 2**18
"""In bytes a second. S3 hangs up on a connection that is silent for 20 s."""
_FILES_A_REQUEST = 8
"""Two sockets and two local files at most, and as many again for the rest of the process."""


class _Request(threading.local):
    """The one that this thread has in flight, or had last."""

    began, size = 0.0, 0


class Link:
    """Requests take their turns in order, so a small one never waits for the end of a large transfer."""

    def __init__(self, most: int, *, is_fixed: bool = True, bandwidth: "Bandwidth | None" = None) -> None:
        self._first = Tuning(most, most) if is_fixed else Tuning.up_to(most)
        self._bandwidth = bandwidth
        self._lock = threading.Lock()
        self._thread_left = threading.Condition(self._lock)
        self._tuning, self._changed, self._sample = self._first, 0.0, Sample(0)
        self._in_flight, self._line = 0, deque[threading.Event]()
        self._threads, self._last_used, self._last_wanted = 0, -math.inf, -math.inf
        self._opening: Opening | None = None
        self._current = _Request()

    @property
    def limit(self) -> int:
        return self._tuning.limit

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for a place among the requests in flight."""
        admitted = threading.Event()
        try:
            with self._lock:
                if not self._in_flight and time.monotonic() - self._last_used > _IDLE_SECONDS:
                    self._retune(self._first)
                    self._opening = None if self._first.limit == self._first.most else Opening(self._changed)
                self._line.append(admitted)
                self._admit()
            admitted.wait()
            self._current.began = time.monotonic()
            yield
            self._sample.add(_REQUEST_BYTES, time.monotonic())
        finally:
            self._leave(admitted)

    def expect(self, request_size: int) -> None:
        """Many requests of about this size are to come. That counts until something is known of the store."""
        wanted = Tuning.up_to(self._first.most, request_size)
        with self._lock:
            if self._tuning is self._first and wanted.limit > self.limit:
                self._retune(wanted)

    def moved(self, size: int) -> None:
        """Count bytes of this thread's request, and wait until the bandwidth allows them."""
        self._current.size += size
        self._sample.add(size, time.monotonic())
        if opening := self._opening:
            opening.unanswered += size
        if self._bandwidth and self._bandwidth.spend(size):
            self._last_wanted, self._opening = -math.inf, None  # More requests would only wait as well.

    def throttled(self) -> None:
        """The store has refused this thread's last request as one too many. Those sent with it tell nothing more."""
        with self._lock:
            if self._current.began >= self._changed:
                self._opening = None
                self._retune(self._tuning.throttled())

    def add_thread(self) -> bool:
        """Whether a transfer may start one more thread, after a short wait. Asking is what makes the limit grow."""
        with self._lock:
            self._measure()
            if not self._has_room():
                self._thread_left.wait(_MOMENT)
            self._threads += (has_room := self._has_room())
            return has_room

    def remove_thread(self) -> None:
        with self._lock:
            self._threads -= 1
            self._thread_left.notify()

    def has_too_many_threads(self) -> bool:
        return self._threads > self.limit

    def _has_room(self) -> bool:
        return self._threads < self.limit

    def _measure(self) -> None:
        now = time.monotonic()
        # With too little to do, or with requests left from a higher limit, this one is not what would be measured.
        if now - self._last_wanted > 1 or self._in_flight > self.limit:
            self._sample = Sample(max(now + _SETTLING_SECONDS, self._sample.begins), self._tuning.seconds)
        self._last_wanted = now
        if self._opening and self._opening.is_buffered(self._in_flight, now):
            self._opening = None
            self._retune(self._tuning.unmeasurable())
        elif (rate := self._sample.rate(self.limit, now)) is not None:
            self._retune(self._tuning.measured(rate))

    def _retune(self, tuning: Tuning) -> None:
        self._tuning, self._changed = tuning, time.monotonic()
        self._sample = Sample(self._changed + max(tuning.wait, _SETTLING_SECONDS), tuning.seconds)
        self._admit()

    def _admit(self) -> None:
        while self._line and self._in_flight < self.limit:
            self._in_flight += 1
            self._line.popleft().set()

    def _leave(self, admitted: threading.Event) -> None:
        with self._lock:
            self._last_used = time.monotonic()
            size, self._current.size = self._current.size, 0
            if size >= LARGE:
                self._opening = None
            elif self._opening:
                self._opening.unanswered -= size
            if admitted.is_set():
                self._in_flight -= 1
            elif admitted in self._line:  # Ctrl-C came while it waited.
                self._line.remove(admitted)
            self._admit()


class Bandwidth:
    """Bytes a second, for any number of threads."""

    def __init__(self, rate: int) -> None:
        self._rate, self._paid_until, self._lock = rate, 0.0, threading.Lock()

    def spend(self, size: int) -> bool:
        """Returns whether it had to wait."""
        with self._lock:
            now = time.monotonic()
            # A sleep always lasts a little too long, which the next one may make up for.
            self._paid_until = max(self._paid_until, now - _MOMENT) + size / self._rate
            seconds = self._paid_until - now
        time.sleep(max(seconds, 0))
        return seconds > 0


def link_to(place: str, settings: Connection, *, is_measured: bool) -> Link:
    """The same for the same bucket, or kind of store, and the same limits."""
    return _link(place, settings.concurrency, settings.max_bandwidth, is_measured)


@functools.cache
def _link(place: str, concurrency: int | None, rate: int | None, is_measured: bool) -> Link:
    most = concurrency or (MOST_REQUESTS if is_measured else STEADY)
    if (open_files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
        most = min(most, open_files // _FILES_A_REQUEST)
    if rate:
        most = min(most, rate // _SLOWEST_REQUEST)
    is_fixed = bool(concurrency) or not is_measured
    return Link(max(most, 1), is_fixed=is_fixed, bandwidth=_bandwidth(rate) if rate else None)


_bandwidth = functools.cache(Bandwidth)

# A data loader's worker would inherit turns that no thread of its own ever ends.
os.register_at_fork(after_in_child=_link.cache_clear)
os.register_at_fork(after_in_child=_bandwidth.cache_clear)
