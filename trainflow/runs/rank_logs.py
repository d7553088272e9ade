"""Reading the ranks' logs for a person: one rank's or all, whole or only their ends.

One file is open at a time, and one chunk is in memory.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from trainflow import disk
from trainflow.jobs.attempts import FAILURES, Attempt
from trainflow.jobs.folder import JobFolder

LONGEST_LINE = 2**16
"""A longer one counts as several, or the last line of a progress bar could be the whole log."""
_CHUNK = 2**20
_RANK_LOG = re.compile(r"rank-(\d+)\.log")
_LINE_START = re.compile(rb"(?:\A|(?<=\n)|(?<=\r)(?!\n))(?!\Z)")


class LogSource(Protocol):
    """Where a run's logs are."""

    def ranks(self, attempt: int) -> list[int]:
        """Those that have a log, in order."""

    def open(self, attempt: int, rank: int) -> BinaryIO | None: ...


class FolderLogs:
    """Those in a run's folder."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder

    def ranks(self, attempt: int) -> list[int]:
        return ranks_among(entry.name for entry in disk.entries(self._folder.rank_log(attempt, 0).parent))

    def open(self, attempt: int, rank: int) -> BinaryIO | None:
        try:
            return disk.afresh(lambda path: path.open("rb"), self._folder.rank_log(attempt, rank))
        except FileNotFoundError:
            return None


def ranks_among(names: Iterable[str]) -> list[int]:
    """By the names of an attempt's files."""
    return sorted(int(match[1]) for name in names if (match := _RANK_LOG.fullmatch(name)))


@dataclass(frozen=True)
class RankChoice:
    """Whose output is shown where no rank is asked for, and what to say of that."""

    rank: int = 0
    note: str = ""


def choose_rank(attempts: Sequence[Attempt], *, follows_a_live_run: bool = False) -> RankChoice:
    """The rank that made the last attempt fail, or else rank 0."""
    failed = [one for one in attempts if one.outcome in FAILURES]
    if failed and failed[-1] is attempts[-1] and not follows_a_live_run:
        last = failed[-1]
        if last.failed_rank is None:
            return RankChoice(0, f"This is rank 0. No rank stands out in attempt {last.number} ({last}).")
        way = "For others, add --rank N or --rank all."
        return RankChoice(last.failed_rank, f"This is {_culprit(last)}, which made attempt {last.number} fail. {way}")
    if elsewhere := next((one for one in reversed(failed) if one.failed_rank), None):
        way = f"For its output, add --rank {elsewhere.failed_rank}."
        return RankChoice(0, f"This is rank 0. Attempt {elsewhere.number} failed in {_culprit(elsewhere)}. {way}")
    return RankChoice()


class RankLogReader:
    """Gives each byte once. With `rank` as None it reads all ranks, and marks each line with its own."""

    def __init__(self, source: LogSource, rank: int | None) -> None:
        self._source, self._rank = source, rank
        self._offsets: dict[tuple[int, int], int] = {}
        self._done = 0
        """No attempt up to this one is read again."""

    def skip_to_last(self, lines: int, attempts: Sequence[int]) -> None:
        """Of each rank. Where the last attempt has fewer, the rest are from those before it."""
        left: dict[int, int] = {}
        for attempt in reversed(attempts):
            if left and not any(left.values()):
                self._done = attempt
                return
            for rank in self._ranks(attempt):
                if log := self._source.open(attempt, rank):
                    with log:
                        self._offsets[attempt, rank], found = start_of_last(log, left.setdefault(rank, lines))
                    left[rank] -= found

    def read(self, attempts: Sequence[int], whole: int) -> Iterator[tuple[int, bytes]]:
        """What is new, with its attempt. The logs of the attempts up to `whole` will not grow."""
        for attempt in (one for one in attempts if one > self._done):
            ranks = self._ranks(attempt)
            for rank in ranks:
                if self._rank is None:
                    chunks = self._lines(attempt, rank, is_whole=attempt <= whole)
                    mark = f"[rank {rank:>{len(str(ranks[-1]))}}] ".encode()
                    yield from ((attempt, _LINE_START.sub(mark, chunk)) for chunk in chunks)
                else:
                    yield from ((attempt, chunk) for chunk in self._chunks(attempt, rank))
            if attempt <= whole:
                self._done = attempt
                self._offsets = {place: offset for place, offset in self._offsets.items() if place[0] > attempt}

    def _ranks(self, attempt: int) -> list[int]:
        return self._source.ranks(attempt) if self._rank is None else [self._rank]

    def _chunks(self, attempt: int, rank: int) -> Iterator[bytes]:
        """Up to where it ends now, so that a rank that never pauses leaves the others their turn."""
        if not (log := self._source.open(attempt, rank)):
            return
        with log:
            end, offset = log.seek(0, os.SEEK_END), self._offsets.get((attempt, rank), 0)
            log.seek(offset)
            while offset < end and (chunk := log.read(min(_CHUNK, end - offset))):
                offset = self._offsets[attempt, rank] = offset + len(chunk)
                yield chunk

    def _lines(self, attempt: int, rank: int, *, is_whole: bool) -> Iterator[bytes]:
        """A line that is still being written is left in the file, so that no other rank's cuts into it."""
        rest = b""
        for chunk in self._chunks(attempt, rank):
            lines, newline, rest = (rest + chunk).rpartition(b"\n")
            if newline:
                yield lines + newline
            if len(rest) > LONGEST_LINE:
                yield rest + b"\n"
                rest = b""
        if rest and is_whole:
            yield rest + b"\n"
        elif rest:
            self._offsets[attempt, rank] -= len(rest)


def start_of_last(log: BinaryIO, lines: int) -> tuple[int, int]:
    """Where the last `lines` begin, and how many there are. Nothing much before them is read."""
    start, found = log.seek(0, os.SEEK_END), 0
    while start and found < lines:
        log.seek(first := max(0, start - LONGEST_LINE))
        block = log.read(start - first)
        end = len(block)
        while found < lines and (newline := block.rfind(b"\n", 0, end - 1)) >= 0:
            end, found = newline + 1, found + 1
        if found < lines and (end == len(block) or not first):  # No line ends in it, or it has the file's first.
            end, found = 0, found + 1
        start = first + end
    return start, found


def _culprit(attempt: Attempt) -> str:
    culprit = attempt.culprit
    return culprit.label if culprit and culprit.rank == attempt.failed_rank else f"rank {attempt.failed_rank}"
