"""The record of a submission whose command holds a secret, which no one else can read even for a moment."""

import os
import shutil
import tempfile
from pathlib import Path

from trainflow import disk
from trainflow.jobs.folder import JobFolder, Submission


def add_private_submission(folder: JobFolder, submission: Submission) -> bool:
    """As `JobFolder.add_submission`."""
    disk.make_folder(folder.records)
    private = JobFolder(Path(disk.patiently(lambda: tempfile.mkdtemp(prefix=".", dir=folder.records))))
    try:
        private.add_submission(submission)
        [staged] = disk.glob(private.records, "*.json")
        disk.patiently(staged.chmod, 0o600)
        try:
            disk.patiently(os.link, staged, folder.records / staged.name)
        except FileExistsError:
            # A link whose reply was lost is repeated, and then reported as someone else's.
            if not os.path.samestat(disk.current_stat(staged), disk.current_stat(folder.records / staged.name)):
                return False
    finally:
        shutil.rmtree(private.path, ignore_errors=True)
    disk.sync_folder(folder.records)
    return True
