"""Which folder is a sweep's member's. Its name has the signature, which another value of a secret would change."""

import json
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.config.document import parse_document
from trainflow.config.experiment import Experiment
from trainflow.config.signature import identity_without_secrets, signature
from trainflow.config.validation import validate
from trainflow.errors import TrainflowError
from trainflow.records import read_record
from trainflow.secret_values import markers_in


class SweepFolders:
    """Reads the launched members of a sweep once, and only if one with a secret is not under its own signature."""

    def __init__(self, *, varies_a_secret: bool) -> None:
        self._varies_a_secret = varies_a_secret
        self._launched: dict[Path, dict[str, str]] = {}

    def suffix_of(self, member: Experiment) -> str:
        own, base = signature(member), member.run_dir
        if self._varies_a_secret or not markers_in(member.resolved()["trainer"]) or disk.exists(Path(f"{base}-{own}")):
            return own
        if base not in self._launched:
            self._launched[base] = _launched(base)
        return self._launched[base].get(_key(member), own)


def _launched(base: Path) -> dict[str, str]:
    """Each one's suffix, by the settings of its first launch."""
    suffixes: dict[str, str] = {}
    for folder in disk.glob(base.parent, f"*-{'[0-9a-f]' * 8}/"):
        name, _, suffix = folder.name.rpartition("-")
        if name == base.name:
            with suppress(TrainflowError, FileNotFoundError, PermissionError):
                document = parse_document(read_record(folder / "run.json")["settings"], str(folder))
                suffixes.setdefault(_key(validate(Experiment, document, folder, lambda path: True)), suffix)
    return suffixes


def _key(member: Experiment) -> str:
    return json.dumps(identity_without_secrets(member), sort_keys=True)
