"""Why a run has not started, in words, from the reason that Slurm gives."""

import re
from dataclasses import dataclass

from trainflow.advice import launch_of, option
from trainflow.jobs.watch import Phase, Status
from trainflow.lifecycle.tables import clock
from trainflow.runs.run import Run

_BY_ITSELF = "It starts by itself."
_SOONER = "It starts by itself. A shorter job may start sooner, and takes the code as it is now: {shorter}"
_ASK_FOR_LESS = "It will not start as it is. To ask for something else, with the code as it is now: {other}"
_RELEASE = "Release it: {scontrol} release {job}"


@dataclass(frozen=True)
class _Reason:
    pattern: str
    meaning: str
    remedy: str = _BY_ITSELF
    needs_a_person: bool = False


_REASONS = [
    _Reason("Resources", "too few nodes are free", _SOONER),
    _Reason("Priority", "other jobs are ahead of it", _SOONER),
    _Reason("BeginTime", "it was requeued a moment ago, or was given a time to begin"),
    _Reason("JobArrayTaskLimit", "resources.array_parallelism of its sweep's members are running"),
    _Reason("Dependency", "another job has to end first"),
    _Reason("ReqNodeNotAvail.*|Nodes required.*", "its nodes are down, or reserved for maintenance", _SOONER),
    _Reason("Reservation", "its reservation has not begun"),
    _Reason("Partition(Down|Inactive)", "its partition is closed", "It starts once an administrator opens that."),
    _Reason("JobHeldUser", "it is held", _RELEASE, needs_a_person=True),
    _Reason("launch.failed.requeued.held", "a node failed to launch it, so it is held", _RELEASE, needs_a_person=True),
    _Reason("JobHeldAdmin", "an administrator holds it", "Ask them to release job {job}.", needs_a_person=True),
    _Reason("DependencyNeverSatisfied", "a job that it depends on has failed", _ASK_FOR_LESS, needs_a_person=True),
    _Reason("Invalid(Account|QOS)|.*NotAllowed", "its account or QOS may not run there", _ASK_FOR_LESS, True),
    _Reason(
        "Partition(Time|Node)Limit|PartitionConfig|BadConstraints|QOSMin.*|(QOS|Assoc)Max.*Per(Job|Node).*",
        "it asks for what its partition, account or QOS never gives one job",
        _ASK_FOR_LESS,
        needs_a_person=True,
    ),
    _Reason(
        "(QOS|Assoc)(?!.*RunMinutes).*Minutes.*",
        "the account's or the QOS's budget is used up",
        "Ask for more of it.",
        True,
    ),
    _Reason("(QOS|Assoc|Max).*", "a limit of its account or QOS is reached", "It starts as other jobs end."),
]


@dataclass(frozen=True)
class Wait:
    cause: str
    remedy: str
    needs_a_person: bool = False


def explain_wait(run: Run, status: Status, now: float) -> Wait:
    """For a run that is queued, or is waiting for its job."""
    if status.phase is Phase.WAITING:
        return Wait(status.detail, "Its flow submits it as soon as it can.")
    known = next((one for one in _REASONS if re.fullmatch(one.pattern, status.detail)), None)
    reason = known or _Reason("", "")
    cause = f"Job {status.job_id} is in the queue" if status.job_id else "Its job is in the queue"
    cause += f": {reason.meaning}" * bool(known) + f" ({status.detail})" * bool(status.detail) + "."
    if status.expected_start and status.expected_start > now:
        cause += f" Slurm expects it to start on {clock(status.expected_start)}."
    cluster = status.submission and status.submission.cluster
    words = {"scontrol": f"scontrol --clusters={cluster}" if cluster else "scontrol", "job": status.job_id}
    for name, change in ("shorter", "resources.time=TIME"), ("other", "resources.KEY=VALUE"):
        words[name] = launch_of(run.folder, option("--replace"), option("--set", change))
    return Wait(cause, reason.remedy.format(**words), reason.needs_a_person)


def queued_since(status: Status) -> float | None:
    """When its present wait for a job, or in the queue, began."""
    if status.phase not in {Phase.QUEUED, Phase.WAITING} or not status.submission:
        return None
    last_end = status.attempts[-1].ended if status.attempts else None
    return max(status.submission.created, last_end or 0)
