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
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from trainflow.config.resources import Resources
from trainflow.errors import InputError
from trainflow.jobs.batch import RUNNER, SCRIPT, Batch, node_runner
from trainflow.jobs.conflicts import check_consistent
from trainflow.jobs.folder import REFUSED, End, Executor, Receipt, Submission
from trainflow.jobs.local_submit import LocalSubmitter
from trainflow.jobs.slurm_submit import SlurmSubmitter
from trainflow.jobs.watch import Phase, Status
from trainflow.jobs.work import Work, executor_of
from trainflow.processes import Process

log = logging.getLogger(__name__)


class Submitter(Protocol):
    def check(self, resources: Resources) -> None:
        """Raise InputError for what can be refused without asking a scheduler."""

    def doubts(self, resources: Resources) -> list[str]:
        """A warning for each setting that the job may not get as it was meant."""

    def largest_array(self) -> int: ...

    def script(self, batch: Batch) -> str: ...

    def submit(self, batch: Batch) -> list[Receipt]:
        """One receipt for each member. Raises InputError if the batch is refused."""


SUBMITTERS: dict[Executor, Submitter] = {"local": LocalSubmitter(), "slurm": SlurmSubmitter()}


def check_resources(resources: Resources) -> None:
    check_consistent(resources)
    SUBMITTERS[executor_of(resources)].check(resources)


def submit(requests: Sequence[tuple[Work, Status]]) -> dict[Path, InputError]:
    """Give each work a new job, unless someone else has since its status was observed.

    Work with equal resources goes as one array, in the order given. Work that was over starts a new series, with a
    fresh failure budget. Returns the refusal of each work that was refused, by its folder.
    """
    if live := [status for _, status in requests if status.phase.is_live]:
        raise ValueError(f"{live[0].folder} still has a job")
    refusals: dict[Path, InputError] = {}
    for group, throttle in _groups(requests):
        try:
            check_resources(group[0][0].resources)
            _submit_group(group, throttle)
        except InputError as refusal:
            refusals |= {work.folder.path: refusal for work, _ in group}
    return refusals


def preview(requests: Sequence[tuple[Work, Status]]) -> list[str]:
    """The batch scripts that `submit` would use, but for their random tokens."""
    scripts = []
    for group, throttle in _groups(requests):
        token = "tf" + "0" * 12
        members = [(work, status.submissions + 1) for work, status in group]
        batch = Batch(token, _job_name(group, token), members, throttle)
        scripts.append(SUBMITTERS[executor_of(batch.resources)].script(batch))
    return scripts


def _groups(requests: Sequence[tuple[Work, Status]]) -> Iterator[tuple[list[tuple[Work, Status]], int]]:
    """Split the requests into batches, each with the number of its members that may run at once."""
    alike: dict[object, list[tuple[Work, Status]]] = defaultdict(list)
    for work, status in requests:
        setup_dir = work.resources.setup and (work.launch_dir or work.spec.work_dir)
        chained = work.spec.limits.dependents and work.folder.path
        key = work.resources.model_dump_json(), work.spec.limits.grace, setup_dir, chained, *work.secrets.items()
        alike[key].append((work, status))
    for group in alike.values():
        resources = group[0][0].resources
        for doubt in SUBMITTERS[executor_of(resources)].doubts(resources):
            log.warning("%s", doubt)
        size = SUBMITTERS[executor_of(resources)].largest_array() if len(group) > 1 else 1
        starts = range(0, len(group), size)
        for start in starts:
            yield group[start : start + size], max(1, resources.array_parallelism // len(starts))


def _job_name(group: Sequence[tuple[Work, Status]], token: str) -> str:
    shared = os.path.commonprefix([work.name for work, _ in group])  # noqa: RUF071
    return f"{re.sub(r'[^A-Za-z0-9_.+=@-]', '-', shared)[:80].strip('-_.') or 'sweep'}-{token}"


def _submit_group(group: Sequence[tuple[Work, Status]], throttle: int) -> None:
    token = f"tf{secrets.token_hex(6)}"
    name, executor = _job_name(group, token), executor_of(group[0][0].resources)
    members: list[tuple[Work, int]] = []
    for work, status in group:
        submission = _prepare(work, status, token, name, index=len(members))
        if work.folder.add_submission(submission):
            members.append((work, submission.number))
        else:
            shutil.rmtree(work.folder.inputs(token))
    if not members:
        return
    batch = Batch(token, name, members, throttle)
    _share(batch, RUNNER, node_runner())
    _share(batch, SCRIPT, os.fsencode(SUBMITTERS[executor].script(batch)))
    try:
        receipts = SUBMITTERS[executor].submit(batch)
    except InputError as refusal:
        for work, number in members:
            work.folder.add_end(number, End(REFUSED, reason=str(refusal)))
        raise
    for (work, number), receipt in zip(members, receipts, strict=True):
        work.folder.write_receipt(number, receipt)
    if executor == "slurm" and not receipts[0].job_id:
        log.warning("sbatch gave no clear answer. Looking for %s in the queue before submitting again.", name)


def _prepare(work: Work, status: Status, token: str, job_name: str, index: int) -> Submission:
    inputs = work.folder.inputs(token)
    inputs.mkdir(parents=True)
    for folder in work.folder.job_log.parent, *work.outputs:
        folder.mkdir(parents=True, exist_ok=True)
    values = {"python": work.resources.python or sys.executable, **work.spec.values}
    for name, text in work.files.items():
        (inputs / name).write_text(text, encoding="utf-8")
        values[Path(name).stem] = str(inputs / name)
    last_series = status.submission.series if status.submission else 0
    return Submission(
        number=status.submissions + 1,
        series=last_series if status.phase is Phase.RETRYING else last_series + 1,
        token=token,
        job_name=job_name,
        index=index,
        executor=executor_of(work.resources),
        user=getpass.getuser(),
        submitter=Process.of(os.getpid()),
        created=time.time(),
        tasks=work.resources.tasks,
        gpus=work.resources.total_gpus,
        time_limit=work.resources.time and work.resources.time * 60,
        spec=replace(work.spec, values=values),
    )


def _share(batch: Batch, name: str, content: bytes) -> None:
    """Give each member the file, so that none depends on another's folder."""
    first, *others = (work.folder.inputs(batch.token) / name for work, _ in batch.members)
    first.write_bytes(content)
    for other in others:
        try:
            other.hardlink_to(first)
        except OSError:
            other.write_bytes(content)
