"""Make a run's folder from its store: to go on with it here, or to reproduce it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from tasks.credentials import access_to
from tasks.policy.retries import with_backoff
from trainflow import disk
from trainflow.runs.launch import Request
from trainflow.stored import take_over as taking
from trainflow.stored.finding import Finder, original_url, url_in
from trainflow.stored.reproducing import Reproduction
from trainflow.stored.take_over import TakeOver

log = logging.getLogger("trainflow")


@task(name="take_over", task_run_name="take over", cache_policy=NO_CACHE, persist_result=False, **with_backoff(2))
def take_over(request: Request, force: bool = False) -> Request:
    """Become the owner of the stored runs that the request names. Returns the request that launches them here."""
    found = Finder(access_to).asked_for(request, force)
    _carry_out(found, accept_changes=request.accept_changes, force=force)
    folders = [one.folder for one in found]
    return replace(request, configs=folders if url_in(request) else request.configs, from_store=folders)


# Its caller's retries are its own too, since those read the store again.
@task(name="bring_back", task_run_name="bring back lost folders", cache_policy=NO_CACHE, persist_result=False)
def bring_back(lost: Sequence[TakeOver], accept_changes: bool = False) -> None:
    """Make the folders anew that were purged or deleted."""
    _carry_out(lost, accept_changes=accept_changes, force=False)


@task(name="reproduce", task_run_name="reproduce", cache_policy=NO_CACHE, persist_result=False, **with_backoff(2))
def reproduce(request: Request) -> Request:
    """Make a new run of the stored one that the request names. Returns the request that launches it."""
    url, connection = original_url(request)
    # The UI's Retry keeps the flow run's id, and so finds the same run.
    new = Reproduction(url, request.overrides, access_to(connection), str(flow_run.id)[:6])
    if not new.is_made:
        disk.patiently(new.make)
    for note in new.notes():
        log.info("%s", note)
    return replace(request, configs=[new.folder], overrides=(), from_store=[new.folder])


def _carry_out(found: Sequence[TakeOver], *, accept_changes: bool, force: bool) -> None:
    for one in found:
        if not one.is_done:
            taking.check(one, accept_changes=accept_changes, force=force)
    for one in found:
        (taking.confirm if one.is_done else taking.carry_out)(one)
