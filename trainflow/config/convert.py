"""How a checkpoint becomes an export."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainflow.config.fields import Command, LocalPath, Section, Size, Trimmed
from trainflow.config.rename import RenameRules
from trainflow.config.resources import Resources

DtypeName = Literal["fp32", "bf16", "fp16"]

_DTYPE_SPELLINGS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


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
    # This and `check_model` are not dumped at their defaults: stored results are known by a digest of the dump.
    rename: RenameRules = Field(default=(), exclude_if=lambda rules: not rules)
    """Rules for the tensors' names, applied in order: `OLD -> NEW` or `drop OLD`, where `*` stands for any text."""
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
        for name in "dtype", "format", "max_shard_size", "key", "rename":
            if self.command and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect on your own command. Remove it, or pass it as an argument.")
        return self
