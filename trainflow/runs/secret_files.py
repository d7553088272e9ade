"""Keeping the values of a run's secrets in files that only its owner can read."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from trainflow import disk
from trainflow.config.document import parse_document
from trainflow.config.experiment import Experiment, secrets_of
from trainflow.config.markers import marked_places
from trainflow.config.secret_file import SECRETS, SecretFile, read_secret_file, write_secret_file
from trainflow.errors import TrainflowError
from trainflow.records import read_if_there
from trainflow.runs.copied_files import copied_names, holds_one_of
from trainflow.runs.modes import PRIVATE, narrow
from trainflow.secret_rules import Secret
from trainflow.secret_values import holds_a_secret, remember, secrets_in

_DEFINITIONS = "evaluations/*/*/definition.json"
_JOB_FOLDERS = "jobs", "evaluations/*/*/*/jobs", "publishing/*/jobs"
_WITH_SETTINGS = (
    *("run.json", "config.yaml", "changes/[0-9]*.json", "code/*.diff", _DEFINITIONS),
    *(f"{jobs}/{name}" for jobs in _JOB_FOLDERS for name in ("submission-*.json", "tf*/*")),
)


def keep_secrets(experiment: Experiment, earlier_settings: Collection[str]) -> None:
    """Write the values of its markers. `earlier_settings` are the run's stored documents, which may have others."""
    folder, (settings, values) = experiment.run_dir, experiment.separated()
    before = read_secret_file(folder)
    seen = [*before.seen, *experiment.secrets()]
    if not disk.exists(folder / SECRETS):  # Then a release that hid nothing may have written the folder.
        remember(seen := [*seen, *_earlier_secrets(folder, earlier_settings)])
        if seen:
            _make_private(folder, seen)
    after = SecretFile({**before.values, **values}, dict(marked_places(settings)), list(dict.fromkeys(seen)))
    if seen and after != before:
        write_secret_file(folder, after)


def _earlier_secrets(folder: Path, settings: Collection[str]) -> Iterator[Secret]:
    for text in settings:
        with suppress(TrainflowError):
            yield from secrets_of(parse_document(text, str(folder)).plain())
    for definition in disk.glob(folder, _DEFINITIONS):
        yield from secrets_in(read_if_there(definition))


def _make_private(folder: Path, secrets: Collection[Secret]) -> None:
    records = [path for pattern in _WITH_SETTINGS for path in disk.glob(folder, pattern)]
    code = [copy / name for copy in disk.glob(folder / "code", "[0-9]*/") for name in copied_names(copy)]
    for path in records:
        with suppress(PermissionError, FileNotFoundError):
            if disk.is_file(path) and _record_holds(path, secrets):
                narrow(path, PRIVATE)
    for path in code:
        with suppress(PermissionError, FileNotFoundError):
            if not disk.is_symlink(path) and disk.is_file(path) and holds_one_of(path, secrets):
                narrow(path, 0o700)  # A script is still to run.


def _record_holds(path: Path, secrets: Collection[Secret]) -> bool:
    if path.suffix == ".json":
        with suppress(ValueError):
            return holds_a_secret(json.loads(disk.afresh(Path.read_bytes, path)))
    return holds_one_of(path, secrets)
