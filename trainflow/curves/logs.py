"""The curve in the ranks' output."""

import re
from collections.abc import Sequence
from pathlib import Path

from trainflow.curves.formats import FORMATS
from trainflow.curves.lines import GrowingFile
from trainflow.curves.parsers import LineParser
from trainflow.curves.pattern import PatternParser
from trainflow.curves.points import Point
from trainflow.curves.series import FileClock, RisingSteps

_RANKS_IN_TURN = 4
_RANKS_AT_THE_END = 64
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _RankLog:
    """Tries each parser, until one gives a point."""

    def __init__(self, path: Path, parsers: dict[str, LineParser], began: float) -> None:
        self.file = GrowingFile(path)
        self.parsers = parsers
        self.steps = RisingSteps()
        self._clock = FileClock(path, began)

    def read(self, is_last: bool) -> list[Point]:
        lines = self.file.read(is_last)
        text, unfinished = _TERMINAL_CODE.sub("", lines.text), _TERMINAL_CODE.sub("", lines.unfinished)
        rows = []
        for name, parser in self.parsers.items():
            if rows := self.steps.of(parser.parse(text, unfinished)):
                self.parsers = {name: parser}
                break
        return self._clock.dated(rows, lines)


class LogReader:
    """Looks for the rank that prints the loss, and then stays with its log and its format."""

    def __init__(self, logs: Sequence[Path], pattern: str | None, began: float, resume_step: int | None) -> None:
        self.name = ""
        self.final_step: int | None = None
        self.is_behind = False
        self._paths = logs
        self._began = began
        self._resume_step = resume_step
        self._pattern = PatternParser(pattern) if pattern else None
        self._logs: dict[int, _RankLog] = {}
        self._chosen: int | None = None
        self._turn = 0

    @property
    def problem(self) -> str:
        for log in self._logs.values():
            for problem in (*(parser.problem for parser in log.parsers.values()), log.steps.problem):
                if problem:
                    return problem
        return ""

    @property
    def has_stalled(self) -> bool:
        """Whether the user's pattern has run out of time, if only once."""
        return bool(self._pattern and self._pattern.stalls)

    def read(self, is_last: bool = False) -> list[Point]:
        ranks = self._candidates(is_last) if self._chosen is None else [self._chosen]
        for rank in ranks:
            if points := self._log_of(rank).read(is_last):
                self._choose(rank)
                return points
        self.is_behind = any(self._logs[rank].file.is_behind for rank in ranks)
        if not any(self._logs[rank].file.is_behind for rank in ranks[2:]):
            self._turn += _RANKS_IN_TURN
        return []

    def _candidates(self, is_last: bool) -> list[int]:
        """Most trainers print on the first rank, and those with pipelines on the last."""
        ranks = range(len(self._paths))
        between = ranks[1:-1]
        count = min(len(between), _RANKS_AT_THE_END if is_last else _RANKS_IN_TURN)
        return [*ranks[:1], *ranks[1:][-1:], *(between[(self._turn + one) % len(between)] for one in range(count))]

    def _log_of(self, rank: int) -> _RankLog:
        if rank not in self._logs:
            self._logs[rank] = _RankLog(self._paths[rank], self._new_parsers(), self._began)
        return self._logs[rank]

    def _new_parsers(self) -> dict[str, LineParser]:
        if self._pattern:
            return {"the lines that match metrics.pattern": self._pattern}
        return {f"{one.trainer}'s lines": one.new_parser(self._resume_step) for one in FORMATS}

    def _choose(self, rank: int) -> None:
        log = self._logs[rank]
        [(name, parser)] = log.parsers.items()
        self._chosen, self._logs = rank, {rank: log}
        self.name = f"{name} in the log of rank {rank}"
        self.final_step, self.is_behind = parser.final_step, log.file.is_behind
