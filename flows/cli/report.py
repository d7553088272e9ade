"""`trainflow report`."""

from flows.cli.output import JsonFlag, RunArgument, emit, err, out, print_table
from trainflow.errors import InputError


def report(run: RunArgument, /, *, save_time: str | None = None, json: JsonFlag = False) -> None:
    """Split a run's wall time by what it went on, and draw its timeline into the run's folder and the Prefect UI.

    Parameters
    ----------
    save_time
        How long a save holds training up, such as 90s. The default is estimated from the newest checkpoint's files.
    """
    from flows import server
    from trainflow.config.fields import parse_duration
    from trainflow.evaluations.scores import read_scores
    from trainflow.jobs.watch import observe
    from trainflow.lifecycle.report import findings, goodput_table, write_timeline
    from trainflow.runs.goodput import measure
    from trainflow.runs.registry import find_run

    try:
        seconds = parse_duration(save_time) if save_time else None
    except ValueError as error:
        raise InputError(f"--save-time: {error}") from None
    found = find_run(run)
    goodput, scores = measure(found, observe([found.jobs])[0], seconds), read_scores([found])[found.folder]
    image, picture = write_timeline(found, goodput, scores), found.reports / "timeline.png"
    if json:
        emit({"name": found.name, **goodput.to_json(), "picture": picture})
    else:
        print_table(goodput_table(goodput))
        out.print("\n".join(["", *findings(goodput), f"The timeline is in {picture}"]), soft_wrap=True)

    import httpx
    from prefect.settings import get_current_settings

    from flows.base import connected
    from tasks.artifacts import Artifacts

    if get_current_settings().api.url or server.find():  # A report is no reason to start a server.
        try:
            with connected():
                Artifacts(found.name).timeline(goodput, image)
        except httpx.HTTPError as error:
            err.print(f"warning: the Prefect server did not take the artifact: {error}", style="yellow")
