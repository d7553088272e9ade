"""Overviews as rows of text, for the terminal and for the Prefect UI alike."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from trainflow.evaluations.metrics import headline, show
from trainflow.evaluations.scores import Score
from trainflow.export_check import Check
from trainflow.jobs.attempts import FAILURES
from trainflow.jobs.culprit import Culprit

Overview = Mapping[str, Any]
Table = list[dict[str, str]]

_CAME = {"from": "went on from", "init_from": "began with", "reproduce": "reproduces"}
_MOST_PACKAGES = 20


def runs_table(runs: Sequence[Overview]) -> Table:
    """A row for each run."""
    names = headline(name for run in runs for name in run["metrics"])
    namesakes = Counter(run["name"] for run in runs)
    return [
        {
            "run": run["name" if namesakes[run["name"]] == 1 else "folder"],
            "state": run["state"] + " (detached)" * run["detached"],
            "job": run["job_id"] or "",
            **training_cells(run),
            "uploaded": run["last_upload"]["checkpoint"] if run["last_upload"] else "unknown" * ("store_error" in run),
            **_cells(run["metrics"], names),
            "why": run["detail"] or _left_diverged(run),
        }
        for run in runs
    ]


def training_cells(run: Overview) -> dict[str, str]:
    """The step is the last that was logged while the trainer runs, and else that of the newest checkpoint."""
    training = run.get("training") or {}
    is_live = run["state"] == "running" and training.get("step") is not None
    steps = (training["step"], training["final_step"]) if is_live else (run["step"] or 0, run["final_step"])
    loss, speed, left = (training.get(key) for key in ("loss", "steps_per_second", "seconds_left"))
    return {
        "step": "/".join(str(step) for step in steps if step is not None),
        "loss": "" if loss is None else show(float(loss)),
        "steps a second": f"{speed:.3g}" if speed else "",
        "time left": "" if left is None else span(left),
    }


def training_warnings(run: Overview) -> list[str]:
    """Its last divergence and slowdown, and what keeps its loss from being read."""
    training = run.get("training") or {}
    last = [one["text"] for key in ("divergences", "slowdowns") for one in training.get(key, [])[-1:]]
    return [*last, f"The loss is not watched: {training['problem']}"] if training.get("problem") else last


def checkpoints_table(runs: Sequence[Overview]) -> Table:
    """A row for each checkpoint."""
    names = headline(name for run in runs for row in run["checkpoints"] for name in row["metrics"])
    return [
        {
            **_run_column(run, runs),
            "checkpoint": row["name"]
            + " (best)" * (row["name"] == run["best"])
            + " (set aside)" * ("set_aside" in row),
            "step": str(row["step"]),
            "saved": clock(row["saved"]),
            "converted": row["converted"],
            "export": Check.from_json(row["check"]).label if row["check"] else "",
            "uploaded": row["uploaded"],
            "evaluated": _evaluated(row["evaluations"]),
            "pruned": {True: "yes", False: "no", None: ""}[row["pruned"]],
            **_cells(row["metrics"], names),
        }
        for run in runs
        for row in run["checkpoints"]
    ]


def attempts_table(runs: Sequence[Overview]) -> Table:
    """A row for each start of the trainer."""
    return [
        {
            **_run_column(run, runs),
            "attempt": str(attempt["number"]),
            "job": attempt["job_id"],
            "started": clock(attempt["started"]),
            "took": span(attempt["ended"] - attempt["started"]) if attempt["ended"] else "",
            "from step": str(attempt["resume_step"] or 0),
            "to step": "" if attempt["last_step"] is None else str(attempt["last_step"]),
            "end": ": ".join(filter(None, [attempt["outcome"], attempt["detail"]])),
            "class": attempt["culprit"]["cause"] if "culprit" in attempt else "",
            "bad nodes": "; ".join(f"{node}: {why}" for node, why in attempt["bad_nodes"].items()),
        }
        for run in runs
        for attempt in run["attempts"]
    ]


def last_culprit(run: Overview) -> str:
    """Who made the last failed attempt fail, with its error or the stacks."""
    last: Overview = next((one for one in reversed(run["attempts"]) if one["outcome"] in FAILURES), {})
    return f"Attempt {last['number']}: {Culprit.from_json(last['culprit'])}" if "culprit" in last else ""


def history_table(runs: Sequence[Overview]) -> Table:
    """A row for each run or checkpoint that a run came from, oldest first, then for each change and move."""
    rows = []
    for run in runs:
        for one in reversed(run.get("lineage", [])):
            step = "" if one["step"] is None else f"@{one['step']}"
            what = f"{one['run']} {_CAME[one['how']]} {one['source']}{step}"
            rows.append({**_run_column(run, runs), "when": "", "at step": "", "history": what})
        events = [(one["time"], one["step"], one["differences"]) for one in run.get("changes", [])]
        events += [(one["time"], one["step"], [one["text"], *one["paths"]]) for one in run.get("moves", [])]
        events += [(one["time"], "", _package_lines(one)) for one in run.get("package_changes", [])]
        for when, step, lines in sorted(events, key=lambda event: event[0]):
            moment = {**_run_column(run, runs), "when": clock(when), "at step": str(step)}
            rows += [{**moment, "history": line} for line in lines]
    return rows


def _package_lines(change: Mapping[str, Any]) -> list[str]:
    shown, others = change["differences"][:_MOST_PACKAGES], change["differences"][_MOST_PACKAGES:]
    return [change["text"], *shown, *[f"and {len(others)} more, which --json gives"] * bool(others)]


def stored_runs_table(runs: Sequence[Overview]) -> Table:
    """A row for each run that `ls` has found, with the scores of its best checkpoint, or else of its last scored."""
    metrics = [_headline_metrics(run) for run in runs]
    names = headline(name for own in metrics for name in own)
    return [
        {
            "run": run["name"],
            "state": run["state"] or "",
            "as of": clock(run["as_of"]),
            "step": "/".join(str(step) for step in (run["step"] or 0, run["final_step"]) if step is not None),
            "checkpoints": str(len(run["checkpoints"])),
            "size": "over " * (not run["is_size_whole"]) + decimal(run["size"]),
            "damaged": ", ".join(name for row in run["checkpoints"] for name in row["damaged"]),
            "best": run["best"] or "",
            **_cells(own, names),
            "succeeded by": run.get("succeeded_by") or "",
        }
        for run, own in zip(runs, metrics, strict=True)
    ]


def stored_checkpoints_table(run: Overview) -> Table:
    """A row for each checkpoint that `ls` has found of a run."""
    names = headline(name for row in run["checkpoints"] for name in row["metrics"])
    return [
        {
            "checkpoint": row["name"] + " (best)" * (row["name"] == run["best"]) + " (set aside)" * row["set_aside"],
            "step": "" if row["step"] is None else str(row["step"]),
            "size": "" if row["size"] is None else decimal(row["size"]),
            "export": "" if row["export_size"] is None else decimal(row["export_size"]),
            "damaged": ", ".join(row["damaged"]),
            **_cells(row["metrics"], names),
        }
        for row in run["checkpoints"]
    ]


def _headline_metrics(run: Overview) -> Mapping[str, float | str]:
    scored = [row for row in run["checkpoints"] if row["metrics"] and not row["set_aside"]]
    return next((row["metrics"] for row in reversed(scored) if run["best"] in (None, row["name"])), {})


def scores_table(scores: Sequence[Score]) -> Table:
    """A row for each checkpoint, and a column for each metric."""
    names = headline((name for score in scores for name in score.named_metrics), most=12)
    several, rows = len({score.run for score in scores}) > 1, dict[object, list[Score]]()
    for score in scores:
        rows.setdefault((score.run, score.checkpoint), []).append(score)
    return [
        {
            **({"run": found[0].run} if several else {}),
            "checkpoint": found[0].checkpoint.origin or found[0].checkpoint.name,
            "step": str(found[0].checkpoint.step),
            **_cells({name: value for score in found for name, value in score.named_metrics.items()}, names),
            "evaluated": _evaluated({score.evaluation: score.state for score in found}),
        }
        for found in rows.values()
    ]


def without_empty_columns(table: Table) -> Table:
    """The table, less the columns that say nothing."""
    used = {name for row in table for name, cell in row.items() if cell}
    return [{name: cell for name, cell in row.items() if name in used} for row in table]


def clock(moment: float | None) -> str:
    """A moment in local time."""
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment)) if moment else ""


def span(seconds: float) -> str:
    """A length of time in its two largest units."""
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours >= 24:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes % 60} min" if hours else f"{minutes} min {int(seconds % 60)} s".removeprefix("0 min ")


def _left_diverged(run: Overview) -> str:
    last = (run.get("training") or {}).get("divergences", [])[-1:]
    return next((f"diverged: at step {one['first_bad']}" for one in last if one["action"] == "notify"), "")


def _run_column(run: Overview, runs: Sequence[Overview]) -> dict[str, str]:
    return {"run": run["name"]} if len(runs) > 1 else {}


def _cells(metrics: Mapping[str, float | str], names: Iterable[str]) -> dict[str, str]:
    return {name: show(float(metrics[name])) if name in metrics else "" for name in names}


def _evaluated(states: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {state}" for name, state in states.items() if state != "done") or "yes" * bool(states)
