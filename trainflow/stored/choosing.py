"""Which upload `restore` is asked for."""

import re

from trainflow.errors import InputError
from trainflow.store.backend import Access
from trainflow.store.errors import NotFound
from trainflow.store.manifest import EXPORTS, Manifest, export_name
from trainflow.store.run_store import RunStore
from trainflow.stored.stored_run import StoredRun

_BEST = re.compile(rf"(?P<run>.+?)(?P<export>/{EXPORTS})?/best/*", re.IGNORECASE)


def choose(url: str, access: Access | None, *, export: bool = False) -> tuple[RunStore, Manifest]:
    """As `RunStore.find`, with `best` for a checkpoint's name. `export` asks for that checkpoint's export."""
    asked = _BEST.fullmatch(url)
    if asked and not RunStore(url, access).published():  # Or it is a run of that name.
        run = StoredRun.at(asked["run"], access)
        store, name, export = run.store, _best(run), export or bool(asked["export"])
    else:
        store, manifest = RunStore.find(url, access)
        if not export or manifest.is_export:
            return store, manifest
        name = manifest.name
    if not (found := store.manifest(export_name(name) if export else name)):
        lacking = f"no export of {name}" if export else f"the scores of {name}, and not that checkpoint"
        raise NotFound(f"{store.url} has {lacking}. `trainflow ls {store.url}` lists what it has.")
    return store, found


def _best(run: StoredRun) -> str:
    if run.summary.best:
        return run.summary.best
    why = "checkpoints.best does not name one of its metrics" if run.summary.metrics else "it has no scores"
    raise InputError(f"{run.url} has no best checkpoint, since {why}. Name one that `trainflow ls {run.url}` lists.")
