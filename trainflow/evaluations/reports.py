"""A run's scores as files in its `reports` folder, which goes to the store with its logs."""

from trainflow.evaluations.scores import Score, as_csv, read_scores
from trainflow.records import read_if_there, write_atomically, write_record
from trainflow.runs.run import Run
from trainflow.runs.sweeps import swept_values


def write_scores(run: Run) -> list[Score]:
    """Bring the files up to date with what every flow has scored, and return that."""
    scores, record = read_scores([run])[run.folder], run.reports / "evaluations.json"
    swept = swept_values(run) if scores else {}
    document = {"scores": [score.to_json() for score in scores], **({"swept": swept} if swept else {})}
    # With none, an earlier release's may still list someone else's checkpoint.
    if (read_if_there(record) or {"scores": []}) == document:
        return scores
    from trainflow.evaluations.plot import plot_scores  # matplotlib takes a second to import.

    write_atomically(run.reports / "evaluations.csv", as_csv(scores, {run.name: swept}).encode(errors="replace"))
    set_aside = run.scanner().aside.set_aside()
    if picture := plot_scores([score for score in scores if score.checkpoint.name not in set_aside]):
        write_atomically(run.reports / "evaluations.png", picture)
    write_record(record, document)  # Last, since it stands for all three.
    return scores
