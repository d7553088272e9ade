"""Telling the training loss from what else a trainer records by name."""

import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache

from trainflow.curves.points import MOST_VALUES
from trainflow.curves.values import short_name

# The surest first, in lower case, and with `_` for any punctuation.
LOSS_KEYS = (
    "train_loss",
    "train_loss_step",
    "training_loss",
    "loss_train",
    "lm_loss",
    "train_lm_loss",
    "lm_loss_training_lm_loss",
    "loss_metrics_global_avg_loss",
    "train_crossentropyloss",
    "train_ce_loss",
    "loss_train_total",
    "reduced_train_loss",
    "loss",
    "loss_step",
)
STEP_KEYS = (
    "global_step",
    "train_global_step",
    "trainer_global_step",
    "train_step",
    "step",
    "steps",
    "current_steps",
    "iteration",
    "iter",
    "iter_num",
)
_FIRST_VALUES = {"grad_norm", "lr", "epoch", "loss_scale", "tps", "tflops", "mfu"}
_EVALUATION = re.compile(r"(?:^|_)(?:eval|evaluation|val|valid|validation|test)(?:_|$)")
_MOST_NAMES = 200
_MOST_MISSES = 60
_LONGEST_START_SECONDS = 1800


@lru_cache(maxsize=1024)
def _plain(key: str) -> str:
    return re.sub(r"[\W_]+", "_", key.lower()).strip("_").removeprefix("metrics_")


def find_key(keys: Iterable[str], wanted: str | None, usual: tuple[str, ...]) -> str | None:
    """The user's key, as written or else in another letter case, or the surest of the usual ones."""
    if wanted:
        return min((key for key in keys if key.lower() == wanted.lower()), key=wanted.__ne__, default=None)
    known = (key for key in keys if _plain(key) in usual)
    return min(known, key=lambda key: usual.index(_plain(key)), default=None)


def is_evaluation(name: str) -> bool:
    return bool(_EVALUATION.search(_plain(name)))


def other_values(values: Mapping[str, float], *own: str) -> dict[str, float]:
    """By their short names. `own` are the keys of the step and the loss."""
    others = {short_name(key): value for key, value in values.items() if key not in own}
    for taken in ("", "step", "loss"):
        others.pop(taken, None)
    return few_of(others)


def few_of(others: dict[str, float]) -> dict[str, float]:
    """Where there are too many, those that most trainers have are kept."""
    if len(others) <= MOST_VALUES:
        return others
    return {name: others[name] for name in sorted(others, key=lambda name: name not in _FIRST_VALUES)[:MOST_VALUES]}


def is_overdue(began: float) -> bool:
    """Whether a trainer that has written nothing yet is no longer just starting."""
    return time.time() - began > _LONGEST_START_SECONDS


class SeenKeys:
    """What a source has, for the message if the loss is not among it."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._counts or len(self._counts) < _MOST_NAMES:
                self._counts[key] = self._counts.get(key, 0) + 1

    def are_enough(self, is_last: bool) -> bool:
        """Whether the loss should have come by now. It may be logged less often than the rest."""
        return max(self._counts.values(), default=0) >= (2 if is_last else _MOST_MISSES)

    def __str__(self) -> str:
        names = sorted(self._counts, key=lambda key: "loss" not in key.lower())
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        return ", ".join(repr(name[:60]) for name in names[:20]) + more
