"""The runs in a store that one config may stand for: a sweep's members, and each run's successors."""

import re
from collections.abc import Iterable, Sequence

from trainflow.records import warn_once
from trainflow.store.backend import Backend
from trainflow.store.errors import Refused
from trainflow.store.run_store import RunStore
from trainflow.stored.stored_run import StoredRun

_ENDING = re.compile(r"(-[0-9a-f]{8})?(-\d{8}-\d{6}(-\d+)?)?")


def family(backend: Backend, stem: str) -> list[StoredRun]:
    """The runs that are named `stem`, with a signature or a successor's suffix or both."""
    return open_runs(backend, names_in(backend, stem) or [stem])


def names_in(backend: Backend, stem: str) -> list[str] | None:
    """Of a `family`. None where a policy allows nothing above a run's own place."""
    try:
        return sorted(name for name in backend.folders(stem) if _ENDING.fullmatch(name.removeprefix(stem)))
    except Refused as error:
        if error.code not in {"AccessDenied", "403"}:
            raise
        warn_once(f"{backend.url} may not be listed, so no run's successors can be found there.")
        return None


def open_runs(backend: Backend, names: Iterable[str]) -> list[StoredRun]:
    """Those of these names that are runs."""

    def open_run(name: str) -> StoredRun | None:
        return StoredRun.of(RunStore(backend.within(name)))

    with backend.workers() as workers:
        return list(filter(None, workers.files(open_run, names)))


def base_name(run: StoredRun) -> str:
    """That of the first run of its lineage."""
    return run.name.removesuffix(f"-{run.suffix}") if run.suffix else run.name


def newest(runs: Iterable[StoredRun]) -> StoredRun | None:
    """The one that a config refers to."""
    runs = list(runs)
    return runs[0] if len(runs) == 1 else max(runs, key=_age, default=None)


def successor_of(run: StoredRun, others: Sequence[StoredRun]) -> StoredRun | None:
    """The run that its owner made in its place. Another person's of the same name began in another folder."""
    lineage = [other for other in others if other.suffix and other.bases[0] == run.bases[-1] and other.name != run.name]
    return min((other for other in lineage if _age(other) > _age(run)), key=_age, default=None)


def last_of_lineage(run: StoredRun, others: Sequence[StoredRun]) -> StoredRun:
    while later := successor_of(run, others):
        run = later
    return run


def _age(run: StoredRun) -> tuple[bool, float, str]:
    return bool(run.suffix), run.created, run.suffix
