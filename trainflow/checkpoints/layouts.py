"""How each trainer names its checkpoints and shows that one is complete. A new trainer is a new row here."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.checkpoints import completion
from trainflow.checkpoints.rolling import is_whole_file, may_be_whole, saved_step
from trainflow.checkpoints.torchfile import is_whole, look_up, peek
from trainflow.errors import InputError
from trainflow.placeholders import fill


@dataclass(frozen=True)
class Pointer:
    """A file beside the checkpoints that tells the trainer which one is the newest."""

    file: str
    content: str
    """What it holds, from `{name}`, `{step}` and `{path}`."""
    commits: bool = True
    """Whether a checkpoint is incomplete until the pointer has reached it."""
    may_have_slash: bool = False
    """Whether it can name a checkpoint in a subfolder."""


@dataclass(frozen=True)
class Layout:
    """In `marker` and `companions`, `{name}` is the checkpoint's name and `{step}` the number in that name."""

    name: str
    pattern: str
    """A regular expression for the name. Its first group, where that matches, is the number."""
    marker: str | None = None
    """The file that the trainer writes last, relative to the folder that holds the checkpoints."""
    finished: Callable[[Path], bool] | None = None
    """A check of the contents. It may raise FileNotFoundError for "no"."""
    pointer: Pointer | None = None
    companions: str | None = None
    """A regular expression for the other torch files of a checkpoint that is not a folder."""
    rolling: str | None = None
    """A regular expression for the names that the trainer overwrites in place."""
    recorded_step: Callable[[Path], int | None] | None = None
    """Reads the step from the contents, for a trainer whose names hold another number, or none."""
    at_rest: Callable[[Path], bool] | None = None
    """Tells that a rolling folder is not being overwritten. A rolling file is copied, and the copy counts."""
    signs: tuple[str, ...] = ()
    """Where the name says too little: the folder has to hold one of these."""
    subfolders: str | None = None
    """A regular expression for the folders that a slash in a checkpoint's name makes."""
    among_others: Callable[[Path, Path | None, Path | None], bool] | None = None
    """Where nothing is written last: tells from the checkpoints before and after one that it is complete. So is the
    last that a trainer saved before it exited with 0."""
    parts: str | None = None
    """Where all kinds of trainers use the name: a regular expression for the files of weights that belong in it."""

    def is_shown_by(self, folder: Path) -> bool:
        with suppress(PermissionError):
            return not self.signs or any(disk.exists(folder / sign, follow_links=False) for sign in self.signs)
        return False

    def is_rolling(self, name: str) -> bool:
        return bool(self.rolling and re.fullmatch(self.rolling, name))

    def rolls_as_a_file(self, name: str) -> bool:
        return self.is_rolling(name) and not self.signs

    def marker_of(self, path: Path, number: str) -> str | None:
        return self.marker and fill(self.marker, {"name": path.name, "step": number})


class _CustomLayout(Layout):
    def marker_of(self, path: Path, number: str) -> str | None:
        if not (marker := self.marker):
            return None
        beside = "{name}" in marker or ("{step}" in marker and not disk.is_dir(path))
        return fill(marker if beside else "{name}/" + marker, {"name": path.name, "step": number})


def _epoch_or_step(path: Path) -> int | None:
    """V-JEPA's e4.pt holds epoch 5. Many other trainers write a latest.pt too, and mostly with a step."""
    is_vjepas = path.name != "latest.pt" or look_up(path, "encoder") is not None
    return peek(path, "epoch") if is_vjepas else saved_step(path)


_USUALLY_ROLLING = (
    r"(?:(?:ckpt|checkpoint|snapshot|last|latest)|(?:ckpt|checkpoint|model)[-_](?:last|latest)"
    r"|(?:last|latest)[-_](?:ckpt|checkpoint|model))\.(?:pt|pth|pth\.tar|pkl)"
)
_TRANSFORMERS_PARTS = (
    r"(adapter_|pytorch_)?model.*\.(safetensors|bin)|(optimizer|scheduler|scaler|rng_state|training_args).*"
    r"|.*(_states\.pt|\.distcp)"
)

LAYOUTS = (
    Layout(
        "m4",
        r"opt_step-(\d+)",
        marker="{name}/finished-saving",
        pointer=Pointer("latest_opt_step_dir", "{path}", commits=False),
    ),
    Layout(
        "hf",
        r"checkpoint-(\d+)",
        marker="{name}/trainer_state.json",
        finished=completion.hf_finished,
        parts=_TRANSFORMERS_PARTS,
    ),
    Layout(
        "deepspeed",
        r"global_step(\d+)",
        finished=completion.deepspeed_finished,
        pointer=Pointer("latest", "{name}"),
    ),
    Layout(
        "deepspeed",  # A tag of the trainer's own. Many save those with `save_latest=False`.
        r"(?!global_step\d+$|.*\.(?:tmp|replaced-\w+)$)(?:.*?(\d+)|.*)",
        finished=completion.deepspeed_finished,
        pointer=Pointer("latest", "{name}", commits=False, may_have_slash=True),
        rolling=r".*\D",
        recorded_step=completion.deepspeed_step,
        at_rest=completion.deepspeed_at_rest,
        signs=("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
    ),
    Layout(
        "dcp",
        r"(?:(?:step|checkpoint|ckpt)[-_]?)?(\d+)",
        finished=completion.dcp_finished,
        parts=r".*\.distcp|.*-of-\d+\.safetensors",
    ),
    Layout("olmo", r"step(\d+)", marker="{name}/.metadata.json", parts=r".*\.distcp|rank\d+\.pt"),
    Layout(
        "accelerate",
        r"(?:checkpoint|step|epoch|ckpt)[-_](\d+)",
        finished=completion.accelerate_finished,
        among_others=completion.accelerate_has_all,
        parts=rf"{_TRANSFORMERS_PARTS}|(random_states|custom_checkpoint)_\d+\.pkl|dl_state_dict.*",
    ),
    Layout(
        "orbax",
        r"(?:.+_)?(\d+)",
        finished=completion.orbax_finished,
        signs=("_CHECKPOINT_METADATA",),
    ),
    Layout(
        "megatron",
        r"iter_(\d+)",
        finished=completion.megatron_finished,
        pointer=Pointer("latest_checkpointed_iteration.txt", "{step}"),
    ),
    Layout(
        "megatron",  # What its converters write, as step 0.
        r"release()",
        finished=completion.megatron_finished,
        pointer=Pointer("latest_checkpointed_iteration.txt", "release"),
        signs=("mp_rank_00", "mp_rank_00_000", "metadata.json", ".metadata"),
    ),
    Layout(
        "lightning",
        # After a slash comes the rest of a metric. Any other name there is of another run, or a user's copy.
        r"(?=[^/]*$|.*/(?!(?:epoch|step)[=\d]|last|best)[^/]*[=\d][^/]*$)(?:.*step[=_-]?(\d+))?.*\.ckpt",
        finished=completion.lightning_finished,
        rolling=r"\D*(-v\d+)?\.ckpt",
        recorded_step=completion.lightning_step,
        # The file name `{epoch}-{val/loss}` gives epoch=3-val/loss=0.25.ckpt.
        subfolders=r"(?!.*\.ckpt$)(.*(epoch|step)=?\d+.*[A-Za-z].*|(.*[-_])?(val|train|test|eval)\w*)",
    ),
    Layout(
        "open_lm",
        r"epoch_(?:(\d+)|latest)\.pt",
        marker="stats_{step}.pt",
        finished=is_whole,
        companions=r".+_{step}\.pt",
        rolling=r"epoch_latest\.pt",
        recorded_step=completion.open_lm_step,
    ),
    Layout(
        "vjepa",
        r"(?:e(\d+)|latest)\.pt",
        finished=is_whole,
        rolling=r"latest\.pt",
        recorded_step=_epoch_or_step,
    ),
    Layout(
        "rolling",
        _USUALLY_ROLLING,
        finished=is_whole_file,
        rolling=_USUALLY_ROLLING,
        recorded_step=saved_step,
    ),
)


_WEIGHTS = re.compile(
    r".*\.(pt|pth|pth\.tar|ckpt|safetensors|distcp|gguf|nemo|msgpack|keras|pdparams|ocdbt|data-\d+-of-\d+)"
    r"|.*(model|weights|(?<!h)(?<!hyper)params|state|checkpoint|ckpt|snapshot|epoch|step|iter|best|last|latest).*"
    r"\.(bin|h5|hdf5|np[yz]|pkl|pickle|tar|joblib|dat)"
    r"|checkpoint(_\d+)?",  # Flax and T5X.
    re.IGNORECASE,
)


def is_weights(name: str) -> bool:
    """Whether a file is named as some trainer names a checkpoint or a part of one."""
    return bool(_WEIGHTS.fullmatch(name))


def layouts_for(spec: str | Mapping[str, Any]) -> tuple[Layout, ...]:
    """The layouts to try on each name, in order."""
    if not isinstance(spec, str):
        if name := spec.get("rolling"):
            step = partial(saved_step, key=spec.get("step"))
            pattern = re.escape(name)
            return (Layout("rolling", pattern, finished=may_be_whole, rolling=pattern, recorded_step=step),)
        pattern = re.escape(spec["pattern"]).replace(r"\{step\}", r"(\d+)").replace(r"\*", ".*?")
        if not spec.get("complete"):
            return (_CustomLayout("custom", pattern, among_others=lambda path, earlier, later: bool(later)),)
        if spec["complete"] == "{name}":
            return (_CustomLayout("custom", pattern, finished=completion.file_finished),)
        return (_CustomLayout("custom", pattern, marker=spec["complete"]),)
    if layouts := tuple(layout for layout in LAYOUTS if spec in ("auto", layout.name)):
        return layouts
    raise InputError(f"{spec!r} is not a layout. Choose from auto, {names_of(LAYOUTS)}.")


def names_of(layouts: Iterable[Layout]) -> str:
    return ", ".join(dict.fromkeys(layout.name for layout in layouts))
