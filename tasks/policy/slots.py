"""A slot is a Prefect concurrency limit of one. Tasks take it in turn, the one with the newest checkpoint first.

Taking a limit and giving it back costs the server more than a small upload does. So while tasks of this process are
waiting for a slot, its lease passes from one to the next, and a thread keeps it renewed.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

from prefect.runtime import flow_run

from tasks.policy.leases import Lease
from tasks.policy.settings import impatient_client
from tasks.policy.stopping import pause
from tasks.policy.waiting import waiting
from trainflow.errors import TrainflowError, TransientError
from trainflow.lifecycle.keys import slug

T = TypeVar("T")

_RENEW_SECONDS, _ASK_SECONDS = 10, 2
_IDLE_SECONDS = 1
"""How long a lease waits for the next task. Another flow gets its turn after that."""
_UNSHOWN_SECONDS = 1
"""A shorter wait is not worth two more states in the server's database."""

_changed = threading.Condition()
"""Guards `_slots`, and the fields of each."""
_slots: dict[str, "Limit"] = {}
_arrivals = itertools.count()


class SlotBusy(TrainflowError):
    """Another process has the slot, and the caller would wait no longer."""


class Limit:
    """This process's side of one limit."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.queue: list[tuple[int, int]] = []
        self.is_ours = self.is_in_use = self.is_refused = False
        self.idle_until = 0.0
        self.first_refusal = self.last_refusal = -math.inf
        self.keeper: threading.Thread | None = None
        self._kept: dict[object, Any] = {}
        self._closing = ExitStack()

    def keep(self, make: Callable[[], AbstractContextManager[T]]) -> T:
        """Something costly to start, which passes from task to task with the lease, and ends with it."""
        if make not in self._kept:
            self._kept[make] = self._closing.enter_context(make())
        return self._kept[make]  # type: ignore[no-any-return]

    def keep_lease(self) -> None:
        """The keeper's thread: hold the lease for as long as any task wants it."""
        with impatient_client() as client:
            lease = Lease(client, self.name)
            while True:
                if self._await_next_request(lease.hold()):
                    continue
                self._closing.close()
                self._kept.clear()
                lease.release()
                with _changed:
                    if not self.queue:
                        self.keeper = None
                        if not self.is_refused:
                            del _slots[self.name]
                        self.is_refused = False
                        return

    def _await_next_request(self, granted: bool) -> bool:
        """Pass the server's answer on, and wait until it is time to ask again. False means that no one wants it."""
        with _changed:
            now = time.monotonic()
            self.is_ours, self.is_refused = granted, not granted
            if not granted:
                if now - self.last_refusal > _RENEW_SECONDS:
                    self.first_refusal = now
                self.last_refusal = now
            _changed.notify_all()
            ask_at = now + (_RENEW_SECONDS if granted else _ASK_SECONDS)
            while (now := time.monotonic()) < ask_at:
                is_wanted = self.queue or self.is_in_use
                if not is_wanted and now >= self.idle_until:
                    self.is_ours = False
                    return False
                _changed.wait((ask_at if is_wanted else min(ask_at, self.idle_until)) - now)
            return True


@contextmanager
def slot(concern: str, subject: str | None = None, *, step: int = 0, wait: bool | float = True) -> Iterator[Limit]:
    """Be the only task on this Prefect server at this `concern` for `subject`, which by default is this flow run.

    `wait` says whether to wait for another process that has the slot, or for how many seconds. Raises `SlotBusy`.
    """
    name = f"{concern}-{slug(subject) if subject else flow_run.id or os.getpid()}"
    held = _take(name, (step, -next(_arrivals)), math.inf if wait is True else float(wait))
    try:
        yield held
    finally:
        with _changed:
            held.is_in_use, held.idle_until = False, time.monotonic() + _IDLE_SECONDS
            _changed.notify_all()


@contextmanager
def checkpoint_slot(
    concern: str, run: str, checkpoint: str, *, step: int, wait: bool | float, is_a_job: bool
) -> Iterator[None]:
    """The slot of an upload or a conversion, which is the whole run's, or else the checkpoint's alone.

    Jobs run side by side, and need only be kept from doing the same work. A caller that will not wait takes `SlotBusy`
    to mean that its very checkpoint is being seen to, so its tasks take turns only within their flow.
    """
    with ExitStack() as held:
        if wait is False and not is_a_job:
            held.enter_context(slot(concern, step=step))
        held.enter_context(slot(concern, checkpoint if is_a_job or wait is False else run, step=step, wait=wait))
        yield


def release_idle_slots() -> None:
    """Give back at once the leases that no task is using, as a flow ends."""
    with _changed:
        idle = [one for one in _slots.values() if not one.queue and not one.is_in_use]
        keepers = [one.keeper for one in idle if one.keeper]
        for one in idle:
            one.idle_until = 0
        _changed.notify_all()
    for keeper in keepers:
        keeper.join(_ASK_SECONDS)


def _take(name: str, place: tuple[int, int], patience: float) -> Limit:
    began = time.monotonic()
    with waiting("AwaitingConcurrencySlot") as show, _changed:
        wanted = _slots.setdefault(name, Limit(name))
        wanted.queue.append(place)
        try:
            if not wanted.keeper or not wanted.keeper.is_alive():
                # Not a daemon: a process that ends without `release_idle_slots` waits a second, and leaves no limit.
                wanted.keeper = threading.Thread(target=copy_context().run, args=[wanted.keep_lease], daemon=False)
                wanted.keeper.start()
            keeper = wanted.keeper
            while not wanted.is_ours or wanted.is_in_use or place != max(wanted.queue):
                pause()
                if wanted.is_refused and time.monotonic() - wanted.first_refusal >= patience:
                    raise SlotBusy(f"another flow has the slot {name}")
                if not keeper.is_alive():
                    raise TransientError(f"The thread that keeps the lease on {name} has died.")
                show(time.monotonic() - began > _UNSHOWN_SECONDS)
                _changed.wait(0.2)
            pause()
            wanted.is_in_use = True
            return wanted
        finally:
            wanted.queue.remove(place)
            _changed.notify_all()
