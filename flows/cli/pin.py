"""`trainflow pin`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from flows.cli.output import JsonFlag, emit, out
from flows.cli.transfers import CredentialsFlag, StoreOverrides, access, stored_run
from trainflow.advice import publish_of
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.runs.run import Run
    from trainflow.store.run_store import RunStore


def pin(
    run: str,
    step: int,
    /,
    *,
    undo: bool = False,
    force: bool = False,
    credentials: CredentialsFlag = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> None:
    """Keep a checkpoint and its export from being thinned out of the store, or pruned from the disk.

    The pin is kept in the store, so it holds at every site.

    Parameters
    ----------
    run
        A config file, a run's folder, a name, a signature, a job id, or URL/NAME.
    step
        The checkpoint's step.
    undo
        Take the pin away.
    force
        With --undo, also forget that another run starts from it.
    """
    from trainflow.lifecycle.pinning import pin_step, unpin_step

    if force and not undo:
        raise InputError("--force is for --undo. Add that, or leave it out.")
    with _opened(run, credentials, overrides) as (store, here):
        if undo:
            stays = unpin_step(store, step, force=force)
            facts: dict[str, object] = {"starts_a_run": stays}
            lines = [f"Step {step} is no longer pinned." + " It stays, since another run starts from it." * stays]
        else:
            pinned = pin_step(store, step, here)
            facts = {"stored": pinned.stored, "only_here": pinned.only_here}
            lines = [f"Pinned {store.url_of(name)}" for name in pinned.stored]
            if here and pinned.only_here:
                lines += [f"Pinned {name}, which is only on the disk." for name in pinned.only_here]
                lines.append(f"The run's flow uploads it. If it has none: {publish_of(here.folder)}")
    if json:
        emit({"url": store.url, "step": step, "pinned": not undo, **facts})
    else:
        out.print("\n".join(lines), soft_wrap=True)


@contextmanager
def _opened(text: str, block: str | None, overrides: Sequence[str]) -> "Iterator[tuple[RunStore, Run | None]]":
    """The run's place in its store, and the run itself if its folder was named."""
    from trainflow.runs.ownership import require_original
    from trainflow.runs.registry import find_run
    from trainflow.store.run_store import RunStore

    with stored_run(text, block, overrides) as stored:
        if stored:
            yield stored.store, None
            return
    require_original(run := find_run(text))
    with access(run.experiment.store) as keys:
        store = RunStore(run.store_url, keys)
        store.require_free_for(run.identity.owner)
        yield store, run
