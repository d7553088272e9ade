"""`trainflow evaluate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flows.cli.output import JsonFlag, SetFlag, out, print_table, run_flow
from flows.cli.pretrain import VJEPA, LauncherFlag
from trainflow.errors import FlowFailed, InputError

if TYPE_CHECKING:
    from trainflow.evaluations.scores import Score


def evaluate(
    config: Annotated[Path | None, Parameter(name="CONFIG")] = None,
    /,
    *,
    checkpoint: str | None = None,
    overrides: SetFlag = (),
    force: bool = False,
    csv: Path | None = None,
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
    """Run each of a config's evaluations on these checkpoints, where it has no result yet.

    Parameters
    ----------
    config
        An experiment file, a V-JEPA 2 evaluation file, or a run's folder.
    checkpoint
        latest (the default), all, a step, a path, or a URL in a store.
    force
        Repeat those that have a result, with the code as it is now.
    csv
        Also write every score of the run to this file.
    fname
        A config, as CONFIG is.
    batch_launch
        Not needed: a file that lists configs is recognised.
    folder
        Replaces the folder.
    use_fname_as_folder
        Adds each file's name to its folder.
    """
    from trainflow.config.paths import existing_path, local_path, naming
    from trainflow.config.vjepa import launcher_overrides
    from trainflow.evaluations.scores import read_scores
    from trainflow.lifecycle.tables import scores_table
    from trainflow.lifecycle.targets import runs_to_evaluate

    if not (path := config or fname) or (config and fname):
        raise InputError("Name one experiment file: trainflow evaluate CONFIG.")
    with naming("--csv"):
        csv = csv and local_path(csv)
    if csv and not csv.parent.is_dir():
        raise InputError(f"--csv: {csv.parent} is not a folder.")
    resources = {"account": account, "partition": partition, "qos": qos, "time": time, "exclude": exclude}
    changes = [*launcher_overrides("evaluations.0.resources", folder, use_fname_as_folder, **resources), *overrides]
    runs = runs_to_evaluate(path, changes, use_fname_as_folder)  # Before Prefect's slow import.

    from flows.evaluate import evaluate as flow

    def show(summary: Mapping[str, Any]) -> None:
        print_table(scores_table([score for own in read_scores(runs).values() for score in own]))
        for name, best in summary["best"].items():
            out.print(f"\nThe best checkpoint of {name} is {best}.")

    failure = None
    try:
        run_flow(lambda: flow(existing_path(path), checkpoint, changes, force, use_fname_as_folder), show, json)
    except FlowFailed as error:
        failure = error
    if csv:
        write_csv(csv, [score for own in read_scores(runs).values() for score in own])
    if failure:
        raise failure


def write_csv(path: Path, scores: "Sequence[Score]") -> None:
    """For `--csv`."""
    from trainflow.evaluations.scores import as_csv

    try:
        path.write_text(as_csv(scores), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--csv: {path}: {error.strerror}.") from None
