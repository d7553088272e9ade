"""A user's regular expression, which may take for ever on some line."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trainflow.curves.parsers import LineParser
from trainflow.curves.values import NOT_FINITE, Row

LONGEST_LINE = 8192
"""Longer lines are not searched. A sound pattern may take a time that grows with the square of the length."""
CPU_SECONDS = 1.0
"""For the lines of one read, which take a few milliseconds with a sound pattern."""
MOST_STALLS = 3
_MOST_MISSES = 20
_MOST_UNMATCHED_CHARACTERS = 4 * 2**20
_VALUE_GROUP = re.compile(r"(?<![\\\[])\(\?P<(?!step>|final_step>)\w+>")
_LIKE_A_LOSS = re.compile(r"[Ll]oss\W{1,4}\d+\.\d.*")


class _OutOfTime(Exception):
    pass


class PatternParser(LineParser):
    """Searches each line by itself. The logs of all ranks share one, so that it is given up for all.

    A signal bounds its time, and Python gives signals only to the main thread. In another there is no bound.
    """

    def __init__(self, pattern: str) -> None:
        super().__init__(_with_nan(pattern))
        self.stalls = 0
        self._has_matched = False
        self._unmatched_characters = 0
        self._misses = 0
        self._missed = ""

    def parse(self, text: str, unfinished: str) -> list[Row]:
        if not text or self.stalls >= MOST_STALLS:
            return []
        matches = self._search(text)
        rows = self.rows_of(matches)
        if self.stalls >= MOST_STALLS:
            self.problem = (
                f"metrics.pattern was given up, since it took over {CPU_SECONDS:g} s of CPU time {MOST_STALLS} times. "
                "Start it with plain text, and repeat nothing that itself repeats, as (a+)+ does."
            )
        elif rows:
            self._has_matched, self.problem = True, ""
        elif not self._has_matched and not self.problem:
            self.problem = self._why_no_rows(text, matches)
        return rows

    def _search(self, text: str) -> list[re.Match[str]]:
        matches, search = [], self.line.search
        lines = filter(None, text.split("\n"))
        while self.stalls < MOST_STALLS:
            try:
                with _cpu_limit(CPU_SECONDS):
                    for line in lines:  # After a stall, this goes on with the next line.
                        if len(line) <= LONGEST_LINE and (match := search(line)):
                            matches.append(match)
                break
            except (_OutOfTime, MemoryError):
                self.stalls += 1
        return matches

    def _why_no_rows(self, text: str, matches: list[re.Match[str]]) -> str:
        """A trainer may print much before its first step, so this says nothing until there is good reason."""
        self._unmatched_characters += len(text)
        if matches:
            step, loss = (f"{matches[-1][name]!r:.40}" for name in ("step", "loss"))
            self._missed = f" It takes the step {step} and the loss {loss}, and needs a whole number and a number."
        elif missed := list(_LIKE_A_LOSS.finditer(text)):
            line = text[text.rfind("\n", 0, missed[-1].start()) + 1 : missed[-1].end()]
            shown = line if len(line) <= 200 else line[:200].rpartition(" ")[0]  # Half a secret would not be masked.
            self._missed = f" It does not match {shown!r}."
            matches = missed
        self._misses += len(matches)
        if self._misses < _MOST_MISSES and self._unmatched_characters < _MOST_UNMATCHED_CHARACTERS:
            return ""
        return f"metrics.pattern gives no point.{self._missed} Try it with `trainflow doctor CONFIG --sample LOG`."


def _with_nan(pattern: str) -> re.Pattern[str]:
    r"""Let each value be NaN too. `(?P<loss>[\d.]+)` would miss the very lines that show a divergence."""
    try:
        return re.compile(_VALUE_GROUP.sub(lambda group: f"{group[0]} *{NOT_FINITE}|", pattern))
    except re.error:  # A group in a look-behind has one width.
        return re.compile(pattern)


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _OutOfTime

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
