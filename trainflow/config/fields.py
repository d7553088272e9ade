"""The base of every config section, and the kinds of value that they share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationInfo

from trainflow.config import paths

_BYTES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Section(BaseModel):
    """A frozen part of the experiment file. A field's docstring is its description in forms and docs."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


@dataclass(frozen=True)
class PathContext:
    """How a section's paths are read. It is pydantic's `context`."""

    base: Path | None = None
    """Where a relative path starts, if not at the current folder."""
    is_resolved: Callable[[str], bool] = lambda path: False
    """Whether a path was resolved before. A `$` in such a path is part of a name."""


RESOLVED = PathContext(is_resolved=lambda path: True)
"""For reading back what a section dumped."""


def parse_size(value: object) -> int:
    """Read `220G`, `1.5 GiB` or `500MB` as bytes. Units are powers of 1024, as in Slurm."""
    text = str(value).strip()
    if re.fullmatch(r"[\d.]+", text):
        raise ValueError(f"{text} has no unit. Write {text}G or {text}M (Slurm would read {text} as megabytes).")
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:i?B)?|B)", text, re.IGNORECASE)):
        raise ValueError(f"{text!r} is not a size. Write one such as 512M or 220G.")
    return int(float(match[1]) * _BYTES[(match[2] or "").upper()])


def format_size(size: int) -> str:
    """The shortest exact spelling that `parse_size` reads back."""
    unit = next(unit for unit in reversed(_BYTES) if size % _BYTES[unit] == 0)
    return f"{size // _BYTES[unit]}{unit or 'B'}"


def parse_duration(value: object) -> float:
    """Read `90s`, `30m`, `1h30m`, `2d` or `12:00:00` as seconds."""
    text = str(value).strip()
    if re.fullmatch(r"[\d.]+", text):
        raise ValueError(f"{text} has no unit. Write {text}s, {text}m or {text}h.")
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    part = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"{text!r} is not a duration. Write one such as 90s, 30m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


def format_duration(seconds: float) -> str:
    """The shortest exact spelling that `parse_duration` reads back."""
    unit = next((unit for unit in reversed(_SECONDS) if seconds and seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:f}".rstrip("0").rstrip(".") + unit


def _local_path(path: Path, info: ValidationInfo) -> Path:
    return Path(_resolve(str(path), info.context or PathContext(), paths.local_path))


def _location(text: str, info: ValidationInfo) -> str:
    return _resolve(text, info.context or PathContext(), paths.location)


def _resolve(text: str, context: PathContext, read: Callable[[str, Path | None], Path | str]) -> str:
    written = paths.as_written(text, context.base)
    return written if context.is_resolved(written) else str(read(text, context.base))


def _trimmed(value: Any) -> Any:
    return (paths.trim(value) or value) if isinstance(value, str) else value


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+=@-]{0,119}", text):
        raise ValueError(
            f"{text!r} cannot name a folder and a job. Use at most 120 letters, digits and . _ - + = @, "
            "and start with a letter or digit."
        )
    return text


def _arguments(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError('a command is a list of arguments, since no shell runs it. Write ["{python}", train.py].')
    return value


def _more_arguments(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError('this is a list of arguments, since no shell splits it. Write [--resume, "{resume_from}"].')
    return value


def _no_nul(arguments: tuple[str, ...]) -> tuple[str, ...]:
    if any("\0" in argument for argument in arguments):
        raise ValueError("an argument cannot hold a NUL character.")
    return arguments


Size = Annotated[
    int, BeforeValidator(parse_size, json_schema_input_type=str), PlainSerializer(format_size, return_type=str)
]
"""Bytes, written with a unit."""

Duration = Annotated[
    float,
    BeforeValidator(parse_duration, json_schema_input_type=str),
    PlainSerializer(format_duration, return_type=str),
]
"""Seconds, written with a unit."""

Trimmed = BeforeValidator(_trimmed)
"""Drops the white space around a text."""

LocalPath = Annotated[Path, AfterValidator(_local_path)]
"""An absolute path, with `~` and `$NAME` expanded. A relative one starts at the experiment file's folder."""

Location = Annotated[str, Field(min_length=1), AfterValidator(_location)]
"""A URL, or a path that is made absolute like a `LocalPath`."""

Name = Annotated[str, Trimmed, AfterValidator(_name)]
"""Safe as a folder name, in a store key and in a Slurm job name."""

Arguments = Annotated[tuple[str, ...], BeforeValidator(_more_arguments), AfterValidator(_no_nul)]
"""Arguments that are added to a command."""

Command = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_arguments), AfterValidator(_no_nul)]
"""A program and its arguments."""
