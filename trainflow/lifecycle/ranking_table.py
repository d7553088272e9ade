"""A ranking as one wide table: in full as CSV and JSON, and rounded as Markdown and for a terminal."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from trainflow.evaluations.metrics import show, strict
from trainflow.evaluations.scores import as_text, swept_cells
from trainflow.jobs.watch import Phase
from trainflow.lifecycle.contenders import RankedRun, Ranking
from trainflow.lifecycle.ranking import TRAINING_LOSS
from trainflow.runs.sweeps import column_names, keys_of, value_text

_LOSS_STEP = "training_loss_step"
_OWN_COLUMNS = "rank", "run", "step", TRAINING_LOSS, _LOSS_STEP, "state", "note"
_DIGITS, _MOST_DIGITS = 4, 17
# Inside a word, an underscore is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def caption(ranking: Ranking) -> str:
    order = "lowest" if ranking.criterion.mode == "min" else "highest"
    return f"Ranked by {ranking.criterion.metric} at step {ranking.step}, {order} first."


def metrics_of(ranking: Ranking) -> list[str]:
    """The one that ranks comes first, and otherwise the training loss comes last."""
    names = keys_of(row.values for row in ranking.rows)
    return sorted(names, key=lambda name: (name != ranking.criterion.metric, name == TRAINING_LOSS))


def ranking_json(ranking: Ranking) -> dict[str, Any]:
    def of_row(row: RankedRun) -> dict[str, Any]:
        scores = strict(row.values)
        loss = {TRAINING_LOSS: scores.pop(TRAINING_LOSS, None), _LOSS_STEP: row.loss_step}
        about = {"rank": row.rank, "name": row.name, "state": str(row.phase), "swept": row.swept}
        return {**about, "scores": scores, **loss, "note": row.note or None}

    chosen = {"metric": ranking.criterion.metric, "mode": ranking.criterion.mode, "step": ranking.step}
    return {**chosen, "runs": list(map(of_row, ranking.rows))}


def ranking_csv(ranking: Ranking) -> str:
    """Nothing is rounded."""
    text, metrics, swept = io.StringIO(), metrics_of(ranking), _swept_columns(ranking)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_text, ["rank", "run", *swept.values(), "step", *metrics, _LOSS_STEP, "state", "note"]))
    for row in ranking.rows:
        about = row.rank, as_text(row.name), *swept_cells(row.swept, swept)
        values = map(strict(row.values).get, metrics)
        writer.writerow([*about, ranking.step, *values, row.loss_step, row.phase, as_text(row.note)])
    return text.getvalue()


def rounded_table(ranking: Ranking, metrics: Sequence[str]) -> list[dict[str, str]]:
    """With these of its metrics. A column that would say nothing is left out."""
    rows = ranking.rows
    columns = {"rank": [str(row.rank or "") for row in rows], "run": [row.name for row in rows]}
    for key, name in _swept_columns(ranking).items():
        columns[name] = [value_text(row.swept[key]) for row in rows]
    for name in metrics:
        columns[name] = rounded([row.values.get(name) for row in rows], apart=name == ranking.criterion.metric)
    if TRAINING_LOSS in metrics and any(row.loss_step not in {None, ranking.step} for row in rows):
        columns[_LOSS_STEP] = ["" if row.loss_step is None else str(row.loss_step) for row in rows]
    if any(notes := list(map(_note, rows))):
        columns["note"] = notes
    return [{_one_line(name): _one_line(cells[n]) for name, cells in columns.items()} for n in range(len(rows))]


def ranking_markdown(ranking: Ranking) -> str:
    """The best value is bold."""
    metrics = metrics_of(ranking)
    table = rounded_table(ranking, metrics)
    numeric = {"rank", _LOSS_STEP, *map(_one_line, metrics)}
    lines = [list(map(escaped, table[0])), ["--:" if name in numeric else "---" for name in table[0]]]
    for row, cells in zip(ranking.rows, table, strict=True):
        best = _one_line(ranking.criterion.metric) if row.rank == 1 else None
        lines.append([f"**{cell}**" if name == best else escaped(cell) for name, cell in cells.items()])
    return "".join([f"{escaped(_one_line(caption(ranking)))}\n\n", *(f"| {' | '.join(line)} |\n" for line in lines)])


def rounded(values: Sequence[float | None], *, apart: bool = False) -> list[str]:
    """One column, in which all have the same decimals. `apart` adds digits until values that differ read so."""
    finite = {value for value in values if value is not None and math.isfinite(value)}
    forms = (_form(finite, digits) for digits in range(_DIGITS, _MOST_DIGITS + 1))
    form = next((one for one in forms if not apart or len({_rounded(v, one) for v in finite}) == len(finite)), ".17g")
    return ["" if value is None else _rounded(value, form) for value in values]


def escaped(text: str) -> str:
    """For a cell of a Markdown table, in which it stays text."""
    return _MARKUP.sub(r"\\\g<0>", text)


def _form(values: set[float], digits: int) -> str:
    """The decimals suit the smallest, so that one loss that has blown up takes no digits from the others."""
    if all(value.is_integer() for value in values):
        return ".0f"
    smallest = min(abs(value) for value in values if value)
    if smallest < 1e-4:
        return f".{digits - 1}e"
    return f".{max(0, digits - 1 - math.floor(math.log10(smallest)))}f"


def _rounded(value: float, form: str) -> str:
    if not math.isfinite(value):
        return show(value)
    is_huge = abs(value) >= 1e9 and form.endswith("f")
    return format(value, f".{_DIGITS - 1}e" if is_huge else form)


def _swept_columns(ranking: Ranking) -> dict[str, str]:
    return column_names(ranking.rows[0].swept, taken={*_OWN_COLUMNS, *metrics_of(ranking)})


def _note(row: RankedRun) -> str:
    return ": ".join(filter(None, ["" if row.phase is Phase.FINISHED else str(row.phase), row.note]))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
