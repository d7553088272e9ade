"""Make each run's folder: its identity, its frozen plan and its frozen code."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination, access_to
from tasks.fetch_init import locate_init, pin_start
from tasks.go_back import step_to_go_on_from
from tasks.notify import load_block
from tasks.plan_shards import plan_shards, show_plan
from tasks.policy.retries import with_backoff
from tasks.take_over import bring_back
from trainflow import disk
from trainflow.errors import InputError
from trainflow.evaluations.pairs import define_all, define_new
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.watch import Phase, observe
from trainflow.lifecycle.later_evaluations import has_had
from trainflow.lifecycle.starts import starting_points
from trainflow.records import read_record
from trainflow.runs.flow_records import watched_runs
from trainflow.runs.launch import Action, Decision, Launch, Mode, decide
from trainflow.runs.preparing import data_to_plan, inherited_plan, prepare
from trainflow.runs.registry import no_longer_listed
from trainflow.runs.run import Run
from trainflow.runs.seeding import local_origin, stored_origin
from trainflow.runs.stages import Init, Kind, why_wait
from trainflow.stored.finding import Finder
from trainflow.stored.take_over import TakeOver

log = logging.getLogger("trainflow")

Plans = Mapping[Path, Mapping[str, Any]]
"""What `plan_shards` made, by the run's folder."""


def plan_runs(launches: Sequence[Launch]) -> Plans:
    """Call `plan_shards` for the runs that lack a plan. Runs with the same data share one task run."""
    plans: dict[Path, Mapping[str, Any]] = {}
    for (data, world_size), folders in data_to_plan(launches).items():
        plans |= dict.fromkeys(folders, plan_shards(data, world_size))
    return plans


def _retries(arguments: Mapping[str, Any]) -> int:
    """Few, since someone is waiting to hear that the launch went through."""
    return min(max(launch.run.experiment.store.retries for launch in arguments["decision"].launches), 2)


@task(
    name="prepare_runs", task_run_name="prepare", cache_policy=NO_CACHE, persist_result=False, **with_backoff(_retries)
)
def prepare_runs(decision: Decision, plans: Plans) -> list[Run]:
    """Check each run's store and notification blocks, and write its folder. It is safe to repeat."""
    if lost := _lost_folders(decision.launches):
        bring_back(lost, decision.request.accept_changes)
        again = disk.patiently(decide, decision.request)
        decision.launches[:], decision.freezer, decision.warnings = again.launches, again.freezer, again.warnings
        decision.unfound = again.unfound
    decision.require_inits()
    launches, attaching = decision.launches, decision.request.mode is Mode.ATTACH
    for block in {block for launch in launches for block in launch.run.experiment.notify if not attaching}:
        load_block(block)
    with ThreadPoolExecutor(8) as pool:
        for check in [pool.submit(copy_context().run, _check_store, launch) for launch in launches]:
            check.result()
    for init, launch in {launch.init: launch for launch in launches}.items():
        if init and _is_due(init, launch, launches):
            locate_init(launch.run, init)
    to_start = [one for one in launches if one.action is not Action.ATTACH and not one.run.jobs.has_saved()]
    for start, run in {start: one.run for one in to_start for start in starting_points(one.run, one.init)}.items():
        pin_start(start, run)
    for warning in decision.warnings:
        log.warning("%s", warning)
    for launch in launches:
        run = launch.run
        plan = (plans.get(run.folder) or inherited_plan(run) or _plan_of(launch)) if launch.needs_plan else None
        if launch.action is Action.ATTACH and not attaching:
            _tell_of_new_evaluations(launch)
        disk.patiently(prepare, launch, plan, decision.freezer)
        run.launched_from = launch.wanted.file if launch.wanted else None
        if attaching:
            define_new(run, decision.freezer)
        elif run.experiment.evaluations:
            define_all(run, decision.freezer, [one.name for one in run.scanner().complete(ended=True)])
    runs = [launch.run for launch in launches]
    if not plans and len(runs) == 1 and runs[0].steps and not launches[0].changes:
        show_plan(read_record(runs[0].plan_file))
    for folder in no_longer_listed(decision.request.paths, runs):
        log.warning(
            "%s is no longer listed, and was left as it is. To end it: trainflow cancel %s", folder.name, folder
        )
    return runs


def _tell_of_new_evaluations(launch: Launch) -> None:
    """Before this launch's settings replace those of the last."""
    run = launch.run
    with suppress(InputError):
        last = Run.open(run.folder) if run.experiment.evaluations else run
        if names := [one.name for one in run.experiment.evaluations if not has_had(last, one)]:
            is_watched = any(folder.path == run.folder for folder in watched_runs())
            others = " So does the flow that is watching it already, and nothing runs twice." if is_watched else ""
            text = f"takes up {', '.join(names)}, for the checkpoints on the disk and those to come.{others}"
            log.info("%s: this flow %s", run.name, text)


def _lost_folders(launches: Sequence[Launch]) -> list[TakeOver]:
    """The runs that look new only because their folders are gone."""
    finder = Finder(access_to)
    new = [one.wanted for one in launches if one.may_be_lost]
    return list(filter(None, (finder.lost(wanted) for wanted in new if wanted)))


def _plan_of(launch: Launch) -> Mapping[str, Any] | None:
    """For a run that has turned out to be another since the plans were made."""
    return plan_runs([launch]).get(launch.run.folder)


def _check_store(launch: Launch) -> None:
    """A new run learns of a missing bucket or a taken name now. A run that exists goes on while its store is down."""
    run = launch.run
    if launch.action is not Action.ATTACH and launch.status.phase is Phase.NEW:
        store = Destination.of(run).open()
        store.require_free_for(run.identity.owner)
        launch.has_uploads = bool(store.published())
    if launch.changes:  # Before a live job is stopped for them.
        step_to_go_on_from(run, launch.changes, will_save=launch.status.phase is Phase.RUNNING)
    if launch.successor and (origin := run.identity.origin) and not local_origin(origin):
        stored_origin(origin, Destination.of(Run.open(Path(origin.folder))).open())


def _is_due(init: Init, launch: Launch, beside: Sequence[Launch]) -> bool:
    """Whether what a run begins with has to be there by now."""
    if launch.run.jobs.has_saved() or init.path:
        return False
    if init.kind is not Kind.RUN:
        return True
    folder = Path(init.source)
    is_to_train = any(other.run.folder == folder and other.action is not Action.ATTACH for other in beside)
    return not is_to_train and not why_wait(init, observe([JobFolder(folder)])[0])
