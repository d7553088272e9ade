"""Overviews as rows of text, for the terminal and for the Prefect UI alike."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from trainflow.evaluations.metrics import headline, show
from trainflow.evaluations.scores import Score
from trainflow.export_check import Check
from trainflow.jobs.attempts import FAILURES
from trainflow.jobs.culprit import Culprit
from trainflow.runs.sweeps import Swept, column_names, keys_of, value_text

Overview = Mapping[str, Any]
Table = list[dict[str, str]]

_CAME = {"from": "went on from", "init_from": "began with", "reproduce": "reproduces"}
_OF_A_CHECKPOINT = "run", "checkpoint", "step", "saved", "converted", "export", "uploaded", "evaluated", "pruned"
_MOST_PACKAGES, _MOST_NAMES = 20, 5


def runs_table(runs: Sequence[Overview]) -> Table:
    """A row for each run."""
    names, now = headline(name for run in runs for name in run["metrics"]), time.time()
    rows = [
        {
            "state": state_of(run),
            "job": run["job_id"] or "",
            "age": age(now - run["created"]) if run.get("created") else "",
            "GPU-hours": gpu_hours(run),
            **queue_cells(run, now),
            **training_cells(run),
            "uploaded": run["last_upload"]["checkpoint"] if run["last_upload"] else "unknown" * ("store_error" in run),
            **_scored_cells(run, names),
            "why": _left_diverged(run) if run.get("attention") else run["detail"] or _left_diverged(run),
        }
        for run in runs
    ]
    swept = _swept_cells(runs, taken={"run", *(rows[0] if rows else ())})
    return [{"run": label, **values, **row} for label, values, row in zip(run_labels(runs), swept, rows, strict=True)]


def run_labels(runs: Sequence[Overview]) -> list[str]:
    """Each one's name, or its folder where two have one name."""
    namesakes = Counter(run["name"] for run in runs)
    return [run["name" if namesakes[run["name"]] == 1 else "folder"] for run in runs]


def state_of(run: Overview, aside: str = " ({})") -> str:
    """A live run that no flow looks after is not plainly running."""
    is_alone = run.get("watched") is False and run["state"] != "new"
    how = "detached" if run["detached"] else "no flow" if is_alone else ""
    return f"{run['state']}{how and aside.format(how)}"


def gpu_hours(run: Overview) -> str:
    hours = run.get("gpu_hours")
    return "" if not hours else f"{hours:,.0f}" if hours >= 100 else f"{hours:.1f}"


def queue_cells(run: Overview, now: float) -> dict[str, str]:
    queue = run.get("queue") or {}
    start, now = queue.get("expected_start"), run.get("as_of") or now
    return {
        "waited": age(now - queue["since"]) if queue else "",
        "starts": f"in {age(start - now)}" if start and start > now else "",
    }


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
    swept = _swept_cells(runs if runs[1:] else [{}] * len(runs), taken={*_OF_A_CHECKPOINT, *names})
    return [
        {
            **_run_column(run, runs),
            **values,
            "checkpoint": _checkpoint_label(row, run),
            "step": str(row["step"]),
            "saved": clock(row["saved"]),
            "converted": row["converted"],
            "export": Check.from_json(row["check"]).label if row["check"] else "",
            "uploaded": row["uploaded"],
            "evaluated": _evaluated(row["evaluations"]),
            "pruned": {True: "yes", False: "no", None: ""}[row["pruned"]],
            **_cells(row["metrics"], names),
        }
        for run, values in zip(runs, swept, strict=True)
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
            "damaged": ", ".join(name for row in (*run["checkpoints"], *run["thinned"]) for name in row["damaged"]),
            "best": run["best"] or "",
            **_cells(own, names),
            "succeeded by": run.get("succeeded_by") or "",
        }
        for run, own in zip(runs, metrics, strict=True)
    ]


def stored_checkpoints_table(run: Overview) -> Table:
    """A row for each checkpoint that `ls` has found of a run, and for each of which only the export is left."""
    rows = sorted([*run["checkpoints"], *run["thinned"]], key=lambda row: (row["step"] is not None, row["step"] or 0))
    names = headline(name for row in rows for name in row["metrics"])
    return [
        {
            "checkpoint": _checkpoint_label(row, run),
            "step": "" if row["step"] is None else str(row["step"]),
            "size": "thinned" if row in run["thinned"] else "" if row["size"] is None else decimal(row["size"]),
            "export": "" if row["export_size"] is None else decimal(row["export_size"]),
            "damaged": ", ".join(row["damaged"]),
            **_cells(row["metrics"], names),
        }
        for row in rows
    ]


def _checkpoint_label(row: Overview, run: Overview) -> str:
    notes = {
        "best": row["name"] == run["best"],
        "pinned": row.get("pinned"),
        "starts a run": row.get("starts_a_run"),
        "set aside": "set_aside" in row and row["set_aside"] is not False,
    }
    return " ".join([row["name"], *(f"({note})" for note, applies in notes.items() if applies)])


def _headline_metrics(run: Overview) -> Mapping[str, float | str]:
    scored = [row for row in run["checkpoints"] if row["metrics"] and not row["set_aside"]]
    return next((row["metrics"] for row in reversed(scored) if run["best"] in (None, row["name"])), {})


def scores_table(scores: Sequence[Score], swept: Mapping[str, Swept] | None = None) -> Table:
    """A row for each checkpoint, and a column for each metric. `swept` has the values of a sweep's members, by name."""
    names = headline((name for score in scores for name in score.named_metrics), most=12)
    several, rows = len({score.run for score in scores}) > 1, dict[object, list[Score]]()
    for score in scores:
        rows.setdefault((score.run, score.checkpoint), []).append(score)
    members = [{"swept": (swept or {}).get(found[0].run) if several else None} for found in rows.values()]
    values = _swept_cells(members, taken={*_OF_A_CHECKPOINT, *names})
    return [
        {
            **({"run": found[0].run} if several else {}),
            **own,
            "checkpoint": found[0].checkpoint.origin or found[0].checkpoint.name,
            "step": str(found[0].checkpoint.step),
            **_cells({name: value for score in found for name, value in score.named_metrics.items()}, names),
            "evaluated": _evaluated({score.evaluation: score.state for score in found}),
        }
        for found, own in zip(rows.values(), values, strict=True)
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


def age(seconds: float) -> str:
    """A length of time in one unit."""
    for unit, size, least in ("d", 86400, 3), ("h", 3600, 2), ("min", 60, 1):
        if seconds >= least * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def some_of(names: Sequence[str]) -> str:
    """The first few, and how many more."""
    shown, others = names[:_MOST_NAMES], names[_MOST_NAMES:]
    return ", ".join(shown) + (f" and {len(others)} more" if others else "")


def _swept_cells(runs: Sequence[Overview], taken: Collection[str]) -> list[dict[str, str]]:
    """A column for each key, or one for them all where several sweeps would make the table too wide."""
    members = [run.get("swept") or {} for run in runs]
    names = column_names(keys_of(members), taken)
    if len({tuple(values) for values in members if values}) > 1 and len(names) > 3:
        return [{"swept": ", ".join(f"{names[key]}={value_text(one[key])}" for key in one)} for one in members]
    return [{name: value_text(one[key]) if key in one else "" for key, name in names.items()} for one in members]


def _scored_cells(run: Overview, names: Sequence[str]) -> dict[str, str]:
    """A run's latest scores are seldom of its latest step, so each has its own."""
    steps = run.get("metric_steps", {})
    return {
        name: f"{cell} @{steps[name]}" if name in steps else cell
        for name, cell in _cells(run["metrics"], names).items()
    }


def _left_diverged(run: Overview) -> str:
    last = (run.get("training") or {}).get("divergences", [])[-1:]
    return next((f"diverged: at step {one['first_bad']}" for one in last if one["action"] == "notify"), "")


def _run_column(run: Overview, runs: Sequence[Overview]) -> dict[str, str]:
    return {"run": run["name"]} if len(runs) > 1 else {}


def _cells(metrics: Mapping[str, float | str], names: Iterable[str]) -> dict[str, str]:
    return {name: show(float(metrics[name])) if name in metrics else "" for name in names}


def _evaluated(states: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {state}" for name, state in states.items() if state != "done") or "yes" * bool(states)
