"""What has been changed of a run since its first launch: `changes/N.json`, with the plan that each one made."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.records import create_record, read_if_there, write_record

_FOLDER = "changes"


@dataclass(frozen=True)
class Change:
    """Settings that a run took on, and what they were until the next change."""

    number: int
    time: float
    step: int
    """Of the checkpoint that it went on from, or 0."""
    differences: list[str]
    settings: str
    world_size: int
    steps: list[int]
    """The step that ends each segment of its plan."""
    plan: str | None
    """The name of that plan's file, if this change or an earlier one made it."""
    planned_from: int
    """Before this step, the plan's segments may be for other ranks or other data."""
    submissions: int
    """How many the run had. Only a later one has these settings."""


def read_changes(run_dir: Path) -> list[Change]:
    """Oldest first."""
    records = (read_if_there(run_dir / _FOLDER / f"{number}.json") for number in _numbers(run_dir))
    return [Change(**fields) for fields in records if fields]


def next_number(run_dir: Path) -> int:
    return max(_numbers(run_dir), default=0) + 1


def add_change(run_dir: Path, change: Change) -> bool:
    """This commits it. Returns False where another launch has taken its number."""
    return create_record(run_dir / _FOLDER / f"{change.number}.json", asdict(change))


def stage_plan(run_dir: Path, plan: Mapping[str, Any]) -> str:
    """Write a plan that no change has yet, and return its file's name."""
    write_record(run_dir / _FOLDER / (name := f"plan-{secrets.token_hex(4)}.json"), plan)
    return name


def install_plan(run_dir: Path, name: str, plan_file: Path) -> None:
    """Make it the plan that the trainer reads. The run's first stays, as `changes/plan-first.json`."""
    source, first = run_dir / _FOLDER / name, run_dir / _FOLDER / "plan-first.json"
    if disk.exists(plan_file) and not disk.exists(first):
        first.hardlink_to(plan_file)
    if not (disk.exists(plan_file) and os.path.samestat(disk.current_stat(plan_file), disk.current_stat(source))):
        (staged := plan_file.with_name(f".{secrets.token_hex(8)}.tmp")).hardlink_to(source)
        staged.replace(plan_file)
        disk.sync_folder(run_dir)


def _numbers(run_dir: Path) -> list[int]:
    return sorted(int(path.stem) for path in disk.glob(run_dir / _FOLDER, "*.json") if path.stem.isdecimal())
