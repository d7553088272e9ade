"""`trainflow server`."""

from typing import Literal

from flows.cli.output import JsonFlag, emit, out


def server(action: Literal["start", "stop", "status"], /, *, json: JsonFlag = False) -> int:
    """Start, stop or show the local Prefect server, which flows use when PREFECT_API_URL is not set.

    Parameters
    ----------
    action
        What to do. Stopping the server stops no job. `status` exits with 1 when it is not running.
    """
    from flows import server as local

    if action == "stop":
        local.stop()
    running = local.start() if action == "start" else local.find()
    if json:
        emit({"running": bool(running), "url": running and running.url, "password_file": local.password_file()})
    elif running:
        out.print(f"The Prefect UI is at {running.url}. Its password is in {local.password_file()}.", soft_wrap=True)
    else:
        out.print("The local Prefect server is not running.")
    return 1 if action == "status" and not running else 0
