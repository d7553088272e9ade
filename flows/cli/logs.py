"""`trainflow logs`."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from flows.cli.output import JsonFlag, RunOrUrl, emit, err
from flows.cli.transfers import CredentialsFlag, access, stored_run
from trainflow.errors import InputError, TrainflowError

if TYPE_CHECKING:
    from trainflow.runs.run import Run
    from trainflow.stored.stored_run import StoredRun

_STORE_SECONDS = 10


@dataclass(frozen=True)
class _Output:
    chunks: Iterator[tuple[int, bytes]]
    """Each with its attempt."""
    job_of: Callable[[int], str]
    why_none: Callable[[], str]


def logs(
    run: RunOrUrl,
    /,
    *,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"])] = False,
    rank: int = 0,
    credentials: CredentialsFlag = None,
    json: JsonFlag = False,
) -> None:
    """Print a rank's output, from the first attempt to the last.

    Parameters
    ----------
    follow
        Go on until the run is over, through requeues and retries.
    rank
        Whose output.
    """
    from trainflow.runs.registry import find_run

    texts = defaultdict[int, bytes](bytes)
    with suppress(BrokenPipeError), stored_run(run, credentials) as stored:
        output = _of_store(stored, rank, follow) if stored else _of_folder(find_run(run), rank, follow)
        for attempt, chunk in output.chunks:
            if attempt not in texts:
                job = output.job_of(attempt)
                err.print(f"--- attempt {attempt}{job and f', job {job}'} ---", style="dim")
            texts[attempt] += chunk if json else b""
            if not json:
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
        if json:
            emit({"attempts": [{"number": n, "output": text.decode(errors="replace")} for n, text in texts.items()]})
        elif not texts:
            err.print(output.why_none().strip())


def _of_folder(run: "Run", rank: int, follow: bool) -> _Output:
    from trainflow.jobs.folder import tail
    from trainflow.jobs.watcher import Watcher
    from trainflow.runs.moves import read_moves
    from trainflow.runs.output import Follower

    folder, watcher = run.jobs, Watcher()
    _require_rank(rank, max((folder.submission(n + 1).tasks for n in range(folder.last("submission"))), default=1))
    elsewhere = max((move.attempts for move in read_moves(run.folder)), default=0)

    def chunks() -> Iterator[tuple[int, bytes]]:
        yield from _before_its_move(run, rank, elsewhere)
        follower = Follower(folder, rank, attempt=elsewhere + 1)
        while True:
            [status] = watcher.poll([folder])
            yield from follower.read()
            if not follow or status.phase.is_over:
                return
            time.sleep(0.5)

    def why_none() -> str:
        return f"Rank {rank} has printed nothing. The run is {watcher.poll([folder])[0]}.\n{tail(folder.job_log)}"

    return _Output(chunks(), lambda attempt: folder.attempt(attempt).job_id, why_none)


def _before_its_move(run: "Run", rank: int, attempts: int) -> Iterator[tuple[int, bytes]]:
    if not attempts:
        return
    from trainflow.store.run_store import RunStore
    from trainflow.stored.output import StoredFollower

    try:
        with access(run.experiment.store.credentials) as keys:
            yield from StoredFollower(RunStore(run.store_url, keys), rank).read(range(1, attempts + 1))
    except TrainflowError as error:
        err.print(f"warning: attempts 1 to {attempts} are only in the store, and are left out. {error}", style="yellow")


def _of_store(run: "StoredRun", rank: int, follow: bool) -> _Output:
    from trainflow.stored.output import StoredFollower
    from trainflow.stored.stored_run import StoredRun

    files = run.records.files if run.records else {}
    ranks = [fields["tasks"] for path, fields in files.items() if path.startswith("jobs/submission-")]
    _require_rank(rank, max(ranks, default=max(rank, 0) + 1))

    def chunks() -> Iterator[tuple[int, bytes]]:
        follower, now, first = StoredFollower(run.store, rank), run, 0
        while True:
            is_over = now.summary.is_over
            yield from follower.read(one for one in now.logged_attempts if one >= first)
            if not follow or is_over:
                return
            first = max(now.logged_attempts[-2:-1], default=0)  # The end of one may be synced with the next.
            time.sleep(_STORE_SECONDS)
            now = StoredRun.of(run.store) or now

    def job_of(attempt: int) -> str:
        return str(files.get(f"jobs/attempt-{attempt}.json", {}).get("job_id", ""))

    return _Output(chunks(), job_of, lambda: f"{run.url} has no output of rank {rank}.")


def _require_rank(rank: int, ranks: int) -> None:
    if not 0 <= rank < ranks:
        raise InputError(f"--rank: the run has ranks 0 to {ranks - 1}, and no {rank}.")
