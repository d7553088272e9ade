"""`trainflow ls`."""

from flows.cli.output import JsonFlag, emit, err, out, print_table
from flows.cli.transfers import CredentialsFlag, StoreOverrides, access, asked_for
from trainflow.errors import InputError


def ls(
    url: str, /, *, credentials: CredentialsFlag = None, overrides: StoreOverrides = (), json: JsonFlag = False
) -> int:
    """List a store's runs, or one run's checkpoints, with their sizes and scores. It needs only to read the store.

    Parameters
    ----------
    url
        The store's URL, or URL/NAME for one run.
    """
    from trainflow.config.paths import existing_location, naming
    from trainflow.lifecycle.tables import stored_checkpoints_table, stored_runs_table
    from trainflow.store.run_store import RunStore
    from trainflow.stored.listing import describe, list_runs
    from trainflow.stored.stored_run import StoredRun

    with naming("URL"):
        url = existing_location(url)
    with access(asked_for(credentials, overrides)) as keys:
        store = RunStore(url, keys)
        one = StoredRun.of(store)
        runs = [describe(one)] if one else list_runs(store.backend)
    if not runs:
        raise InputError(f"There is no run at {store.url}, or directly under it. Give the URL that `store.url` has.")
    readable = [run for run in runs if "error" not in run]
    if json:
        emit({"url": store.url, "runs": runs})
    elif one:
        print_table(stored_runs_table(runs))
        out.print()
        print_table(stored_checkpoints_table(runs[0]))
    else:
        print_table(stored_runs_table(readable))
    for run in runs:
        if "error" in run:
            err.print(f"error: {run['name']}: {run['error']}", style="red")
    return int(len(readable) < len(runs))
