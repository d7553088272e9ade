"""`trainflow logs`."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import thread_time
from typing import TYPE_CHECKING, Annotated, BinaryIO

from cyclopts import Parameter

from flows.cli.output import JsonFlag, RunOrUrl, emit, err
from flows.cli.transfers import CredentialsFlag, StoreOverrides, access, stored_run
from trainflow.errors import InputError, TrainflowError

if TYPE_CHECKING:
    from trainflow.jobs.attempts import Attempt
    from trainflow.runs.rank_logs import LogSource, RankChoice
    from trainflow.runs.run import Run
    from trainflow.stored.stored_run import StoredRun

_FOLDER_SECONDS, _STORE_SECONDS = 0.5, 10


@dataclass(frozen=True)
class _Look:
    """How a run's logs stand at one moment."""

    attempts: Sequence[int]
    whole: int
    """The logs of the attempts up to this one will not grow."""
    is_over: bool


@dataclass(frozen=True)
class _Output:
    source: "LogSource"
    ranks: int | None
    """None where that is not on record."""
    attempts: "Callable[[], list[Attempt]]"
    look: Callable[[], _Look]
    pause: float
    why_none: Callable[[str], str]
    """Given whose output was asked for."""


def logs(
    run: RunOrUrl,
    /,
    *,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"])] = False,
    rank: str | None = None,
    tail: Annotated[int | None, Parameter(name=["--tail", "-n"])] = None,
    credentials: CredentialsFlag = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> None:
    """Print a rank's output, from the first attempt to the last.

    Parameters
    ----------
    follow
        Go on until the run is over, through requeues and retries.
    rank
        Whose output: a number, or all, which marks each line with its rank. The default is the rank that made the
        last attempt fail, or else 0.
    tail
        Start with the last N lines, of each rank that is shown.
    """
    from trainflow.runs.rank_logs import RankChoice, choose_rank
    from trainflow.runs.registry import find_run

    if tail is not None and tail < 0:
        raise InputError(f"--tail: {tail} is no number of lines. Write 0 or more.")
    with suppress(BrokenPipeError), stored_run(run, credentials, overrides) as stored, ExitStack() as stack:
        output = _of_store(stored) if stored else _of_folder(find_run(run), stack)
        first, choice = output.look(), RankChoice()
        is_live = follow and not first.is_over
        if rank is None:
            choice = choose_rank(output.attempts(), follows_a_live_run=is_live)
        shown = choice.rank if rank is None else _rank(rank, output.ranks)
        if is_live:
            _tell(choice)
        texts = _print(_chunks(output, first, shown, tail, follow=follow), output, as_json=json)
        if json:
            attempts = [{"number": n, "output": text.decode(errors="replace")} for n, text in texts.items()]
            emit({"rank": "all" if shown is None else shown, "attempts": attempts})
        elif tail != 0 and (not texts or max(texts) < max(first.attempts, default=0)):
            whose = "any rank" if shown is None else f"rank {shown}"
            err.print(output.why_none(f"{whose} in attempt {first.attempts[-1]}" if texts else whose).strip())
        if not is_live:  # After the output, which would push it off the screen.
            _tell(choice)


def _tell(choice: "RankChoice") -> None:
    if choice.note:
        err.print(choice.note, style="yellow")


def _rank(text: str, ranks: int | None) -> int | None:
    """None is all."""
    if text.strip().lower() == "all":
        return None
    if not re.fullmatch(r"-?[0-9]{1,18}", text.strip()):
        raise InputError(f"--rank: {text!r} is no rank. Write a number, or all.")
    rank = int(text)
    if not 0 <= rank < (ranks or rank + 1):
        raise InputError(f"--rank: the run has ranks 0 to {(ranks or 1) - 1}, and no {rank}.")
    return rank


def _chunks(
    output: _Output, look: _Look, rank: int | None, tail: int | None, *, follow: bool
) -> Iterator[tuple[int, bytes]]:
    from trainflow.runs.rank_logs import RankLogReader

    reader = RankLogReader(output.source, rank)
    if tail is not None:
        reader.skip_to_last(tail, look.attempts)
    while follow and not look.is_over:
        began = thread_time()
        yield from reader.read(look.attempts, look.whole)
        time.sleep(max(output.pause, min(10 * (thread_time() - began), _STORE_SECONDS)))  # For many ranks.
        look = output.look()
    yield from reader.read(look.attempts, whole=max(look.attempts, default=0))


def _print(chunks: Iterator[tuple[int, bytes]], output: _Output, *, as_json: bool) -> dict[int, bytearray]:
    """Returns the attempts that have any output. For JSON, they have it with them."""
    texts, last, ends_a_line = defaultdict[int, bytearray](bytearray), 0, True
    jobs: dict[int, str] = {}
    for attempt, chunk in chunks:
        if attempt != last:
            jobs = jobs if attempt in jobs else {one.number: one.job_id for one in output.attempts()}
            job = f", job {jobs[attempt]}" if jobs.get(attempt) else ""
            err.print("\n" * (not ends_a_line) + f"--- attempt {attempt}{job} ---", style="dim")
        texts[attempt] += chunk if as_json else b""
        last, ends_a_line = attempt, as_json or chunk.endswith(b"\n")
        if not as_json:
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    if not ends_a_line:
        err.print()
    return texts


def _of_folder(run: "Run", stack: ExitStack) -> _Output:
    from trainflow.jobs.folder import tail
    from trainflow.jobs.watcher import Watcher
    from trainflow.runs.moves import read_moves

    folder, watcher = run.jobs, Watcher()
    ranks = max((folder.submission(n + 1).tasks for n in range(folder.last("submission"))), default=1)
    elsewhere = max((move.attempts for move in read_moves(run.folder)), default=0)

    def look() -> _Look:
        # In this order, so that the end of a log is never missed.
        is_over, last = watcher.poll([folder])[0].phase.is_over, folder.last("attempt")
        return _Look(range(1, last + 1), max(last - 1, elsewhere), is_over)

    def why_none(whose: str) -> str:
        return f"There is no output of {whose}. The run is {watcher.poll([folder])[0]}.\n{tail(folder.job_log)}"

    return _Output(_OwnLogs(run, elsewhere, stack), ranks, folder.attempts, look, _FOLDER_SECONDS, why_none)


class _OwnLogs:
    """Those of a run's folder, and from its store those of the attempts before it moved here."""

    def __init__(self, run: "Run", elsewhere: int, stack: ExitStack) -> None:
        from trainflow.runs.rank_logs import FolderLogs

        self._run, self._elsewhere, self._stack = run, elsewhere, stack
        self._here = FolderLogs(run.jobs)
        self._stored: LogSource | None = None
        self._has_failed = False

    def ranks(self, attempt: int) -> list[int]:
        with self._going_on_without_the_store():
            return source.ranks(attempt) if (source := self._source(attempt)) else []
        return []

    def open(self, attempt: int, rank: int) -> BinaryIO | None:
        with self._going_on_without_the_store():
            return source.open(attempt, rank) if (source := self._source(attempt)) else None
        return None

    def _source(self, attempt: int) -> "LogSource | None":
        if attempt > self._elsewhere:
            return self._here
        if not self._stored and not self._has_failed:
            from trainflow.store.run_store import RunStore
            from trainflow.stored.output import StoredLogs

            keys = self._stack.enter_context(access(self._run.experiment.store))
            self._stored = StoredLogs(RunStore(self._run.store_url, keys))
        return self._stored

    @contextmanager
    def _going_on_without_the_store(self) -> Iterator[None]:
        try:
            yield
        except TrainflowError as error:
            self._stored, self._has_failed = None, True
            left_out = f"attempts 1 to {self._elsewhere} are only in the store, and are left out"
            err.print(f"warning: {left_out}. {error}", style="yellow")


def _of_store(run: "StoredRun") -> _Output:
    from trainflow.jobs.folder import attempt_from
    from trainflow.stored.output import StoredLogs
    from trainflow.stored.stored_run import StoredRun

    files, numbers = (run.records.files, run.records.numbers("jobs/attempt-")) if run.records else ({}, [])
    ranks = [fields["tasks"] for path, fields in files.items() if path.startswith("jobs/submission-")]
    attempts = [attempt_from(files[f"jobs/attempt-{number}.json"]) for number in numbers]

    def look() -> _Look:
        now = StoredRun.of(run.store) or run
        is_over, logged = now.summary.is_over, now.logged_attempts
        return _Look(logged, max(logged[:-2], default=0), is_over)  # The end of one may be synced with the next.

    def why_none(whose: str) -> str:
        return f"{run.url} has no output of {whose}."

    return _Output(StoredLogs(run.store), max(ranks, default=None), lambda: attempts, look, _STORE_SECONDS, why_none)
