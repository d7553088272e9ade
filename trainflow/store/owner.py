"""Who may write to a run's place in the store. Each owner has a number, which only one can take."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainflow.advice import option
from trainflow.errors import InputError
from trainflow.processes import Process

HISTORY = "history"


class TakenOver(InputError):
    """The run has gone on in another folder."""


@dataclass(frozen=True)
class Owner:
    """One folder's time with a run. The first release wrote only `owner`."""

    owner: str
    """`FOLDER@MARK` for a run, and the path for a folder that trainflow did not launch."""
    number: int = 1
    earlier: list[str] = field(default_factory=list)
    """The owners before it, oldest first."""
    since: float | None = None
    process: Process | None = None
    """The one that took the run over."""

    @property
    def folders(self) -> list[Path]:
        """Each owner's, and this one's last."""
        return [Path(owner.rpartition("@")[0] or owner) for owner in (*self.earlier, self.owner)]

    def __str__(self) -> str:
        return f"{self.folders[-1]} on {self.process.host}" if self.process else str(self.folders[-1])

    def to_json(self) -> dict[str, Any]:
        return asdict(self) if self.number > 1 else {"owner": self.owner}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        process = Process(**fields["process"]) if fields.get("process") else None
        number, earlier = int(fields.get("number", 1)), list(map(str, fields.get("earlier", ())))
        return cls(str(fields["owner"]), number, earlier, fields.get("since"), process)


def another_runs(url: str, found: Owner, owner: str) -> InputError:
    """The refusal of a place that belongs to `found`."""
    if owner in found.earlier:
        return TakenOver(
            f"{url} was taken over by {found}, so this folder neither trains nor publishes. "
            f"To bring the run back, launch it with {option('--take-over')}."
        )
    if re.search(r"@[0-9a-f]{8}(-[0-9a-f]{8})?$", owner):
        way_out = (
            f"Choose another name or store, or launch with {option('--fresh')}. "
            f"To go on with it here, add {option('--take-over')}."
        )
    else:
        way_out = f"Choose another name or store. If this folder has only moved, delete {url}/owner.json."
    return InputError(f"{url} belongs to another run ({found.owner}; this one is {owner}). {way_out}")


def history_key(number: int, name: str) -> str:
    """Each owner writes under its own number, so one that has yet to learn of the next can overwrite nothing."""
    return f"{HISTORY}/{number}/{name}"
