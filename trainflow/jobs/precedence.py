"""Who gets the room, where a site limits how many jobs a user may have in its queue.

A run that has lost its job goes first, then runs that have yet to start, and then all other work.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from trainflow.config.resources import Resources
from trainflow.errors import TrainflowError
from trainflow.jobs.attempts import Outcome
from trainflow.jobs.folder import HELD, JobFolder
from trainflow.jobs.slurm_queue import SlurmUnavailable, queue_listing
from trainflow.jobs.slurm_room import Room, largest_array, measure_room
from trainflow.jobs.watch import Status, observe
from trainflow.jobs.work import executor_of

THROTTLED = "resources.array_parallelism allows no more at once"
"""Why work waits that has no use for room."""


def room_for(resources: Resources, statuses: Sequence[Status], runs: Sequence[JobFolder], *, is_training: bool) -> Room:
    """How many of these works may have a job now, less what is left for the `runs` that go before them."""
    if executor_of(resources) == "local":
        return Room(len(statuses))
    ahead, wanted = ahead_of(statuses, runs, is_training), len(statuses)
    most = largest_array(resources) if wanted + len(ahead) > 1 else 1
    room = measure_room(resources, min(wanted + len(ahead), most))
    if not room.jobs or room.jobs == wanted + len(ahead):
        return replace(room, jobs=min(room.jobs, wanted))
    # Asked second. The place of a training job that ends after the measuring is not part of this room.
    try:
        lacking = _lacking_a_place(ahead, resources.cluster, only_started=is_training)
    except SlurmUnavailable as error:
        return Room(0, str(error))
    reason = f"the room under the submit limit is kept for {lacking[0].path.name}" if lacking else room.reason
    return Room(max(0, min(room.jobs - len(lacking), wanted)), reason or "no more fit into one array")


def ahead_of(statuses: Sequence[Status], runs: Sequence[JobFolder], is_training: bool) -> list[JobFolder]:
    """Those of the runs that may go before these works."""
    if is_training and any(status.attempts for status in statuses):
        return []
    own = {status.folder.path for status in statuses}
    return [run for run in runs if run.path not in own]


def _lacking_a_place(runs: Sequence[JobFolder], cluster: str | None, *, only_started: bool) -> list[JobFolder]:
    """Those of these runs that want a Slurm job and have none that counts toward the limit, or may have none.

    It records no end, since a run of another flow may be on a cluster that is not the one that answers here.
    """
    lacking, submitted = [], []
    for run in runs:
        with suppress(TrainflowError, OSError):
            submission, last = run.current_submission(), run.last("attempt")
            if not submission or submission.executor != "slurm" or (only_started and not last):
                continue
            if cluster and submission.cluster not in {cluster, None}:  # One that has no name may be any.
                continue
            if submission.number != run.last("submission"):  # It has been refused for good.
                continue
            if end := run.end(submission.number):
                wants_room = end.reason != THROTTLED and end.state != HELD
                lacking += [run] if wants_room and observe([run])[0].phase.needs_job else []
            elif not last or run.attempt(last).outcome is not Outcome.FINISHED:
                submitted.append((run, submission))
    queue = queue_listing([submission for _, submission in submitted])
    # A job that is still COMPLETING has given its place up already.
    placed = {run for run, one in submitted if any(row.state in {"PENDING", "RUNNING"} for row in queue.rows(one))}
    return lacking + [run for run, _ in submitted if run not in placed]
