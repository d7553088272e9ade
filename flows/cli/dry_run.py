"""`trainflow pretrain --dry-run`."""

from typing import Any

from flows.cli.output import emit, err, out
from flows.cli.plan import print_plan
from trainflow.config.document import dump_document
from trainflow.jobs.submit import preview
from trainflow.jobs.work import executor_of
from trainflow.records import FORMAT, is_on_record, read_record
from trainflow.runs.changing import revised_plan
from trainflow.runs.code import last_copy
from trainflow.runs.launch import Action, Decision, Launch
from trainflow.runs.preparing import inherited_plan
from trainflow.runs.training import training_work
from trainflow.shards import make_plan

_WOULD = {
    Action.SUBMIT: "would be submitted",
    Action.RESUBMIT: "would be submitted, with the code as it is now",
    Action.REPLACE: "would be stopped, and submitted with the code as it is now",
    Action.ATTACH: "would get no new job",
}


def print_dry_run(decision: Decision, as_json: bool) -> None:
    plans: dict[object, Any] = {}
    runs = [_describe(launch, plans) for launch in decision.launches]
    submitted = [launch for launch in decision.launches if launch.action is not Action.ATTACH]
    code = [last_copy(one.run.folder) or one.run.folder / "code" / "1" for one in submitted]
    scripts = preview(
        [
            (training_work(one.run, copy, one.status.attempts), one.status)
            for one, copy in zip(submitted, code, strict=True)
        ]
    )
    for warning in decision.warnings:
        err.print(f"warning: {warning}", style="yellow")
    if as_json:
        return emit({"runs": runs, "scripts": scripts})
    for place, (launch, run) in enumerate(zip(decision.launches, runs, strict=True)):
        _section(f"The config of {run['name']}", dump_document(run["config"]))
        if run["plan"] and not any(run["plan"] is other["plan"] for other in runs[:place]):
            print_plan(run["plan"])
        places = "".join(f"{name:<12} {value}\n" for name, value in run["destinations"].items())
        verdict = f"It is {launch.status}, and {_WOULD[launch.action]}. The executor is {run['executor']}."
        if run["changes"]:
            _section(f"What would change in {run['name']}", "\n".join(run["changes"]))
        if run["init_from"]:
            verdict += f" It is to begin with {run['init_from']}. `trainflow doctor` checks that that is there."
        _section(f"The destinations of {run['name']}", f"{places}\n{verdict}")
    for script in scripts:
        _section("The batch script (its token is random)", script)
    out.print("This was a dry run. Nothing was written or submitted.")
    return None


def _describe(launch: Launch, plans: dict[object, Any]) -> dict[str, Any]:
    run, experiment = launch.run, launch.run.experiment
    plan = {"format": FORMAT, **read_record(run.plan_file)} if is_on_record(run.plan_file) else inherited_plan(run)
    if (changes := launch.changes) and (changes.extends or changes.replans):
        step = max((one.step for one in run.scanner().complete(ended=True)), default=0)
        plan = revised_plan(run, step, replans=changes.replans)
    if not plan and experiment.data:
        key = experiment.data, run.world_size
        plan = plans[key] = plans.get(key) or make_plan(*key).to_json()
    places = {"folder": run.folder, "checkpoints": experiment.checkpoint_dir, "store": run.store_url}
    places |= {"exports": run.folder / "exports"} if experiment.checkpoints.convert else {}
    about: dict[str, Any] = {
        "state": launch.status.phase,
        "action": launch.action,
        "executor": executor_of(experiment.resources),
    }
    about |= {"changes": changes.lines if changes else [], "init_from": launch.init and str(launch.init)}
    return {"name": run.name, **about, "config": experiment.resolved(), "plan": plan, "destinations": places}


def _section(title: str, text: str) -> None:
    out.print(title, style="bold")
    out.print(text.rstrip() + "\n", soft_wrap=True)
