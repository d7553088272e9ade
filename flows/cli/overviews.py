"""Printing how runs stand, for `status` and at the end of `pretrain`."""

import time
from collections.abc import Sequence

from flows.cli.chart import chart
from flows.cli.output import out, print_table
from trainflow.export_check import Check
from trainflow.lifecycle import tables
from trainflow.lifecycle.concerns import Urgency
from trainflow.lifecycle.triage import Finding, by_urgency, findings
from trainflow.runs.sweeps import labels

_LINEAGE = {"succeeds": "succeeds", "succeeded by": "succeeded_by"}
_MARKS = {Urgency.TROUBLE: "!", Urgency.WAIT: "~", Urgency.NOTE: "-"}
_STYLES = {Urgency.TROUBLE: "bold red", Urgency.WAIT: "bold yellow", Urgency.NOTE: "bold"}
_PACKAGES = "python", "torch", "jax", "transformers", "deepspeed"


def print_runs(runs: Sequence[tables.Overview]) -> None:
    """One run in full, or several side by side."""
    if len(runs) != 1:
        return print_list(runs)
    [run] = runs
    job = f" ({run['executor']} job {run['job_id']})" if run["job_id"] else ""
    state = tables.state_of(run, ", {}") + job + (f": {run['detail']}" if run["detail"] else "")
    state += f", as of {tables.clock(run['as_of'])}" if run.get("as_of") else ""
    out.print(f"{run['name']}: {state}", style="bold", soft_wrap=True)
    if facts := _facts(run):
        out.print(facts, soft_wrap=True)
    # A divergence is told under the curve.
    if found := [one for one in findings(runs) if one.label != "diverged"]:
        out.print()
        _print_findings(found)
    _print_training(run)
    for table in tables.history_table(runs), tables.attempts_table(runs), tables.checkpoints_table(runs):
        if table:
            out.print()
            print_table(table, ["class", "job", "pruned", "export", "saved"])
    if run["state"] != "finished" and (culprit := tables.last_culprit(run)):
        out.print(f"\n{culprit}", soft_wrap=True)
    places = {"folder": run["folder"], "store": run["store"]}
    for name, key in ("last upload", "url"), ("last export", "export_url"):
        if urls := [row[key] for row in run["checkpoints"] if row[key]]:
            places[name] = urls[-1]
    if checks := [row["check"] for row in run["checkpoints"] if row["check"]]:
        places["export"] = Check.from_json(checks[-1])
    places |= {name: run[key] for name, key in _LINEAGE.items() if run.get(key)}
    places |= {f"code/{code['number']}": _code(code) for code in run.get("code", ())}
    if packages := run.get("packages"):
        known = ", ".join(f"{name} {packages[name]}" for name in _PACKAGES if name in packages)
        places["packages"] = f"{known} ({len(packages)} in all, which --json gives)"
    out.print("".join(f"\n{name:<12} {place}" for name, place in places.items()), soft_wrap=True)
    return None


def print_list(runs: Sequence[tables.Overview]) -> None:
    """What needs attention, and then a row for each run."""
    runs = by_urgency(runs)
    if found := findings(runs, [Urgency.TROUBLE, Urgency.WAIT]):
        _print_findings(found)
        out.print()
    scores = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    print_table(
        tables.runs_table(runs), ["steps a second", *scores[:0:-1], "job", "why", "loss", "time left", *scores[:1]]
    )


def _print_findings(found: Sequence[Finding]) -> None:
    for one in found:
        out.print(f"{_MARKS[one.level]} {one.title}", style=_STYLES[one.level], soft_wrap=True)
        for line in one.lines:
            out.print(f"    {line}", soft_wrap=True)


def _facts(run: tables.Overview) -> str:
    now = run.get("as_of") or time.time()
    queue, hours = tables.queue_cells(run, now), tables.gpu_hours(run)
    facts = [
        labels({"": run["swept"]})[""] if run.get("swept") else "",
        f"launched {tables.age(time.time() - run['created'])} ago" if run.get("created") else "",
        hours and f"{hours} GPU-hours",
        queue["waited"] and f"has waited {queue['waited']}",
        queue["starts"] and f"should start {queue['starts']}",
    ]
    return ", ".join(filter(None, facts))


def _print_training(run: tables.Overview) -> None:
    if (training := run.get("training")) and training["step"] is not None:
        cells = tables.training_cells(run)
        steps = "/".join(str(step) for step in (training["step"], training["final_step"]) if step is not None)
        facts = [f"step {steps}", f"loss {cells['loss']}"]
        facts += [f"{cells['steps a second']} steps a second"] * bool(cells["steps a second"])
        facts += [f"{cells['time left']} left"] * bool(cells["time left"])
        if run["state"] == "running" and training["logged"]:
            facts.append(f"logged {tables.span(max(0, time.time() - training['logged']))} ago")
        out.print("\n" + ", ".join(facts), soft_wrap=True)
        for line in chart(training["curve"], min(out.width, 80), plain=out.options.ascii_only):
            out.print(line, soft_wrap=True)
    for warning in tables.training_warnings(run):
        out.print(f"\n{warning}", style="yellow", soft_wrap=True)


def _code(code: tables.Overview) -> str:
    beyond = ["a diff"] * code["has_diff"] + ["untracked files"] * bool(code["untracked"])
    commit = (
        f"commit {code['commit'][:12]} with {' and '.join(beyond) or 'no change'}" if code["commit"] else "no commit"
    )
    return f"{commit}, in {code['url']}"
