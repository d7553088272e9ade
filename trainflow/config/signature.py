"""What makes a run this run and no other: its trainer, its data and what it begins with."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from trainflow.config.experiment import Experiment
from trainflow.secret_values import markers_in, nameless, remember


def identity(experiment: Experiment, exclude: Iterable[str] | None = None) -> dict[str, str]:
    """The settings that count, by dotted key.

    Defaults are left out, so that spelling one out, or a release that adds a key, changes no signature.
    """
    return _counted(_settings(experiment), experiment.signature_exclude if exclude is None else exclude)


def identity_without_secrets(experiment: Experiment, exclude: Iterable[str] | None = None) -> dict[str, str]:
    """The same whatever values its secrets have."""
    settings = _settings(experiment)
    remember(experiment.secrets())  # An evaluation's settings may be what shows a value to be one.
    settings["trainer"] = nameless(settings["trainer"])
    return _counted(settings, experiment.signature_exclude if exclude is None else exclude)


def signature(experiment: Experiment) -> str:
    return hashlib.sha256(json.dumps(identity(experiment), sort_keys=True).encode()).hexdigest()[:8]


def differences(old: Experiment, new: Experiment) -> list[str]:
    """One line for each setting that makes `new` another run than `old`. A secret's new value does not."""
    if identity(old, new.signature_exclude) == identity(new):
        return []
    remember(new.secrets())
    before, after = identity_without_secrets(old, new.signature_exclude), identity_without_secrets(new)
    return [
        f"{key}: {before.get(key, '(not set)')} -> {after.get(key, '(not set)')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]


def renewed_secrets(old: Experiment, new: Experiment) -> list[str]:
    """The keys that differ only by the value of what is taken for a secret."""
    before, after = identity(old, new.signature_exclude), identity(new)
    changed = {line.partition(": ")[0] for line in differences(old, new)}
    return sorted(
        key for key in after.keys() - changed if before.get(key) != after[key] and not markers_in(before.get(key))
    )


def _settings(experiment: Experiment) -> dict[str, Any]:
    settings = experiment.model_dump(mode="json", include={"trainer", "data", "init_from"}, exclude_defaults=True)
    settings["trainer"].pop("params_as_typed", None)
    if experiment.trainer.params:
        settings["trainer"]["params"] = experiment.trainer.params
    return settings


def _counted(settings: dict[str, Any], exclude: Iterable[str]) -> dict[str, str]:
    patterns = list(exclude)
    patterns += [f"{pattern}.*" for pattern in patterns]
    return {key: value for key, value in _flatten(settings) if not any(fnmatchcase(key, p) for p in patterns)}


def _flatten(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
