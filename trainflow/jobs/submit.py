"""Giving work a job, exactly once.

The submission and its token are recorded before the executor is asked, under a number that only one process can take.
Whoever comes later, or loses that race, finds the job by its token.
"""

import getpass
import logging
import os
import re
import secrets
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from trainflow import disk
from trainflow.config.markers import require_filled
from trainflow.config.resources import Resources
from trainflow.errors import InputError
from trainflow.jobs.batch import RUNNER, SCRIPT, Batch, node_runner
from trainflow.jobs.conflicts import check_consistent
from trainflow.jobs.folder import DEFERRED, HELD, NOT_SUBMITTED, REFUSED, End, Executor, JobFolder, Receipt, Submission
from trainflow.jobs.local_submit import LocalSubmitter
from trainflow.jobs.precedence import ahead_of, room_for
from trainflow.jobs.slurm_room import Room, limits_are_enforced, placed
from trainflow.jobs.slurm_submit import SlurmBusy, SlurmSubmitter
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.work import Work, executor_of
from trainflow.processes import Process
from trainflow.records import write_atomically
from trainflow.secret_values import hidden, holds_a_secret

log = logging.getLogger(__name__)


class Submitter(Protocol):
    def check(self, resources: Resources) -> None:
        """Raise InputError for what can be refused without asking a scheduler."""

    def doubts(self, resources: Resources) -> list[str]:
        """A warning for each setting that the job may not get as it was meant."""

    def largest_array(self, resources: Resources) -> int: ...

    def script(self, batch: Batch) -> str: ...

    def submit(self, batch: Batch) -> list[Receipt]:
        """One receipt for each member. Raises InputError if the batch is refused, or SlurmBusy."""


SUBMITTERS: dict[Executor, Submitter] = {"local": LocalSubmitter(), "slurm": SlurmSubmitter()}


def check_resources(resources: Resources) -> None:
    check_consistent(resources)
    SUBMITTERS[executor_of(resources)].check(resources)


def submit(requests: Sequence[tuple[Work, Status]], runs: Sequence[JobFolder] = ()) -> dict[Path, InputError]:
    """Give each work a new job, unless someone else has since its status was observed.

    Work with equal resources goes as one array, in the order given. Work that was over starts a new series, with a
    fresh failure budget. What Slurm has no room for, or only room that one of these `runs` needs, is left waiting.
    Returns the refusal of each work that Slurm will never take, by its folder.
    """
    if live := [status for _, status in requests if status.phase.is_live]:
        raise ValueError(f"{live[0].folder} still has a job")
    refusals: dict[Path, InputError] = {}
    for group, throttle in _groups(requests):
        try:
            require_filled(group[0][0].resources.model_dump(), group[0][0].name)
            check_resources(group[0][0].resources)
            _submit_what_fits(group, throttle, runs)
        except InputError as refusal:
            refusals |= {work.folder.path: refusal for work, _ in group}
    return refusals


def hold(work: Work, status: Status, reason: str) -> None:
    """Record that work is launched, and is to get its job once what it waits for is there."""
    _defer(work, status, reason, HELD)


def preview(requests: Sequence[tuple[Work, Status]]) -> list[str]:
    """The batch scripts that `submit` would use, but for their random tokens and their secrets."""
    scripts = []
    for group, throttle in _groups(requests):
        token = "tf" + "0" * 12
        members = [(work, status.submissions + 1) for work, status in group]
        batch = Batch(token, _job_name(group, token), members, throttle)
        scripts.append(hidden(SUBMITTERS[executor_of(batch.resources)].script(batch)))
    return scripts


def _groups(requests: Sequence[tuple[Work, Status]]) -> Iterator[tuple[list[tuple[Work, Status]], int]]:
    """Split the requests into batches, each with the number of its members that may run at once."""
    alike: dict[object, list[tuple[Work, Status]]] = defaultdict(list)
    for work, status in requests:
        setup_dir = work.resources.setup and (work.launch_dir or work.spec.work_dir)
        limits = work.spec.limits
        chained = limits.dependents and work.folder.path
        flags = limits.grace, bool(limits.max_requeues), work.spec.nodes.spares, work.spares
        key = work.resources.model_dump_json(), flags, setup_dir, chained, *work.secrets.items()
        before = status.submission and status.submission.cluster
        alike[key, before].append((work, status))
    for alike_ones in alike.values():
        resources = placed(alike_ones[0][0].resources, alike_ones[0][1])
        group = [(replace(work, resources=resources), status) for work, status in alike_ones]
        for doubt in SUBMITTERS[executor_of(resources)].doubts(resources):
            log.warning("%s", doubt)
        size = SUBMITTERS[executor_of(resources)].largest_array(resources) if len(group) > 1 else 1
        starts = range(0, len(group), size)
        for start in starts:
            yield group[start : start + size], max(1, resources.array_parallelism // len(starts))


def _job_name(group: Sequence[tuple[Work, Status]], token: str) -> str:
    shared = os.path.commonprefix([work.name for work, _ in group])  # noqa: RUF071
    return f"{re.sub(r'[^A-Za-z0-9_.+=@-]', '-', shared)[:80].strip('-_.') or 'sweep'}-{token}"


def _submit_what_fits(group: Sequence[tuple[Work, Status]], throttle: int, runs: Sequence[JobFolder]) -> None:
    resources, statuses = group[0][0].resources, [status for _, status in group]
    room, is_training = Room(len(group)), bool(group[0][0].spec.training)
    if executor_of(resources) == "slurm" and ahead_of(statuses, runs, is_training) and limits_are_enforced(resources):
        room = room_for(resources, statuses, runs, is_training=is_training)
    if room.jobs:
        _submit_group(group[: room.jobs], throttle)
    for work, status in group[room.jobs :]:
        waits_with = status.submission.spec.work_dir if status.submission and status.phase is Phase.WAITING else None
        if waits_with != work.spec.work_dir or status.is_held:  # Its record says which code the job is to have.
            _defer(work, status, room.reason, DEFERRED)


def _defer(work: Work, status: Status, reason: str, state: str) -> None:
    submission = _submission(work, status, _new_token(), "", index=0)
    if work.folder.add_submission(submission):
        work.folder.defer(submission.number, reason, state)


def _mode(is_private: bool) -> int:
    return 0o600 if is_private else 0o666


def _new_token() -> str:
    return f"tf{secrets.token_hex(6)}"


def _submit_group(group: Sequence[tuple[Work, Status]], throttle: int) -> None:
    token = _new_token()
    name, executor = _job_name(group, token), executor_of(group[0][0].resources)
    members: list[tuple[Work, int]] = []
    try:
        for work, status in group:
            _write_inputs(work, token)
            submission = _submission(work, status, token, name, index=len(members))
            if work.folder.add_submission(submission):
                members.append((work, submission.number))
            else:
                shutil.rmtree(work.folder.inputs(token), ignore_errors=True)
        if not members:
            return
        batch = Batch(token, name, members, throttle)
        _share(batch, RUNNER, node_runner())
        script = SUBMITTERS[executor].script(batch)
        _share(batch, SCRIPT, os.fsencode(script), is_private=holds_a_secret([script, batch.resources.model_dump()]))
    except OSError:
        for work, number in members:
            with suppress(OSError):  # Without this record, the next try comes five minutes later.
                work.folder.add_end(number, End(NOT_SUBMITTED))
        raise
    try:
        receipts = SUBMITTERS[executor].submit(batch)
    except SlurmBusy as refusal:
        for work, number in members:
            work.folder.defer(number, str(refusal))
            shutil.rmtree(work.folder.inputs(token), ignore_errors=True)
        return
    except InputError as refusal:
        for work, number in members:
            work.folder.add_end(number, End(REFUSED, reason=str(refusal)))
        raise
    for (work, number), receipt in zip(members, receipts, strict=True):
        with suppress(OSError):  # The job is in, and its token finds it.
            work.folder.write_receipt(number, receipt)
    if executor == "slurm" and not receipts[0].job_id:
        log.warning("sbatch gave no clear answer. Looking for %s in the queue before submitting again.", name)


def _write_inputs(work: Work, token: str) -> None:
    for folder in work.folder.inputs(token), work.folder.job_log.parent, *work.outputs:
        disk.make_folder(folder)
    for name, text in work.files.items():
        write_atomically(work.folder.inputs(token) / name, text.encode(), _mode(work.files_are_private))


def _submission(work: Work, status: Status, token: str, job_name: str, index: int) -> Submission:
    values = {"python": work.resources.python or sys.executable, **work.spec.values}
    values |= {Path(name).stem: str(work.folder.inputs(token) / name) for name in work.files}
    last_series, executor = status.submission.series if status.submission else 0, executor_of(work.resources)
    return Submission(
        number=status.submissions + 1,
        series=last_series if status.phase.is_between_jobs else last_series + 1,
        token=token,
        job_name=job_name or token,
        index=index,
        executor=executor,
        user=getpass.getuser(),
        submitter=Process.of(os.getpid()),
        created=time.time(),
        tasks=work.resources.tasks,
        gpus=work.allocation.total_gpus,
        time_limit=work.resources.time and work.resources.time * 60,
        spec=replace(work.spec, values=values),
        cluster=work.resources.cluster if executor == "slurm" else None,
    )


def _share(batch: Batch, name: str, content: bytes, *, is_private: bool = False) -> None:
    """Give each member the file, so that none depends on another's folder."""
    first, *others = (work.folder.inputs(batch.token) / name for work, _ in batch.members)
    write_atomically(first, content, _mode(is_private))
    for other in others:
        try:
            other.hardlink_to(first)
        except OSError:
            write_atomically(other, content, _mode(is_private))
