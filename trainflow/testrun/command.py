"""The user's test command: its placeholders, and what its words say about it."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainflow.errors import InputError

_RUNS_A_SCRIPT = re.compile(r"python[\d.]*|(ba|z)?sh|torchrun|deepspeed|\w+\.distributed\.(run|launch)")


def command_for(command: Sequence[str], files: Sequence[str], port: int, junit: Path) -> list[str]:
    """Replace the placeholders. Inside a longer argument, which can only be meant for a shell, files are quoted."""
    # A leading `-` would make a flag of the name, and `@` a file of arguments.
    names = [f"./{file}" if file.startswith(("-", "@")) else file for file in files]
    arguments = []
    for argument in _with_files(command):
        for_shell = "{files}" in argument or " " in argument
        values = {"files": shlex.join(names), "port": port, "junit": shlex.quote(str(junit)) if for_shell else junit}
        parts = re.split(r"\{(files|port|junit)\}", argument)
        parts[1::2] = [str(values[name]) for name in parts[1::2]]
        arguments += names if argument == "{files}" else ["".join(parts)]
    return arguments


def runs_pytest(command: Sequence[str]) -> bool:
    """Whether pytest is named anywhere in the command."""
    return any(re.search(r"(^|[\s/])py\.?test($|\s)", argument) for argument in command)


def takes_one_file(command: Sequence[str]) -> bool:
    """Whether the file stands where a script does. `python a.py b.py` never runs b.py, which would seem to pass."""
    before = " ".join(_with_files(command)).partition("{files}")[0].split()
    for word in reversed(before):
        if _RUNS_A_SCRIPT.fullmatch(Path(word).name):
            return True
        if word in ("-m", "--module", "-c", "--no-python", "--no_python") or word.endswith((".py", ".sh")):
            return False
    return not before or before == ["env"]


def check_program(command: Sequence[str], working_dir: Path) -> None:
    """Refuse a command whose program cannot be found."""
    program = command[0]
    if program != "{files}" and not shutil.which(working_dir / program if os.sep in program else program):
        hint = " Give each argument by itself: no shell splits them." if " " in program else " Check its name and PATH."
        raise InputError(f"The test command {program!r} is not a program that can be run from {working_dir}.{hint}")


def _with_files(command: Sequence[str]) -> Sequence[str]:
    return command if any("{files}" in argument for argument in command) else [*command, "{files}"]
