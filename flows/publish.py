"""Convert and upload a folder's checkpoints, once or on a schedule: `python -m flows.publish --help`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "publish")
    runpy.run_module("flows.cli", run_name="__main__")

from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from flows.base import form_flow, name_after
from flows.live_artifacts import PublishArtifacts, kept_fresh
from flows.steps import submit_due
from tasks.await_checkpoint import await_checkpoint
from tasks.list_published import list_published
from tasks.policy.leases import FREED_WITHIN
from tasks.policy.results import Results
from tasks.supervision import supervised
from tasks.watch import Watch
from tasks.watched_folder import WatchedFolder
from trainflow.config.checkpoints import Convert, CustomLayout, LayoutName, RollingLayout
from trainflow.config.store import LogSync
from trainflow.disk import patiently
from trainflow.lifecycle.folder import folder_to_publish
from trainflow.lifecycle.inventory import Extent, Inventory
from trainflow.lifecycle.needs import Goal
from trainflow.lifecycle.publish_summary import PublishSummary


@form_flow(name="publish", flow_run_name=name_after("publish", "directory"))
def publish(
    directory: Path,
    to: str | None = None,
    name: str | None = None,
    layout: LayoutName | CustomLayout | RollingLayout | None = None,
    convert: Convert | bool | None = None,
    require_converted: bool = False,
    force: bool = False,
    ended: bool = False,
    credentials: str | None = None,
    logs: LogSync | None = None,
    work_dir: Path | None = None,
    overrides: list[str] = [],  # noqa: B006  A form shows a list better than `list | None`.
) -> dict[str, Any]:
    """Publish each complete checkpoint that the store lacks, newest first, and sync the logs.

    One bad checkpoint does not hold up the others, and fails the flow after them. For a run that trainflow launched,
    whatever is left out comes from that run's settings.

    Args:
        directory: The folder of the checkpoints, or of a run. A deployment needs an absolute path.
        to: The store: `s3://bucket/prefix`, a folder, or any fsspec URL.
        name: The run's name in the store. The default is the folder's.
        layout: Which trainer's naming the checkpoints follow. The default is to recognise it.
        convert: How to export each checkpoint, or false for no exports.
        require_converted: Skip each checkpoint until it holds a converted model, such as `unwrapped_model/`.
        force: Convert and upload again, over what is in the store. Unfinished checkpoints are still skipped.
        ended: No trainer is running, so files that it overwrites in place, such as `latest.pt`, go too.
        credentials: An AWS Credentials or MinIO Credentials block. The default is the usual AWS environment.
        logs: Which other files to sync.
        work_dir: Where exports and results are kept. The default is `.trainflow` in the folder.
        overrides: How the store is reached, each as `store.KEY=VALUE`, such as `store.kms_key=alias/lab` or
            `store.resources.nodes=4`.
    """
    force = force and flow_run.run_count == 1  # The UI's Retry repeats no finished work.
    folder = patiently(folder_to_publish, directory, to, name, layout, convert, credentials, logs, work_dir, overrides)
    inventory = Inventory(folder, Results(folder.work_dir).recall)
    watched = WatchedFolder(inventory, Goal(force=force), ended=ended)
    # Another flow is waited for long enough to outlast one that was killed. After that it is left to do the work,
    # unless we were asked for something that it may not do.
    wait_for_others = True if force or ended else FREED_WITHIN
    ended = watched.has_ended()
    inventory.scan(ended)

    with supervised():
        list_published(watched.destination, inventory, Extent.LOCAL)
        if force:
            inventory.forget_uploads()
        summary = patiently(PublishSummary, inventory, ended=ended, force=force, require_converted=require_converted)
        watch = Watch(folder.name, [watched], wait_for_others=wait_for_others)
        with kept_fresh(PublishArtifacts(summary, watch).draw):
            while due := await_checkpoint(watch):
                submit_due(watch, due)
    return summary.conclude(watched.failures, watched.sent, watched.synced)
