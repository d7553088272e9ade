"""`trainflow report`."""

from typing import TYPE_CHECKING

from flows.cli.output import JsonFlag, RunOrUrl, emit, err, out, print_table
from flows.cli.transfers import CredentialsFlag, stored_run
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.stored.stored_run import StoredRun

_TIMELINE = "reports/timeline.png"


def report(
    run: RunOrUrl, /, *, save_time: str | None = None, credentials: CredentialsFlag = None, json: JsonFlag = False
) -> None:
    """Split a run's wall time by what it went on, and draw its timeline into the run's folder and the Prefect UI.

    Of a run that is named by its URL, nothing is drawn or written.

    Parameters
    ----------
    save_time
        How long a save holds training up, such as 90s. The default is measured, or estimated from file times.
    """
    from flows import server
    from trainflow.config.fields import parse_duration
    from trainflow.evaluations.scores import read_scores
    from trainflow.jobs.watch import observe
    from trainflow.lifecycle.curve_files import PICTURE, write_curve
    from trainflow.lifecycle.report import findings, goodput_table, write_timeline
    from trainflow.runs.goodput import measure
    from trainflow.runs.registry import find_run

    try:
        seconds = parse_duration(save_time) if save_time else None
    except ValueError as error:
        raise InputError(f"--save-time: {error}") from None
    with stored_run(run, credentials) as stored:
        if stored:
            _of_store(stored, seconds, json)
            return
    found = find_run(run)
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
