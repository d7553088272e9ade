"""`trainflow stop`."""

from contextlib import suppress

from flows.cli.output import JsonFlag, err, run_flow
from flows.cli.several import RunsArgument
from trainflow.errors import InputError, TransientError


def stop(*names: RunsArgument, json: JsonFlag = False) -> None:
    """Have the trainer save and exit, and publish what it saved. A later launch resumes the run."""
    from trainflow.jobs import control
    from trainflow.jobs.watch import observe
    from trainflow.runs.ownership import find_originals

    if not (runs := [one for one in find_originals(*names) if one.jobs.current_submission()]):
        raise InputError(f"{', '.join(names)}: no job was ever submitted, so there is no trainer to stop.")
    with suppress(TransientError):  # The wishes are written, and each job reads its own.
        control.stop(observe([one.jobs for one in runs]))
    err.print("Asked the trainer to save and exit. That holds even if you press Ctrl-C.")

    from flows.cli.overviews import print_runs
    from flows.pretrain import pretrain
    from trainflow.runs.launch import Mode

    # Beside a flow that is already attached, this one shares its leases and results, and returns when all is published.
    run_flow(
        lambda: pretrain([one.folder for one in runs], mode=Mode.ATTACH), lambda done: print_runs(done["runs"]), json
    )
