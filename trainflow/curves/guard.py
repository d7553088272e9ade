"""The rule for divergence: a loss that stays NaN or infinite, or a spike that does not come back."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

_BLOCK = 10
"""The usual loss is worked out anew after this many."""
_MEMORY = 100
_SIGMAS = 4
_GOOD_SHARE = 0.2
"""Of the way from the usual loss to a spike. A loss above that may be the start of one."""
_FALLING = 0.9
_LONGEST_RETURN = 10
"""Times the patience."""


@dataclass(frozen=True)
class Alarm:
    """A divergence, as far as the losses show it."""

    what: str
    last_good: int
    first_bad: int
    found_at: int


class Guard:
    """Is given each loss of a run once, in the order of their steps. `patience` counts those."""

    def __init__(self, spike: float | None, patience: int) -> None:
        self._spike, self._patience = spike, patience
        self._recent = deque[float](maxlen=2 * _BLOCK)
        self._medians = deque[float](maxlen=_MEMORY // _BLOCK)
        self._noises = deque[float](maxlen=_MEMORY // _BLOCK)
        self._usual, self._good_limit, self._spike_limit = math.nan, math.inf, math.inf
        self._count = self._since_good = 0
        self._spiking: list[tuple[int, float]] = []
        """The steps and losses since a spike began."""
        self._nans = self._first_nan = self._last_step = 0
        self._has_got_over_a_nan = False
        self.last_good: int | None = None
        """The last step of which there is no doubt."""
        self.is_nan_for_good = False

    def add(self, step: int, loss: float) -> Alarm | None:
        """Each divergence gives one alarm. After a spike's, the loss that it has led to counts as the usual one."""
        self._last_step = step
        if math.isfinite(loss):
            self._has_got_over_a_nan |= self._nans > 0
            self._nans, self.is_nan_for_good = 0, False
        else:
            self._first_nan = self._first_nan if self._nans else step
            self._nans, loss = self._nans + 1, math.inf
            # A loss scale that starts too high takes a while to come down.
            if self._nans >= (self._patience if self.last_good is None else self._patience // 4):
                return self._nan_alarm()
        if self._spiking or loss > self._spike_limit:
            return self._add_to_spike(step, loss)
        if loss < math.inf:
            self._learn(step, loss)
        return None

    def at_the_end(self, is_told: bool = False) -> Alarm | None:
        """For a trainer that has ended by itself, so that a last NaN stays. `is_told` means that it gave up on one."""
        least = 2 if self._has_got_over_a_nan and not is_told else 1
        return self._nan_alarm() if self._nans >= least else None

    def _nan_alarm(self) -> Alarm | None:
        if self.is_nan_for_good:
            return None
        self.is_nan_for_good = True
        first_bad = self._spiking[0][0] if self._spiking else self._first_nan
        del self._spiking[1:]
        return self._alarm(f"the loss has been NaN or infinite since step {self._first_nan}", first_bad)

    def _alarm(self, what: str, first_bad: int) -> Alarm:
        return Alarm(what, first_bad - 1 if self.last_good is None else self.last_good, first_bad, self._last_step)

    def _add_to_spike(self, step: int, loss: float) -> Alarm | None:
        (spiking := self._spiking).append((step, loss))
        last = spiking[-_BLOCK:]
        if 2 * sum(one > self._spike_limit for _, one in last) < len(last):
            self._spiking = []
            for back in (one for one in last if one[1] <= self._spike_limit):
                self._learn(*back)
            return None
        if len(spiking) < self._patience or self._is_coming_back():
            return None
        now, began = median(one for _, one in last), spiking[0][0]
        what = f"the loss rose from {self._usual:.4g} at step {began}, and is still {now:.4g} at step {step}"
        alarm = self._alarm(what, began)
        self._forget()
        return alarm

    def _is_coming_back(self) -> bool:
        """Its first quarter is left out, since a loss that has blown up also falls a little at first."""
        excess = [loss - self._usual for _, loss in self._spiking]
        quarter, middle = len(excess) // 4, 5 * len(excess) // 8
        is_falling = median(excess[middle:]) < _FALLING * median(excess[quarter:middle])
        return is_falling and len(excess) < _LONGEST_RETURN * self._patience

    def _learn(self, step: int, loss: float) -> None:
        self._since_good += 1
        if loss <= self._good_limit or self._since_good > _MEMORY:
            self.last_good, self._since_good = step, 0
        self._recent.append(loss)
        self._count += 1
        if self._count % _BLOCK or not self._spike:
            return
        self._medians.append(median(self._recent))
        # From one step to the next, so that a loss which falls steeply does not pass for a noisy one.
        self._noises.append(median(abs(after - before) for before, after in pairwise(self._recent)))
        self._usual = min(self._medians)  # The lowest, or a slow rise would take the usual loss along.
        margin = max((self._spike - 1) * abs(self._usual), _SIGMAS * median(self._noises))
        self._spike_limit, self._good_limit = self._usual + margin, self._usual + _GOOD_SHARE * margin

    def _forget(self) -> None:
        for history in self._recent, self._medians, self._noises, self._spiking:
            history.clear()
        self._good_limit = self._spike_limit = math.inf
        self._count = 0
