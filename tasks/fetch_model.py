"""For `evaluate`: find the checkpoints, and restore and convert those that need it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks import convert
from tasks.background import Stopped
from tasks.credentials import credentials
from tasks.evaluate import Assignment, Scoreboard
from tasks.policy import retrying
from tasks.restore import restore_upload
from trainflow.checkpoints import identify
from trainflow.errors import InputError, TrainflowError
from trainflow.evaluations.pairs import Pair, define_all, reads_only_the_model
from trainflow.evaluations.scores import pair_folders
from trainflow.evaluations.targets import Target, find_targets
from trainflow.jobs.watch import observe
from trainflow.runs.code import Freezer, last_copy
from trainflow.runs.run import Run


class Wanted:
    """A checkpoint, with one pair for each evaluation."""

    def __init__(self, run: Run, target: Target) -> None:
        self.run, self.target = run, target
        self.pairs = [Pair(run, evaluation, target.subject) for evaluation in run.experiment.evaluations]
        self.scratch = run.folder / "restored" / target.subject.name


@task(name="find_checkpoints", task_run_name="find checkpoints", cache_policy=NO_CACHE, persist_result=False)
def _find_checkpoints(runs: Sequence[Run], which: str | None, force: bool) -> list[Wanted]:
    found = {run: find_targets(run, which, credentials(run.experiment.store.credentials)) for run in runs}
    if not any(found.values()):
        experiment = runs[0].experiment
        raise InputError(f"There is no complete checkpoint in {experiment.checkpoint_dir} or {runs[0].store_url}.")
    freezer = Freezer([run.experiment for run in runs])
    for run in filter(found.__getitem__, runs):
        define_all(run, freezer, force=force)
    return [Wanted(run, target) for run, targets in found.items() for target in targets]


find_checkpoints = retrying(_find_checkpoints, 2)


def fetch_model(wanted: Wanted, pairs: Sequence[Pair], scoreboard: Scoreboard) -> Assignment | None:
    """Restore the checkpoint if it is not here, and submit its conversion if it has no export."""
    run, target, settings = wanted.run, wanted.target, wanted.run.experiment.checkpoints.convert
    try:
        if not (checkpoint := target.checkpoint):
            export = target.export_url if settings or target.export_url == target.url else None
            model = restore_upload(export, wanted.scratch, run.experiment.store) if export else None
            if model and (export == target.url or reads_only_the_model([pair.evaluation for pair in pairs])):
                return Assignment(pairs, model, model)
            checkpoint = identify(restore_upload(str(target.url), wanted.scratch, run.experiment.store))
            if model:
                return Assignment(pairs, checkpoint.path, model)
        if not settings:
            return Assignment(pairs, checkpoint.path, None)
        # The run's own checkpoints share their exports with `pretrain`.
        folder = run.folder if target.checkpoint and not target.subject.origin else wanted.scratch
        fingerprint = checkpoint.fingerprint()
    except Stopped:
        raise
    except TrainflowError as error:
        for pair in pairs:
            scoreboard.fail(pair, str(error))
        return None
    if done := convert.converted(checkpoint, fingerprint, folder, settings):
        return Assignment(pairs, checkpoint.path, Path(done["path"]))
    converter = convert.with_policy(checkpoint, fingerprint, folder, settings, run_name=run.name)
    conversion = converter.submit(checkpoint, folder, settings, cwd=last_copy(run.folder), placeholders=run.values)
    return Assignment(pairs, checkpoint.path, conversion)


def remove_restored(wanted: Sequence[Wanted], scoreboard: Scoreboard) -> None:
    """Free the disk of copies that have been scored, unless another flow's evaluation is reading them."""
    copies = [one for one in wanted if one.scratch.exists() and all(map(scoreboard.is_done, one.pairs))]
    statuses = observe([folder for run in {one.run for one in copies} for folder in pair_folders(run.folder)])
    busy = {status.folder.path.name for status in statuses if not status.phase.is_over}
    for one in copies:
        if one.scratch.name not in busy:
            shutil.rmtree(one.scratch, ignore_errors=True)
