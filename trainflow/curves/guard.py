"""The rule for divergence: a loss that stays NaN or infinite, or a spike that does not come back."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

_BLOCK = 10
"""The usual loss is worked out anew after this many."""
_MEMORY = 100
_SPIKE_NOISES, _GOOD_NOISES = 4, 1
"""How many times its noise a loss must rise to be high, and may rise to be beyond doubt."""
_LEAST_MARGIN = 0.0005
"""Trainers log four decimals, which leave a loss near zero neither size nor noise."""
_FAR_FROM_ZERO = 0.1
"""A loss that falls from above this straight to 0 is none. Hugging Face Trainer logs a NaN so."""
_HIGH_SHARE = 0.3
"""A spike lasts while this share of the latest losses is high. Below a half, so that an oscillation lasts."""
_LEAST_CLIMB = 0.25
"""Of the way from the usual loss to a high one, in each quarter of the patience."""
_STEEPEST_CLIMB = 6
"""Times the height in the quarter before. More is a jump, which began only then."""
_LEAST_FALL = 0.1
"""Of a spike's height."""
_STANDARD_ERRORS = 2.5
_LONGEST_RETURN = 10
"""Times the patience."""


@dataclass(frozen=True)
class Alarm:
    """A divergence, as far as the losses show it."""

    what: str
    last_good: int
    first_bad: int
    found_at: int


class _Level:
    """Where the loss has lately been, and the limits that follow from that."""

    def __init__(self, spike: float | None) -> None:
        self._spike = spike
        self._recent = deque[float](maxlen=2 * _BLOCK)
        self._medians = deque[float](maxlen=_MEMORY // _BLOCK)
        self._noises = deque[float](maxlen=_MEMORY // _BLOCK)
        self._count = 0
        self.usual = 0.0
        self.margin = self.good_limit = math.inf

    def is_high(self, loss: float) -> bool:
        return loss == math.inf or loss > self.usual + self.margin

    def is_far_from_zero(self) -> bool:
        return min(self._recent, default=0) > _FAR_FROM_ZERO

    def high_share(self, losses: Sequence[float]) -> float:
        return sum(map(self.is_high, losses)) / len(losses)

    def add(self, loss: float) -> None:
        self._recent.append(loss)
        self._count += 1
        if self._count % _BLOCK or not self._spike:
            return
        self._medians.append(median(self._recent))
        self._noises.append(_noise(self._recent))
        noise = median(self._noises)
        self.usual = min(self._medians)  # The lowest, or a rise would take the usual loss along.
        self.margin = max((self._spike - 1) * abs(self.usual), _SPIKE_NOISES * noise, _LEAST_MARGIN)
        self.good_limit = min(self._medians[-1], median(self._medians)) + _GOOD_NOISES * noise


class Guard:
    """Is given each loss of a run once, in the order of their steps. `patience` counts those."""

    def __init__(self, spike: float | None, patience: int) -> None:
        self._spike, self._patience = spike, patience
        self._level = _Level(spike)
        self._latest = deque[float](maxlen=patience)
        self._spiking: list[float] = []
        """The losses since a spike began. Here and in `_latest`, NaN is infinite."""
        self._spike_began = self._next_look = 0
        self._doubtful = deque[int]()
        """The steps since `last_good` that were no part of a spike."""
        self._since_high = _BLOCK
        self._nans = self._zeros = self._first_nan = self._last_step = 0
        self._has_got_over_a_nan = self._has_told_of_a_spike = False
        self.last_good: int | None = None
        """The last step of which there is no doubt."""
        self.is_nan_for_good = False

    def add(self, step: int, loss: float) -> Alarm | None:
        """Each divergence gives one alarm. After a spike's, the loss that it has led to counts as the usual one."""
        self._last_step = step
        if loss == 0 and self._level.is_far_from_zero():
            return self._add_zero(step)
        self._zeros = 0
        if math.isfinite(loss):
            self._has_got_over_a_nan |= self._nans > 0
            self._nans, self.is_nan_for_good = 0, False
        else:
            self._first_nan = self._first_nan if self._nans else step
            self._nans, loss = self._nans + 1, math.inf
            # A loss scale that starts too high takes a while to come down.
            if self._nans >= (self._patience if self.last_good is None else self._patience // 4):
                return self._nan_alarm()
        self._latest.append(loss)
        is_high = self._level.is_high(loss)
        self._since_high = 0 if is_high else self._since_high + 1
        if is_high or self._spiking:
            return self._add_to_spike(step, loss)
        self._add_ordinary(step, loss)
        return None

    def at_the_end(self, is_told: bool = False) -> Alarm | None:
        """For a trainer that has ended by itself, so that a last NaN stays. `is_told` means that it gave up on one."""
        least = 2 if self._has_got_over_a_nan and not is_told else 1
        return self._nan_alarm() if self._nans >= least else None

    def _add_zero(self, step: int) -> Alarm | None:
        """A single one may be of a batch with nothing to learn from, so only a run of them counts."""
        self._first_nan = self._first_nan if self._zeros or self._nans else step
        self._zeros += 1
        return self._nan_alarm("exactly 0") if self._zeros >= self._patience // 4 else None

    def _add_ordinary(self, step: int, loss: float) -> None:
        self._doubtful.append(step)
        if loss <= self._level.good_limit and self._since_high >= _BLOCK:
            self.last_good = step
            self._doubtful.clear()
        elif len(self._doubtful) > _MEMORY:
            self.last_good = self._doubtful.popleft()  # No divergence has come of it.
        if self._since_high >= self._patience:
            self._has_told_of_a_spike = False
        self._level.add(loss)

    def _add_to_spike(self, step: int, loss: float) -> Alarm | None:
        if not self._spiking:
            self._spike_began, self._next_look = step, self._patience // 4
        self._spiking.append(loss)
        length = len(self._spiking)
        is_mostly_high = self._level.high_share(self._spiking[-_BLOCK:]) >= 0.5
        is_only_noise = length >= 2 * self._patience and not is_mostly_high
        if is_only_noise or self._level.high_share(self._spiking[-2 * _BLOCK :]) < _HIGH_SHARE:
            self._end_spike()
            return None
        if length < self._next_look or self._since_high or not is_mostly_high:
            return None
        self._next_look = length + self._patience // 8
        if length < self._patience:
            self._next_look = min(self._next_look, self._patience)
            return self._spike_alarm() if self._is_climbing() else None
        return None if self._is_coming_back() else self._spike_alarm()

    def _end_spike(self) -> None:
        """Its last losses are learnt, or the noise would seem to have no outliers."""
        for loss in filter(math.isfinite, self._spiking[-_BLOCK:]):
            self._level.add(loss)
        self._spiking = []

    def _is_climbing(self) -> bool:
        """Whether it has risen for all of the patience, though it became high only later."""
        latest, quarter = list(self._latest), self._patience // 4
        if len(latest) < self._patience:
            return False
        medians = [median(latest[index * quarter :][:quarter]) for index in range(-4, 0)]
        heights = [one - self._level.usual for one in medians]
        climbs = [after - before for before, after in pairwise([0, *heights])]
        least = _LEAST_CLIMB * self._level.margin
        is_clear = medians[0] > self._level.good_limit and all(climb > least for climb in climbs)
        has_jumped = any(after > _STEEPEST_CLIMB * before for before, after in pairwise(heights))
        has_levelled_off = 3 * climbs[-1] < max(climbs)
        return is_clear and not has_jumped and not has_levelled_off

    def _is_coming_back(self) -> bool:
        """Its first quarter is left out, since a loss that has blown up also falls a little at first."""
        length = len(self._spiking)
        losses = [loss for loss in self._spiking[length // 4 :] if loss < math.inf]
        if length >= _LONGEST_RETURN * self._patience or 2 * len(losses) < length:
            return False
        half = len(losses) // 2
        if self._level.high_share(losses[:half]) < 0.8:
            return False  # It goes up and down.
        before, after = median(losses[:half]), median(losses[half:])
        standard_error = 1.6 * _noise(losses) / math.sqrt(half)  # Of the difference of two medians.
        return before - after > max(_LEAST_FALL * (before - self._level.usual), _STANDARD_ERRORS * standard_error)

    def _spike_alarm(self) -> Alarm | None:
        began, step = self._spike_began, self._last_step
        now = median(filter(self._level.is_high, self._spiking[-_BLOCK:]))
        what = f"the loss rose from {self._level.usual:.4g} at step {began}, and is still {now:.4g} at step {step}"
        if now == math.inf:
            what = f"the loss has often been NaN or infinite since step {began}"
        alarm = None if self._has_told_of_a_spike else self._alarm(what, began)
        self._level, self._spiking, self._has_told_of_a_spike = _Level(self._spike), [], True
        return alarm

    def _nan_alarm(self, what: str = "NaN or infinite") -> Alarm | None:
        if self.is_nan_for_good:
            return None
        self.is_nan_for_good = True
        first_bad = self._spike_began if self._spiking else self._first_nan
        del self._spiking[1:]
        return self._alarm(f"the loss has been {what} since step {self._first_nan}", first_bad)

    def _alarm(self, what: str, first_bad: int) -> Alarm:
        return Alarm(what, first_bad - 1 if self.last_good is None else self.last_good, first_bad, self._last_step)


def _noise(losses: Sequence[float]) -> float:
    """The mean change from one loss to the next, so that a loss which falls steeply does not pass for a noisy one."""
    return sum(abs(after - before) for before, after in pairwise(losses)) / (len(losses) - 1)
