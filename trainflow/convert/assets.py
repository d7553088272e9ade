"""The config and tokenizer files that go with the weights."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainflow.convert.dtypes import Dtype

# An allow-list, so that optimizer state and the trainer's own files never travel with a model.
_ASSET = re.compile(
    r"""
    (|generation_|adapter_|processor_|preprocessor_|video_preprocessor_|quantize_)config\.json
    | tokenizer[\w.]*\.(json|model) | (special_tokens_map|added_tokens|normalizer|tekken)\.json | chat_template\.\w+
    | vocab\.(json|txt|bpe) | merges\.txt | (spiece|spm|sentencepiece[\w.]*)\.model | .+\.(tiktoken|spm)
    | (modeling|configuration|tokenization|processing|image_processing)_\w+\.py
    """,
    re.VERBOSE,
)


def is_asset(name: str) -> bool:
    return bool(_ASSET.fullmatch(name))


def find_assets(checkpoint: Path, weights: Path, extra: Path | None) -> dict[str, Path]:
    """Each file by name. The user's folder comes first, then whatever is nearest to the weights."""
    found: dict[str, Path] = {}
    for folder in [*([extra] if extra else []), *_homes(checkpoint, weights)]:
        for file in sorted(folder.iterdir()) if folder.is_dir() else ():
            if is_asset(file.name) and file.is_file():
                found.setdefault(file.name, file)
    return found


def copy_assets(assets: dict[str, Path], folder: Path, dtype: Dtype | None) -> None:
    for name, file in assets.items():
        if not (folder / name).exists():
            shutil.copyfile(file, folder / name)
    # `from_pretrained` loads in the precision that the config names, which would undo the cast.
    config = _read_config(folder)
    if dtype and (stale := [key for key in ("dtype", "torch_dtype") if config.get(key, dtype.name) != dtype.name]):
        (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(stale, dtype.name), indent=2) + "\n")


def _homes(checkpoint: Path, weights: Path) -> Iterator[Path]:
    top = next((above.parent for above in (checkpoint, checkpoint.parent) if above.name == "accelerator_state"), None)
    for folder in (weights, *weights.parents):
        if not folder.is_relative_to(top or checkpoint):
            break
        yield from (folder, folder / "unwrapped_model", folder / "tokenizer")
    # Some trainers save the config once, beside all their checkpoints. Many more keep their own settings there.
    if "model_type" in _read_config(checkpoint.parent):
        yield checkpoint.parent


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (FileNotFoundError, PermissionError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}
