"""V-JEPA 2's files and launcher flags, in trainflow's terms. Nothing else knows their keys."""

import os
import re
from pathlib import Path
from typing import Any

from trainflow.config.document import Value, read_document
from trainflow.config.experiment import Experiment
from trainflow.errors import InputError

_RESOURCE_KEYS = ("nodes", "tasks_per_node", "cpus_per_task", "mem_per_gpu")
_TRAINING_DEFAULTS = {"cpus_per_task": 32, "mem_per_gpu": "210G", "time": 4300}
_TRAINER_ARGUMENTS = {"args": "params", "resume_preempt": "resuming"}


def is_training_file(document: Value) -> bool:
    return bool(document.get("app")) and not document.get("trainer")


def translate(document: Value, path: Path) -> Value:
    """The experiment that a training file stands for. As with its launcher, paths start at the current folder."""
    app, folder = document.content["app"], document.get("folder")
    if not folder or not folder.text:
        raise InputError(f"{document.place}: folder: is required. Add the folder that the run writes to.")
    run_dir = Path.cwd() / Path(folder.text).expanduser()
    experiment = {
        "name": re.sub(r"[^\w.+=@-]", "-", run_dir.name).lstrip(".+=@-") or path.stem,
        "run_dir": str(run_dir),
        "trainer": {
            "entrypoint": f"app.{app.text}.train:main",
            "arguments": _TRAINER_ARGUMENTS,
            "params": document.content | {"folder": "{run_dir}"},
        },
        "code": {"root": str(Path.cwd())},
        "resources": resources(document, _TRAINING_DEFAULTS),
        "checkpoints": {"dir": "{run_dir}", "layout": "vjepa", "convert": False},
        "store": {"url": str(run_dir.parent / "store")},
        # Users switch loading on to resume, and resources are no part of any run's identity.
        "signature_exclude": [f"trainer.params.{key}" for key in (*_RESOURCE_KEYS, "meta.*_checkpoint")],
    }
    return _value(experiment, app.place)


def resources(document: Value, defaults: dict[str, Any]) -> dict[str, Any]:
    """The launcher gives each task one GPU."""
    given = defaults | {key: value for key in _RESOURCE_KEYS if (value := document.get(key))}
    return given | {"gpus_per_node": given.get("tasks_per_node", 1)}


def starts_afresh(experiment: Experiment) -> bool:
    """Whether this is a V-JEPA 2 file that asks not to resume, and so gets a new folder where its own is taken."""
    meta = experiment.trainer.params.get("meta")
    loads = isinstance(meta, dict) and meta.get("load_checkpoint")
    return experiment.trainer.arguments == _TRAINER_ARGUMENTS and "app" in experiment.trainer.params and not loads


def folder_override(path: Path, folder: Path | None, use_fname_as_folder: bool) -> list[str]:
    """The launcher's two ways to move a file's folder, as overrides."""
    if folder and use_fname_as_folder:
        raise InputError("--folder replaces the folder, and --use_fname_as_folder extends it. Give one of them.")
    if use_fname_as_folder:
        if not (own := read_document(path).get("folder")) or not own.text:
            raise InputError(f"{path}: --use_fname_as_folder needs a V-JEPA 2 file with a `folder`.")
        folder = Path(own.text) / path.stem
    return [f"run_dir={os.path.abspath(folder.expanduser())}"] if folder else []  # noqa: PTH100


def _value(content: Any, place: str) -> Value:
    if isinstance(content, Value):
        return content
    if isinstance(content, dict):
        return Value({key: _value(item, place) for key, item in content.items()}, place)
    if isinstance(content, list):
        return Value([_value(item, place) for item in content], place)
    return Value(content, place, str(content))
