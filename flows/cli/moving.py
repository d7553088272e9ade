"""`trainflow pretrain --dry-run`, with `--take-over` or `--reproduce`."""

from contextlib import ExitStack
from typing import Any

from flows.cli.output import emit, out
from flows.cli.transfers import access
from trainflow.config.document import dump_document
from trainflow.runs.launch import Request
from trainflow.stored.finding import Finder, original_url
from trainflow.stored.reproducing import Reproduction
from trainflow.stored.take_over import TakeOver, check


def preview_take_over(request: Request, force: bool, as_json: bool) -> None:
    with ExitStack() as stack:
        found = Finder(lambda connection: stack.enter_context(access(connection))).asked_for(request, force)
        _print([_describe(one, request, force) for one in found], as_json)


def preview_reproduction(request: Request, as_json: bool) -> None:
    url, connection = original_url(request)
    with access(connection) as keys:
        new = Reproduction(url, request.overrides, keys, "XXXXXX")
        _print([{"name": new.folder.name, "config": new.experiment.resolved(), "notes": new.notes()}], as_json)


def _describe(take_over: TakeOver, request: Request, force: bool) -> dict[str, Any]:
    stored, notes = take_over.stored, [f"{take_over.folder} owns {take_over.stored.url} already."]
    if not take_over.is_done:
        comparison = check(take_over, accept_changes=request.accept_changes, force=force)
        notes = [f"{take_over.folder} would take {stored.url} over from {stored.owner}, at step {take_over.step}."]
        notes += [f"Taken for the same, at this site: {line}" for line in comparison.paths]
        notes += [f"Changed: {line}" for line in comparison.changes]
    return {"name": stored.name, "config": take_over.experiment.resolved(), "notes": notes}


def _print(runs: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return emit({"runs": runs})
    for run in runs:
        out.print(f"The config of {run['name']}", style="bold")
        out.print("\n".join([dump_document(run["config"]), *run["notes"], ""]), soft_wrap=True)
    return out.print("This was a dry run. Nothing was written or submitted.")
