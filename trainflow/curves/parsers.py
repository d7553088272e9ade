"""Taking rows from a log's lines. Most formats need only named groups, and those that need more are here."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from trainflow.curves.keys import few_of
from trainflow.curves.points import MOST_VALUES
from trainflow.curves.values import Row, as_number, as_step, short_name, unfiltered

OWN_GROUPS = "step", "loss", "final_step"


class LineParser:
    """Reads the groups `step`, `loss` and `final_step`, and any others that hold numbers. One follows one log."""

    def __init__(self, line: re.Pattern[str], resume_step: int | None = None) -> None:
        self.line = line
        self.resume_step = resume_step
        self.final_step: int | None = None
        self.problem = ""

    def parse(self, text: str, unfinished: str) -> list[Row]:
        """`text` is whole lines without colours, and `unfinished` the start of the next."""
        return self.rows_of(self.line.finditer(text))

    def rows_of(self, matches: Iterable[re.Match[str]]) -> list[Row]:
        names = [name for name in self.line.groupindex if name not in OWN_GROUPS][:MOST_VALUES]
        rows, match = [], None
        for match in matches:
            try:
                rows.append((int(match["step"]), float(match["loss"]), {name: float(match[name]) for name in names}))
            except (TypeError, ValueError):
                step, loss = as_step(match["step"]), as_number(match["loss"])
                if step is not None and loss is not None:
                    rows.append((step, loss, _numbers((name, match[name]) for name in names)))
        if match and "final_step" in self.line.groupindex:
            self.final_step = as_step(match["final_step"]) or self.final_step
        return rows


class TorchtitanParser(LineParser):
    _TOTAL = re.compile(r"total steps (\d+) \(warmup")

    def parse(self, text: str, unfinished: str) -> list[Row]:
        if self.final_step is None and (total := self._TOTAL.search(text)):
            self.final_step = as_step(total[1])
        rows = super().parse(text.replace(",", ""), unfinished)  # They part its thousands.
        # A rank that is not of the last pipeline stage has no loss, and prints a negative one.
        return [row for row in rows if not -math.inf < row[1] < 0]


class MegatronParser(LineParser):
    """Megatron leaves the loss out if it skipped each iteration since its last line, and also if the loss is NaN."""

    _MOST_SKIPPED = 30
    """Lines in a row. By then no loss scale is left to lower."""
    _loss_name = ""
    _skipped = 0

    def parse(self, text: str, unfinished: str) -> list[Row]:
        rows, found = [], self.line.findall(text)
        for step, _, fields in found:
            others = self._values(fields)
            loss = self._take_loss(others)
            self._skipped = self._skipped + 1 if loss is None and others.get("skipped") else 0
            if loss is not None or self._skipped > self._MOST_SKIPPED:
                rows.append((int(step), math.nan if loss is None else loss, few_of(others)))
        if found:
            self.final_step = as_step(found[-1][1])
        return rows

    def _values(self, fields: str) -> dict[str, float]:
        parts = fields.replace(": ", "|").split("|")
        try:  # Twice as fast, where each field is a name and a number.
            return dict(zip(_short_names(*parts[:-1:2]), map(float, parts[1::2]), strict=True))
        except ValueError:
            pairs = (field.partition(":") for field in fields.split("|"))
            return _numbers((short_name(name), value) for name, _, value in pairs)

    def _take_loss(self, values: dict[str, float]) -> float | None:
        if "lm_loss" in values:
            self._loss_name = "lm_loss"
        elif not self._loss_name:
            self._loss_name = next((name for name in values if name.endswith("loss")), "")
        if loss := values.pop(self._loss_name, None):
            return loss
        if values.get("nan_steps"):
            return math.nan
        if values.get("skipped", 1):  # Newer versions print a loss of 0 for it. A line without the count was cut short.
            return None
        if loss is None and (self._loss_name or math.isnan(values.get("grad_norm", 0))):
            return math.nan
        return loss


class HuggingFaceParser(LineParser):
    """The dict has no step. The bar before it may be stale, but tqdm redraws the training bar right after it."""

    _BAR = re.compile(r"%\|[^|\n]*\| *(\d{1,19})/(\d{1,19}) \[")
    _UNNAMED = re.compile(r"(?:.*\]:?|.*Z|\d+:)? *\d+")
    """What is before the percent sign: a rank or a time, but no description, as the bars of loading and saving have."""
    _FIELD = re.compile(r"'([^']+)': '?([^,'}]+)")
    _REACH = 4096
    _MOST_LOST = 3
    _waiting = ""
    """The last dict and what follows it, until its bar has come."""
    _lost = 0

    def parse(self, text: str, unfinished: str) -> list[Row]:
        rows = []
        whole, self._waiting = self._waiting + text, ""
        found, visible = list(self.line.finditer(whole)), whole + unfinished
        ends = [match.start() for match in found[1:]] + [len(visible)]
        for match, end in zip(found, ends, strict=False):
            bar = self._BAR.search(visible, match.end(), min(end, match.end() + self._REACH))
            if not bar and end == len(visible) and end < match.end() + self._REACH:
                self._waiting = whole[match.start() :]
            elif bar and self._is_training(bar):
                others = _numbers((short_name(name), value) for name, value in self._FIELD.findall(match["others"]))
                rows.append((int(bar[1]), unfiltered(float(match["loss"]), others), few_of(others)))
                self.final_step, self._lost = as_step(bar[2]), 0
            else:
                self._lost += 1
        self.problem = "" if self._lost < self._MOST_LOST else _NO_BAR
        return rows

    def _is_training(self, bar: re.Match[str]) -> bool:
        """An evaluation's bar has no description either, but it starts at 0."""
        start = bar.string.rfind("\n", 0, bar.start()) + 1
        return int(bar[1]) > 0 and bool(self._UNNAMED.fullmatch(bar.string, start, bar.start()))


class OpenLmParser(LineParser):
    """The line has the samples so far in its epoch. An epoch's first line is of one batch, and its last of all."""

    _epoch: int | None = None
    _batch = 1
    _before = 0
    """The steps of earlier epochs."""
    _step = 0

    def parse(self, text: str, unfinished: str) -> list[Row]:
        rows: list[Row] = []
        for match in self.line.finditer(text):
            if match["loss"]:
                self._count(int(match["epoch"]), int(match["samples"]), int(match["of"]))
                others = _numbers((name, match[name]) for name in ("epoch", "lr"))
                rows.append((self._step, float(match["loss"]), others))
            elif self._epoch is not None:
                rows.append((self._step + 1, math.nan, {}))
        return rows

    def _count(self, epoch: int, samples: int, samples_in_epoch: int) -> None:
        if epoch != self._epoch:
            self._batch = max(samples, 1)
            if self._epoch is not None:
                self._before = self._step
            elif self.resume_step is not None:
                self._before = self.resume_step
            else:
                self._before = epoch * (samples_in_epoch // self._batch)
        self._epoch, self._step = epoch, self._before + samples // self._batch


_NO_BAR = (
    "Hugging Face Trainer prints its loss with no step, and no progress bar follows to tell it. Set "
    "`disable_tqdm=False` and leave PYTHONUNBUFFERED on, or report to TensorBoard and set `metrics.tensorboard`."
)


def _numbers(pairs: Iterable[tuple[str, str | None]]) -> dict[str, float]:
    return {name: number for name, text in pairs if (number := as_number(text)) is not None}


@lru_cache(maxsize=64)
def _short_names(*names: str) -> list[str]:
    return [short_name(name) for name in names]
