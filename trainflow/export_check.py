"""Whether an export was checked against the model that its config.json describes, or is known to be no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainflow.records import read_if_there, write_record


@dataclass(frozen=True)
class Check:
    """What is known of an export that was made. One that does not fit its model is never made."""

    model: str | None = None
    """The class that takes its names and shapes. None is an export that is unchecked."""
    reason: str = ""
    """Why it is unchecked."""
    plain: bool = False
    """Whether it is known that transformers cannot load it."""

    @property
    def label(self) -> str:
        """For a table's cell."""
        if self.model:
            return "checked"
        return "plain weights" if self.plain else "unchecked"

    @property
    def verdict(self) -> str:
        """Without the reason."""
        if self.model:
            return f"checked against {self.model}"
        return "plain weights that transformers cannot load" if self.plain else "unchecked"

    def __str__(self) -> str:
        return self.verdict if self.model else f"{self.verdict}: {self.reason}"

    def to_json(self) -> dict[str, Any]:
        return {"model": self.model, "reason": self.reason, **({"plain": True} if self.plain else {})}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> Self:
        if not fields:
            return cls(reason="no check of it was recorded")
        return cls(fields["model"], fields["reason"], fields.get("plain", False))


def checks_folder(work_dir: Path) -> Path:
    return work_dir / "checks"


def write_check(work_dir: Path, checkpoint: str, check: Check) -> None:
    write_record(checks_folder(work_dir) / f"{checkpoint}.json", check.to_json())


def read_check(work_dir: Path, checkpoint: str) -> Check:
    """Of the export that was last made of a checkpoint. The record outlives both."""
    return Check.from_json(read_if_there(checks_folder(work_dir) / f"{checkpoint}.json"))
