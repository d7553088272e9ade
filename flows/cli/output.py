"""The terminal. Results go to standard output; progress, logs and errors go to standard error."""

import json
import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from trainflow.errors import FlowFailed, TrainflowError, TransientError
from trainflow.progress import Once

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class _Results(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # The command ends, as it does after a plain `print`.


class _Messages(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # The work goes on with nobody reading.


# Without markup, a user's `[bold]` or `[/x]` stays text. Style with `Text` or `style=`.
out = _Results(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
err = _Messages(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON document.")]
SetFlag = Annotated[
    tuple[str, ...],
    Parameter(name="--set", consume_multiple=False, help="Change a setting, as KEY=VALUE. May be repeated."),
]
RunArgument = Annotated[
    str, Parameter(name="RUN", help="A config file, a run's folder, a name, a signature or a job id.")
]
RunOrUrl = Annotated[
    str, Parameter(name="RUN", help="A config file, a run's folder, a name, a signature, a job id, or URL/NAME.")
]

_SENTENCE = 30
"""A longer cell may be broken between its words."""
_STYLES = dict.fromkeys(
    ["failed", "crashed", "hung", "changed", "damaged", "stopped early", "diverged", "NaN"], "red"
) | {"finished": "green"}


def emit(document: Any) -> None:
    """Print the one JSON document of a `--json` command."""
    print(json.dumps(document, indent=1, default=str))


def report(error: TrainflowError) -> None:
    """Print an error, with no traceback."""
    err.print(Text.assemble(("error: ", "bold red"), str(error)))


def progress() -> "Progress":
    """Progress bars that leave nothing behind, and draw nothing where no one is watching."""
    from rich.progress import Progress

    from flows.cli.bars import columns

    return Progress(*columns(), console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False)


def print_table(table: Sequence[Mapping[str, str]], dispensable: Sequence[str] = ()) -> None:
    """Print rows of text, without the columns that are empty. Only long sentences are broken over lines.

    Where a terminal is too narrow, the `dispensable` columns are left out, the first one first.
    """
    from rich import box
    from rich.segment import Segments
    from rich.table import Column, Table

    from trainflow.lifecycle.tables import without_empty_columns

    if not (rows := without_empty_columns([dict(row) for row in table])):
        return
    # A metric's name breaks after the evaluation's, which keeps its column narrow.
    heads = {name: name.replace("/", "/\n", 1) for name in rows[0]}
    widths = {name: _widths(head, [row[name] for row in rows]) for name, head in heads.items()}
    fitted = _fit(widths, out.width, dispensable if out.is_terminal else ())
    columns = [Column(Text(heads[name]), width=width, overflow="fold") for name, width in fitted.items()]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        drawn.add_row(*(Text(row[name], style=_STYLES.get(row[name].partition(":")[0], "")) for name in fitted))
    out.print(Segments(out.render(drawn, out.options.update_width(_total(fitted.values())))), crop=False)
    if left_out := [name for name in heads if name not in fitted]:
        out.print(f"A wider terminal also shows: {', '.join(left_out)}.", style="dim")


def _widths(head: str, cells: Sequence[str]) -> tuple[int, int]:
    """A column's least width, and the one at which nothing of it is broken."""
    of_head = max(map(cell_len, head.split()), default=0)
    lines = [line for cell in cells for line in cell.split("\n")]
    least = max(min(cell_len(line), _SENTENCE) if " " in line else cell_len(line) for line in lines)
    return max(of_head, least), max(map(cell_len, [*head.split("\n"), *lines]))


def _fit(widths: Mapping[str, tuple[int, int]], room: int, dispensable: Sequence[str]) -> dict[str, int]:
    fitted = {name: least for name, (least, _) in widths.items()}
    for name in dispensable:
        if _total(fitted.values()) > room:
            fitted.pop(name, None)
    for name in fitted:
        fitted[name] = min(widths[name][1], fitted[name] + max(0, room - _total(fitted.values())))
    return fitted


def _total(widths: Collection[int]) -> int:
    return sum(widths) + 2 * (len(widths) - 1)


class TerminalHandler(logging.Handler):
    """Our own log lines, and progress bars. Prefect's account of each state change stays in its UI."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if moved := getattr(record, "progress", None):
            self._move(record.msg, *moved)
        elif record.levelno >= logging.INFO and (
            record.name.startswith("trainflow") or "prefect" not in PurePath(record.pathname).parts[-5:-1]
        ):
            style = "red" if record.levelno >= logging.ERROR else "yellow" if record.levelno >= logging.WARNING else ""
            clock = time.strftime("%H:%M:%S ", time.localtime(record.created))
            text = record.getMessage().replace("\n", "\n" + " " * len(clock))
            err.print(
                Text.assemble((clock, "dim"), (text, style or ("cyan" if record.name == "trainflow.output" else "")))
            )

    def _move(self, name: str, done: float, total: float, in_bytes: bool) -> None:
        if not self._bars:
            self._bars = progress()
            self._bars.start()
        if done < total and name not in self._tasks:
            self._tasks[name] = self._bars.add_task(name, completed=int(done), total=total, in_bytes=in_bytes)
        if done < total:
            self._bars.update(self._tasks[name], completed=done, total=total)
        elif name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))

    def clear_bars(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars, self._tasks = None, {}


@contextmanager
def terminal() -> Iterator[None]:
    """Show log lines as plain timed lines."""
    handler, root = TerminalHandler(), logging.getLogger()
    # Prefect leaves the root logger alone only if it finds a handler there that has a formatter and a public name.
    handler.setFormatter(logging.Formatter())
    handler.addFilter(Once())
    previous, root.handlers = root.handlers, [handler]
    logging.getLogger("trainflow").setLevel(logging.INFO)
    logging.getLogger("trainflow.progress").setLevel(logging.DEBUG if err.is_terminal else logging.INFO)
    try:
        yield
    finally:
        handler.clear_bars()
        root.handlers = previous


def run_flow(call: Callable[[], Any], show: Callable[[Any], None], as_json: bool) -> None:
    """Call a flow, and print its summary, also where it failed or was cancelled."""

    def finish(summary: Any) -> None:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, TerminalHandler):
                handler.clear_bars()
        if summary is not None:
            (emit if as_json else show)(summary)

    try:
        finish(call())
    except FlowFailed as failure:
        finish(failure.summary)
        raise
    except TrainflowError:
        raise
    except Exception as error:
        from httpx import TransportError  # Prefect's client uses it, and the store's does not.

        if not (cause := next((one for one in (error, error.__cause__) if isinstance(one, TransportError)), None)):
            raise
        server = f"The Prefect server at {cause.request.url.netloc.decode()} does not answer ({cause})"
        raise TransientError(f"{server}. Run this again once it does: no finished work is repeated.") from None
