"""Account for a run's time, in its folder and in the Prefect UI."""

import httpx

from tasks.artifacts import Board
from tasks.await_checkpoint import Watch
from tasks.background import log
from trainflow.errors import TrainflowError
from trainflow.runs.goodput import Goodput, measure


def report_run(watch: Watch, board: Board) -> None:
    """For a flow of one run. A sweep's would take seconds each: `trainflow report` draws those that are wanted."""
    for ledger in watch.ledgers:
        ledger.rescan()
    if len(watch.ledgers) == 1 and (ledger := watch.ledgers[0]).status.attempts and not ledger.problem:
        from trainflow.runs.report import write_report  # matplotlib takes a second to import.

        try:
            goodput = measure(ledger.run, ledger.status)
            show_report(board, goodput, write_report(ledger.run, goodput, watch.scoreboard.of(ledger.run)))
        except (TrainflowError, OSError, httpx.HTTPError) as error:
            log.warning("%s: its report is missing. %s", ledger.run.name, error)


def show_report(board: Board, goodput: Goodput, image: bytes) -> None:
    from trainflow.runs.report import findings, goodput_table

    board.picture("timeline", image, "Each attempt, and the evaluation curves.", "\n\n".join(findings(goodput)))
    board.table("goodput", goodput_table(goodput), "Where the wall time went.")
