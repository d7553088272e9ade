"""`trainflow plan`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from flows.cli.output import JsonFlag, SetFlag, emit, err, out

_MAX_SEGMENTS = 40


def plan(
    config: Path,
    /,
    *,
    overrides: SetFlag = (),
    as_json: JsonFlag = False,
) -> None:
    """Show which data each checkpoint will train on. This needs no server and no cluster.

    Parameters
    ----------
    config
        The experiment file.
    """
    from trainflow.config import load_experiment
    from trainflow.config.paths import existing_path, naming
    from trainflow.errors import InputError

    with naming("CONFIG"):
        config = existing_path(config)
    experiment = load_experiment(config, overrides)
    if experiment.data is None:
        raise InputError(f"{config} has no `data` section, so there is nothing to plan. Add one with your manifests.")

    from trainflow.shards import make_plan

    document = make_plan(experiment.data, experiment.resources.world_size).to_json()
    if as_json:
        emit(document)
        _print_warnings(document)
    else:
        print_plan(document)


def print_plan(document: Mapping[str, Any]) -> None:
    """Print a plan's JSON document as tables, and its warnings to standard error."""
    from trainflow.shards.tables import plan_tables

    for title, (first, *others), rows in plan_tables(document, _MAX_SEGMENTS):
        columns = [Column(first, overflow="fold"), *(Column(name, justify="right", overflow="fold") for name in others)]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*row)
        out.print(title, style="bold")
        out.print(table, "")
    _print_warnings(document)


def _print_warnings(document: Mapping[str, Any]) -> None:
    for warning in document["warnings"]:
        err.print(Text.assemble(("warning: ", "bold yellow"), warning))
