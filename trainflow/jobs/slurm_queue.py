"""Asking Slurm. A job is known by the token in its name, never by its id alone: a controller that lost its state gives
the same ids out again.

submitit's watcher is not used: it caches NODE_FAIL as final, and may not look again for ten minutes.
"""

import getpass
import os
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs.folder import Claim, JobFolder, Submission
from trainflow.jobs.queue import Job, JobState, Presence
from trainflow.progress import waiting_for

TOKEN = re.compile(r"tf[0-9a-f]{12}")
OUT_OF_SERVICE = r"down|drain|fail|.*\*"
"""Matches such a state of a node, as sinfo spells it. A star is for one that does not answer."""

_START = re.compile(r"\|(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)$")
# Any other state, even one from a later Slurm, may still run a trainer.
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT"}
_QUEUED = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}


class SlurmUnavailable(TransientError):
    """A Slurm command failed or gave no answer."""


def slurm(*command: str, cluster: str | None = None, with_errors: bool = False) -> str:
    """Run one of Slurm's commands, and return its output."""
    # Naming a cluster takes the accounting database, which a compute node may not reach.
    if cluster and cluster != os.environ.get("SLURM_CLUSTER_NAME"):
        command = command[0], f"--clusters={cluster}", *command[1:]
    # SQUEUE_PARTITION and its kin would hide jobs. SLURM_BITSTR_LEN=0 stops long array ranges from being cut short.
    prefixes = ("SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_", "SLURM_TIME_FORMAT", "SLURM_CLUSTERS")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    try:
        with waiting_for(f"Slurm to answer {command[0]}"):
            done = subprocess.run(
                command,
                env=environment | {"SLURM_BITSTR_LEN": "0"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=60,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmUnavailable(f"{command[0]}: {error}") from None
    if done.returncode:
        raise SlurmUnavailable(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout + done.stderr if with_errors else done.stdout


@dataclass(frozen=True)
class QueueRow:
    """One job, as squeue or sacct lists it."""

    job_id: str
    state: str
    reason: str
    cluster: str | None = None
    start: float | None = None
    """When it started, or is expected to."""

    @property
    def presence(self) -> Presence:
        word = self.state.split()[0].rstrip("+")
        if word == "REVOKED":  # Another cluster of the federation has taken the job.
            return Presence.UNKNOWN
        return Presence.ENDED if word in _ENDED else Presence.QUEUED if word in _QUEUED else Presence.RUNNING


class Listing:
    """Lines of `id|state|reason|text that holds the token`, from squeue or sacct. squeue adds `|start`."""

    def __init__(self, text: str = "") -> None:
        self._rows: dict[tuple[str, int], list[QueueRow]] = defaultdict(list)
        self.add(text)

    def add(self, text: str, cluster: str | None = None) -> None:
        for line in text.splitlines():
            if len(fields := line.split("|", 3)) < 4:
                continue
            job_id, state, reason, names = fields
            start = datetime.fromisoformat(found[1]).timestamp() if (found := _START.search(names)) else None
            for token in set(TOKEN.findall(names)):
                for index, member_id in _members(job_id):
                    row = QueueRow(member_id, state, "" if reason == "None" else reason, cluster, start)
                    self._rows[token, index].append(row)

    def rows(self, submission: Submission) -> list[QueueRow]:
        """Oldest first. There are several where follow-up jobs are chained."""
        rows = self._rows.get((submission.token, submission.index), [])
        taken = {row.job_id for row in rows if row.presence is not Presence.UNKNOWN}
        rows = [row for row in rows if row.presence is not Presence.UNKNOWN or row.job_id not in taken]
        return sorted(rows, key=lambda row: int(re.split(r"\D", row.job_id)[0]))


def _members(job_id: str) -> Iterator[tuple[int, str]]:
    """Expand `15`, `15_3`, `15_[2-3,5-7%2]` and `19_[0-20:2]`."""
    array, _, indexes = job_id.partition("_")
    if not indexes:
        yield 0, job_id
    for first, last, stride in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", indexes.partition("%")[0]):
        for index in range(int(first), int(last or first) + 1, int(stride or 1)):
            yield index, f"{array}_{index}"


def queue_listing(submissions: Sequence[Submission]) -> Listing:
    """Ask squeue, once for each cluster."""
    listing = Listing()
    for cluster in {submission.cluster for submission in submissions}:
        users = ",".join({submission.user for submission in submissions})
        # With --federation in place of --sibling, -a shows only the row that was revoked.
        which = "-a", "-t", "all", "-u", users, *([] if cluster else ["--sibling"])
        # The script's path holds the token too, which finds a job that someone renamed.
        listing.add(slurm("squeue", "-h", *which, "-o", "%i|%T|%r|%j %o|%S", cluster=cluster), cluster)
    return listing


def account_listing(submissions: Sequence[Submission], job_ids: Collection[str] = ()) -> Listing:
    """Ask sacct, once for these submissions of one cluster. `job_ids` are those that they are known to have had."""
    cluster, names = submissions[0].cluster, ",".join({submission.job_name for submission in submissions})
    # sacct looks back only to midnight unless told otherwise.
    days = max(0, int((time.time() - min(submission.created for submission in submissions)) // 86400)) + 2
    try:
        return _sacct(cluster, f"--name={names}", f"--starttime=now-{days}days")
    except SlurmUnavailable as error:
        if "Too wide of a date range" in str(error):  # MaxQueryTimeRange, which does not bind a query by ids.
            return _sacct(cluster, f"--jobs={','.join(job_ids)}") if job_ids else Listing()
        if re.search("accounting storage is disabled|No such file", str(error)):
            return Listing()
        raise


def _sacct(cluster: str | None, *which: str) -> Listing:
    flags = "-nPXa", *([] if cluster else ["--federation"]), "-o", "JobID,State,Reason,JobName"
    said = slurm("sacct", *flags, *which, cluster=cluster, with_errors=True)
    if "sacct: error:" in said and not TOKEN.search(said):  # It exits with 0 from a query that was refused.
        raise SlurmUnavailable(said.strip())
    return Listing(said)


class SlurmQueue:
    """The `Queue` of a Slurm cluster."""

    def states(self, jobs: Sequence[Job]) -> list[JobState]:
        states: dict[JobFolder, JobState] = {}
        for cluster in {job.submission.cluster for job in jobs}:  # One that is down hides no other's jobs.
            own = [job for job in jobs if job.submission.cluster == cluster]
            states |= zip((job.folder for job in own), _states(own), strict=True)
        return [states[job.folder] for job in jobs]

    def cancel(self, jobs: Sequence[Job]) -> None:
        queue = queue_listing([job.submission for job in jobs])
        cancel_rows([row for job in jobs for row in queue.rows(job.submission)])

    def has_ended(self, job: Job, claim: Claim) -> bool:
        try:
            rows = queue_listing([job.submission]).rows(job.submission)
        except SlurmUnavailable:
            return False
        if not rows and job.submission.user != getpass.getuser():
            return False
        return all(row.presence is Presence.ENDED for row in rows if row.job_id == claim.job_id)


def cancel_rows(rows: Sequence[QueueRow]) -> None:
    """Cancel those of these jobs that have not ended."""
    # Last first, so that no follow-up job starts as the one before it ends.
    live = [row for row in reversed(rows) if row.presence is not Presence.ENDED]
    for cluster in {row.cluster for row in live}:
        slurm("scancel", *dict.fromkeys(row.job_id for row in live if row.cluster == cluster), cluster=cluster)


def _states(jobs: Sequence[Job]) -> list[JobState]:
    try:
        queue = queue_listing([job.submission for job in jobs])
    except SlurmUnavailable as error:
        # sacct would answer, but with a stale RUNNING.
        return [JobState(Presence.UNKNOWN, reason=f"Slurm does not answer ({error})")] * len(jobs)
    forgotten = [job for job in jobs if all(row.presence is Presence.UNKNOWN for row in queue.rows(job.submission))]
    job_ids = {job_id for job in forgotten for job_id in _known_ids(job)}
    try:
        accounts = account_listing([job.submission for job in forgotten], job_ids) if forgotten else Listing()
    except SlurmUnavailable:
        accounts = None
    return [_state(job.submission, queue, accounts) for job in jobs]


def _known_ids(job: Job) -> set[str]:
    """For a member of an array, the array's."""
    ids = [job.receipt and job.receipt.job_id]
    with suppress(TrainflowError, OSError):
        ids += [attempt.job_id for attempt in job.folder.attempts() if attempt.submission == job.submission.number]
    return {job_id.partition("_")[0] for job_id in ids if job_id}


def _state(submission: Submission, queue: Listing, accounts: Listing | None) -> JobState:
    listed = queue.rows(submission)
    if rows := [row for row in listed if row.presence is not Presence.UNKNOWN]:
        live = [row for row in rows if row.presence is not Presence.ENDED]
        row = live[0] if live else rows[-1]
        start = row.start if row.presence is Presence.QUEUED else None
        return JobState(row.presence, row.state, row.job_id, row.reason, start)
    # The controller knows best what is alive. A row that says otherwise is lagging.
    if accounts and (rows := accounts.rows(submission)) and rows[-1].presence is Presence.ENDED:
        return JobState(Presence.ENDED, rows[-1].state, rows[-1].job_id)
    if listed:
        reason = "another cluster of the federation has it, and does not answer"
        return JobState(Presence.UNKNOWN, listed[-1].state, listed[-1].job_id, reason)
    if accounts is None:
        return JobState(Presence.UNACCOUNTED, reason="Slurm's accounting does not answer")
    if submission.user != getpass.getuser():
        return JobState(Presence.UNKNOWN, reason=f"the job is {submission.user}'s, and Slurm may be hiding it")
    return JobState(Presence.ABSENT)


def failed_nodes(nodes: Sequence[str], cluster: str | None = None) -> dict[str, str]:
    """Those of the nodes that Slurm has taken out of service, with its reason."""
    try:
        sinfo = "sinfo", "-h", "-a", "-N", "-n", ",".join(nodes), "-o", "%N|%T|%E"
        listing = slurm(*sinfo, cluster=cluster) if nodes else ""
    except SlurmUnavailable:
        return {}
    rows = [line.split("|", 2) for line in listing.splitlines() if "|" in line]
    return {node: f"Slurm says {state}: {why}" for node, state, why in rows if re.match(OUT_OF_SERVICE, state)}


def host_names(nodelist: str | None) -> list[str]:
    """Expand `gpu[01-04]`."""
    return slurm("scontrol", "show", "hostnames", nodelist).split() if nodelist else []
