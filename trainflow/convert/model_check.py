"""Check names and shapes against the model that a config.json describes, and find the wrapper that hides it."""

import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from trainflow.convert.assets import is_trainers_own, lacking_code, read_settings
from trainflow.convert.errors import ExportRejected
from trainflow.convert.sources import Weights
from trainflow.convert.wrappers import likely_wrappers
from trainflow.errors import TransientError
from trainflow.export_check import Check
from trainflow.records import read_if_there, write_record

log = logging.getLogger(__name__)

_SECONDS = 900
_MOST_PREFIXES = 8
_SHOWN = 3
# Nothing is fetched, so no kernel from a hub can run. Weights load in the thread that keeps them empty.
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
# Earlier versions of transformers saved these constants.
_OLD_BUFFER = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$|\.(inv_freq|position_ids)$")
# With no model_type, a class of transformers that is named, Diffusers or timm may still load it.
_OTHER_LOADERS = {"architectures", "_class_name", "pretrained_cfg"}
_WAY_OUT = "If that is meant, set convert.check_model to false (--no-check-model)."
_TO_MAKE_A_MODEL = (
    "For a model, set convert.assets (--assets) to a folder with a config.json of transformers, and convert.rename "
    "(--rename) where the names differ, or set convert.command (--command)"
)


@dataclass(frozen=True)
class Checker:
    """Where a model is built."""

    python: Sequence[str] = (sys.executable,)
    """The command that starts the trainer's Python."""
    memory: Path | None = None
    """A folder for the answers that passed, so that a run's model is built once."""


@dataclass(frozen=True)
class Fit:
    check: Check
    prefix: str = ""
    """A wrapper's attribute, which all names start with and the model's do not."""


@dataclass(frozen=True)
class Try:
    """What one class made of the tensors under one prefix."""

    prefix: str
    model: str
    missing: Sequence[str] = ()
    extra: Sequence[str] = ()
    misshapen: Sequence[tuple[str, Sequence[int] | None, Sequence[int] | None]] = ()
    renamed: int = 0
    """How many of the names are not the model's own, letter for letter."""

    @property
    def has_flattened(self) -> bool:
        """No subclass changes a weight's number of dimensions."""
        return any(found and wanted and len(found) != len(wanted) for _, found, wanted in self.misshapen)

    def differences(self, names: Collection[str]) -> list[list[str]]:
        """By kind. A tensor that is no part of the model, such as a second head, is none."""
        extra = set(self.extra)
        taken = {name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)} - extra
        layers = {name.rpartition(".")[0] for name in taken} - {""}
        lists = {_list_of(name) for name in taken} - {None}
        inside = [name for name in self.extra if _list_of(name) in lists or name.rpartition(".")[0] in layers]
        dropped = [name for name in inside if not _OLD_BUFFER.search(name)]
        kinds = (
            [f"{name} has the shape {found}, and the model's is {wanted}" for name, found, wanted in self.misshapen],
            [f"{name} is missing" for name in self.missing],
            [f"{name} is not in the model" for name in (self.extra if self.missing else dropped)],
        )
        return [kind for kind in kinds if kind]


def check_model(weights: Weights, assets: dict[str, Path], checker: Checker, *, can_rename: bool = True) -> Fit:
    """Raises ExportRejected where `from_pretrained` would fail, leave a weight at random, or drop a part of a layer."""
    if weights.is_adapter:
        fit = Fit(Check(reason="it is an adapter, and no whole model"))
    elif known := known_to_be_plain(assets) or _cannot_be_built(assets["config.json"]):
        fit = Fit(known)
    else:
        fit = _build_and_compare(weights, assets["config.json"], checker, can_rename)
    is_bare = bool(weights.ready)
    if not fit.check.model and not weights.is_adapter and (prefixes := likely_wrappers(weights.tensors, is_bare)):
        doubt = "%s: names start with `%s`. If that is a wrapper's attribute, set convert.key (--key) to %s."
        log.warning(doubt, weights.path, "` or `".join(prefixes), " or ".join(map(weights.key_of, prefixes)))
    return fit


def known_to_be_plain(assets: dict[str, Path]) -> Check | None:
    """Where the files that go with the weights show by themselves that transformers cannot load them."""
    if not (config := assets.get("config.json")):
        return _plain("it has no config.json")
    if (settings := read_settings(config)) is None:
        return None
    if "AutoModel" in str(settings.get("auto_map")):
        code = {name: file for name, file in assets.items() if name.endswith(".py")}
        if lacking := lacking_code({"config.json": config, **code}):
            reason = f"its config.json names {lacking[0]}, which is not there. Set convert.assets (--assets)"
            return Check(reason=reason, plain=True)
    elif not isinstance(settings.get("model_type"), str) and not settings.keys() & _OTHER_LOADERS:
        whose = "is the trainer's own, with" if is_trainers_own(config) else "has"
        return _plain(f"the config.json for it {whose} no model_type")
    return None


def _plain(cause: str) -> Check:
    return Check(reason=f"{cause}. {_TO_MAKE_A_MODEL}", plain=True)


def _list_of(name: str) -> str | None:
    """`model.layers` for `model.layers.3.bias`."""
    return match[1] if (match := re.match(r"(.*?)\.\d+\.", name)) else None


def _build_and_compare(weights: Weights, config: Path, checker: Checker, can_rename: bool) -> Fit:
    shapes = {name: tensor.shape for name, tensor in sorted(weights.tensors.items()) if "_extra_state" not in name}
    question = json.dumps({"shapes": shapes, "prefixes": ["", *_prefixes(shapes)]}).encode()
    inputs = {"config.json": config.read_bytes(), "question.json": question}
    digest = hashlib.sha256(b"\0".join([*inputs.values(), *map(os.fsencode, checker.python)])).hexdigest()[:32]
    record = checker.memory and checker.memory / f"{digest}.json"
    if record and (known := read_if_there(record)):
        return _judge(known, shapes, weights, config, can_rename)
    answer = _ask(inputs, checker.python)
    fit = _judge(answer, shapes, weights, config, can_rename)
    if record and fit.check.model:  # Any other answer may change once the user has mended the environment.
        write_record(record, answer)
    return fit


def _cannot_be_built(config: Path) -> Check | None:
    if (settings := read_settings(config)) is None:
        raise ExportRejected(f"{config} is not a JSON object in UTF-8, so no export was made. {_WAY_OUT}")
    if "AutoModel" in str(settings.get("auto_map")):
        return Check(reason="its own code would have to run")
    if not isinstance(settings.get("model_type"), str):
        return Check(reason="its config.json has no model_type")
    if settings.get("quantization_config"):
        return Check(reason="it is quantised, and only its quantiser knows the shapes")
    return None


def _prefixes(names: Collection[str]) -> list[str]:
    """Where a model may be, the largest first."""
    starts = Counter[str]()
    for name in names:
        unnumbered = re.split(r"(?<=\.)\d+\.", name, maxsplit=1)[0]
        starts.update(name[: dot.end()] for dot in re.finditer(r"\.", unnumbered))
    return [prefix for prefix, _ in starts.most_common(_MOST_PREFIXES)]


def _ask(inputs: Mapping[str, bytes], python: Sequence[str]) -> dict[str, Any]:
    """In a folder that has none of the checkpoint's code."""
    command = [*python, "-c", files(__package__).joinpath("empty_model.py").read_text()]
    with tempfile.TemporaryDirectory(prefix="trainflow-") as folder:
        for name, content in inputs.items():
            Path(folder, name).write_bytes(content)
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
        try:
            done = subprocess.run(command, cwd=folder, env=os.environ | _VARIABLES, timeout=_SECONDS, **options)
        except subprocess.TimeoutExpired:
            raise TransientError(f"{python[-1]} did not build the model within {_SECONDS} s.") from None
        except OSError as error:
            return {"unchecked": f"the trainer's Python, {python[-1]}, does not start here ({error.strerror})"}
        with suppress(FileNotFoundError):
            return dict(json.loads(Path(folder, "answer.json").read_bytes()))
    if done.returncode < 0:
        raise TransientError(f"{python[-1]} was killed by signal {-done.returncode} while it built the model.")
    last_words = done.stderr.strip().rpartition("\n")[2][:300]
    return {"unchecked": f"the trainer's Python, {python[-1]}, does not run here ({last_words})"}


def _judge(answer: Mapping[str, Any], names: Collection[str], weights: Weights, config: Path, can_rename: bool) -> Fit:
    if "unchecked" in answer:
        return Fit(Check(reason=answer["unchecked"]))
    if "plain" in answer:
        return Fit(_plain(answer["plain"]))
    if "bad_config" in answer:
        raise ExportRejected(f"transformers refuses {config}, so no export was made. {answer['bad_config']} {_WAY_OUT}")
    if not (tries := [Try(**fields) for fields in answer["tries"]]):
        return Fit(_plain("transformers has no class for its config.json"))
    tries.sort(key=lambda one: (len(one.prefix), len(one.missing) + len(one.extra)))
    whole = [one for one in tries if not one.prefix or (can_rename and all(n.startswith(one.prefix) for n in names))]
    # Of a wrapper's prefixes, the one that explains the most names is judged. Shapes do not choose among them.
    nearest = min(whole, key=lambda one: (len(one.missing) + len(one.extra), one.renamed))
    if not (differences := nearest.differences(names)):
        if nearest.extra:
            log.warning("%s: %s will not load %s.", weights.path, nearest.model, _first(nearest.extra))
        return Fit(Check(nearest.model), nearest.prefix)
    fitting = {one.prefix for one in tries if one not in whole and not one.differences(names)}
    places = [one for one in sorted(fitting) if not any(one != outer and one.startswith(outer) for outer in fitting)]
    if answer["own_class"] and not places and not nearest.has_flattened:
        return Fit(_plain(f"it does not fit {nearest.model}, and transformers has no class {answer['own_class']}"))
    what, described = (weights.path, config) if can_rename else ("The converter's output", "its config.json")
    shown = "".join(f"\n  {_first(kind, '; ')}" for kind in differences)
    raise ExportRejected(
        f"{what} does not fit the {nearest.model} of {described}, so no export was made:{shown}\n"
        f"{_remedy(places, weights, can_rename)} {_WAY_OUT}"
    )


def _remedy(places: Sequence[str], weights: Weights, can_rename: bool) -> str:
    if not can_rename:
        return f"The converter must write the names without `{places[0]}`." if places else "Mend the converter."
    if places:
        return f"Set convert.key (--key) to {' or '.join(map(weights.key_of, places))}, where the model fits."
    return (
        "See that the config is this model's (convert.assets, --assets), name its weights (convert.key, --key), "
        "map their names (convert.rename, --rename), or set convert.command (--command)."
    )


def _first(items: Sequence[str], between: str = ", ") -> str:
    more = f" (and {len(items) - _SHOWN} more)" if len(items) > _SHOWN else ""
    return between.join(items[:_SHOWN]) + more
