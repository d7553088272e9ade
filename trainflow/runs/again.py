"""What a launch becomes when the flow run that made it is started again."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainflow import disk
from trainflow.jobs.control import await_ends
from trainflow.jobs.folder import JobFolder
from trainflow.progress import waiting_for
from trainflow.runs.launch import Mode, Request, wanted_runs
from trainflow.runs.lineage import current_folder
from trainflow.runs.run import read_identity


def request_again(request: Request, mode: Mode, began: float) -> Request:
    """Go on in this mode with the runs of a flow run that first started at `began`. No new run is made twice."""
    wanted = wanted_runs(request)
    configs = request.configs
    if request.from_step is not None or request.mode in {Mode.FRESH, Mode.REPLACE_DONE}:
        latest = {one.experiment.run_dir: current_folder(one.named.run_dir) for one in wanted}
        made = {old: new for old, new in latest.items() if _was_made_since(began, new)}
        if not made and request.mode is not Mode.REPLACE_DONE:
            return request  # It ended before it had made its run, and the old one is not what was asked for.
        # A file refers to its latest run by itself, but a folder stands for the one that is in it.
        configs = [made.get(path, path) if disk.is_dir(path) else path for path in request.paths]
    # What the file says by now is accepted only by someone who asks for the run to be submitted anew.
    accepts = request.accept_changes and mode is Mode.RETRY
    return replace(request, configs=configs, mode=mode, from_step=None, accept_changes=accepts)


def await_stops(request: Request, pause: Callable[[float], None]) -> None:
    """A job that is still saving after a Pause or a Cancel would be attached to, and get no successor."""
    with waiting_for("the last job to end"):
        await_ends([JobFolder(one.experiment.run_dir) for one in wanted_runs(request)], pause)


def _was_made_since(moment: float, folder: Path) -> bool:
    return bool((identity := read_identity(folder)) and identity.created >= moment)
