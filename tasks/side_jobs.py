"""A conversion, an upload or a restore that runs as a job."""

import hashlib
import json
import logging
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tasks.jobs import run_job
from trainflow.config.resources import Resources
from trainflow.errors import TrainflowError, TransientError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Spec
from trainflow.jobs.watch import Phase
from trainflow.jobs.work import Work
from trainflow.lifecycle.keys import slug
from trainflow.store import job

log = logging.getLogger("trainflow")


def job_folder(folder: Path, request: Mapping[str, Any]) -> Path:
    """The same request has the same folder, which is how a later flow finds its job."""
    identity = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:8]
    return folder / "publishing" / f"{request['work']}-{slug(request['checkpoint']['name'])}-{identity}"


def in_job(
    place: Path,
    request: Mapping[str, Any],
    resources: Resources,
    secrets: Mapping[str, str] | None = None,
    *,
    gives_way: bool = True,
) -> dict[str, Any]:
    """Do the work as a job, which outlives the flow. The next flow adopts it, or takes its answer."""
    what = f"{request['work']} {request['checkpoint']['name']}"
    spec = Spec(
        job.write_request(place, request, "{python}"),
        work_dir=str(place),
        values={job.REQUEST_ID: uuid.uuid4().hex[:8]},
    )
    work = Work(JobFolder(place), what, spec, resources, launch_dir=request.get("cwd"), secrets=secrets or {})
    nodes = f" on {resources.tasks} nodes" if resources.tasks > 1 and resources.tasks == resources.nodes else ""
    log.info("%s: as a job%s, with its logs in %s", what, nodes, place / "logs")
    status = run_job(work, again=lambda _: not job.has_answer(place), gives_way=gives_way)
    if (result := job.take_answer(place)) is not None:
        return result
    kind = TrainflowError if status.phase is Phase.CANCELLED else TransientError
    raise kind(f"The job to {what} ended without an answer: {status}\n{status.log_tail()}".strip())
