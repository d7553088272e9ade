"""`trainflow cancel`."""

from flows.cli.output import JsonFlag, emit, err, out
from flows.cli.several import RunsArgument


def cancel(*names: RunsArgument, json: JsonFlag = False) -> None:
    """End a run's job and its evaluations now. Its checkpoints stay, and `pretrain --retry` goes on from them."""
    from trainflow.jobs.control import await_ends
    from trainflow.runs.flow_records import cancel_work, forgive_uploads
    from trainflow.runs.ownership import find_originals

    runs = find_originals(*names)
    forgive_uploads([one.folder for one in runs])
    if ending := cancel_work([one.folder for one in runs]):
        err.print(f"Waiting for {len(ending)} job(s) to end. The cancel holds even if you press Ctrl-C.")
    statuses = await_ends([*(one.jobs for one in runs), *(status.folder for status in ending)])
    for status in statuses:
        status.require_readable()
    rows = [{"name": one.name, "state": status.phase} for one, status in zip(runs, statuses, strict=False)]
    if json:
        return emit({"runs": rows})
    return out.print("\n".join(f"{row['name']}: {row['state']}" for row in rows))
