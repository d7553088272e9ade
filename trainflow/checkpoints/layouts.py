"""How each trainer names its checkpoints and shows that one is complete. A new trainer is a new row here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainflow.checkpoints import completion
from trainflow.checkpoints.torchfile import is_whole, peek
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

    def marker_of(self, path: Path, number: str) -> str | None:
        return self.marker and fill(self.marker, {"name": path.name, "step": number})


class _CustomLayout(Layout):
    def marker_of(self, path: Path, number: str) -> str | None:
        marker = self.marker or ""
        beside = "{name}" in marker or ("{step}" in marker and not path.is_dir())
        return fill(marker if beside else "{name}/" + marker, {"name": path.name, "step": number})


LAYOUTS = (
    Layout(
        "m4",
        r"opt_step-(\d+)",
        marker="{name}/finished-saving",
        pointer=Pointer("latest_opt_step_dir", "{path}", commits=False),
    ),
    Layout("hf", r"checkpoint-(\d+)", marker="{name}/trainer_state.json", finished=completion.hf_finished),
    Layout(
        "deepspeed",
        r"global_step(\d+)",
        finished=completion.deepspeed_finished,
        pointer=Pointer("latest", "{name}"),
    ),
    Layout("dcp", r"(?:(?:step|checkpoint|ckpt)[-_]?)?(\d+)", finished=completion.dcp_finished),
    Layout(
        "megatron",
        r"iter_(\d+)",
        finished=completion.megatron_finished,
        pointer=Pointer("latest_checkpointed_iteration.txt", "{step}"),
    ),
    Layout(
        "lightning",
        r"(?:.*step[=_-]?(\d+))?.*\.ckpt",
        finished=completion.lightning_finished,
        rolling=r"\D*(-v\d+)?\.ckpt",
        recorded_step=completion.lightning_step,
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
        recorded_step=lambda path: peek(path, "epoch"),  # e4.pt holds epoch 5.
    ),
)


def layouts_for(spec: str | Mapping[str, Any]) -> tuple[Layout, ...]:
    """The layouts to try on each name, in order."""
    if not isinstance(spec, str):
        pattern = re.escape(spec["pattern"]).replace(r"\{step\}", r"(\d+)").replace(r"\*", ".*?")
        return (_CustomLayout("custom", pattern, marker=spec["complete"]),)
    if layouts := tuple(layout for layout in LAYOUTS if spec in ("auto", layout.name)):
        return layouts
    raise InputError(f"{spec!r} is not a layout. Choose from auto, {', '.join(layout.name for layout in LAYOUTS)}.")
