"""One run as its store has it."""

import os
import re
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from trainflow import disk
from trainflow.checkpoints import Scanner
from trainflow.config.experiment import Experiment
from trainflow.curves.traces import SAVES, STEPS
from trainflow.errors import InputError
from trainflow.jobs.folder import JobFolder
from trainflow.runs.run import RECORD, SUCCESSOR, Identity, stored_experiment
from trainflow.store.backend import Access
from trainflow.store.errors import NotFound
from trainflow.store.manifest import Manifest
from trainflow.store.owner import Owner
from trainflow.store.run_store import OWNER, SYNCED, RunStore
from trainflow.stored.files import fetch_log
from trainflow.stored.first_release import forgotten_owner, pieced_summary, pieced_together
from trainflow.stored.records import Records, read_records
from trainflow.stored.summary import StoredSummary, read_summary


class StoredRun:
    """Each part is read when it is first asked for."""

    def __init__(self, store: RunStore, owner: Owner) -> None:
        self.store, self.owner, self.url = store, owner, store.url
        self.store_url, _, self.name = store.url.rpartition("/")

    @classmethod
    def of(cls, store: RunStore) -> Self | None:
        owner = store.owner() or forgotten_owner(store)
        return cls(store, owner) if owner else None

    @classmethod
    def at(cls, url: str, access: Access | None = None) -> Self:
        if run := cls.of(store := RunStore(url, access)):
            return run
        names = sorted(store.backend.folders())
        inside = f" It holds {', '.join(names[:5])}{', ...' * bool(names[5:])}." if names else ""
        raise InputError(f"There is no run at {store.url}.{inside} Give URL/NAME, as `trainflow ls URL` lists it.")

    @cached_property
    def summary(self) -> StoredSummary:
        return read_summary(self.store, self.owner) or pieced_summary(self.store)

    @cached_property
    def records(self) -> Records | None:
        """None for a folder that trainflow did not launch."""
        return read_records(self.store, self.owner) or pieced_together(self.store, self.owner)

    @cached_property
    def checkpoints(self) -> list[Manifest]:
        """Those that are not set aside, oldest first."""
        return [one for one in self.store.manifests(exports=False) if one.name not in self.summary.set_aside]

    @cached_property
    def logged_attempts(self) -> list[int]:
        names = self.store.backend.within("logs").folders("attempt-")
        return sorted(int(number) for name in names if (number := name.removeprefix("attempt-")).isdecimal())

    @property
    def suffix(self) -> str:
        """What `--fresh` or `--from` added to its name."""
        named = SUCCESSOR.fullmatch(self.name)
        return named[2] if named and self.summary.is_successor is not False and not self.is_a_copy else ""

    @property
    def is_a_copy(self) -> bool:
        """It was published under another name than its own, so no config means it."""
        return self.summary.name not in (None, self.name)

    @cached_property
    def bases(self) -> list[Path]:
        """The folder that its config named, for each owner."""
        return list(map(self.base_of, self.owner.folders))

    def base_of(self, folder: Path) -> Path:
        """The folder that its config names, where the run is in this one."""
        return Path(str(folder).removesuffix(f"-{self.suffix}")) if self.suffix else folder

    def has_been_at(self, base: Path) -> bool:
        return (base in self.bases or base == self._last_base) and not self.is_a_copy

    @cached_property
    def _last_base(self) -> Path:
        """Its owner's folder may have been moved."""
        return self.base_of(self.last_folder)

    @property
    def present_owners(self) -> list[str]:
        """The last that was heard of, and any that were killed while they took the run over from it."""
        return [*self.owner.earlier, self.owner.owner][max(self.summary.number, 1) - 1 :]

    @property
    def last_folder(self) -> Path:
        """Where it was last heard of."""
        return Path(self.summary.folder) if self.summary.folder else self.owner.folders[0]

    @property
    def created(self) -> float:
        """A suffix is in the local time of some site, so it serves only where there are no records."""
        if self.summary.created:
            return self.summary.created
        return time.mktime(time.strptime(self.suffix[:15], "%Y%m%d-%H%M%S")) if self.suffix else 0

    def require_records(self) -> Records:
        if not self.records:
            raise InputError(
                f"{self.url} has no run's settings: it was published from a folder that trainflow did not launch, or "
                "nothing but checkpoints has reached it. `trainflow ls` and `trainflow restore` read it."
            )
        return self.records

    def last_experiment(self) -> Experiment:
        return stored_experiment(self.require_records().last_settings(self.url))

    def accepted_experiment(self) -> Experiment:
        return stored_experiment(self.require_records().accepted_settings(self.url))

    def lay_out(self, folder: Path) -> None:
        """Write its records into a folder, as they would lie in a run's."""
        records = self.require_records()
        records.write_files(folder)
        disk.make_folder(JobFolder(folder).records)
        for pair in disk.glob(folder, "evaluations/*/*/*/"):
            disk.make_folder(JobFolder(pair).records)

    def lay_out_curve(self, folder: Path) -> None:
        """Fetch each attempt's steps and saves, which came with its logs."""
        for key in (f"logs/attempt-{number}/{name}" for number in self.logged_attempts for name in (STEPS, SAVES)):
            with suppress(NotFound):
                fetch_log(self.store, key, folder / key)

    def set_aside_in(self, scanner: Scanner) -> None:
        for record in self.require_records().set_aside:
            scanner.aside.add(record)

    @property
    def identity(self) -> Identity:
        return self.require_records().identity


def stored_url(text: str | os.PathLike[str]) -> str | None:
    """The URL that an argument is, or the path of a run in a store that is a folder. None for anything else."""
    # A flow takes it as a path, which drops a slash.
    is_path, text = not isinstance(text, str), os.fspath(text).strip()
    if is_path and (found := re.fullmatch(r"([A-Za-z][\w+.-]+):/(?!/)(.*)", text)) and not os.path.lexists(text):
        text = f"{found[1]}://{'/' * (found[1] in {'file', 'local'})}{found[2]}"
    if "://" in text:
        return text
    folder = Path(os.path.expandvars(text)).expanduser()
    is_stored = any(os.path.lexists(folder / name) for name in (OWNER, SYNCED)) and not os.path.lexists(folder / RECORD)
    return str(folder.absolute()) if text and is_stored else None
