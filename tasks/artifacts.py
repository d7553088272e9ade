"""What the Prefect UI shows of a flow's runs. Each artifact is updated in place, so weeks of them do not pile up."""

import base64
import json
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run

from tasks.await_checkpoint import Watch, fraction_done
from tasks.background import meanwhile
from trainflow.evaluations.scores import Score
from trainflow.jobs.folder import tail
from trainflow.runs import tables

_MOST_ROWS = 1000


class Board:
    """The artifacts of one flow run. `subject` ends their keys, so the UI lists a run's under one name."""

    def __init__(self, subject: str) -> None:
        self._subject, self._flow_run = re.sub("[^a-z0-9]+", "-", subject.lower()), flow_run.id and UUID(flow_run.id)
        self._shown: dict[str, tuple[UUID, Any]] = {}
        self._plotted: Sequence[Score] = ()

    def show(self, name: str, kind: str, data: Any, description: str) -> None:
        known, shown = self._shown.get(name, (None, None))
        if data == shown:
            return
        with get_client(sync_client=True) as client:
            if known:
                client.update_artifact(known, ArtifactUpdate(data=data))
            else:
                fields = {"key": f"{name}-{self._subject}", "type": kind, "description": description}
                new = ArtifactCreate.model_validate({**fields, "data": data, "flow_run_id": self._flow_run or None})
                known = client.create_artifact(new).id
        self._shown[name] = known, data

    def table(self, name: str, table: tables.Table, description: str) -> None:
        if table:
            self.show(name, "table", json.dumps(tables.without_empty_columns(table[-_MOST_ROWS:])), description)

    def picture(self, name: str, image: bytes, description: str, text: str = "") -> None:
        link = f"![{name}](data:image/png;base64,{base64.b64encode(image).decode()})"
        self.show(name, "markdown", f"{link}\n\n{text}".strip(), description)

    def scores(self, scores: Sequence[Score]) -> None:
        self.table("scores", tables.scores_table(scores), "What each checkpoint scored.")
        done = [score for score in scores if score.state == "done"]
        if len(done) != len(self._plotted) or any(a is not b for a, b in zip(done, self._plotted, strict=True)):
            from trainflow.evaluations.plot import plot_scores  # matplotlib takes a second to import.

            if image := plot_scores(done):
                self.picture("curves", image, "Each metric against steps.")
            self._plotted = done


@contextmanager
def showing(subject: str, draw: Callable[[Board], None]) -> Iterator[Board]:
    """Keep the artifacts fresh while the block runs: every few seconds at first, and later once a minute."""
    board, drawing, began = Board(subject), threading.Lock(), time.monotonic()

    def refresh() -> float:
        with drawing:
            started = time.monotonic()
            draw(board)
        return min(max(3, (started - began) / 100, 10 * (time.monotonic() - started)), 60)

    with meanwhile(refresh):
        yield board
    with suppress(Exception):  # A server that is down must not turn a finished run into a failed flow.
        refresh()


def draw_watch(board: Board, watch: Watch) -> None:
    ledgers = watch.ledgers
    runs = [ledger.overview() for ledger in ledgers]
    if any(ledger.run.final_step for ledger in ledgers):
        percent = round(100 * sum(map(fraction_done, ledgers)) / len(ledgers), 1)
        board.show("progress", "progress", percent, "How much of the plan is saved in checkpoints.")
    board.table("state", tables.runs_table(runs), "The job, and why it waits or ended.")
    board.table("checkpoints", tables.checkpoints_table(runs), "What has become of each checkpoint.")
    board.table("attempts", tables.attempts_table(runs), "Each start of the trainer, and why it ended.")
    board.scores([score for ledger in ledgers for score in watch.scoreboard.of(ledger.run)])
    log = ledgers[0].run.jobs.rank_log(len(ledgers[0].status.attempts), 0)
    if len(ledgers) == 1 and (text := tail(log, lines=50)[-(2**14) :]):
        board.show("output", "markdown", fenced(text), "The end of rank 0's log.")


def fenced(text: str) -> str:
    """Markdown in which the text stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
