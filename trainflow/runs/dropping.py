"""Ending runs for good, so that their sweep goes on without them."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainflow.errors import InputError, TransientError
from trainflow.jobs import control
from trainflow.jobs.watch import Status, observe
from trainflow.runs.flow_records import cancel_work
from trainflow.runs.lineage import current_folder
from trainflow.runs.run import Run
from trainflow.runs.sweeps import labels, swept_by_name

_MOST_LISTED = 20


def drop_runs(runs: Sequence[Run]) -> list[Status]:
    """Cancel their jobs and evaluations, for good. Returns those that were not over."""
    statuses = observe([run.jobs for run in runs])
    for status in statuses:
        status.require_readable()
    with suppress(TransientError):  # The wishes are written, and each job reads its own.
        control.drop(statuses)
    return cancel_work([run.folder for run in runs])


def whole_sweeps(runs: Sequence[Run], known: Sequence[Run]) -> list[Run]:
    """Those of `runs` that are all that is left of a sweep of the `known` runs, where that is more than one."""
    left: dict[tuple[Path, str], list[Run]] = defaultdict(list)
    for run in known:
        if current_folder(Path(run.identity.base)) == run.folder and not run.jobs.is_dropped():
            left[run.folder.parent, run.experiment.name].append(run)
    named = {run.folder.resolve() for run in runs}
    covered = (members for members in left.values() if all(run.folder.resolve() in named for run in members))
    return [run for members in covered if len(members) > 1 for run in members]


def too_many(cause: str, runs: Sequence[Run]) -> InputError:
    """Asks whether all of these are meant."""
    lines = [f"\n  {name}" for name in described(runs[:_MOST_LISTED])] + ["\n  ..."] * (len(runs) > _MOST_LISTED)
    return InputError(
        f"{cause}, so nothing was dropped:{''.join(lines)}\n"
        "Name the members that you mean, by their names or as SWEEP:KEY=VALUE. To drop all of these, add --yes."
    )


def described(runs: Sequence[Run]) -> list[str]:
    """Each one's name, with its swept values."""
    values = labels(swept_by_name(runs))
    return [f"{run.name} ({values[run.name]})" if run.name in values else run.name for run in runs]


def way_back(runs: Sequence[Run]) -> str:
    """The command that takes a drop back."""
    folders = " ".join(shlex.quote(str(run.folder)) for run in runs) if len(runs) <= 3 else "RUN..."
    return f"trainflow drop --undo {folders}"
