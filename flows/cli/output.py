"""The terminal. Results go to standard output; progress, logs and errors go to standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from trainflow.errors import TrainflowError

if TYPE_CHECKING:
    from rich.progress import Progress

# Without markup, a user's `[bold]` or `[/x]` stays text. Style with `Text` or `style=`.
out = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON document.")]


def emit(document: Any) -> None:
    """Print the one JSON document of a `--json` command."""
    print(json.dumps(document, indent=1, default=str))


def report(error: TrainflowError) -> None:
    err.print(Text.assemble(("error: ", "bold red"), str(error)))


def progress() -> "Progress":
    """Progress bars that leave nothing behind, and draw nothing where no one is watching."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False)


class TerminalHandler(logging.Handler):
    """Our own log lines. Prefect's account of each state change stays in its UI."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("trainflow") or "prefect" not in PurePath(record.pathname).parts[-5:-1]:
            style = "red" if record.levelno >= logging.ERROR else "yellow" if record.levelno >= logging.WARNING else ""
            clock = time.strftime("%H:%M:%S ", time.localtime(record.created))
            err.print(Text.assemble((clock, "dim"), (record.getMessage(), style)))


@contextmanager
def terminal() -> Iterator[None]:
    """Show log lines as plain timed lines."""
    handler, root = TerminalHandler(logging.INFO), logging.getLogger()
    # Prefect leaves the root logger alone only if it finds a handler there that has a formatter and a public name.
    handler.setFormatter(logging.Formatter())
    previous, root.handlers = root.handlers, [handler]
    logging.getLogger("trainflow").setLevel(logging.INFO)
    try:
        yield
    finally:
        root.handlers = previous
