"""An upload or a restore as a job, on as many of `store.resources`' nodes as it is worth."""

import hashlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tasks.job_keys import client_for_job, keys_for_job
from tasks.side_jobs import in_job, job_folder
from trainflow import disk
from trainflow.config.connection import Connection
from trainflow.config.resources import Resources
from trainflow.config.store import Store
from trainflow.errors import TransientError
from trainflow.store.fetching import contents_tag, is_fetched
from trainflow.store.manifest import Manifest
from trainflow.store.restore import Fetcher
from trainflow.store.run_store import RunStore
from trainflow.store.shares import nodes_worth


def sized_for(resources: Resources, sizes: Collection[int], *, divisible: bool = True) -> Resources:
    """With no more nodes than files of these sizes are worth, unless another setting counts on their number."""
    if resources.nodelist or resources.total_gpus or {"nodelist", "nodefile"} & resources.further_flags.keys():
        return resources
    most = resources.tasks if divisible else min(resources.tasks, len(sizes))
    nodes = nodes_worth(sum(sizes), most)
    return resources if nodes == resources.tasks else resources.model_copy(update={"nodes": nodes})


def connection_for_job(settings: Connection) -> dict[str, Any]:
    return settings.connection.model_dump(mode="json", exclude_defaults=True)


def fetcher(settings: Store, run_folder: Path | None = None) -> Fetcher | None:
    """What `restore` is to be done `by`. Give the folder of a run that cannot train until it is done."""
    return _JobFetcher(settings.resources, run_folder) if settings.resources else None


@dataclass(frozen=True)
class _JobFetcher:
    resources: Resources
    run_folder: Path | None

    def __call__(self, store: RunStore, manifest: Manifest, hidden: Path) -> Path:
        settings = store.backend.access.settings  # It may be another run's store, with other keys.
        client = client_for_job(settings.credentials)
        request: Mapping[str, Any] = {
            "work": "restore",
            "checkpoint": {"name": manifest.name},
            "contents": contents_tag(manifest),
            "url": store.url,
        }
        # Not inside the hidden folder, which a restore with no job would make the checkpoint.
        place = job_folder(self.run_folder or hidden.with_name(f"{hidden.name}-job"), {**request, "for": str(hidden)})
        # A job's folder never has two jobs, so this needs no lock, which might not hold between machines.
        into = hidden.with_name(f"{hidden.name}-{hashlib.sha256(os.fsencode(place)).hexdigest()[:8]}")
        disk.make_folder(into)
        disk.make_folder(place.parent)
        request = {**request, "into": str(into), "client": client, "connection": connection_for_job(settings)}
        resources = sized_for(self.resources, [file.digest.size for file in manifest.files.values()])
        # Under a submit limit, a run that needs a job would keep the room from the restore that it waits for.
        with keys_for_job(settings.credentials, place) as secrets:
            in_job(place, request, resources, secrets, gives_way=not self.run_folder)
        if not is_fetched(manifest, into):  # The answer may be weeks old.
            raise TransientError(f"The job reported {store.url_of(manifest.name)} as restored, but {into} lacks files.")
        return into
