"""A stored run's settings at this site: made for a launch that has only its URL, and compared with a launch's own."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.advice import option
from trainflow.config.document import dump_document, parse_document
from trainflow.config.experiment import Experiment
from trainflow.config.signature import differences, identity_without_secrets
from trainflow.errors import InputError
from trainflow.records import FORMAT
from trainflow.runs.run import PLAN, stored_experiment
from trainflow.shards.manifest import read_manifest
from trainflow.stored.sites import Sites, move_source, rebased, without_places
from trainflow.stored.stored_run import StoredRun


@dataclass(frozen=True)
class Comparison:
    """Of the settings that a run has trained with, and those that it is to go on with."""

    accepted: Experiment
    """The former, with each path as it is here."""
    paths: list[str]
    """A line for each setting that has only moved."""
    changes: list[str]
    plan: dict[str, Any] | None = None
    """Its plan, where the shards are somewhere else now."""


def experiment_here(run: StoredRun, name: str, overrides: Sequence[str], *, keeps_its_code: bool) -> Experiment:
    """In `runs/NAME` of the current folder, which also stands in for a project folder that this site lacks.

    Where it `keeps_its_code`, or its source is not here, `code.root` is its own stored copy.
    """
    old = run.last_experiment()
    settings, is_project_here = old.resolved(), disk.is_dir(old.config_dir)
    is_outside = not old.checkpoint_dir.is_relative_to(old.run_dir)
    if is_outside:
        settings["checkpoints"]["dir"] = None
    defaults = [f"run_dir={json.dumps(f'runs/{name}', ensure_ascii=False)}", *["config_dir=."] * (not is_project_here)]
    places = _read(settings, run.url, [*defaults, *overrides])
    roots = [(old.run_dir, places.run_dir), (old.config_dir, places.config_dir)]
    settings = rebased(settings, [(old.checkpoint_dir, places.checkpoint_dir)] * is_outside + roots)
    settings["store"] |= {"url": run.store_url, "credentials": None}  # As it has just been read.
    has_source = is_project_here and disk.is_dir(old.code.root) and not old.code.root.is_relative_to(old.run_dir)
    if (number := last_code(run)) and (keeps_its_code or not has_source):
        settings["code"]["root"] = str(places.run_dir / "code" / number)
    elif not has_source and not any(one.strip().startswith("code.root") for one in overrides):
        raise InputError(
            f"{run.url} has no copy of its code. Name a folder that has it, with {option('--set', 'code.root=FOLDER')}."
        )
    return _read(settings, run.url, overrides)


def last_code(run: StoredRun) -> str | None:
    """The number of the copy that its last job started in, if the store has that."""
    records = run.require_records()
    specs = (records.files[f"jobs/submission-{number}.json"]["spec"] for number in records.numbers("jobs/submission-"))
    used = [Path(spec["work_dir"]).name for spec in specs if spec["work_dir"]]
    number = used[-1] if used else max(records.code, key=int, default=None)
    return number if number in records.code else None


def compare(run: StoredRun, new: Experiment, *, has_moved: bool, needs_data: bool = True) -> Comparison:
    """Unless it `has_moved`, another path is another setting."""
    old = run.accepted_experiment()
    settings, wanted, plan = old.resolved(), new.resolved(), None
    if has_moved:
        sites = Sites(old, new)
        settings |= {key: sites.moved(settings[key], wanted[key]) for key in ("trainer", "init_from")}
        plan = _move_data(run, settings, new, sites, needs_data) if old.data and new.data else None
    settings |= {key: wanted[key] for key in ("run_dir", "config_dir", "code", "store")}
    settings["checkpoints"]["dir"] = wanted["checkpoints"]["dir"]
    accepted = _read(settings, run.url)
    return Comparison(accepted, differences(old, accepted), differences(accepted, new), plan)


def likeness(experiment: Experiment) -> str:
    """Equal for the same member of a sweep at two sites, whose signatures differ by its paths or its secrets."""
    settings = identity_without_secrets(experiment)
    return json.dumps({key: without_places(value) for key, value in settings.items()}, sort_keys=True)


def stored_plan(run: StoredRun) -> dict[str, Any] | None:
    """The one that it has now."""
    records = run.require_records()
    key = records.plans.get(plan_path(run))
    return {"format": FORMAT, **plan} if key and (plan := run.store.record(key)) else None


def plan_path(run: StoredRun) -> str:
    """That of the file which `plan.json` is, or is a link to."""
    records = run.require_records()
    return f"changes/{name}" if (name := records.files[records.accepted_in].get("plan")) else PLAN


def _move_data(
    run: StoredRun, settings: dict[str, Any], new: Experiment, sites: Sites, needs_data: bool
) -> dict[str, Any] | None:
    """A manifest has only moved if it lists the shards of the plan, each with the same count."""
    assert new.data
    records = run.require_records()
    since = records.files[records.accepted_in].get("planned_from", 0)
    plan = stored_plan(run)
    for place, (old, source) in enumerate(zip(settings["data"]["sources"], new.data.sources, strict=False)):
        if not sites.is_same_place(old["manifest"], source.manifest):
            continue
        try:
            if not plan or move_source(plan, place, read_manifest(source.manifest), since):
                old["manifest"] = source.manifest
        except InputError as error:
            if not needs_data:
                old["manifest"] = source.manifest
                continue
            raise InputError(
                f"{error}\nSay where it is here, with {option('--set', f'data.sources.{place}.manifest=PATH')}."
            ) from None
    return plan


def _read(settings: dict[str, Any], place: str, overrides: Sequence[str] = ()) -> Experiment:
    return stored_experiment(parse_document(dump_document(settings), place), overrides)
