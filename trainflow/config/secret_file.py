"""`secrets.json`, the one file of a run that has the values of its config's markers. Only its owner can read it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainflow.records import FORMAT, read_if_there, write_atomically
from trainflow.secret_rules import Secret

SECRETS = "secrets.json"


@dataclass(frozen=True)
class SecretFile:
    values: Mapping[str, str] = field(default_factory=dict)
    """By the marker's name."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Each text with a marker, by its dotted key. An override alone cannot tell `NAME` from `NAME_2`."""
    seen: list[Secret] = field(default_factory=list)
    """All that the run has had, since its logs may hold one that has been replaced."""


def read_secret_file(run_dir: Path) -> SecretFile:
    """An empty one where there is none, or it is another user's."""
    try:
        fields = read_if_there(run_dir / SECRETS)
    except (PermissionError, NotADirectoryError):
        fields = None
    if not fields:
        return SecretFile()
    return SecretFile(fields["values"], fields["places"], [Secret(*pair) for pair in fields["seen"]])


def write_secret_file(run_dir: Path, content: SecretFile) -> None:
    write_atomically(run_dir / SECRETS, json.dumps({"format": FORMAT, **asdict(content)}, indent=1).encode(), 0o600)
