"""The user's own code: a trainer or an evaluation, and the copy that it runs from."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from trainflow.config.fields import Arguments, Command, LocalPath, Section, Size
from trainflow.secret_rules import is_refused_name

_SHELLS = {"sh", "bash", "dash", "zsh"}


class Program(Section):
    """A command, or a Python function, that runs once in each task of a job."""

    command: Command | None = None
    """The program and its arguments, with placeholders such as `{checkpoint_dir}`. No shell is involved."""
    entrypoint: str | None = None
    """In place of a command: `package.module:function`. It is passed those of trainflow's values that it names."""
    arguments: dict[str, str] = Field(default_factory=dict)
    """The entrypoint's own names for trainflow's values, such as `{cfg: params}`."""
    params: dict[str | int, Any] = Field(default_factory=dict)
    """The program's own settings, handed over as the YAML file `{params}`, or one by one as `{params.NAME}`."""
    params_as_typed: dict[str, str] = Field(default_factory=dict, exclude_if=lambda typed: not typed)
    """Written by trainflow into a run's settings, so that `{params.lr}` stays `1e-3` where those have 0.001."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables, on top of those of the shell or worker that launches."""

    @field_validator("entrypoint")
    @classmethod
    def _names_a_function(cls, entrypoint: str | None) -> str | None:
        if entrypoint is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", entrypoint):
            raise ValueError(f"{entrypoint!r} does not name a function. Write package.module:function.")
        return entrypoint

    @field_validator("env")
    @classmethod
    def _holds_no_secret(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\0" in value:
                raise ValueError(f"{name!r} cannot be an environment variable. Use letters, digits and _.")
            if is_refused_name(name):
                raise ValueError(
                    f"{name} looks like a secret, and the config is copied to the store. "
                    "Export it in the shell or worker that launches: the job inherits it."
                )
        return env

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if (self.command is None) == (self.entrypoint is None):
            raise ValueError("give either a command or an entrypoint.")
        if self.arguments and not self.entrypoint:
            raise ValueError("arguments are for an entrypoint. Put a command's arguments in the command.")
        return self


class Trainer(Program):
    """The program that trains."""

    start_args: Arguments = ()
    """Added to the command only when there is no checkpoint, such as `[--init_from=scratch]`."""
    resume_args: Arguments = ()
    """Added to the command only when there is a checkpoint, such as `[--resume, "{resume_from}"]`."""

    @model_validator(mode="before")
    @classmethod
    def _of_a_program(cls, value: Any) -> Any:
        return dict(value) if isinstance(value, Program) else value

    @model_validator(mode="after")
    def _takes_more_arguments(self) -> Self:
        if not self.start_args and not self.resume_args:
            return self
        if not self.command:
            raise ValueError("start_args and resume_args are for a command. An entrypoint can name `resume_from`.")
        for shell, flag, script in zip(self.command, self.command[1:], self.command[2:], strict=False):
            is_script = Path(shell).name in _SHELLS and re.fullmatch(r"-[a-z]*c", flag)
            # The word after the script is its $0.
            if is_script and (not re.search(r"\$\{?[@*1]", script) or script == self.command[-1]):
                raise ValueError(
                    f"{shell} {flag} would drop start_args and resume_args. "
                    f"""Pass them on, as in [{shell}, {flag}, 'python train.py "$@"', {shell}]."""
                )
        return self


class Code(Section):
    """The code that is frozen at launch. The trainer starts in the copy."""

    root: LocalPath = Field(default=Path(), validate_default=True)
    """The folder to copy, less what its .gitignore files name."""
    exclude: tuple[str, ...] = ()
    """More to leave out, as .gitignore patterns."""
    max_size: Size = 2**29
    """A larger copy is refused, since it probably holds data."""
    require_clean: bool = False
    """Refuse to launch with changes that are not committed to git."""
    node_local: bool = False
    """Copy the code on to each node's own disk (TMPDIR) and start there, which spares the shared file system."""
