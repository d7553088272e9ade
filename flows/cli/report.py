"""`trainflow report`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from flows.cli.output import JsonFlag, emit, err, out, print_table
from flows.cli.several import RunsOrUrls
from flows.cli.transfers import CredentialsFlag, StoreOverrides, stored_run
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.runs.run import Run
    from trainflow.stored.stored_run import StoredRun

_TIMELINE = "reports/timeline.png"


def report(
    *names: RunsOrUrls,
    save_time: str | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    step: int | None = None,
    csv: Path | None = None,
    markdown: Path | None = None,
    credentials: CredentialsFlag = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> None:
    """Split a run's wall time by what it went on, and draw its timeline into the run's folder and the Prefect UI.

    Of a sweep, or of several runs, rank them at a common step, and write that table as CSV and Markdown. Of a run
    that is named by its URL, nothing is drawn or written.

    Parameters
    ----------
    save_time
        How long a save holds training up, such as 90s. The default is measured, or estimated from file times.
    metric
        What ranks: EVALUATION/METRIC, or training_loss. The default is checkpoints.best, or else the first score
        whose name says which way is better, or else the training loss.
    mode
        Whether the lowest or the highest is the best.
    step
        The step to rank at. The default is the last that the runs share, leaving out those that ended short.
    csv
        Write the ranking here. The default is reports/ranking.csv in the first run's folder.
    markdown
        The same, for reports/ranking.md.
    """
    from flows.cli.ranking import RankingFlags, report_ranking
    from trainflow.config.fields import parse_duration
    from trainflow.runs.registry import find_all
    from trainflow.stored.stored_run import stored_url

    try:
        seconds = parse_duration(save_time) if save_time else None
    except ValueError as error:
        raise InputError(f"--save-time: {error}") from None
    urls, flags = [name for name in names if stored_url(name)], (metric, mode, step, csv, markdown)
    with ExitStack() as stack:
        # Without a URL, that refuses --credentials.
        opened = [stack.enter_context(stored_run(name, credentials, overrides)) for name in urls or names[:1]]
        stored = list({one.url: one for one in opened if one}.values())
        runs = find_all(name for name in names if name not in urls)
        if len(runs) + len(stored) > 1 or any(flag is not None for flag in flags):
            if save_time:
                raise InputError("--save-time is for the time of one run, and this is a ranking. Leave it out.")
            return report_ranking(runs, stored, RankingFlags(*flags), json)
        if stored:
            return _of_store(stored[0], seconds, json)
    return _of_folder(runs[0], seconds, json)


def _of_folder(found: "Run", seconds: float | None, json: bool) -> None:
    from flows import server
    from trainflow.evaluations.scores import read_scores
    from trainflow.jobs.watch import observe
    from trainflow.lifecycle.curve_files import PICTURE, write_curve
    from trainflow.lifecycle.report import findings, goodput_table, write_timeline
    from trainflow.runs.goodput import measure

    goodput, scores = measure(found, observe([found.jobs])[0], seconds), read_scores([found])[found.folder]
    image, picture = write_timeline(found, goodput, scores), found.reports / "timeline.png"
    curve = write_curve(found)
    if json:
        drawn = {"curve": found.reports / PICTURE} if curve else {}
        emit({"name": found.name, **goodput.to_json(), "picture": picture, **drawn})
    else:
        print_table(goodput_table(goodput))
        out.print("\n".join(["", *findings(goodput), f"The timeline is in {picture}"]), soft_wrap=True)
        if curve:
            out.print(f"The loss curve is in {found.reports / PICTURE}, and its numbers in metrics.csv", soft_wrap=True)

    import httpx
    from prefect.settings import get_current_settings

    from flows.base import connected
    from tasks.artifacts import Artifacts

    if get_current_settings().api.url or server.find():  # A report is no reason to start a server.
        try:
            with connected():
                (artifacts := Artifacts(found.name)).timeline(goodput, image)
                artifacts.curve(curve)
        except httpx.HTTPError as error:
            err.print(f"warning: the Prefect server did not take the artifact: {error}", style="yellow")


def _of_store(run: "StoredRun", save_seconds: float | None, as_json: bool) -> None:
    from trainflow.lifecycle.from_store import stored_goodput
    from trainflow.lifecycle.report import findings, goodput_table, parts_table

    picture = run.store.backend.url_of(_TIMELINE) if run.store.backend.stat(_TIMELINE) else None
    if not run.require_records().are_pieced_together:
        goodput = stored_goodput(run, save_seconds)
        document, table, lines = goodput.to_json(), goodput_table(goodput), findings(goodput)
    elif record := run.store.record("reports/goodput.json"):
        document, table = record, parts_table(record)
        lines = ["This is the report that it last stored, since the store has no record of its attempts."]
    else:
        raise InputError(
            f"{run.url} has no record of its attempts, and no report. Run `trainflow publish` on its folder."
        )
    if as_json:
        emit({"name": run.name, **document, "picture": picture})
    else:
        print_table(table)
        out.print("\n".join(["", *lines, *[f"Its last timeline is in {picture}"] * bool(picture)]), soft_wrap=True)
