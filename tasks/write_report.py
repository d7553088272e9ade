"""Write a run's scores and its curve, and account for its time, in its folder and in the Prefect UI."""

import logging

import httpx
from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.artifacts import Artifacts
from tasks.policy.retries import with_backoff
from trainflow.errors import TrainflowError
from trainflow.evaluations.reports import write_scores
from trainflow.jobs.watch import observe
from trainflow.lifecycle.curve_files import write_curve
from trainflow.runs.goodput import measure
from trainflow.runs.run import Run

log = logging.getLogger("trainflow")


@task(
    name="write_report",
    task_run_name="report on {run.name}",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(2),
)
def write_report(run: Run, timeline_to: Artifacts | None = None) -> None:
    """A timeline takes seconds, so a sweep's runs get none until `trainflow report` is asked for one."""
    scores = write_scores(run)
    curve = write_curve(run)
    if not timeline_to:
        return
    from trainflow.lifecycle.report import write_timeline  # matplotlib takes a second to import.

    try:
        timeline_to.curve(curve)
        goodput = measure(run, observe([run.jobs])[0])
        timeline_to.timeline(goodput, write_timeline(run, goodput, scores))
    except (TrainflowError, httpx.HTTPError) as error:
        log.warning("%s: its timeline is missing. %s", run.name, error)
