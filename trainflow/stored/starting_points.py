"""The checkpoint of another run that a stored run began with, as this site can reach it."""

from dataclasses import asdict, replace
from pathlib import Path

from trainflow.config.experiment import Experiment
from trainflow.config.paths import location, naming
from trainflow.records import write_record
from trainflow.runs.run import Origin, Run, read_identity
from trainflow.runs.stages import INIT, Init, Kind
from trainflow.stored.sites import Sites
from trainflow.stored.stored_run import StoredRun


def init_here(run: StoredRun, folder: Path, experiment: Experiment) -> None:
    """Write what `init_from` means at this site, or leave it to be found anew."""
    fields = run.require_records().files.get(INIT)
    if fields and (init := _moved(Init.from_json(fields), run, experiment)):
        write_record(folder / INIT, asdict(init))
    else:
        (folder / INIT).unlink(missing_ok=True)


def origin_here(run: StoredRun) -> Origin | None:
    """That of a run which `--from` made, for a run that may have another store."""
    if (origin := run.identity.origin) and not read_identity(folder := Path(origin.folder)):
        return replace(origin, folder=f"{run.store_url}/{folder.name}")
    return origin


def _moved(init: Init, run: StoredRun, experiment: Experiment) -> Init | None:
    """None for a run that still waits: what the other's store has now is not what it waits for."""
    if init.kind is Kind.RUN and not init.url:
        return None
    text = Sites(run.last_experiment(), experiment).moved(init.text, experiment.init_from)
    if init.kind is Kind.PATH:
        with naming("init_from"):
            place = location(text, experiment.config_dir)
        return replace(init, text=text, source=place, path=place)
    if init.kind is Kind.RUN and _is_here(init):
        return replace(init, text=text, path="")
    return Init(text, Kind.STORE, _as_reached_now(init.url or init.source, run), init.step)


def _is_here(init: Init) -> bool:
    """Two sites may have the same path, for two runs."""
    return bool(read_identity(folder := Path(init.source))) and Run.open(folder).store_url == init.url


def _as_reached_now(url: str, run: StoredRun) -> str:
    """The run's own store may have been copied, or be mounted elsewhere."""
    then = run.last_experiment().store.url_of("")
    return f"{run.store_url}/{url.removeprefix(then)}" if url.startswith(then) else url
