"""Which checkpoints other runs start from. A stage that waits, a take-over and a reproduction all read them later."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainflow.config.connection import Connection
from trainflow.errors import TrainflowError
from trainflow.records import read_if_there, warn_once
from trainflow.runs.entries import entries
from trainflow.runs.run import Run, read_identity
from trainflow.runs.stages import INIT, Init, Kind
from trainflow.stored.stored_run import stored_url


@dataclass(frozen=True)
class StartingPoint:
    """A step of another run."""

    url: str
    """That run's place in its store."""
    step: int
    connection: Connection


def starting_points(run: Run, init: Init | None) -> Iterator[StartingPoint]:
    """Those that are known without asking a store. What `init_from` means by a URL is known once it is found there."""
    if origin := run.identity.origin:
        yield point_of(origin.folder, origin.step, run)
    if init and init.kind is Kind.RUN and init.step is not None:
        yield point_of(init.source, init.step, run)


def started_from(run: Run) -> dict[int, str]:
    """The steps of this run that the user's other runs start from, each with the name of one.

    Those have left pins too, unless an earlier release launched them, or they could not write to the store.
    """
    found = {}
    for folder, _ in entries():
        try:
            if identity := read_identity(folder):
                init = Init.from_json(fields) if (fields := read_if_there(folder / INIT)) else None
                if (origin := identity.origin) and _means(origin.folder, run):
                    found[origin.step] = identity.name
                if init and init.step is not None and (_means(init.source, run) or _means(init.url, run)):
                    found[init.step] = identity.name
        except (TrainflowError, OSError) as error:
            warn_once(f"Whether {folder} starts from a checkpoint of another run is not known: {error}")
    return found


def point_of(source: str, step: int, child: Run) -> StartingPoint:
    """`source` is the other run's folder or URL. Where its folder is gone, its place is beside the child's."""
    if read_identity(folder := Path(source)):
        parent = Run.open(folder)
        return StartingPoint(parent.store_url, step, parent.experiment.store.connection)
    settings = child.experiment.store
    return StartingPoint(stored_url(source) or settings.url_of(folder.name), step, settings.connection)


def _means(source: str, run: Run) -> bool:
    """Whether a path or a URL is of this run: any folder that it has had, or its place in the store."""
    places = {run.store_url, str(run.folder), run.identity.owner.rpartition("@")[0]}
    return source in places or source.startswith(f"{run.store_url}/")
