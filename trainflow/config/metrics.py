"""Where the training loss is read, and what counts as its divergence."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from trainflow.config.fields import Section, Trimmed

_EXAMPLE = r"'step (?P<step>\d+) loss (?P<loss>\S+)'"
PATH_PLACEHOLDERS = (
    *("run_dir", "checkpoint_dir", "config_dir", "run_id", "attempt", "resume_step", "rollbacks"),
    *("rank", "local_rank", "node_rank", "world_size", "node_count"),
)


def _pattern(text: str) -> str:
    text = text.rstrip("\n")  # YAML's block styles end in one.
    if "\b" in text:
        raise ValueError(r"YAML reads \b in double quotes as a backspace. Put the pattern in single quotes.")
    try:
        compiled = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        hint = "Python writes a named group as (?P<name>...)." if re.search(r"\(\?<\w", text) else ""
        hint = hint or f"Put a backslash before each ( [ or + that is plain text. An example: {_EXAMPLE}."
        raise ValueError(f"this is no regular expression: {error}. {hint}") from None
    if lacking := [f"(?P<{name}>...)" for name in ("step", "loss") if name not in compiled.groupindex]:
        raise ValueError(f"this has no group {' and no '.join(lacking)}. Write one such as {_EXAMPLE}.")
    if "\n" in text and not compiled.flags & re.VERBOSE:
        raise ValueError("this has a line break, and is searched in one line at a time. Write it on one line.")
    return text


def _place(text: str, info: ValidationInfo) -> str:
    """It stays text, since the job fills in its placeholders."""
    if info.context and info.context.is_resolved(text):
        return text
    if not text.strip() or "\0" in text:
        raise ValueError('this is empty, or no name at all. Write a path such as "{run_dir}/tb", or leave it out.')
    if "://" in text:
        raise ValueError("this is a URL, and the job reads only its own disks. Write the path that the trainer writes.")
    if shells := re.search(r"^~|\$[A-Za-z_]\w*|\$[{(][^})]*.?|\*", text):
        raise ValueError(
            f"{shells[0]} needs a shell, and none reads this. "
            "Write the path out, or start it with {run_dir}, {checkpoint_dir} or {config_dir}."
        )
    known = [f"{{{name}}}" for name in PATH_PLACEHOLDERS]
    if unknown := [found for found in re.findall(r"\{[^{}/]*\}?", text) if found not in known]:
        raise ValueError(f"{unknown[0]} is not filled in here. Write the path out, or use {', '.join(known)}.")
    return text


_Place = Annotated[str, Trimmed, AfterValidator(_place)]
_Key = Annotated[str, Field(min_length=1)]


class Metrics(Section):
    """The training curve. With no `pattern`, `tensorboard` or `jsonl`, the lines of the usual trainers are read."""

    pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression for a line of a rank's output, with the named groups `step`, `loss` and any others."""
    tensorboard: _Place | None = None
    """The folder in which the trainer writes event files, such as `{run_dir}/tb`."""
    jsonl: _Place | None = None
    """The file to which the trainer appends a JSON object for each logged step."""
    loss: _Key | None = None
    """The tag or key of the training loss there, if it is none of the usual ones."""
    step: _Key | None = None
    """The key of the step in `jsonl`, if it is none of the usual ones."""
    spike: Annotated[float, Field(gt=1)] | Literal[False] = 1.5
    """A loss is a spike if it is this many times the recent median, and beyond its noise. `false` leaves only NaN."""
    patience: Annotated[int, Field(ge=10, le=10_000)] = 40
    """For how many logged steps a spike may last without coming back. A NaN may last a quarter of that."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [name for name in ("pattern", "tensorboard", "jsonl") if getattr(self, name)]
        if len(sources) > 1:
            raise ValueError(f"the curve has one source, and {' and '.join(sources)} are set. Keep one.")
        if self.loss and not (self.tensorboard or self.jsonl):
            raise ValueError("loss names a tag of tensorboard or a key of jsonl. Set one of those, or leave it out.")
        if self.step and not self.jsonl:
            raise ValueError("step names a key of jsonl, and no other source needs it. Set jsonl, or leave it out.")
        return self
