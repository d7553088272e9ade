"""For `evaluate`: find the checkpoints that were asked for, and fetch those that only a store has."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import access_to
from tasks.policy.results import Results
from tasks.policy.retries import with_backoff
from tasks.policy.stopping import Stopped
from tasks.restore import restore_upload
from tasks.take_over import bring_back
from trainflow import disk
from trainflow.checkpoints import Checkpoint, identify
from trainflow.config import vjepa
from trainflow.errors import TrainflowError, TransientError
from trainflow.evaluations.pairs import Pair, define_all, reads_only_the_model, scores_of
from trainflow.evaluations.scores import belongs_to
from trainflow.jobs.watch import observe
from trainflow.lifecycle.inventory import CheckpointState, Inventory
from trainflow.lifecycle.keys import standing_export
from trainflow.lifecycle.targets import Target, find_targets, require_some, usable_export
from trainflow.runs.code import Freezer, last_copy
from trainflow.runs.launch import Wanted
from trainflow.runs.run import Run, pair_folders, read_identity
from trainflow.stored.finding import Finder
from trainflow.stored.take_over import TakeOver

log = logging.getLogger("trainflow")


class Asked:
    """The checkpoints that one run's evaluations were asked for. Its inventory gets those that have work to do."""

    def __init__(self, inventory: Inventory, run: Run, targets: Sequence[Target], force: bool) -> None:
        inventory.folder = replace(inventory.folder, code=last_copy(run.folder))
        self.inventory, self.run, self.targets = inventory, run, targets
        self.missing: dict[Target, list[Pair]] = {}
        """The pairs that are to run."""
        for target in targets:
            pairs = [Pair(run, evaluation, target.id) for evaluation in run.experiment.evaluations]
            if force:
                inventory.forget_scores(pairs)
            if unscored := [pair for pair in pairs if not inventory.is_scored(pair)]:
                self.missing[target] = unscored

    @property
    def is_for_the_store(self) -> bool:
        """Someone else's scores have no place there, and a file without a trainer must not take a run's name."""
        return self.run.experiment.has_trainer and _are_its_own(self.run, self.targets)

    def scratch(self, target: Target) -> Path:
        """Where a copy of it is restored, and converted."""
        return self.run.folder / "restored" / target.id.name


@task(
    name="find_checkpoints",
    task_run_name="find checkpoints",
    cache_policy=NO_CACHE,
    persist_result=False,
    **with_backoff(2),
)
def find_checkpoints(runs: Sequence[Run], which: str | None, force: bool) -> list[Asked]:
    """`which` is `latest`, `all`, a step, a path or a URL."""
    found = {run: find_targets(run, which, access_to(run.experiment.store)) for run in runs}
    require_some(found)
    freezer = Freezer([run.experiment for run in runs])
    for run, targets in found.items():
        if targets:
            define_all(
                run,
                freezer,
                [target.id.name for target in targets],
                force=force,
                are_its_own=_are_its_own(run, targets),
            )
    inventories = Inventory.of_runs(runs, [Results(run.folder).recall for run in runs])
    for inventory, (run, targets) in zip(inventories, found.items(), strict=True):
        if not _are_its_own(run, targets):
            inventory.scores.clear()
            inventory.replace_scores((), scores_of(run, run.experiment.evaluations, [one.id.name for one in targets]))
    asked = [Asked(inventory, run, found[run], force) for inventory, run in zip(inventories, runs, strict=True)]
    total = sum(len(one.targets) * len(one.run.experiment.evaluations) for one in asked)
    to_run = sum(len(pairs) for one in asked for pairs in one.missing.values())
    log.info("Pairs: %d to run, %d have a result", to_run, total - to_run)
    return asked


def _are_its_own(run: Run, targets: Sequence[Target]) -> bool:
    return all(belongs_to(run, target.id) for target in targets)


def bring_back_for_evaluation(runs: Sequence[Run]) -> bool:
    """Make the folders anew that were lost, or new scores would replace the store's. Returns whether there were any."""
    finder, lost = Finder(access_to), list[TakeOver]()
    for run in runs:
        if not read_identity(run.folder) and not vjepa.only_evaluates(run.experiment):
            with suppress(TransientError):  # A checkpoint on the disk can be scored with the store down.
                lost += filter(None, [finder.lost(Wanted(run.experiment, None, None))])
    if lost:  # They keep the trainer's settings that they have, whatever the file says now.
        bring_back([replace(one, experiment=one.stored.last_experiment()) for one in lost], accept_changes=True)
    return bool(lost)


def fetch_missing(asked: Asked) -> None:
    """Put each checkpoint that has work to do into the inventory, through `restore_upload` if it is not here."""
    for target in asked.missing:
        if not target.checkpoint and not target.id.origin:
            disk.make_folder(asked.scratch(target))  # Thinning spares it from now on, although its turn may be far off.
    for target, pairs in asked.missing.items():
        # The run's own checkpoints share their exports with `pretrain`.
        is_own = target.checkpoint and not target.id.origin
        state = CheckpointState(target.id, asked.run.folder if is_own else asked.scratch(target))
        try:
            state.local, state.export = _fetch(asked, target, pairs)
            if not state.export and (settings := asked.run.experiment.checkpoints.convert):
                recall, checkpoint = Results(state.work_dir).recall, state.local
                state.export = standing_export(recall, checkpoint.name, checkpoint.fingerprint(), settings)
        except Stopped:
            raise
        except TrainflowError as error:
            state.passed_over = True
            for pair in pairs:
                log.error("%r was not run: %s", pair, error)
                asked.inventory.add_score(pair.score("failed", str(error)))
        asked.inventory.add_local(state)


def remove_restored(asked: Asked) -> None:
    """Free the disk of copies that have been scored, unless another flow's evaluation is reading them."""
    run, inventory = asked.run, asked.inventory
    for target in asked.targets:
        pairs = [Pair(run, evaluation, target.id) for evaluation in run.experiment.evaluations]
        if disk.exists(asked.scratch(target)) and all(map(inventory.is_scored, pairs)):
            statuses = observe(pair_folders(run.folder, only=[target.id.name]))
            if all(status.phase.is_over or not status.submission for status in statuses):
                shutil.rmtree(asked.scratch(target), ignore_errors=True)


def _fetch(asked: Asked, target: Target, pairs: Sequence[Pair]) -> tuple[Checkpoint, Path | None]:
    """The checkpoint, and its export if the store has one. Where the export is all that is read, it stands for both."""
    if target.checkpoint:
        return target.checkpoint, None
    settings, scratch = asked.run.experiment.store, asked.scratch(target)
    url = usable_export(asked.run, target, access_to(settings))
    export = restore_upload(url, scratch, settings) if url else None
    if export and (url == target.url or reads_only_the_model([pair.evaluation for pair in pairs])):
        return Checkpoint(target.id.name, target.id.step, export, "export"), export
    return identify(restore_upload(str(target.url), scratch, settings)), export
