"""A run's records as one object, `history/N/records.json`. It is replaced whole, so no reader gets half of them."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainflow.checkpoints.aside import SetAside
from trainflow.config.document import Value, parse_document
from trainflow.records import write_atomically
from trainflow.runs.run import RECORD, Identity
from trainflow.store.manifest import DamagedRecord, encode, is_inside
from trainflow.store.owner import Owner, history_key
from trainflow.store.run_store import RunStore

RECORDS = "records.json"


@dataclass(frozen=True)
class StoredCode:
    """One version of the code."""

    key: str
    """Of its archive."""
    mode: int
    """Says who could read it where it came from."""
    has_diff: bool = False
    left_out: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Records:
    """All that a run needs to go on, or to be understood, other than its checkpoints and its logs."""

    settings: str
    """Those of its last launch, as in config.yaml."""
    files: dict[str, Any]
    """The content of each JSON file, by its path in the run's folder."""
    plans: dict[str, str] = field(default_factory=dict)
    """The key of each, by its path. They are too large to be sent again with every attempt."""
    code: dict[str, StoredCode] = field(default_factory=dict)
    """By the number of its copy."""
    set_aside: list[SetAside] = field(default_factory=list)
    are_pieced_together: bool = False
    """The store has no records, and these are made from what the first release left there."""

    @property
    def identity(self) -> Identity:
        return Identity.from_json({name: value for name, value in self.files[RECORD].items() if name != "format"})

    @property
    def accepted_in(self) -> str:
        """The file that has the settings of its last change, or else of its first launch."""
        numbers = self.numbers("changes/")
        return f"changes/{numbers[-1]}.json" if numbers else RECORD

    def last_settings(self, place: str) -> Value:
        return parse_document(self.settings, place)

    def accepted_settings(self, place: str) -> Value:
        return parse_document(self.files[self.accepted_in]["settings"], place)

    def numbers(self, start: str) -> list[int]:
        """Of the numbered files whose paths start so."""
        found = (re.fullmatch(rf"{re.escape(start)}(\d+)\.json", path) for path in self.files)
        return sorted(int(match[1]) for match in found if match)

    def write_files(self, folder: Path) -> None:
        for path, content in self.files.items():
            write_atomically(folder / path, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        code = {str(int(number)): StoredCode(**one) for number, one in fields["code"].items()}
        set_aside = [SetAside(**one) for one in fields["set_aside"]]
        records = cls(str(fields["settings"]), dict(fields["files"]), dict(fields["plans"]), code, set_aside)
        keys = [*records.plans.values(), *(one.key for one in code.values())]
        for path in *records.files, *records.plans, *keys, *(one.name for one in set_aside):
            if not is_inside(path):
                raise ValueError(f"{path!r} leads out of its folder")
        if not records.identity.name:
            raise ValueError("the run has no name")
        return records


def read_records(store: RunStore, owner: Owner) -> Records | None:
    """Those of the last owner that has written any. Each has all that the ones before it had."""
    for number in range(owner.number, 0, -1):
        if (fields := store.record(key := history_key(number, RECORDS))) is not None:
            try:
                return Records.from_json(fields)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise DamagedRecord(f"{store.backend.url_of(key)} is damaged: {error}.") from None
    return None


def write_records(store: RunStore, owner: Owner, records: Records) -> None:
    fields = asdict(records)
    del fields["are_pieced_together"]
    store.backend.write(history_key(owner.number, RECORDS), encode(fields))
