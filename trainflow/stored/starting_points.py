"""The checkpoint of another run that a stored run began with, as this site can reach it."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from trainflow import disk
from trainflow.config.experiment import Experiment
from trainflow.errors import InputError
from trainflow.records import write_record
from trainflow.runs.run import Origin, read_identity
from trainflow.runs.stages import INIT, Init, Kind, place_in
from trainflow.stored.sites import Sites
from trainflow.stored.stored_run import StoredRun


def init_here(run: StoredRun, folder: Path, experiment: Experiment) -> None:
    """Write what `init_from` was found to mean. Only where that is may change, and never which checkpoint it is."""
    if not (fields := run.require_records().files.get(INIT)):
        return
    init, sites = Init.from_json(fields), Sites(run.last_experiment(), experiment)
    text = sites.moved(init.text, experiment.init_from)
    if init.kind is Kind.RUN or init.lacks_its_run:
        url = _as_reached_now(init.url or f"{run.store_url}/{Path(init.source).name}", run)
        init = Init(text, Kind.STORE, url, init.step, url=url)
    else:
        source = _as_reached_now(init.source, run)
        with suppress(InputError):  # A variable in it need not be set any more.
            _, place, _ = place_in(text, experiment.config_dir)
            if "://" not in place and place != init.source and sites.is_same_place(init.source, place):
                source = place
        init = Init(text, init.kind, source, init.step, source if init.kind is Kind.PATH else "")
    write_record(folder / INIT, asdict(init))


def origin_here(run: StoredRun) -> Origin | None:
    """That of a run which `--from` made, for a run that may have another store."""
    if (origin := run.identity.origin) and not read_identity(folder := Path(origin.folder)):
        return replace(origin, folder=f"{run.store_url}/{folder.name}")
    return origin


def _as_reached_now(url: str, run: StoredRun) -> str:
    """The run's own store may be a folder that has moved, with the other run in it."""
    then = run.last_experiment().store.url_of("")
    has_moved = url.startswith(then) and "://" not in url and not disk.exists(Path(url))
    return f"{run.store_url}/{url.removeprefix(then)}" if has_moved else url
