"""Convert and upload a folder's checkpoints, once or on a schedule: `python -m flows.publish --help`."""

import sys

if __name__ == "__main__":
    from flows.cli import main

    sys.exit(main(["publish", *sys.argv[1:]]))

from collections import deque
from pathlib import Path
from typing import Any

from flows.base import flow, name_after, require_reachable
from tasks.background import interruptible
from tasks.credentials import Destination
from tasks.publishing import Publishing, list_published, publish_checkpoint
from tasks.sync_logs import sync_logs
from tasks.upload import is_uploaded
from trainflow.checkpoints import Scanner
from trainflow.config.checkpoints import Convert, CustomLayout, LayoutName
from trainflow.config.store import LogSync
from trainflow.errors import TrainflowError
from trainflow.store.survey import Report, decide, describe

AT_ONCE = 4
"""Checkpoints in progress. With all of them submitted at once, the newest would not come first."""


@flow(name="publish", flow_run_name=name_after("publish", "directory"))
def publish(
    directory: Path,
    to: str | None = None,
    name: str | None = None,
    layout: LayoutName | CustomLayout | None = None,
    convert: Convert | bool | None = None,
    require_converted: bool = False,
    force: bool = False,
    ended: bool = False,
    credentials: str | None = None,
    logs: LogSync | None = None,
    work_dir: Path | None = None,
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
    """
    require_reachable([directory])
    subject = describe(directory, to, name, layout, convert, credentials, logs, work_dir)
    destination = Destination(subject.store, subject.name, subject.owner)
    ended = ended or subject.ended
    published = list_published(destination)
    report = Report(destination.url)

    def uploaded(checkpoint_name: str, fingerprint: str) -> bool:
        return is_uploaded(destination, checkpoint_name, fingerprint, subject.work_dir, published)

    options: dict[str, Any] = {"cwd": subject.cwd, "placeholders": subject.placeholders, "force": force, "wait": False}
    running: deque[Publishing] = deque()
    with interruptible():
        for decision in decide(
            subject, published, uploaded, ended=ended, force=force, require_converted=require_converted
        ):
            report.add(decision)
            if checkpoint := decision.checkpoint:
                settings = decision.convert and subject.convert
                running.append(
                    publish_checkpoint(
                        destination, checkpoint, subject.work_dir, settings, published=published, **options
                    )
                )
            if len(running) == AT_ONCE:
                report.settle(running[0].checkpoint.name, running.popleft().wait())
        for publishing in running:
            report.settle(publishing.checkpoint.name, publishing.wait())
    try:
        report.synced = sync_logs(
            destination, subject.path, Scanner(subject.checkpoint_dir, subject.layout), ended=ended
        )
    except TrainflowError as error:
        report.sync_error = str(error)
    return report.conclude()
