"""The config, tokenizer and code files that go with the weights."""

import ast
import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.checkpoints import Checkpoint
from trainflow.convert.dtypes import Dtype

log = logging.getLogger(__name__)

# An allow-list, so that optimizer state and the trainer's own files never travel with a model.
_ASSET = re.compile(
    r"""
    (|generation_|adapter_|processor_|(video_)?preprocessor_|audio_tokenizer_|quantize_|quantization_|(hf_)?quant_)config\.json
    | tokenizer[\w.]*\.(json|model(\.v\d\w*)?) | chat_template\.\w+ | .+\.(tiktoken|spm|tokenizer)
    | (special_tokens_map|added_tokens|normalizer|tekken|emoji|byte_maps|word_shape|word_pronunciation)\.json
    | [\w-]*vocab[\w-]*\.(json|txt|bpe) | (merges|dict)\.txt | bpe\.codes | (spiece|spm\w*|sentencepiece[\w.]*)\.model
    | (modeling|configuration|tokenization|processing|(image|video)_processing|feature_extraction)_\w+\.py
    | (modules|sentence_bert_config|config_sentence_transformers)\.json
    """,
    re.VERBOSE,
)
_ASSET_FOLDERS = ("additional_chat_templates", "custom_generate", "*_tokenizer")
WEIGHTS_NAME = re.compile(
    r"(pytorch_|diffusion_pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_TRAINERS_OWN = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state).*|\..*")
# In a config.json of transformers, Diffusers and timm.
_LIBRARY_KEYS = {"model_type", "architectures", "transformers_version", "auto_map", "_class_name", "pretrained_cfg"}


def is_asset(name: str) -> bool:
    return bool(_ASSET.fullmatch(name))


def find_assets(checkpoint: Checkpoint, weights: Path, extra: Path | None) -> dict[str, Path]:
    """Each file by its name in the export. The user's folder comes first, then whatever is nearest to the weights."""
    found = assets_in(extra) if extra else {}
    if extra and (passed_over := _passed_over(extra, found)):
        log.warning("%s: no config, tokenizer or code names these, so they are left out: %s", extra, passed_over)
    for folder in _homes(checkpoint.path, checkpoint.directory, weights):
        found = assets_in(folder) | found
    return found


def assets_in(folder: Path) -> dict[str, Path]:
    """The files on the allow-list, and all that they name or import, by their paths in the folder."""
    if not disk.is_dir(folder):
        return {}
    waiting = [path for path in folder.iterdir() if is_asset(path.name)]
    waiting += [path for name in _ASSET_FOLDERS for path in disk.glob(folder, f"{name}/*")]
    found: dict[str, Path] = {}
    while waiting:
        file = waiting.pop()
        if (name := file.relative_to(folder).as_posix()) not in found and disk.is_file(file):
            found[name] = file
            waiting += [path for path in _needed_by(file) if path.is_relative_to(folder) and ".." not in path.parts]
    return dict(sorted(found.items()))


def copy_assets(assets: dict[str, Path], folder: Path, dtype: Dtype | None) -> None:
    for name, file in assets.items():
        if not disk.exists(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    # `from_pretrained` loads in the precision that the config names, which would undo the cast.
    config = read_settings(folder / "config.json") or {}
    if dtype and (stale := [key for key in ("dtype", "torch_dtype") if config.get(key, dtype.name) != dtype.name]):
        (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(stale, dtype.name), indent=2) + "\n")


def lacking_code(assets: dict[str, Path]) -> list[str]:
    """The modules that a config names as its own, and that are not among the assets."""
    named = {f"{module}.py" for file in assets.values() for module in _modules_named_by(file)}
    return sorted(named - assets.keys())


def is_trainers_own(config: Path) -> bool:
    """Whether a config.json bears no sign of a library that loads a model by it. It may hold a run's arguments."""
    settings = read_settings(config)
    if settings is None or settings.keys() & _LIBRARY_KEYS or config.parent.name == "unwrapped_model":
        return False
    # mamba_ssm and huggingface_hub's mixin save a class's bare arguments, beside weights that are named as a model's.
    return not any(WEIGHTS_NAME.fullmatch(file.name) for file in config.parent.iterdir())


def read_settings(file: Path) -> dict[str, Any] | None:
    """A JSON object, read as transformers reads it. None for anything else."""
    return settings if isinstance(settings := _read_json(file), dict) else None


def _read_json(file: Path) -> Any:
    with suppress(FileNotFoundError, PermissionError, ValueError, RecursionError):
        return json.loads(file.read_text(encoding="utf-8"))
    return None


def _homes(checkpoint: Path, directory: Path, weights: Path) -> Iterator[Path]:
    top = next((above.parent for above in (checkpoint, checkpoint.parent) if above.name == "accelerator_state"), None)
    for folder in (weights, *weights.parents):
        if not folder.is_relative_to(top or checkpoint):
            break
        yield from (folder, folder / "unwrapped_model", folder / "tokenizer")
    # Some trainers save the config once, beside all their checkpoints. Many more keep their own settings there.
    if "model_type" in (read_settings(directory / "config.json") or {}):
        yield directory


def _passed_over(folder: Path, found: dict[str, Path]) -> str:
    taken = {name.partition("/")[0] for name in found}
    names = sorted(path.name for path in folder.iterdir() if path.name not in taken)
    return ", ".join([name for name in names if not (WEIGHTS_NAME.fullmatch(name) or name.startswith("."))][:10])


def _needed_by(file: Path) -> Iterator[Path]:
    """Paths that may or may not exist."""
    yield from (file.parent / f"{module}.py" for module in _modules_named_by(file))
    if file.suffix == ".py":
        yield from _needed_by_code(file)
    if file.name == "modules.json" and isinstance(modules := _read_json(file), list):  # sentence-transformers
        folders = [module.get("path") for module in modules if isinstance(module, dict)]
        yield from (path for name in filter(None, folders) for path in disk.glob(file.parent / str(name), "*"))


def _modules_named_by(file: Path) -> list[str]:
    """`auto_map` has `module.Class`, or `owner/repository--module.Class` for code that is on a hub."""
    settings = (file.name.endswith("config.json") and read_settings(file)) or {}
    references = json.dumps([settings.get("auto_map"), settings.get("custom_pipelines")])
    return [module.replace(".", "/") for module in re.findall(r'"(\w+(?:\.\w+)*)\.[A-Z_]\w*"', references)]


def _needed_by_code(file: Path) -> Iterator[Path]:
    """Its relative imports, and the files beside it that it names, such as a vocabulary. It is parsed, and not run."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):  # It may be for a newer Python.
        yield from disk.glob(file.parent, "*.py")
        return
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for path in file.parent.iterdir():
        if path.name in texts and not (WEIGHTS_NAME.fullmatch(path.name) or _TRAINERS_OWN.fullmatch(path.name)):
            yield path
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and 0 < node.level < len(file.parents):
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for path in module, *(module / alias.name for alias in node.names):
                yield from (path.with_name(f"{path.name}.py"), path / "__init__.py", path.parent / "__init__.py")
