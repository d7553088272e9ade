"""Find the weights in a checkpoint by what is in it, whatever it is called."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trainflow import disk
from trainflow.checkpoints import Scanner
from trainflow.checkpoints.completion import index_parts, weight_map
from trainflow.checkpoints.unknown import unknown_weights
from trainflow.convert import safetensors, torchzip
from trainflow.convert.dcp import is_dcp, read_dcp
from trainflow.convert.errors import Unconvertible
from trainflow.convert.state_dict import SelectedTensors, select_part, select_weights
from trainflow.convert.tensors import Tensor
from trainflow.convert.zero import is_deepspeed, read_deepspeed

# Diffusers and PEFT each look for a name of their own.
_OWN_STEMS = ("diffusion_pytorch_model", "adapter_model")
HUGGING_FACE_KIND = "Hugging Face weights"
HUGGING_FACE_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    *(stem + suffix for stem in _OWN_STEMS for suffix in (".safetensors", ".bin")),
)
# Where M4, Accelerate, the Hugging Face Trainer, OLMo-core and Lightning put the weights inside a checkpoint.
_INNER_FOLDERS = (
    "accelerator_state",
    "pytorch_model",
    "pytorch_model_fsdp_0",
    "model_and_optim",
    "model",
    "checkpoint",
)
# Of DeepSpeed, Detectron2 and MMEngine, and Megatron.
_POINTERS = ("latest", "last_checkpoint", "latest_checkpointed_iteration.txt")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_NOT_WEIGHTS = (
    *("optim*", "*scheduler*", "scaler*", "rng*", "random_states*", "training_args*", "stats*", "trainer*"),
    *("sampler.bin", "sampler_[0-9]*.bin", "dl_state_dict*"),
)
_ORBAX_FILES = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt")
_MEGATRON_DEGREES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")


@dataclass(frozen=True)
class Weights:
    """A model's tensors, as they were found in a checkpoint."""

    kind: str
    path: Path
    """The file or folder that holds the weights."""
    tensors: Mapping[str, Tensor]
    key: str = ""
    """Where they are in it."""
    ready: tuple[Path, ...] = ()
    """For Hugging Face weights: the files, which can be used as they are."""
    stem: str = ""
    """Of the name that they were saved under."""

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    def file_name(self, format: str) -> str:
        """What their library looks for."""
        usual = "pytorch_model" if format == "bin" else "model"
        return f"{self.stem if self.stem in _OWN_STEMS else usual}.{format}"

    def key_of(self, prefix: str) -> str:
        """The `key` that selects the tensors whose names have this prefix."""
        return f"{self.key}.{prefix}".strip(".")

    def selected(self, selection: SelectedTensors) -> Self:
        """With these tensors. Under other names, the files will no longer do."""
        is_same = selection.tensors.keys() == self.tensors.keys()
        return replace(self, tensors=selection.tensors, key=selection.key, ready=self.ready if is_same else ())

    def without(self, prefix: str) -> Self:
        """Less a wrapper's attribute."""
        tensors = {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items()}
        return self.selected(SelectedTensors(tensors, self.key_of(prefix)))


def find_source(path: Path, key: str | None = None, skip: Collection[str] = ()) -> Weights:
    """The weights in a checkpoint of any format that we read."""
    with as_recorded(path):
        source = _in_folder(path, key, skip) if disk.is_dir(path) else _in_file(path, key, skip)
    _require_data(source.tensors, source.path)
    return source


def hugging_face_source(folder: Path) -> Weights | None:
    """The model that is already in a folder, if there is one and it is whole."""
    for name in HUGGING_FACE_WEIGHTS:
        with suppress(Unconvertible):
            if found := read_hugging_face(folder, name):
                return found
    return None


def read_hugging_face(folder: Path, name: str) -> Weights | None:
    """The weights in the file of this name, or in the parts that its index names. Any that are there must be whole."""
    file, index = folder / name, folder / f"{name}.index.json"
    if disk.is_file(file):
        ready, tensors = [file], _read_part(file)
    elif not disk.is_file(index):
        return None
    elif parts := index_parts(index):
        ready, tensors = [*parts, index], {name: one for part in parts for name, one in _read_part(part).items()}
        if lacking := [name for name in weight_map(index) if name not in tensors and "_extra_state" not in name]:
            raise Unconvertible(f"{index} names {lacking[0]}, which is in none of its files. Use another checkpoint.")
    else:
        raise Unconvertible(f"{index} names a file that is missing, or is damaged itself. Use another checkpoint.")
    if not tensors:
        raise Unconvertible(f"{ready[-1]} holds no tensors. Use another checkpoint.")
    _require_data(tensors, folder)
    return Weights(HUGGING_FACE_KIND, folder, tensors, ready=tuple(ready), stem=file.stem)


def left_behind(weights: Weights) -> list[Path]:
    """Other weights beside those of a model, such as a second model, a projector or an adapter."""
    if first := re.fullmatch(r"(pytorch_model(_fsdp)?)(_0|(?<=fsdp)\.bin)?", weights.path.name):  # Accelerate's.
        return sorted(disk.glob(weights.path.parent, f"{first[1]}_[1-9]*"))
    if not weights.stem or not disk.is_dir(folder := weights.path):
        return []
    files = [*disk.glob(folder, "*"), *disk.glob(folder, "*/adapter_model.*")]
    others = [file for file in files if file.suffix in _WEIGHT_SUFFIXES and not _is_training_state(file)]
    is_copy = re.compile(rf"({weights.stem}(-\d+-of-\d+)?\.\w+|pytorch_model(_fsdp|-\d+-of-\d+)?\.bin)").fullmatch
    return sorted(file for file in others if file.parent != folder or not is_copy(file.name))


@contextmanager
def as_recorded(path: Path) -> Iterator[None]:
    """The readers take a file's structure as its trainer writes it. Where it is another, say so without a traceback."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise Unconvertible(
            f"{path} is damaged, or laid out in a way that trainflow does not know: {error!r}"
        ) from error


def _in_folder(folder: Path, key: str | None, skip: Collection[str]) -> Weights:
    if source := hugging_face_source(folder / "unwrapped_model") or hugging_face_source(folder):
        return source.selected(select_part(source.tensors, key, source.path))
    if is_deepspeed(folder):
        kind, selection = read_deepspeed(folder, key, skip)
        return Weights(kind, folder, *selection)
    if is_dcp(folder):
        return _in_dcp(folder, key, skip)
    if any(disk.exists(folder / name) for name in _ORBAX_FILES):
        raise Unconvertible(
            f"{folder} is an Orbax checkpoint, which trainflow cannot convert. "
            "Set convert.command (--command) to a converter that can, or set `convert: false` under checkpoints."
        )
    if ranks := disk.glob(folder, "mp_rank_*"):
        if len(ranks) > 1:
            raise _model_parallel(folder)
        return _in_file(ranks[0] / "model_optim_rng.pt", key, skip)
    if pointed_at := _pointed_at(folder):
        return find_source(pointed_at, key, skip)
    for name in _INNER_FOLDERS:
        if disk.is_dir(folder / name):
            return _in_folder(folder / name, key, skip)
    scanner = Scanner(folder)
    if checkpoints := scanner.complete(ended=True):
        return find_source(checkpoints[-1].path, key, skip)
    if unfinished := scanner.incomplete(ended=True):
        raise Unconvertible(f"{folder} holds no complete checkpoint. Half-written: {', '.join(unfinished[-5:])}.")
    return _in_file(_only_weights_file(folder), key, skip)


def _in_dcp(folder: Path, key: str | None, skip: Collection[str]) -> Weights:
    tensors, found_key = read_dcp(folder, key, skip)
    if any(name.endswith(".main") for name in tensors):
        raise Unconvertible(
            f"{folder} holds the weights only as the optimizer's own copies (NAME.main), as OLMo-core's "
            "OLMoDDPTrainModule saves them. Set convert.command (--command), or set `convert: false` under checkpoints."
        )
    return Weights("torch.distributed.checkpoint", folder, tensors, found_key)


def _pointed_at(folder: Path) -> Path | None:
    """What the trainer's own pointer names. Megatron's mostly holds a step, which a scanner reads."""
    for pointer in (folder / name for name in _POINTERS if disk.is_file(folder / name)):
        with pointer.open(errors="replace") as file:
            text = file.read(4096).strip()
        if not text or (text.isdecimal() and pointer.suffix):
            continue
        # Some write the whole path, as it was before the folder was moved.
        for place in Path(text), Path(Path(text).name):
            is_below = place.parts and not place.is_absolute() and ".." not in place.parts
            if is_below and os.path.exists(folder / place):  # noqa: PTH110  It takes a name of any length.
                return folder / place
        raise Unconvertible(f"{pointer} names {text[:200]}, which is not there. Name the checkpoint's own folder.")
    return None


def _only_weights_file(folder: Path) -> Path:
    for name in HUGGING_FACE_WEIGHTS:
        if disk.exists(folder / f"{name}.index.json"):
            read_hugging_face(folder, name)  # For its refusal.
    files = [one for one in sorted(folder.iterdir()) if one.suffix in _WEIGHT_SUFFIXES and not _is_training_state(one)]
    if not files and (below := unknown_weights(Scanner(folder))):
        places = ", ".join(dict.fromkeys(str(file.relative_to(folder)) for file in below.files[:5]))
        raise Unconvertible(
            f"{folder} holds no weights that trainflow knows, but these may be some: {places}. "
            "Name the subfolder or the file that is meant, or set convert.command."
        )
    if not files:
        raise Unconvertible(f"{folder} holds no weights that trainflow knows. Set convert.command, or turn it off.")
    if any(re.search(r"-\d+-of-\d+\.", file.name) for file in files):
        raise Unconvertible(f"{folder} holds parts of a model without their index. Use another checkpoint.")
    if (first := folder / "pytorch_model_fsdp.bin") in files:  # Accelerate numbers its further models.
        files = [first, *(file for file in files if not re.fullmatch(r"pytorch_model_fsdp(_\d+)?\.bin", file.name))]
    if len(files) > 1:
        names = ", ".join(file.name for file in files[:5])
        raise Unconvertible(f"{folder} holds several weights files ({names}). Name one, or set convert.command.")
    return files[0]


def _is_training_state(file: Path) -> bool:
    return any(fnmatch.fnmatch(file.name, name) for name in _NOT_WEIGHTS)


def _in_file(file: Path, key: str | None, skip: Collection[str]) -> Weights:
    if re.fullmatch(r".*mp_rank_\d+_(model|optim)_states\.pt|.*\.distcp|\.metadata|.*\.index\.json", file.name):
        return _in_folder(file.parent, key, skip)  # By itself it is one rank's part, or no weights at all.
    if re.search(r"-\d+-of-\d+\.", file.name):
        raise Unconvertible(f"{file} is one part of a model. Name its folder.")
    if file.suffix == ".safetensors":
        return Weights("safetensors", file, *select_weights(safetensors.load(file), key, file), stem=file.stem)
    saved = torchzip.load(file, skip)
    arguments = getattr(saved.get("args"), "state", None) if isinstance(saved, dict) else None
    if isinstance(arguments, dict) and any((arguments.get(degree) or 1) > 1 for degree in _MEGATRON_DEGREES):
        raise _model_parallel(file)
    return Weights("torch file", file, *select_weights(saved, key, file), stem=file.stem)


def _read_part(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return safetensors.load(file)
    with as_recorded(file):
        saved = torchzip.load(file)
        return {name: Tensor.of(view) for name, view in saved.items() if "_extra_state" not in name}


def _require_data(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Under ZeRO-3, a model's own state dict has an empty vector in place of each parameter."""
    if any(tensor.shape == (0,) and name.endswith("weight") for name, tensor in tensors.items()):
        raise Unconvertible(f"{path} holds ZeRO-3's empty placeholders, not weights. Convert the ZeRO folder.")


def _model_parallel(path: Path) -> Unconvertible:
    return Unconvertible(
        f"{path} is a tensor-parallel, pipeline-parallel or expert-parallel Megatron checkpoint in the `torch` "
        "format, which trainflow cannot convert. Save with `--ckpt-format torch_dist`, set convert.command to a "
        "converter that can, or turn conversion off."
    )
