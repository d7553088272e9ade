"""A run's scores as files in its `reports` folder, which goes to the store with its logs."""

from collections.abc import Sequence

from trainflow.evaluations.scores import Score, as_csv
from trainflow.records import write_atomically, write_record
from trainflow.runs.run import Run


def write_scores(run: Run, scores: Sequence[Score]) -> None:
    if not scores:
        return
    from trainflow.evaluations.plot import plot_scores  # matplotlib takes a second to import.

    write_record(run.reports / "evaluations.json", {"scores": [score.to_json() for score in scores]})
    write_atomically(run.reports / "evaluations.csv", as_csv(scores).encode(errors="replace"))
    if picture := plot_scores(scores):
        write_atomically(run.reports / "evaluations.png", picture)
