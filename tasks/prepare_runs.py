"""Make each run's folder: its identity, its frozen plan and its frozen code."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import opaque

from tasks.background import log
from tasks.credentials import Destination
from tasks.notify import load_block
from tasks.plan_shards import plan_shards, show_plan
from tasks.policy import retrying
from trainflow.evaluations.pairs import define_all
from trainflow.jobs.watch import Phase
from trainflow.records import read_record
from trainflow.runs.launch import Action, Decision, Launch, Mode
from trainflow.runs.preparing import inherited_plan, prepare
from trainflow.runs.registry import no_longer_listed
from trainflow.runs.run import Run
from trainflow.runs.seeding import local_origin, stored_origin

Plans = Mapping[Path, Mapping[str, Any]]


def plan_runs(launches: Sequence[Launch]) -> Plans:
    """The plan of each run that lacks one, by folder. Runs with the same data share one `plan_shards` task."""
    made: dict[object, Mapping[str, Any]] = {}
    plans = {}
    for run in (launch.run for launch in launches if launch.needs_plan):
        assert run.experiment.data
        key = run.experiment.data, run.identity.world_size
        if not (plan := inherited_plan(run) or made.get(key)):
            plan = made[key] = plan_shards(*key)
        plans[run.folder] = plan
    if not made and len(launches) == 1 and (run := launches[0].run).experiment.data:
        show_plan(plans.get(run.folder) or read_record(run.plan_file))
    return plans


@task(name="prepare_runs", task_run_name="prepare", cache_policy=NO_CACHE, persist_result=False)
def _prepare_runs(decision: Decision, plans: Plans) -> list[Run]:
    launches, attaching = decision.launches, decision.request.mode is Mode.ATTACH
    for block in {block for launch in launches for block in launch.run.experiment.notify if not attaching}:
        load_block(block)
    with ThreadPoolExecutor(8) as pool:
        for check in [pool.submit(copy_context().run, _check_store, launch) for launch in launches]:
            check.result()
    for warning in decision.warnings:
        log.warning("%s", warning)
    for launch in launches:
        prepare(launch, plans.get(launch.run.folder), decision.freezer)
        define_all(launch.run, decision.freezer, only_new=attaching)
    runs = [launch.run for launch in launches]
    for folder in no_longer_listed(decision.request.paths, runs):
        log.warning(
            "%s is no longer listed, and was left as it is. To end it: trainflow cancel %s", folder.name, folder
        )
    return runs


def prepare_runs(decision: Decision, plans: Plans) -> list[Run]:
    retries = max(launch.run.experiment.store.retries for launch in decision.launches)
    unsearched: Any = opaque(plans)  # Prefect would look through every shard's name for futures.
    return retrying(_prepare_runs, min(retries, 2))(decision, unsearched)


def _check_store(launch: Launch) -> None:
    """A new run learns of a missing bucket or a taken name now. A run that exists goes on while its store is down."""
    run = launch.run
    if launch.action is not Action.ATTACH and launch.status.phase is Phase.NEW:
        store = Destination.of(run).open()
        store.require_free_for(run.identity.owner)
        launch.has_uploads = bool(store.published())
    if launch.successor and (origin := run.identity.origin) and not local_origin(origin):
        stored_origin(origin, Destination.of(Run.open(Path(origin.folder))).open())
