"""Watch the jobs until a checkpoint has work due. Polling is plain code: there is one task run for each return."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from tasks.background import log, pause, show_progress
from tasks.evaluate import Scoreboard
from tasks.jobs import watcher
from tasks.ledger import Arrival, Ledger
from tasks.notices import Notices
from tasks.notify import notify
from tasks.publishing import is_over
from tasks.submit_job import resubmit
from trainflow.errors import TransientError
from trainflow.jobs.attempts import FAILURES
from trainflow.jobs.control import enforce_wishes
from trainflow.jobs.folder import readable
from trainflow.jobs.watch import Phase, Status
from trainflow.runs.output import Follower
from trainflow.runs.run import Run

output = logging.getLogger("trainflow.output")


class JobEnded(TransientError):
    """A job ended badly, and its run may have another. Prefect's retry of the task submits it."""


class Watch:
    """The runs of one flow."""

    def __init__(self, runs: Sequence[Run], refusals: Mapping[Path, str]) -> None:
        self.scoreboard = Scoreboard(runs)
        statuses = watcher.poll([run.jobs for run in runs], now=True)
        self.ledgers = [Ledger(run, status, self.scoreboard) for run, status in zip(runs, statuses, strict=True)]
        self.name = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
        self.side_work: list[PrefectFuture[Any]] = []
        """Evaluations, pruning and notifications, which the flow waits for before it ends."""
        self._notices = {ledger: Notices(ledger) for ledger in self.ledgers}
        self._said: dict[Ledger, str] = {}
        self._explained = {ledger: _ended(ledger.status) - ledger.status.phase.is_over for ledger in self.ledgers}
        self._output = Follower(runs[0].jobs, attempt=len(statuses[0].attempts) or 1) if len(runs) == 1 else None
        self._give_up(refusals)

    def poll(self, now: bool = False) -> list[Arrival]:
        live = [ledger for ledger in self.ledgers if not ledger.is_over]
        for ledger, status in zip(live, watcher.poll([ledger.run.jobs for ledger in live], now), strict=True):
            if status.phase is Phase.NEW:
                self._give_up({ledger.run.folder: f"The records of its job, in {ledger.run.folder}, are gone."})
            else:
                ledger.status = status
        enforce_wishes([ledger.status for ledger in live])
        self._narrate()
        arrivals = [arrival for ledger in self.ledgers for arrival in ledger.arrivals()]
        for ledger, notices in self._notices.items() if not arrivals else ():
            for notice in notices.new() if ledger.run.folder.exists() else ():
                if notice.kind in {"uploads-behind", "disk-full"}:
                    log.warning("%s", notice.text)
                self.side_work += notify(ledger.run, notice)
        self.side_work = [future for future in self.side_work if not is_over(future)]
        return arrivals

    def failed(self) -> list[Ledger]:
        return [ledger for ledger in self.ledgers if ledger.status.phase is Phase.RETRYING and not ledger.problem]

    def resubmit(self) -> None:
        self._give_up(resubmit([(ledger.run, ledger.status) for ledger in self.failed()]))

    def _give_up(self, problems: Mapping[Path, str]) -> None:
        for ledger in self.ledgers:
            if problem := problems.get(ledger.run.folder):
                ledger.problem = problem
                log.error("%s: %s", ledger.run.name, problem)

    def _narrate(self) -> None:
        for _, chunk in self._output.read(at_most=2**16) if self._output else ():
            if text := readable(chunk, lines=10):
                output.info("%s", text)
        changed = [ledger for ledger in self.ledgers if self._said.get(ledger) != str(ledger.status)]
        for ledger in changed if len(changed) <= 20 else ():
            log.info("%s: %s", ledger.run.name, ledger.status)
        if len(changed) > 20:
            phases = [ledger.status.phase for ledger in self.ledgers]
            log.info("%s", ", ".join(f"{phases.count(phase)} {phase}" for phase in Phase if phase in phases))
        self._said |= {ledger: str(ledger.status) for ledger in changed}
        for ledger in self.ledgers:
            self._explain(ledger)
        if planned := [ledger for ledger in self.ledgers if ledger.run.final_step]:
            show_progress(f"{self.name}: training", sum(map(fraction_done, planned)), len(planned))

    def _explain(self, ledger: Ledger) -> None:
        status, ended = ledger.status, _ended(ledger.status)
        for attempt in status.attempts[max(0, self._explained[ledger]) : ended]:
            if attempt.outcome in FAILURES:
                tail = status.log_tail(attempt=attempt)
                log.error("%s: attempt %d %s. The end of its log:\n%s", ledger.run.name, attempt.number, attempt, tail)
            elif attempt is not status.attempts[-1] or not status.phase.is_over:
                log.info("%s: attempt %d %s", ledger.run.name, attempt.number, attempt)
        self._explained[ledger] = ended


def fraction_done(ledger: Ledger) -> float:
    steps = [entry.checkpoint.step for entry in ledger.entries.copy().values()]
    if ledger.status.phase is Phase.FINISHED:
        return 1
    return min(1, max(steps, default=0) / ledger.run.final_step) if ledger.run.final_step else 0


def _ended(status: Status) -> int:
    return sum(attempt.ended is not None for attempt in status.attempts)


# The failure budget is counted from the recorded attempts, which the node runner shares and a new flow inherits. So
# Prefect's own count must never be what ends the retries.
@task(
    name="await_checkpoint",
    task_run_name="await a checkpoint of {watch.name}",
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=10**6,
    retry_delay_seconds=[2],
    retry_jitter_factor=0.25,
    retry_condition_fn=lambda _task, _run, state: isinstance(state.result(raise_on_failure=False), JobEnded | OSError),
)
def await_checkpoint(watch: Watch) -> list[Arrival]:
    """Return the checkpoints that have work due, or none once every run is over and all its work has ended."""
    if just_submitted := bool(watch.failed()):
        watch.resubmit()
    while True:
        began = time.monotonic()
        if arrivals := watch.poll(now=just_submitted):
            return arrivals
        if failed := watch.failed():
            raise JobEnded("; ".join(f"{ledger.run.name}: {ledger.status.detail}" for ledger in failed))
        if not watch.side_work and all(ledger.is_settled for ledger in watch.ledgers):
            return []
        just_submitted = False
        pause(min(max(0.5, 10 * (time.monotonic() - began)), 3))  # A large sweep is looked at less often.
