"""A new run with a stored one's code, settings and plan."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.advice import option
from trainflow.config.experiment import Experiment
from trainflow.errors import InputError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.packages import packages_file
from trainflow.jobs.submit import check_resources
from trainflow.records import read_if_there, write_record
from trainflow.runs.launch import require_usable
from trainflow.runs.run import PLAN, RECORD, Identity, Run, read_identity
from trainflow.runs.stages import ORIGINAL
from trainflow.runs.training import require_training_secrets
from trainflow.shards import make_plan
from trainflow.store.backend import Access
from trainflow.store.run_store import RunStore
from trainflow.stored.code import fetch_code
from trainflow.stored.settings import Comparison, compare, experiment_here, last_code
from trainflow.stored.starting_points import init_here, origin_here
from trainflow.stored.stored_run import StoredRun
from trainflow.stored.take_over import staging

log = logging.getLogger(__name__)


class Reproduction:
    """Making one changes nothing, and raises InputError for whatever would refuse it."""

    def __init__(self, url: str, overrides: Sequence[str], keys: Access, mark: str) -> None:
        """`mark` tells its name from that of other reproductions."""
        original = StoredRun.at(url, keys)
        if not (number := last_code(original)):
            raise InputError(
                f"{original.url} has no copy of its code, so it cannot be reproduced. "
                f"To run its experiment file with the code as it is now, launch that with {option('--replace-done')}."
            )
        self.original, self.code = original, number
        block = keys.settings.credentials
        named = [f"name={original.last_experiment().name[:100]}-again-{mark}", f"store.credentials={block or 'null'}"]
        named += overrides
        name = experiment_here(original, original.name, named, keeps_its_code=True).name
        self.experiment: Experiment = experiment_here(original, name, named, keeps_its_code=True)
        self.folder = self.experiment.run_dir
        if not self.is_made:
            if disk.exists(self.folder) and disk.entries(self.folder):
                raise InputError(
                    f"{self.folder} is not empty. Give the new run another name, with {option('--set', 'name=NAME')}."
                )
            require_usable(self.folder)
            place = self.experiment.store.url_of(self.folder.name)
            if StoredRun.of(RunStore(place, keys)):
                raise InputError(
                    f"{place} holds a run already. Give the new one another name, with {option('--set', 'name=NAME')}."
                )
        check_resources(self.experiment.resources)
        require_training_secrets(Run(self.experiment, original.identity))
        self.comparison: Comparison = compare(original, self.experiment, has_moved=True)

    @property
    def is_made(self) -> bool:
        record = read_if_there(self.folder / ORIGINAL) if read_identity(self.folder) else None
        return bool(record and record["url"] == self.original.url)

    def notes(self) -> list[str]:
        """What it runs, and each way in which that is not what the original did."""
        records = self.original.require_records()
        about = records.files[f"code/{self.code}.json"]
        commit = f", of commit {about['commit'][:12]}" if about["commit"] else ""
        notes = [f"{self.folder.name} reproduces {self.original.url}, with its code/{self.code}{commit}."]
        specs = (records.files[f"jobs/submission-{n}.json"]["spec"] for n in records.numbers("jobs/submission-"))
        if len({Path(spec["work_dir"]).name for spec in specs} - {""}) > 1 or records.numbers("changes/"):
            notes.append("The original changed its code or its settings on the way. This has the last ones throughout.")
        notes += [f"Taken for the same, at this site: {line}" for line in self.comparison.paths]
        notes += [f"Unlike the original: {line}" for line in self.comparison.changes]
        if records.numbers("jobs/packages-"):
            return [*notes, "How its packages differ is told once its job has started, and by `trainflow status`."]
        return [*notes, "The original's packages were not recorded, so they cannot be compared."]

    def make(self) -> None:
        """Write its folder, which is then launched like any other."""
        original, records, plan = self.original, self.original.require_records(), self._plan()
        steps = [segment["step"] for segment in plan["segments"]] if plan else []
        identity = replace(Identity.of(self.experiment, origin=origin_here(original)), steps=steps)
        with staging(self.folder) as staged:
            write_record(staged / RECORD, asdict(identity))
            write_record(staged / ORIGINAL, {"url": original.url})
            if plan:
                write_record(staged / PLAN, plan)
            write_record(staged / f"code/{self.code}.json", records.files[f"code/{self.code}.json"])
            source = original.last_experiment().code.root
            fetch_code(original.store, records.code[self.code], staged / "code" / self.code, source)
            for number in records.numbers("jobs/packages-")[-1:]:
                write_record(packages_file(JobFolder(staged), 0), records.files[f"jobs/packages-{number}.json"])
            init_here(original, staged, self.experiment)
            staged.rename(self.folder)
        Run(self.experiment, identity).write_config()

    def _plan(self) -> dict[str, Any] | None:
        """The original's, unless that was for other data or other ranks, in all or in part."""
        data, ranks, plan = self.experiment.data, self.experiment.resources.world_size, self.comparison.plan
        records = self.original.require_records()
        if not data:
            return None
        was_replanned = records.files[records.accepted_in].get("planned_from") and not self.original.identity.origin
        if plan and plan["world_size"] == ranks and self.comparison.accepted.data == data and not was_replanned:
            return plan
        log.warning("%s gets a plan of its own, since the original's was for other data or ranks.", self.folder.name)
        return make_plan(data, ranks).to_json()
