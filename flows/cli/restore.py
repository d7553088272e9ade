"""`trainflow restore`."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from flows.cli.output import JsonFlag, emit, out
from flows.cli.transfers import CredentialsFlag, StoreOverrides, access, asked_for, bar
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.config.store import Store
    from trainflow.store.restore import Fetcher


def restore(
    url: str,
    dest: Path,
    /,
    *,
    export: bool = False,
    credentials: CredentialsFlag = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> None:
    """Fetch a checkpoint and check every byte. If it is broken off, the same command goes on from there.

    With `--set store.resources.nodes=4`, or any other key of `store.resources`, a Slurm job fetches it.

    Parameters
    ----------
    url
        URL/NAME/CHECKPOINT, URL/NAME/exports/CHECKPOINT, or URL/NAME for the newest checkpoint. CHECKPOINT may be
        `best`.
    dest
        The folder to make, which will hold the checkpoint's files. It appears only once it is whole.
    export
        Fetch that checkpoint's export in its place.
    """
    from trainflow.config.paths import existing_location, local_path, naming
    from trainflow.store.restore import restore as fetch
    from trainflow.stored.choosing import choose

    if re.match(r"\w+:/", str(dest)):
        raise InputError("DEST is a local folder, and the URL comes first: trainflow restore URL DEST.")
    with naming("URL"):
        url = existing_location(url)
    with naming("DEST"):
        dest = local_path(dest)
    by = _fetcher(settings := asked_for(credentials, overrides, as_a_job=True))
    with access(settings) as keys:
        store, manifest = choose(url, keys, export=export)
        with nullcontext() if by else bar(f"Restoring {manifest.name}") as report:
            fetched = fetch(store, manifest, dest, report, by=by)
    source = store.url_of(manifest.name)
    if json:
        facts = {"step": manifest.step, "files": len(manifest.files), "size": manifest.size}
        emit({"url": source, "name": manifest.name, **facts, "dest": dest, "fetched": fetched})
    elif fetched:
        out.print(f"Restored {source} to {dest} ({decimal(manifest.size)}, checked).", soft_wrap=True)
    else:
        out.print(f"{dest} already holds {source}.", soft_wrap=True)


def _fetcher(settings: "Store") -> "Fetcher | None":
    """Only a job needs the tasks, whose import takes longer than a small restore."""
    if not settings.resources:
        return None
    from tasks.store_jobs import fetcher
    from trainflow.jobs.submit import check_resources

    check_resources(settings.resources)
    return fetcher(settings)
