"""The checkpoint of another run that a stored run began with, as this site can reach it."""

from dataclasses import asdict, replace
from pathlib import Path

from trainflow.config.experiment import Experiment
from trainflow.records import write_record
from trainflow.runs.run import Origin, read_identity
from trainflow.runs.stages import Init, Kind
from trainflow.stored.sites import Sites
from trainflow.stored.stored_run import StoredRun

_INIT = "init.json"


def init_here(run: StoredRun, folder: Path, experiment: Experiment) -> None:
    """Write what `init_from` was found to mean. A run whose folder is not here is looked for in the same store."""
    if not (fields := run.require_records().files.get(_INIT)):
        return
    init = Init(fields["text"], Kind(fields["kind"]), fields["source"], fields["step"], fields["path"])
    if init.kind is not Kind.PATH:
        text = Sites(run.last_experiment(), experiment).moved(init.text, experiment.init_from)
        init = replace(init, text=text, path="")
    if init.kind is Kind.RUN and (url := _in_the_store(run, init.source)):
        init = replace(init, kind=Kind.STORE, source=url)
    write_record(folder / _INIT, asdict(init))


def origin_here(run: StoredRun) -> Origin | None:
    """That of a run which `--from` made, for a run that may have another store."""
    if (origin := run.identity.origin) and (url := _in_the_store(run, origin.folder)):
        return replace(origin, folder=url)
    return origin


def _in_the_store(run: StoredRun, folder: str) -> str | None:
    return None if read_identity(Path(folder)) else f"{run.store_url}/{Path(folder).name}"
