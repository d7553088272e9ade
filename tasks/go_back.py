"""Have a run go on from an earlier checkpoint, or under other settings. Only for when it has no job."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.credentials import Destination
from tasks.plan_shards import show_plan
from tasks.restore import restore_for
from trainflow.checkpoints.aside import SetAside
from trainflow.checkpoints.going_back import set_aside
from trainflow.errors import InputError, TransientError
from trainflow.jobs.watch import Status
from trainflow.records import read_record
from trainflow.runs.changing import Changes, commit, last_segment_end, listed, revised_plan
from trainflow.runs.run import Run
from trainflow.store.errors import DamagedUpload
from trainflow.store.manifest import Manifest, escape
from trainflow.store.thinning import set_thinned_aside

log = logging.getLogger("trainflow")


# These are called by `submit_job`, whose retries are their own too.
@task(name="fall_back", task_run_name="fall back in {run.name}", cache_policy=NO_CACHE, persist_result=False)
def fall_back(run: Run, status: Status, step: int) -> bool:
    """Set the checkpoint of this step aside, and have the one before it here. Returns False where there is none."""
    local = [one.step for one in run.scanner().complete(ended=True) if one.step < step]
    try:
        stored = _only_stored(run)
    except TransientError as error:
        if not local:
            raise
        log.warning("%s falls back on what the disk has. %s", run.name, error)
        stored = {}
    reason = f"every attempt from step {step} failed, the last as attempt {status.attempts[-1].number}"
    for earlier in sorted({*local, *(one for one in stored if one < step)}, reverse=True):
        try:
            _go_back(run, status, earlier, stored, reason, status.attempts[-1].number)
        except DamagedUpload as error:
            log.warning("%s", error)
        else:
            log.warning("%s: %s. That checkpoint is set aside, and it goes on from step %d.", run.name, reason, earlier)
            return True
    return False


@task(name="change_run", task_run_name="change {run.name}", cache_policy=NO_CACHE, persist_result=False)
def change_run(run: Run, status: Status, changes: Changes) -> None:
    """Record the changes, and give the run the plan that they call for."""
    newest = max((one.step for one in run.scanner().complete(ended=True)), default=0)
    if (step := step_to_go_on_from(run, changes)) != newest:
        reason = f"it lies inside a segment, and the plan was made anew from step {step}"
        log.warning("%s goes back from step %d, since %s.", run.name, newest, reason)
        _go_back(run, status, step, _only_stored(run), reason)
    commit(run, changes, step, status.submissions)
    log.info("%s goes on from step %d with other settings:%s", run.name, step, listed(changes))
    if run.steps and (changes.extends or changes.replans):
        show_plan(plan := read_record(run.plan_file))
        for warning in plan["warnings"]:
            log.warning("%s", warning)


def step_to_go_on_from(run: Run, changes: Changes, will_save: bool = False) -> int:
    """Raises InputError for whatever would refuse the changes. `will_save` is for a job that has yet to be stopped."""
    steps = {one.step for one in run.scanner().complete(ended=True)}
    step = newest = max(steps, default=0)
    if changes.replans and run.steps and newest < run.steps[-1]:
        step = last_segment_end(run, newest)
        stored = set[int]()
        with suppress(TransientError):
            stored = set(_only_stored(run)) if step < newest else stored  # After a take-over the disk has only one.
        lost = sum(one > step for one in steps | stored) + will_save
        if step and step not in steps and step not in _only_stored(run):
            raise InputError(
                f"{run.name} is at step {newest}, in the middle of a segment, and has no checkpoint of step {step}, "
                "where that began. Only at a segment's end is it known which shards are left. Go on with the earlier "
                "settings until it has saved at one."
            )
        # To lose less than from one checkpoint to the next is what any failure costs.
        if (lost > 1 or (lost and not step)) and not changes.are_accepted:
            raise InputError(
                f"{run.name} would go back to step {step}, where its segment began, since only there is it known which "
                f"shards are left. Its newest checkpoint is of step {newest}. To lose that training, add "
                "--accept-changes. Or go on with the earlier settings until it has saved at a segment's end."
            )
    if changes.extends or changes.replans:
        revised_plan(run, step, replans=changes.replans)
    return step


def _only_stored(run: Run) -> dict[int, Sequence[Manifest]]:
    """The checkpoints that the store has and the disk does not, by step."""
    store, scanner = Destination.of(run).open(), run.scanner()
    others = {escape(one.name) for one in scanner.complete(ended=True)} | set(map(escape, scanner.set_aside))
    manifests = store.manifests(exports=False, among=store.published().keys() - others)
    return {one.step: [twin for twin in manifests if twin.step == one.step] for one in manifests}


def _go_back(
    run: Run, status: Status, step: int, stored: Mapping[int, Sequence[Manifest]], reason: str, attempt: int = 0
) -> None:
    """Set aside all that is later than this step, and restore that if it is not here."""
    if run.jobs.last("submission") != status.submissions:
        return  # Another flow has done it, and its trainer may be saving by now.
    scanner = run.scanner()
    for manifest in (one for later in stored if later > step for one in stored[later]):
        scanner.aside.add(SetAside(manifest.name, manifest.step, reason, attempt))
    with suppress(TransientError):  # It falls back on what the disk has, also while the store is down.
        set_thinned_aside(Destination.of(run).open(), scanner, step, reason, attempt)
    for checkpoint in reversed(scanner.complete(ended=True)):
        if checkpoint.step > step:
            set_aside(scanner, checkpoint, reason, attempt)
    if not step and step not in stored and not scanner.complete(ended=True):
        run.jobs.note_saved(False)
    elif step in stored and all(one.step != step for one in scanner.complete(ended=True)):
        restore_for(run, Destination.of(run).open(), stored[step][-1], scanner)
