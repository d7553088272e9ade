"""The tasks of the test-parallel flow. There is a task run for each round of files, never for each file."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.jobs import run_jobs
from tasks.policy.retries import with_backoff
from tasks.policy.stopping import is_stopping, pause, repeating
from tasks.supervision import supervised
from trainflow.config.resources import Resources
from trainflow.errors import FlowCancelled, InputError, TrainflowError, TransientError
from trainflow.jobs.attempts import FAILURES
from trainflow.jobs.control import await_ends
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Phase, Status
from trainflow.runs.flow_records import cancel_work
from trainflow.runs.output import Follower
from trainflow.testrun.members import member_works
from trainflow.testrun.output import Lines
from trainflow.testrun.pool import Pool, read_results
from trainflow.testrun.suite import Suite

log = logging.getLogger("trainflow")

LOST_NODE_RETRIES = 3
_IF_PAUSED = "Tests cannot pause, so they were ended. Resume runs the suite again."


class NodesLost(TransientError):
    """Some files have no result, each for the reason in `files`."""

    def __init__(self, message: str, files: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.files = files or {}


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="{folder.name}")
def run_here(suite: Suite, files: list[str], folder: Path) -> None:
    """Run the files on this machine's slots. Their results are in `folder`, however it ends."""
    pool = Pool(suite, files, folder)

    def pass_on_a_cancel() -> float:
        if is_stopping():
            pool.interrupted = True
        return 0.1

    with supervised(if_paused=_IF_PAUSED), repeating(pass_on_a_cancel):
        pool.run()
        pause()


@task(
    name="run_on_nodes",
    cache_policy=NO_CACHE,
    persist_result=False,
    task_run_name="{folder.name}",
    **with_backoff(lambda _: LOST_NODE_RETRIES),
)
def run_on_nodes(suite: Suite, files: list[str], folder: Path, resources: Resources) -> None:
    """Run the files as a job array. Raises `NodesLost` for those whose nodes were lost every time."""
    done, _ = read_results(folder)
    members = member_works(suite, [file for file in files if file not in done], folder, resources)
    endings: dict[Path, Status] = {}
    with supervised(jobs=list(members), if_paused=_IF_PAUSED), _relaying([work.folder for work, _ in members.values()]):
        try:
            for work, ending in run_jobs([work for work, _ in members.values()], again=lambda _: False):
                if isinstance(ending, InputError):
                    raise ending
                endings[work.folder.path] = ending
        finally:
            await_ends([status.folder for status in cancel_work([], list(members))])
    done, lost = read_results(folder)[0], dict[str, str]()
    for place, status in endings.items():
        if left := [file for file in members[place][1] if file not in done and status.phase is not Phase.FINISHED]:
            lost |= dict.fromkeys(left, _how_it_was_lost(status))
    if lost:
        log.warning("%d files have no result: %s", len(lost), "; ".join(sorted(set(lost.values()))))
        raise NodesLost(f"{len(lost)} files were on nodes that were lost", lost)


def _how_it_was_lost(status: Status) -> str:
    """Raises where another job would not help, or is not wanted."""
    end = status.submission and status.folder.end(status.submission.number)
    state = end.state if end else ""
    if state.startswith("CANCELLED") or (status.phase is Phase.CANCELLED and state not in {"NODE_FAIL", "PREEMPTED"}):
        raise FlowCancelled(f"Job {status.job_id} was cancelled.")
    if state not in {"NODE_FAIL", "BOOT_FAIL"} and status.attempts and status.attempts[-1].outcome in FAILURES:
        raise TrainflowError(f"Job {status.job_id} could not run its tests: {status.detail}\n{status.log_tail()}")
    return f"job {status.job_id} ended as {state}"


@contextmanager
def _relaying(folders: Sequence[JobFolder]) -> Iterator[None]:
    """Print the members' output as it comes. Its lines already name their node and slot."""
    streams, reading = [(Follower(folder), Lines("")) for folder in folders], threading.Lock()

    def relay() -> float:
        with reading:
            for follower, lines in streams:
                for _, chunk in follower.read():
                    lines.feed(chunk)
        return 0.2

    try:
        with repeating(relay):
            yield
    finally:
        relay()
