"""Where the trainer's checkpoints are, how to tell a complete one, and what to make of it."""

import re
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PositiveInt, Tag, field_validator

from trainflow.config.convert import Convert, DtypeName
from trainflow.config.fields import LocalPath, Section, Trimmed

__all__ = ["Best", "Checkpoints", "Convert", "CustomLayout", "DtypeName", "LayoutName", "RollingLayout"]

LayoutName = Literal[
    "auto",
    "m4",
    "hf",
    "deepspeed",
    "dcp",
    "olmo",
    "accelerate",
    "orbax",
    "megatron",
    "lightning",
    "open_lm",
    "vjepa",
    "rolling",
]


class CustomLayout(Section):
    """The checkpoints of a trainer that trainflow does not know."""

    pattern: Annotated[str, Trimmed]
    """A checkpoint's file or folder name, such as `ckpt_{step}`. `{step}` is its number and `*` is any text."""
    complete: Annotated[str | None, Trimmed] = Field(default=None, min_length=1)
    """The file that the trainer writes last: inside a folder (`DONE`), or beside a file (`{name}.done`).
    `{name}` is the file itself. Without it, one is complete once the next appears, or the trainer exits with 0."""

    @field_validator("pattern")
    @classmethod
    def _numbered_name(cls, pattern: str) -> str:
        if pattern.count("{step}") != 1:
            raise ValueError("the pattern needs {step} exactly once, as in ckpt_{step}.")
        if "/" in pattern:
            raise ValueError("the pattern is one name, with no slash. Put the folder in checkpoints.dir.")
        return pattern

    @field_validator("complete")
    @classmethod
    def _inside(cls, complete: str | None) -> str | None:
        if complete and re.search(r"^/|\0|(^|/)\.{0,2}(/|$)", complete):
            raise ValueError("name a file inside the checkpoint (DONE) or beside it ({name}.done).")
        return complete


class RollingLayout(Section):
    """One file that the trainer overwrites at each save. Each whole version of it is kept as `NAME@STEP`."""

    rolling: Annotated[str, Trimmed] = Field(min_length=1)
    """The file's name, such as `ckpt.pt`."""
    step: Annotated[str | None, Trimmed] = Field(default=None, min_length=1)
    """The key that holds its step, such as `progress.updates`. By default the usual keys. Without one, versions are
    numbered from 1."""

    @field_validator("rolling")
    @classmethod
    def _one_name(cls, name: str) -> str:
        if "/" in name:
            raise ValueError("this is one name, with no slash. Put the folder in checkpoints.dir.")
        if "{step}" in name or "*" in name:
            raise ValueError("this is the file's very name. For names that change, write {pattern: ...}.")
        if name.startswith(".") or "\0" in name:
            raise ValueError("a hidden file is never taken for a checkpoint. Have the trainer name it otherwise.")
        return name


def _kind_of(layout: object) -> str:
    if isinstance(layout, RollingLayout) or (isinstance(layout, dict) and "rolling" in layout):
        return "one file"
    return "numbered" if isinstance(layout, CustomLayout | dict) else "known"


AnyLayout = Annotated[
    Annotated[LayoutName, Tag("known")]
    | Annotated[CustomLayout, Tag("numbered")]
    | Annotated[RollingLayout, Tag("one file")],
    Discriminator(_kind_of),
]


class Best(Section):
    """The metric that picks a run's best checkpoint."""

    metric: str = Field(pattern=r"^[^/]+/.+$")
    """The evaluation's name, a slash, and the metric's: `perplexity/loss`."""
    mode: Literal["min", "max"]
    """Whether the lowest or the highest value is the best."""


class Checkpoints(Section):
    """The checkpoints that the trainer writes."""

    dir: LocalPath | None = None
    """The folder that holds them. The default is `checkpoints` in the run's folder."""
    layout: AnyLayout = "auto"
    """Which trainer's naming they follow, `{pattern: ..., complete: ...}` for another, or `{rolling: FILE}`."""
    convert: Convert | Literal[False] = Convert()
    """How to export each one. `false` turns conversion off."""
    keep_last: PositiveInt | None = None
    """Delete local checkpoints that are whole in the store, except the newest N. By default all stay."""
    keep_every: PositiveInt | None = None
    """Delete local checkpoints that are whole in the store, except those whose step is a multiple of N."""
    best: Best | None = None
    """Mark the checkpoint that scores best, and never delete it."""

    @field_validator("convert", mode="before")
    @classmethod
    def _true_is_default(cls, convert: object) -> object:
        return {} if convert is True else convert

    @property
    def layout_spec(self) -> str | dict[str, Any]:
        """The layout as the plain value that `trainflow.checkpoints.Scanner` takes."""
        return self.layout if isinstance(self.layout, str) else self.layout.model_dump()
