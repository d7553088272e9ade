"""Prints all that trainflow offers by name, as a JSON list. The test runs it on the release and on this checkout."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

from cyclopts import App

import flows.cli
from trainflow.config import Experiment

CALLS = {
    "flows.pretrain": ["pretrain"],
    "flows.publish": ["publish"],
    "flows.evaluate": ["evaluate"],
    "flows.test_parallel": ["test_parallel"],
    "flows.reconcile": ["reconcile"],
    "tasks.plan_shards": ["plan_shards"],
    "tasks.prepare_runs": ["plan_runs", "prepare_runs"],
    "tasks.submit_job": ["submit_job"],
    "tasks.upload": ["upload", "upload_export"],
    "tasks.convert": ["convert"],
    "tasks.sync_logs": ["sync_logs"],
    "tasks.prune": ["prune"],
    "tasks.credentials": ["Destination"],
    "trainflow.errors": ["FlowFailed"],
    "trainflow.runs.launch": ["Request", "decide"],
    "trainflow.store": ["load", "save", "exists"],
    "trainflow.shards.open_lm": None,
}


def calls():
    for module_name, names in CALLS.items():
        module = import_module(module_name)
        own = [name for name, one in vars(module).items() if getattr(one, "__module__", "") == module_name]
        for name in names or [name for name in own if not name.startswith("_")]:
            thing = getattr(module, name)
            parameters = inspect.signature(getattr(thing, "fn", thing)).parameters.values()
            if module_name.startswith("flows"):
                yield f"{module_name}.{name} is the flow {thing.name}"
            yield f"{module_name}.{name} needs {[one.name for one in parameters if one.default is one.empty]}"
            for place, one in enumerate(parameters):
                yield f"{module_name}.{name} takes {one.name}={one.default!r} {one.kind.name} {place}"


def flags():
    for command in flows.cli.COMMANDS:
        module = import_module(f"flows.cli.{command}")
        app = getattr(module, "_flags", None) or App(default_command=getattr(module, command))
        for argument in app.assemble_argument_collection():
            yield from (f"trainflow {command} {name}" for name in argument.names)


def config_keys():
    schema = Experiment.model_json_schema()
    # The trainer's section has a class of its own, which adds to the one that it had.
    earlier_names = {"Trainer": ["Program"]}
    for section in schema, *schema["$defs"].values():
        for title in section["title"], *earlier_names.get(section["title"], []):
            for key, field in section.get("properties", {}).items():
                yield f"config {title}.{key} = {field.get('default')}"


def variables():
    for package in "flows", "tasks", "trainflow":
        for path in Path(import_module(package).__file__).parent.rglob("*.py"):
            yield from re.findall(r"\bTRAINFLOW_[A-Z_]+", path.read_text())


if __name__ == "__main__":
    print(json.dumps(sorted({*calls(), *flags(), *config_keys(), *variables()})))
