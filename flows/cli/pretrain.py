"""`trainflow pretrain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from flows.cli.output import JsonFlag, SetFlag, err, run_flow
from trainflow.disk import patiently
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.runs.launch import Request

DEMO = Path("trainflow-demo")
VJEPA = Group("V-JEPA 2's launcher flags", sort_key=9)
LauncherFlag = Annotated[str | None, Parameter(group=VJEPA, help="Sets the resource of this name.")]


def pretrain(
    *configs: Annotated[Path, Parameter(name="CONFIG")],
    overrides: SetFlag = (),
    dry_run: bool = False,
    demo: bool = False,
    retry: bool = False,
    replace: bool = False,
    replace_done: bool = False,
    fresh: bool = False,
    from_step: Annotated[int | None, Parameter(name="--from")] = None,
    accept_changes: bool = False,
    take_over: bool = False,
    force: bool = False,
    reproduce: bool = False,
    json: JsonFlag = False,
    fname: Annotated[Path | None, Parameter(group=VJEPA)] = None,
    batch_launch: Annotated[bool, Parameter(group=VJEPA)] = False,
    folder: Annotated[Path | None, Parameter(group=VJEPA)] = None,
    use_fname_as_folder: Annotated[bool, Parameter(name="--use_fname_as_folder", group=VJEPA)] = False,
    account: LauncherFlag = None,
    partition: LauncherFlag = None,
    qos: LauncherFlag = None,
    time: LauncherFlag = None,
    exclude: LauncherFlag = None,
) -> None:
    """Train, and publish and evaluate each checkpoint. Run again, it attaches. Ctrl-C detaches.

    Parameters
    ----------
    configs
        Experiment files, files that list them, or the folders of runs. With --take-over or --reproduce, URL/NAME too.
    dry_run
        Print the resolved config, the plan, the batch script and the destinations, and change nothing.
    demo
        Write the starter into ./trainflow-demo, and train it.
    retry
        Resubmit a failed or cancelled run, with the code as it is now.
    replace
        Have the live job save and stop, and submit another with the code as it is now.
    replace_done
        Rerun a finished run in a new folder, with the code as it is now.
    fresh
        Start from nothing, in a new folder.
    from_step
        Go back to the checkpoint of this step, in a new folder. The later checkpoints stay.
    accept_changes
        Go on with changed trainer or data settings, and the code as it is now. The difference is recorded.
    take_over
        Go on here with the run that the store has. Its old folder can then neither train nor publish.
    force
        Take it over although its old owner shows signs of life.
    reproduce
        Start a new run from a stored one's own code and settings, and tell how the packages differ.
    fname
        A config, as CONFIG is.
    batch_launch
        Not needed: a file that lists configs is recognised.
    folder
        Replaces the run's folder.
    use_fname_as_folder
        Adds each file's name to its folder.
    """
    from trainflow.config.vjepa import launcher_overrides
    from trainflow.runs.launch import Mode, Request, decide
    from trainflow.stored.finding import require_fitting, url_in

    flags = {Mode.RETRY: retry, Mode.REPLACE: replace, Mode.REPLACE_DONE: replace_done, Mode.FRESH: fresh}
    modes = [mode for mode, given in flags.items() if given]
    if len(modes) + (from_step is not None) > 1:
        raise InputError("Give only one of --retry, --replace, --replace-done, --fresh and --from.")
    paths = [*configs, *filter(None, [fname])]
    if demo:
        paths = [_demo(paths, dry_run)]
    resources = {"account": account, "partition": partition, "qos": qos, "time": time, "exclude": exclude}
    changes = [*launcher_overrides("resources", folder, use_fname_as_folder, **resources), *overrides]
    mode = modes[0] if modes else Mode.LAUNCH
    request = Request(paths, changes, mode, from_step, use_fname_as_folder, accept_changes)
    require_fitting(request, take_over=take_over, force=force, reproduce=reproduce)
    if dry_run:
        _dry_run(request, take_over=take_over, force=force, reproduce=reproduce, as_json=json)
        return
    if not take_over and not reproduce:
        patiently(decide, request)  # Before Prefect's slow import.
    if not url_in(request) and not reproduce:
        paths = request.paths

    from flows.cli.overviews import print_runs
    from flows.pretrain import pretrain as flow

    config: Any = paths[0] if len(paths) == 1 else paths
    run_flow(
        lambda: flow(
            config, changes, mode, from_step, use_fname_as_folder, accept_changes, take_over, force, reproduce
        ),
        lambda done: print_runs(done["runs"]),
        json,
    )


def _dry_run(request: "Request", *, take_over: bool, force: bool, reproduce: bool, as_json: bool) -> None:
    from flows.cli import dry_run, moving
    from trainflow.runs.launch import decide

    if take_over:
        moving.preview_take_over(request, force, as_json)
    elif reproduce:
        moving.preview_reproduction(request, as_json)
    else:
        (decision := patiently(decide, request)).require_inits()
        dry_run.print_dry_run(decision, as_json)


def _demo(paths: list[Path], dry_run: bool) -> Path:
    from trainflow.starter import EXPERIMENT, create

    if paths:
        raise InputError("--demo brings its own experiment file. Give a CONFIG or --demo, not both.")
    if not (DEMO / EXPERIMENT).exists():
        if dry_run:
            raise InputError(
                f"A dry run writes nothing, and there is no {DEMO} yet. Run `trainflow init {DEMO}` first."
            )
        err.print(f"Writing the starter to {DEMO}")
        create(DEMO)
    return DEMO / EXPERIMENT
