"""`trainflow evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flows.cli.output import JsonFlag, SetFlag, emit, err, out, print_table, run_flow
from flows.cli.pretrain import VJEPA, LauncherFlag
from trainflow.errors import FlowFailed, InputError

if TYPE_CHECKING:
    from trainflow.evaluations.scores import Score
    from trainflow.runs.run import Run
    from trainflow.runs.sweeps import Swept


def evaluate(
    config: Annotated[Path | None, Parameter(name="CONFIG")] = None,
    /,
    *,
    checkpoint: str | None = None,
    overrides: SetFlag = (),
    force: bool = False,
    dry_run: bool = False,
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
        An experiment file, which needs no trainer, a V-JEPA 2 evaluation file, or a run's folder.
    checkpoint
        latest (the default), all, a step, a checkpoint's name, a path, or a URL in a store.
    force
        Repeat those that have a result, with the code as it is now.
    dry_run
        Print each pair, what would become of it and its command, and change nothing.
    csv
        Also write the scores that are shown to this file: all of the run's, or those of someone else's checkpoint.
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
    from trainflow.evaluations.scores import Score
    from trainflow.lifecycle.tables import scores_table
    from trainflow.lifecycle.targets import evaluation_warnings, runs_to_evaluate
    from trainflow.runs.sweeps import swept_by_name

    if not (path := config or fname) or (config and fname):
        raise InputError("Name one experiment file: trainflow evaluate CONFIG.")
    with naming("--csv"):
        csv = csv and local_path(csv)
    if csv and dry_run:
        raise InputError("--csv writes scores, and a dry run has none. Give one of them.")
    if csv and not csv.parent.is_dir():
        raise InputError(f"--csv: {csv.parent} is not a folder.")
    resources = {"account": account, "partition": partition, "qos": qos, "time": time, "exclude": exclude}
    changes = [*launcher_overrides("evaluations.0.resources", folder, use_fname_as_folder, **resources), *overrides]
    runs = runs_to_evaluate(path, changes, use_fname_as_folder)  # Before Prefect's slow import.
    warnings = evaluation_warnings(runs, path, changes, force=force)
    if dry_run:
        return _dry_run(runs, checkpoint, warnings, force=force, as_json=json)

    from flows.evaluate import evaluate as flow

    def call() -> Any:
        summary: Mapping[str, Any] | None = None
        try:
            return (summary := flow(existing_path(path), checkpoint, changes, force, use_fname_as_folder))
        except FlowFailed as failure:
            summary = failure.summary
            raise
        finally:
            if csv and summary:
                write_csv(csv, list(map(Score.from_json, summary["scores"])), swept_by_name(runs))

    def show(summary: Mapping[str, Any]) -> None:
        print_table(scores_table(list(map(Score.from_json, summary["scores"])), swept_by_name(runs)))
        for name, best in summary["best"].items():
            out.print(f"\nThe best checkpoint of {name} is {best}.")

    return run_flow(call, show, json)


def _dry_run(runs: "Sequence[Run]", which: str | None, warnings: Sequence[str], *, force: bool, as_json: bool) -> None:
    from flows.cli.transfers import access
    from trainflow.lifecycle.evaluation_preview import PairAction, preview_evaluations
    from trainflow.lifecycle.targets import find_targets, require_some

    found = {}
    for run in runs:
        with access(run.experiment.store) as keys:
            found[run] = find_targets(run, which, keys)
    require_some(found)
    preview = preview_evaluations(list(found.items()), force=force)
    for warning in warnings:
        err.print(f"warning: {warning}", style="yellow")
    if as_json:
        return emit(asdict(preview))
    print_table(
        [
            {
                "run": one.run if runs[1:] else "",
                "checkpoint": one.checkpoint,
                "step": str(one.step),
                "evaluation": one.evaluation,
                "would": one.action,
                "where": "Slurm" if one.executor == "slurm" else "this machine",
                "fetched from": one.fetched_from or "",
            }
            for one in preview.pairs
        ]
    )
    to_run = [one for one in preview.pairs if one.action in {PairAction.RUN, PairAction.RUN_AGAIN}]
    for name, first in {one.evaluation: one for one in reversed(to_run)}.items():
        out.print(f"\nThe command of {name}, for {first.checkpoint}", style="bold")
        out.print(first.command, soft_wrap=True)
    for script in preview.scripts:
        out.print("\nThe batch script (its token is random)", style="bold")
        out.print(script.rstrip(), soft_wrap=True)
    return out.print("\nThis was a dry run. Nothing was written or submitted.")


def write_csv(path: Path, scores: "Sequence[Score]", swept: "Mapping[str, Swept] | None" = None) -> None:
    """For `--csv`. `swept` has the values of a sweep's members, by name."""
    from trainflow.evaluations.scores import as_csv

    try:
        path.write_text(as_csv(scores, swept), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--csv: {path}: {error.strerror}.") from None
