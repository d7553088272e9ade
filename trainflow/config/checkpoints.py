"""Where the trainer's checkpoints are, how to tell a complete one, and what to make of it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from trainflow.config.fields import Command, LocalPath, Section, Size, Trimmed
from trainflow.config.resources import Resources

LayoutName = Literal["auto", "m4", "hf", "deepspeed", "dcp", "megatron", "lightning", "open_lm", "vjepa"]
DtypeName = Literal["fp32", "bf16", "fp16"]

_DTYPE_SPELLINGS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class CustomLayout(Section):
    """The checkpoints of a trainer that trainflow does not know."""

    pattern: Annotated[str, Trimmed]
    """A checkpoint's file or folder name, such as `ckpt_{step}`. `{step}` is its number and `*` is any text."""
    complete: Annotated[str, Trimmed] = Field(min_length=1)
    """The file that the trainer writes last: inside a folder (`DONE`), or beside a file (`{name}.done`).
    `{name}` is the file itself."""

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
    def _inside(cls, complete: str) -> str:
        if re.search(r"^/|\0|(^|/)\.{0,2}(/|$)", complete):
            raise ValueError("name a file inside the checkpoint (DONE) or beside it ({name}.done).")
        return complete


class Convert(Section):
    """How a checkpoint becomes a Hugging Face model folder."""

    dtype: DtypeName | None = None
    """Cast the floating tensors, but not quantised weights or their scales. By default each keeps its precision."""
    format: Literal["safetensors", "bin"] = "safetensors"
    """`bin` writes `pytorch_model.bin` instead."""
    max_shard_size: Size = Field(default=5 * 2**30, gt=0)
    """Split the weights into files of at most this size, with an index. A larger tensor gets a file to itself."""
    key: Annotated[str | None, Trimmed] = None
    """Where the weights are in the checkpoint, such as `target_encoder` or `app.model`. By default, the usual keys."""
    assets: LocalPath | None = None
    """A folder with the model's config and tokenizer files, for trainers that do not save them."""
    skip_classes: tuple[str, ...] = ()
    """Dotted names of classes in the checkpoint, such as your config class, to pass over. They are never imported."""
    command: Command | None = None
    """Your own converter, in place of ours. It reads `{checkpoint}` and fills the folder `{output_dir}`."""
    validate_command: Command | None = None
    """A command that must succeed on the folder `{model}` before the export appears."""
    check_finite: bool = True
    """Refuse an export whose weights hold NaN or infinity."""
    # Not dumped at its default, since stored results and exports are known by a digest of the dump.
    check_model: bool = Field(default=True, exclude_if=bool)
    """Refuse an export whose names and shapes do not fit the model that its config.json describes."""
    resources: Resources | None = None
    """Convert in a job of this size. By default conversion runs beside the flow."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_spelling(cls, dtype: object) -> object:
        return _DTYPE_SPELLINGS.get(dtype, dtype) if isinstance(dtype, str) else dtype

    @model_validator(mode="after")
    def _one_converter(self) -> Self:
        for name in "dtype", "format", "max_shard_size", "key":
            if self.command and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect on your own command. Remove it, or pass it as an argument.")
        return self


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
    layout: LayoutName | CustomLayout = "auto"
    """Which trainer's naming they follow, or `{pattern: ..., complete: ...}` for another."""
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
