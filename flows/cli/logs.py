"""`trainflow logs`."""

import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from flows.cli.output import JsonFlag, RunArgument, emit, err
from trainflow.errors import InputError


def logs(
    run: RunArgument,
    /,
    *,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"])] = False,
    rank: int = 0,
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
    from trainflow.jobs.folder import tail
    from trainflow.jobs.watcher import Watcher
    from trainflow.runs.output import Follower
    from trainflow.runs.registry import find_run

    folder, watcher = find_run(run).jobs, Watcher()
    ranks = max((folder.submission(n + 1).tasks for n in range(folder.last("submission"))), default=1)
    if not 0 <= rank < ranks:
        raise InputError(f"--rank: the run has ranks 0 to {ranks - 1}, and no {rank}.")
    follower, texts = Follower(folder, rank), defaultdict[int, bytes](bytes)
    with suppress(BrokenPipeError):
        while True:
            [status] = watcher.poll([folder])
            for attempt, chunk in follower.read():
                if attempt not in texts:
                    err.print(f"--- attempt {attempt}, job {folder.attempt(attempt).job_id} ---", style="dim")
                texts[attempt] += chunk if json else b""
                if not json:
                    sys.stdout.buffer.write(chunk)
                    sys.stdout.buffer.flush()
            if not follow or status.phase.is_over:
                break
            time.sleep(0.5)
        if json:
            emit({"attempts": [{"number": n, "output": text.decode(errors="replace")} for n, text in texts.items()]})
        elif not texts:
            err.print(f"Rank {rank} has printed nothing. The run is {status}.\n{tail(folder.job_log)}".strip())
