"""Which stored runs a launch means: those that `--take-over` names, and those whose folders were lost."""

import re
from collections.abc import Callable, Sequence

from trainflow.advice import option
from trainflow.config.connection import Connection
from trainflow.config.experiment import Experiment
from trainflow.config.loading import relocated
from trainflow.config.signature import signature
from trainflow.config.store import Store
from trainflow.config.store_overrides import changes, store_with
from trainflow.errors import InputError
from trainflow.runs.launch import Mode, Request, Wanted, wanted_runs
from trainflow.runs.ownership import moved_away
from trainflow.runs.registry import find_run
from trainflow.runs.run import is_folder_of, read_identity
from trainflow.store.backend import Access, Backend
from trainflow.store.owner import another_runs
from trainflow.store.urls import open_backend
from trainflow.stored.family import base_name, family, last_of_lineage, names_in, newest, open_runs, successor_of
from trainflow.stored.first_release import pieced_together
from trainflow.stored.settings import experiment_here, likeness
from trainflow.stored.stored_run import StoredRun, stored_url
from trainflow.stored.take_over import TakeOver

Keys = Callable[[Connection], Access | None]
"""Adds the keys of the block that it names."""


class Finder:
    """Reads each store once for all the runs of a launch."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._backends: dict[tuple[str | None, Connection], Backend] = {}
        self._families: dict[tuple[str, str], list[StoredRun] | None] = {}
        self._likenesses: dict[StoredRun, str] = {}

    def asked_for(self, request: Request, force: bool = False) -> list[TakeOver]:
        """For `--take-over`. Those members of a sweep that the store lacks are left to be launched."""
        if url := url_in(request):
            return [self._at_url(url, request.overrides, force)]
        wanted = wanted_runs(request)
        if found := [_take_over(run, one) for one in wanted if (run := self._named_by(one))]:
            return found
        experiment = wanted[0].experiment
        raise InputError(
            f"{option('--take-over')}: there is no run at {experiment.store.url_of(experiment.run_dir.name)}. "
            f"`trainflow ls {experiment.store.url}` lists those that are there."
        )

    def lost(self, wanted: Wanted) -> TakeOver | None:
        """For a config whose folder has no run: the one that the store has of that folder, if any."""
        base, runs = wanted.named.run_dir, self._family(wanted)
        lineage = [run for run in runs if run.has_been_at(base)]
        if _is_unknown(wanted, lineage) or not (run := newest(lineage)):
            if other := next((run for run in runs if run.name == wanted.experiment.run_dir.name), None):
                raise another_runs(
                    other.url, other.owner, f"{wanted.experiment.run_dir}@{signature(wanted.experiment)}"
                )
            return None
        take_over = _take_over(run, wanted, was_asked_for=False)
        is_the_last = run.summary.number == run.owner.number and take_over.folder == run.last_folder
        has_moved = take_over.folder != run.last_folder and is_folder_of(run.owner.owner, run.last_folder)
        if has_moved and take_over.folder == run.owner.folders[-1]:
            raise moved_away(take_over.folder, run.last_folder)
        if take_over.folder != run.owner.folders[-1] and not is_the_last:
            raise InputError(
                f"{run.url} has gone on in {run.owner}. To bring it back here, add {option('--take-over')}."
            )
        if not run.records and run.owner.owner.endswith(f"@{signature(take_over.experiment)}"):
            if not run.suffix and not run.logged_attempts:
                return None  # It has left nothing that a new start would write over.
            run.records = pieced_together(run.store, run.owner, take_over.experiment)
        return take_over if run.records or run.suffix else None

    def _at_url(self, url: str, overrides: Sequence[str], force: bool) -> TakeOver:
        run = StoredRun.at(url, self._keys(asked := _connection_in(overrides)))
        if not force and (later := successor_of(run, family(run.store.backend.above(), base_name(run)))):
            raise InputError(
                f"{run.name} was succeeded by {later.url}. Name that, "
                f"or add {option('--force')} to go on with the earlier run."
            )
        experiment = experiment_here(run, run.name, overrides, keeps_its_code=False)
        if experiment.store.connection != asked:  # Its bucket may refuse a write without the run's own settings.
            run = StoredRun.at(url, self._keys(experiment.store.connection))
        return TakeOver(run, experiment, run.base_of(experiment.run_dir))

    def _named_by(self, wanted: Wanted) -> StoredRun | None:
        runs, base = self._family(wanted), wanted.named.run_dir
        if wanted.is_a_folder and (identity := read_identity(wanted.experiment.run_dir)):
            return next((run for run in runs if run.name == identity.name), None)
        found = [run for run in runs if run.has_been_at(base)] or [run for run in runs if base_name(run) == base.name]
        if not found and _is_member(wanted):
            found = self._alike(runs, wanted.named)
        elif not found:
            found = [run for run in runs if base_name(run) == wanted.named.name]
        if _is_unknown(wanted, found):
            return None
        lasts = {last.url: last for last in (last_of_lineage(run, runs) for run in found)}
        choices = [run for run in lasts.values() if run.bases[-1] == base] or list(lasts.values())
        if choices[1:]:
            urls = "".join(f"\n  {run.url}, in {run.owner}" for run in choices)
            raise InputError(
                f"{option('--take-over')}: {base.name} could mean {len(choices)} runs. Name one by its URL:{urls}"
            )
        return choices[0] if choices else None

    def _alike(self, runs: Sequence[StoredRun], experiment: Experiment) -> list[StoredRun]:
        """A member of a sweep is named by its signature, which is another where its paths are."""
        for run in runs:
            if run not in self._likenesses:
                self._likenesses[run] = likeness(run.accepted_experiment()) if run.records else ""
        wanted = likeness(experiment)
        alike = [run for run in runs if self._likenesses[run] == wanted]
        same = [run for run in alike if not TakeOver(run, experiment, experiment.run_dir).compare().changes]
        return same or alike

    def _family(self, wanted: Wanted) -> list[StoredRun]:
        experiment = wanted.named
        backend, name = self._backend(experiment.store), experiment.run_dir.name
        stems = {name.rpartition("-")[0] if _is_member(wanted) else name, experiment.name}
        if wanted.is_a_folder and (identity := read_identity(wanted.experiment.run_dir)):
            stems.add(identity.name)
        for stem in stems:
            if (backend.url, stem) not in self._families:
                names = names_in(backend, stem)
                self._families[backend.url, stem] = None if names is None else open_runs(backend, names)
        families = [self._families[backend.url, stem] for stem in stems]
        if None in families:
            return open_runs(backend, [wanted.experiment.run_dir.name])
        return list({run.name: run for runs in families for run in runs or ()}.values())

    def _backend(self, store: Store) -> Backend:
        if (key := (store.url, store.connection)) not in self._backends:
            self._backends[key] = open_backend(store.url_of(""), self._keys(store.connection))
        return self._backends[key]


def require_fitting(request: Request, *, take_over: bool, force: bool, reproduce: bool) -> None:
    """Refuse the flags that do not go together, or with what is named."""
    if force and not take_over:
        raise InputError(f"{option('--force')} is for {option('--take-over')}. Add that, or leave it out.")
    if reproduce and (take_over or request.mode is not Mode.LAUNCH or request.from_step is not None):
        raise InputError(
            f"{option('--reproduce')} makes a new run, so it takes no other flag that says what to do with one."
        )
    if (url := url_in(request)) and not take_over and not reproduce:
        raise InputError(
            f"{url} is a store's URL. Add {option('--take-over')} to go on with it here, "
            f"or {option('--reproduce')} to rerun it."
        )


def url_in(request: Request) -> str | None:
    """The stored run that it names in place of a config, if it does."""
    urls = list(filter(None, map(stored_url, request.configs)))
    if urls and len(request.configs) > 1:
        raise InputError(f"{urls[0]} is a stored run, and those are launched one at a time. Name it alone.")
    return urls[0] if urls else None


def original_url(request: Request) -> tuple[str, Connection]:
    """For `--reproduce`, which also takes a run that is here. With it, how its store is read."""
    if url := url_in(request):
        return url, _connection_in(request.overrides)
    if len(request.configs) != 1:
        raise InputError(
            f"{option('--reproduce')} takes one run: its URL in the store, its folder or its experiment file."
        )
    run = find_run(str(request.configs[0]))
    return run.store_url, run.experiment.store.connection


def _connection_in(overrides: Sequence[str]) -> Connection:
    """A run's settings cannot say how they are to be read."""
    return store_with(list(filter(changes, overrides))).connection


def _is_member(wanted: Wanted) -> bool:
    """Of a sweep. A name may end in a date, which looks like a signature."""
    ending = re.search(r"-[0-9a-f]{8}$", wanted.named.run_dir.name)
    return ending is not None and not wanted.named.name.endswith(ending[0])


def _is_unknown(wanted: Wanted, lineage: Sequence[StoredRun]) -> bool:
    """Whether the config refers to a successor that the store has never heard of."""
    return wanted.successor is not None and all(run.suffix != wanted.successor.suffix for run in lineage)


def _take_over(run: StoredRun, wanted: Wanted, was_asked_for: bool = True) -> TakeOver:
    is_elsewhere = run.suffix and not wanted.is_a_folder
    experiment = relocated(wanted.named, run.suffix) if is_elsewhere else wanted.experiment
    return TakeOver(run, experiment, wanted.named.run_dir, was_asked_for, is_of_a_config=not wanted.is_a_folder)
