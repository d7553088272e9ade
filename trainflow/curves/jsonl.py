"""The curve in a file with a JSON object on each line."""

import json
import math
from pathlib import Path
from typing import Any

from trainflow.curves.keys import LOSS_KEYS, STEP_KEYS, SeenKeys, find_key, is_evaluation, is_overdue, other_values
from trainflow.curves.lines import GrowingFile
from trainflow.curves.points import Point
from trainflow.curves.series import FileClock, RisingSteps
from trainflow.curves.values import Row, as_number, as_step, unfiltered

_FINAL_STEP_KEYS = "max_steps", "total_steps"
_PHASE_KEYS = "split", "mode", "phase", "stage"
_NO_OBJECT = "a line that is no JSON object"


class JsonlReader:
    """The first row with a step and a loss decides their keys, so a later summary's `train_loss` is not taken."""

    def __init__(
        self, path: Path, loss: str | None, step: str | None, *, began: float, resume_step: int | None, skip: int
    ) -> None:
        self.name = ""
        self.final_step: int | None = None
        self.unreadable_lines = 0
        self._file = GrowingFile(path, skip)
        self._clock = FileClock(path, began)
        self._steps = RisingSteps()
        self._began, self._resume_step = began, resume_step
        self._loss, self._step = loss, step
        self._keys: tuple[str, str] | None = None
        self._seen = SeenKeys()
        self._beside_the_loss: set[str] = set()
        self._why_no_rows = ""

    @property
    def problem(self) -> str:
        return self._steps.problem if self._keys else self._why_no_rows

    @property
    def is_behind(self) -> bool:
        return self._file.is_behind

    def read(self, is_last: bool = False) -> list[Point]:
        lines = self._file.read(is_last)
        rows = [row for line in lines.text.split("\n") if line.strip() and (row := self._row_of(_fields(line)))]
        if (
            self._file.was_rewritten and self._resume_step is not None
        ):  # It may have kept the rows up to its checkpoint.
            rows = [row for row in rows if row[0] > self._resume_step]
        if not self._keys:
            self._why_no_rows = self._explain(is_there=bool(lines.modified), is_last=is_last)
        return self._clock.dated(self._steps.of(rows), lines)

    def _row_of(self, fields: dict[str, Any]) -> Row | None:
        if _NO_OBJECT in fields:
            self.unreadable_lines += 1
        if any(isinstance(phase := fields.get(key), str) and is_evaluation(phase) for key in _PHASE_KEYS):
            return None
        numbers = {key: number for key, value in fields.items() if (number := as_number(value)) is not None}
        if not (keys := self._keys or self._choose_keys(fields, numbers)):
            return None
        step_key, loss_key = keys
        step, loss = as_step(fields.get(step_key)), numbers.get(loss_key)
        # Strict writers have null for NaN. Those that give each row all keys also have it in an evaluation's row.
        if loss is not None:
            self._beside_the_loss = set(numbers)
        elif fields.get(loss_key, "") is None and not any(map(is_evaluation, numbers.keys() - self._beside_the_loss)):
            loss = math.nan
        if step is None or loss is None:
            return None
        for key in _FINAL_STEP_KEYS:
            self.final_step = as_step(numbers.pop(key, None)) or self.final_step
        others = other_values(numbers, step_key, loss_key)
        return step, unfiltered(loss, others), others

    def _choose_keys(self, fields: dict[str, Any], numbers: dict[str, float]) -> tuple[str, str] | None:
        step, loss = find_key(numbers, self._step, STEP_KEYS), find_key(numbers, self._loss, LOSS_KEYS)
        if step and loss and as_step(fields[step]) is not None:
            self._keys = step, loss
            self.name = f"the keys {step!r} and {loss!r} in {self._file.path}"
        self._seen.add(fields)
        return self._keys

    def _explain(self, is_there: bool, is_last: bool) -> str:
        path = self._file.path
        if not is_there and is_overdue(self._began):
            return f"there is no {path}. Set metrics.jsonl to the file that the trainer writes."
        if not self._seen.are_enough(is_last):
            return ""
        step = f"a whole number for {self._step!r}" if self._step else "a step"
        loss = f"a number for {self._loss!r}" if self._loss else "a training loss"
        return (
            f"no line of {path} has {step} and {loss}. It has {self._seen}. "
            "Write one object on each line, and name its keys in metrics.step and metrics.loss."
        )


def _fields(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line.lstrip("\ufeff\0"))
        return _flat(value) if isinstance(value, dict) else {_NO_OBJECT: None}
    except (ValueError, RecursionError):
        return {_NO_OBJECT: None}


def _flat(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
