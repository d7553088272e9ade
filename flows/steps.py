"""What follows `await_checkpoint`, in `pretrain`, `publish` and `evaluate` alike.

                  ┌─ upload ──────────────────────────────────────┐
await_checkpoint ─┤            ┌─ upload_export ── a user's task ─┼─ prune ── thin ── write_report ── sync_logs
                  └─ convert ──┤                                  │
                               └─ evaluate ───────────────────────┘

Only what is due is submitted: not what is done, what the flow was not asked for, or what has no place in the window.
"""

from typing import Any

from prefect import allow_failure
from prefect.futures import PrefectFuture
from prefect.utilities.annotations import opaque

from tasks.convert import convert
from tasks.due_work import DueCheckpoint, DueFolder, DueWork
from tasks.evaluate import evaluate
from tasks.list_published import list_published
from tasks.notify import notify
from tasks.prune import prune
from tasks.sync_logs import sync_logs
from tasks.thin import thin
from tasks.upload import upload, upload_export
from tasks.watch import Watch
from tasks.write_report import write_report
from trainflow.lifecycle.due import TaskName


def submit_due(watch: Watch, due: DueWork) -> None:
    """Submit the tasks of all that is due, and return at once."""
    exports = {one: checkpoint_steps(watch, due, one) for one in due.checkpoints}

    if needs := due.needs(TaskName.EVALUATE):  # One task for them all, so that they go to Slurm as one array.
        scored = [one for one in due.checkpoints if one.needs(TaskName.EVALUATE)]
        checkpoints = [one.to_score for one in scored]
        models: Any = allow_failure([exports[one] for one in scored])
        scores = evaluate.submit(checkpoints, models, force=watch.goal.force, on_score=watch.add_score, **after(due))
        watch.track(needs, scores)

    for folder in due.folders:
        folder_steps(watch, due, folder)


def checkpoint_steps(watch: Watch, due: DueWork, one: DueCheckpoint) -> Any:
    """One checkpoint's chain. Returns its export, or the future of that."""
    force, wait = watch.goal.force, watch.wait_for_others
    export = one.export

    if needs := one.needs(TaskName.UPLOAD):
        stored = upload.submit(one.destination, one.checkpoint, one.work_dir, force=force, wait=wait, **after(due))
        watch.track(needs, stored)

    if needs := one.needs(TaskName.CONVERT):
        assert one.folder.convert
        options: dict[str, Any] = one.folder.converter_options() | {"force": one.must_convert, "wait": wait}
        export = convert.submit(one.checkpoint, one.work_dir, one.folder.convert, **options, **after(due))
        watch.track(needs, export)

    if needs := one.needs(TaskName.UPLOAD_EXPORT):
        # Of a bare future, Prefect first asks its server, which may be down.
        model: Any = opaque(export) if isinstance(export, PrefectFuture) else export
        shipped = upload_export.submit(one.destination, one.checkpoint, model, one.work_dir, force=force, wait=wait)
        watch.track(needs, shipped)

    for need in one.needs(TaskName.AFTER_EXPORT):  # Due once the export is in the store, whoever put it there.
        own_task, export_upload = watch.own_tasks[need.name], one.earlier.get(TaskName.UPLOAD_EXPORT, due)
        watch.track([need], own_task.submit(one.published_export, **after(allow_failure(export_upload))))

    return export


def folder_steps(watch: Watch, due: DueWork, one: DueFolder) -> None:
    """The tasks of a whole run. The last four are due only once those that they follow have ended, well or badly."""
    for need, (notice, block) in one.notices.items():
        watch.track([need], notify.submit(one.run, notice, block, **after(due)))

    if needs := one.needs(TaskName.LIST_PUBLISHED):
        watch.track(needs, list_published.submit(one.destination, one.inventory, **after(due)))

    follows = after(allow_failure(one.follows) if one.follows else due)

    if needs := one.needs(TaskName.PRUNE):
        pruned = watch.track(needs, prune.submit(one.run, one.inventory, **follows))
        follows = after(allow_failure(pruned))  # A copy here goes more simply while the store has its own.

    if needs := one.needs(TaskName.THIN):
        watch.track(needs, thin.submit(one.run, one.inventory, **follows))

    if needs := one.needs(TaskName.WRITE_REPORT):
        artifacts = watch.artifacts if watch.goal.draws_timeline else None
        watch.track(needs, write_report.submit(one.run, artifacts, **follows))

    if watch.goal.syncs and (needs := one.needs(TaskName.SYNC_LOGS)):
        # Once the store has failed one run of a sweep, the others do not each wait for it in turn.
        retry = not any(need.task is TaskName.SYNC_LOGS for need in watch.failures)
        path, scanner = one.folder.path, one.folder.scanner()
        watch.track(needs, sync_logs.submit(one.destination, path, scanner, ended=one.ended, retry=retry, **follows))


def after(earlier: object) -> dict[str, Any]:
    """An edge that carries no argument. It is `wait_for`, in the form that Prefect's type hints take."""
    return {"wait_for": [earlier]}
