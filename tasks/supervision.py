"""What the UI's Cancel and Pause, Ctrl-C and a flow's death each mean for its jobs.

Which hook fires, or which signal comes, does not tell a user's cancel from a worker that is shutting down. Only the
flow run's history on the server does, so nothing else ever ends a job.
"""

import logging
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import State, StateType
from prefect.exceptions import Pause
from prefect.runtime import flow_run
from prefect.states import Paused, Running

from tasks.policy.history import ends_in, history, on_a_worker
from tasks.policy.stopping import interruptible, last_rounds_awaited, repeating, signals_unmasked
from trainflow.errors import FlowCancelled, InputError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import observe
from trainflow.lifecycle.due import LONGEST_REST
from trainflow.runs.flow_records import TOUCH_SECONDS, FlowRecord, flow_record
from trainflow.runs.pausing import pause_runs

log = logging.getLogger("trainflow")

POLL_SECONDS = 3
_TRAINER_PAUSES = "Paused. The trainer saves and stops, and Resume goes on from there."
_JOBS_GO_ON = "Paused. Its jobs cannot pause, and go on. Resume finds them again."
_WORK_PAUSES = "Paused. Resume goes on with what is left."


@contextmanager
def supervised(runs: Sequence[Path] = (), jobs: Sequence[Path] = (), if_paused: str = "") -> Iterator[list[Path]]:
    """While the block runs, this flow looks after these runs and jobs. If it dies, `reconcile` finds the record.

    Gives a list for the runs that the block ends owing uploads to. `reconcile` starts another flow for those too.
    `if_paused` says what a Pause does to the block's work, where that is not the usual.
    """
    with last_rounds_awaited(), _on_record(runs, jobs, if_paused) as owed:
        yield owed


@contextmanager
def _on_record(runs: Sequence[Path], jobs: Sequence[Path], if_paused: str) -> Iterator[list[Path]]:
    earlier, began, owed = flow_record(str(flow_run.id)), time.time(), list[Path]()
    record = FlowRecord(str(flow_run.id), list(map(str, runs)), list(map(str, jobs)))
    if earlier:
        record = replace(record, failures=earlier.failures)
    # One with no process is from `reconcile`. After a Retry or a Resume, all the flow's runs may train again.
    if earlier and not earlier.process:
        record = _less_forgiven(replace(record, owes_uploads=earlier.owes_uploads))
    record.write()
    paused = threading.Event()

    def leave_to_reconcile(record: FlowRecord) -> None:
        in_a_row = record.failures if time.time() - began < LONGEST_REST else 0
        replace(_less_forgiven(record), failures=in_a_row + 1, ended=time.time()).write()

    try:
        with signals_unmasked(), interruptible() as stop:

            def look_for_a_wish() -> float:
                # Nothing else tells a flow that no worker started.
                states = history(record.flow_run)
                if ends_in(StateType.CANCELLING, states):
                    stop.set()
                elif ends_in(StateType.PAUSED, states) and not paused.is_set():
                    paused.set()
                    stop.set()
                    if record.runs:  # Now, since the flow may take long to wind up. It may be resumed already.
                        pause_runs(record.flow_run, record.runs if states[-1] is StateType.PAUSED else [])
                elif states[-1] is StateType.CRASHED and not stop.is_set():  # Or the crash may be our own.
                    _come_back(record.flow_run)
                return POLL_SECONDS

            def show_life() -> float:
                record.touch()
                return TOUCH_SECONDS

            with repeating(look_for_a_wish, first_delay=POLL_SECONDS), repeating(show_life, TOUCH_SECONDS):
                yield owed
    except BaseException as ending:
        if isinstance(ending, KeyboardInterrupt) and not on_a_worker():
            _detach(record)
        elif _surely_cancelled(record.flow_run):
            log.warning("Cancelled in Prefect. Ended %d job(s).", len(record.cancel()))
            record.remove()
            if isinstance(ending, Exception):
                raise FlowCancelled("The flow run was cancelled in Prefect.") from None
        elif isinstance(ending, Pause) or (isinstance(ending, Exception) and paused.is_set()):
            raise _carry_out_pause(record, if_paused) from None
        elif isinstance(ending, InputError) or (isinstance(ending, Exception) and not record.runs):
            record.remove()  # No other flow is to follow.
        elif isinstance(ending, Exception):
            leave_to_reconcile(record)
        raise
    if owed:
        log.warning("Uploads are still owed. Where a worker runs, it starts a flow for them until they are done.")
        leave_to_reconcile(replace(record, runs=list(map(str, owed)), owes_uploads=True))
    else:
        record.remove()


@contextmanager
def pausable(runs: Sequence[Path]) -> Iterator[None]:
    """For the tasks that come before `supervised`. A run that exists may be training meanwhile."""
    try:
        yield
    except Pause:
        record = FlowRecord(str(flow_run.id), list(map(str, runs)))
        raise _carry_out_pause(record, "", has_launched=False) from None


def was_cancelled(flow_run_id: str) -> bool:
    """Whether someone asked to cancel it since it last started."""
    return ends_in(StateType.CANCELLING, history(flow_run_id))


def _less_forgiven(record: FlowRecord) -> FlowRecord:
    """Without the runs that `trainflow cancel` has taken out of the stored record."""
    if not (stored := flow_record(record.flow_run)) or not stored.owes_uploads:
        return record
    return replace(record, runs=[run for run in record.runs if run in stored.runs])


def _come_back(flow_run_id: str) -> None:
    """A server that missed our heartbeats has marked us as crashed, and its UI offers no Cancel for that."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(UUID(flow_run_id), Running(message="It was only cut off."), force=True)


def _surely_cancelled(flow_run_id: str) -> bool:
    with suppress(Exception):
        return was_cancelled(flow_run_id)
    return False


def _carry_out_pause(record: FlowRecord, message: str, has_launched: bool = True) -> Pause:
    """No task can run in a paused flow, so what the trainers now save is left to `reconcile`, or to the Resume."""
    message = message or (_TRAINER_PAUSES if record.runs else _JOBS_GO_ON if record.jobs else _WORK_PAUSES)
    # Without the dialog's timeout, after which Prefect would not resume the flow run, but fail it.
    state: State = Paused(name="Suspended", reschedule=True, message=message)
    if record.runs:
        pause_runs(record.flow_run, [], has_launched)  # Or a quick Resume would do what its mode asks once more.
    with suppress(Exception), get_client(sync_client=True) as client:
        if history(record.flow_run)[-1] not in {StateType.PAUSED, StateType.FAILED}:
            return Pause(state=state)  # It has been resumed already, and the next process takes the record over.
        client.set_flow_run_state(UUID(record.flow_run), state, force=True)
    if record.runs:
        pause_runs(record.flow_run, record.runs, has_launched)
        replace(record, failures=0, ended=time.time(), owes_uploads=True).write()
    else:
        record.remove()
    log.warning("%s", message)
    return Pause(state=state)


def _detach(record: FlowRecord) -> None:
    if alone := record.detach():
        if any(JobFolder(Path(run)).is_deferred() for run in alone):
            log.warning("A run that is waiting for room in Slurm gets its job only from a flow.")
        submissions = filter(None, (JobFolder(Path(run)).current_submission() for run in alone))
        if not all(submission.spec.limits.in_place for submission in submissions):
            log.warning("A job that does not restart in place is replaced after a crash only by a flow.")
        run = shlex.quote(alone[0]) if len(alone) == 1 else "RUN"
        log.warning(
            "Detached. Training goes on, while uploads and evaluations wait for a flow.\n"
            "  To attach again: trainflow pretrain %s\n  To end the job:  trainflow cancel %s",
            run if len(alone) == 1 else "CONFIG",
            run,
        )
    elif record.runs:
        log.warning("Detached. Training goes on, and another flow is still looking after it.")
    elif any(status.phase.is_live for status in observe([JobFolder(Path(job)) for job in record.jobs])):
        log.warning("Detached. The jobs go on, and the same command finds them again.")
