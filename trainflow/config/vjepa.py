"""V-JEPA 2's files and launcher flags, in trainflow's terms. Nothing else knows their keys."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainflow.config.document import Value
from trainflow.config.experiment import Experiment
from trainflow.config.paths import escape, existing_path, naming
from trainflow.errors import InputError

_RESOURCE_KEYS = ("nodes", "tasks_per_node", "cpus_per_task", "mem_per_gpu")
_TRAINING_DEFAULTS = {"cpus_per_task": 32, "mem_per_gpu": "210G", "time": 4300}
_EVALUATION_DEFAULTS = {"cpus_per_task": 32, "mem_per_gpu": "220G", "time": 4300, "array_parallelism": 64}
_TRAINER_ARGUMENTS = {"args": "params", "resume_preempt": "resuming"}
_EVALUATION_ARGUMENTS = {"args_eval": "params", "resume_preempt": "resuming"}
# Its programs find their rank, their GPU and their master through these, on one machine too.
_ENV = {
    "SLURM_NTASKS": "{world_size}",
    "SLURM_PROCID": "{rank}",
    "SLURM_LOCALID": "{local_rank}",
    "HOSTNAME": "{master_addr}",
}


def is_launcher_file(document: Value) -> bool:
    return bool(document.get("app") or document.get("eval_name")) and not document.get("trainer")


def translate(document: Value, path: Path, use_fname_as_folder: bool = False) -> Value:
    """The experiment that a file stands for. As with its launcher, paths start at the current folder."""
    if not (folder := document.get("folder")) or not folder.text:
        raise InputError(f"{document.place}: folder: is required. Add the folder that the run writes to.")
    with naming(f"{folder.place}: folder"):
        run_dir = existing_path(folder.text) / (path.stem if use_fname_as_folder else "")
    # The experiment's paths are expanded when it is read, and these have been already.
    experiment = {
        "name": _name(run_dir.name) or path.stem,
        "run_dir": escape(run_dir),
        "code": {"root": escape(Path.cwd())},
        "store": {"url": escape(run_dir.parent / "store")},
        **(_evaluation(document) if document.get("eval_name") else _training(document)),
    }
    return _value(experiment, folder.place)


def _training(document: Value) -> dict[str, Any]:
    return {
        "trainer": {
            "entrypoint": f"app.{document.content['app'].text}.train:main",
            "arguments": _TRAINER_ARGUMENTS,
            "params": document.content | {"folder": "{run_dir}"},
            "env": _ENV,
        },
        "resources": _resources(document, _TRAINING_DEFAULTS),
        "checkpoints": {"dir": "{run_dir}", "layout": "vjepa", "convert": False},
        # Users switch loading on to resume, and resources are no part of any run's identity.
        "signature_exclude": [f"trainer.params.{key}" for key in (*_RESOURCE_KEYS, "meta.*_checkpoint")],
    }


def _evaluation(document: Value) -> dict[str, Any]:
    kind, model = str(document.content["eval_name"].text), document.get("model_kwargs")
    if not model or not (checkpoint := model.get("checkpoint")) or not checkpoint.text:
        raise InputError(f"{document.place}: model_kwargs.checkpoint: is required. Add the checkpoint to evaluate.")
    with naming(f"{checkpoint.place}: model_kwargs.checkpoint"):
        weights = existing_path(checkpoint.text)
    params = {key: value for key, value in document.content.items() if key not in _RESOURCE_KEYS}
    # A probe is resumed from its folder, so each checkpoint needs its own.
    params |= {"folder": "{output_dir}", "model_kwargs": model.content | {"checkpoint": "{checkpoint}"}}
    entrypoint = f"{kind if kind.startswith('app.') else f'evals.{kind}'}.eval:main"
    program = {"entrypoint": entrypoint, "arguments": _EVALUATION_ARGUMENTS, "params": params, "env": _ENV}
    name, resources = _name((document.get("tag") or document.content["eval_name"]).text or kind), _EVALUATION_DEFAULTS
    return {
        "trainer": {
            "entrypoint": entrypoint,
            "arguments": _EVALUATION_ARGUMENTS,
            "params": {"checkpoint": str(weights)},
        },
        "checkpoints": {"dir": escape(weights.parent), "layout": "vjepa", "convert": False},
        "evaluations": [{"name": name, **program, "resources": _resources(document, resources)}],
    }


def _resources(document: Value, defaults: dict[str, Any]) -> dict[str, Any]:
    """The launcher gives each task one GPU."""
    given = defaults | {key: value for key in _RESOURCE_KEYS if (value := document.get(key))}
    return given | {"gpus_per_node": given.get("tasks_per_node", 1)}


def starts_afresh(experiment: Experiment) -> bool:
    """Whether this is a V-JEPA 2 file that asks not to resume, and so gets a new folder where its own is taken."""
    meta = experiment.trainer.params.get("meta")
    loads = isinstance(meta, dict) and meta.get("load_checkpoint")
    return experiment.trainer.arguments == _TRAINER_ARGUMENTS and "app" in experiment.trainer.params and not loads


def only_evaluates(experiment: Experiment) -> bool:
    return experiment.trainer.arguments == _EVALUATION_ARGUMENTS


def named_checkpoint(experiment: Experiment) -> str | None:
    """The checkpoint that an evaluation file names."""
    return experiment.trainer.params["checkpoint"] if only_evaluates(experiment) else None


def probe_metrics(settings: Mapping[str, Any], output_dir: Path) -> dict[str, float] | None:
    """The last line of a probe's log. `settings` are an evaluation's, as plain values."""
    if settings.get("arguments") != _EVALUATION_ARGUMENTS:
        return None
    folder = Path(str(settings["params"].get("folder", "{output_dir}")).replace("{output_dir}", str(output_dir)))
    tag = settings["params"].get("tag")
    for log in sorted(folder.glob("**/log_r0.csv")):
        if tag is None or log.parent.match(str(tag)):
            header, *rows = [*csv.reader(log.read_text().splitlines())] or [[]]
            if rows := [row for row in rows if row and row != header]:  # Each start repeats the header.
                return {name: float(value) for name, value in zip(header, rows[-1], strict=False) if name != "epoch"}
    return None


def launcher_overrides(prefix: str, folder: Path | None, use_fname_as_folder: bool, **flags: str | None) -> list[str]:
    """The launcher's flags, as overrides. `prefix` is the key of the resources that they change."""
    if folder and use_fname_as_folder:
        raise InputError("--folder replaces the folder, and --use_fname_as_folder extends it. Give one of them.")
    overrides = [f"{prefix}.{key}={_quoted(value)}" for key, value in flags.items() if value is not None]
    with naming("--folder"):
        return overrides + ([f"run_dir={_quoted(escape(existing_path(folder)))}"] if folder else [])


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _name(text: str) -> str:
    return re.sub(r"[^\w.+=@-]", "-", text).lstrip(".+=@-")[:120]


def _value(content: Any, place: str) -> Value:
    if isinstance(content, Value):
        return content
    if isinstance(content, dict):
        return Value({key: _value(item, place) for key, item in content.items()}, place)
    if isinstance(content, list):
        return Value([_value(item, place) for item in content], place)
    return Value(content, place, str(content))
