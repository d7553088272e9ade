"""Which word of a command is the script, or the module, that it runs."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

_PYTHON = re.compile(r"\{python\}|python[\d.]*")
_SHELLS = {"sh", "bash", "dash", "zsh"}
_LAUNCHERS = {"torchrun", "deepspeed", "accelerate"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"}
_NO_SCRIPT_FOLLOWS = {"-m", "--module", "--no-python", "--no_python"}
# These start the rest of the command in the same folder, on the same files.
_PLAIN_WRAPPER = re.compile(r"env|nice|time|nohup|uv|poetry|run|\w+=.*", re.DOTALL)
_SCRIPT_NAME = re.compile(r"[^-=][^=]*\.(py|sh)")


@dataclass(frozen=True)
class Script:
    """What a command runs."""

    name: str
    position: int
    """Of the word that names it."""
    is_module: bool = False
    is_wrapped: bool = False
    """Something starts it that may change the folder, or bring files of its own."""


def script_of(command: Sequence[str], is_there: Callable[[str], bool]) -> Script | None:
    """None where that is not plain. `is_there` tells whether a word names a file of the code."""
    for position, word in enumerate(command):
        program = PurePath(word).name
        if re.match(r"\w+=", word):
            continue
        if _PYTHON.fullmatch(program):
            found = _after_python(command, position + 1, is_there)
        elif program in _LAUNCHERS:
            found = _after_launcher(command, position + 1, is_there)
        elif program in _SHELLS:
            found = _after_shell(command, position + 1, is_there)
        elif _PLAIN_WRAPPER.fullmatch(program) or _PLAIN_WRAPPER.fullmatch(word):
            continue
        elif _is_plain(command[:position]) and _is_a_script(word):
            return Script(word, position)
        else:
            continue
        return found if not found or _is_plain(command[:position]) else replace(found, is_wrapped=True)
    return None


def _is_plain(wrapper: Sequence[str]) -> bool:
    return all(_PLAIN_WRAPPER.fullmatch(word) or word == "/usr/bin/env" for word in wrapper)


def _is_a_script(program: str) -> bool:
    """A bare name is looked for on the PATH."""
    return "/" in program and (not program.startswith("/") or bool(_SCRIPT_NAME.fullmatch(program)))


def _after_python(command: Sequence[str], position: int, is_there: Callable[[str], bool]) -> Script | None:
    while position < len(command):
        word = command[position]
        if module := re.fullmatch(r"-[bBdEiIOPqsSuv]*m(.*)", word):
            position += 0 if module[1] else 1
            name = module[1] or "".join(command[position : position + 1])
            if name in _LAUNCHER_MODULES:
                return _after_launcher(command, position + 1, is_there)
            return Script(name, position, is_module=True) if name else None
        if not word.startswith("-"):
            return Script(word, position)
        if not re.fullmatch(r"-[bBdEiIOPqsSuv]+|-[WX].*", word):
            return None
        position += 2 if word in {"-W", "-X"} else 1
    return None


def _after_launcher(command: Sequence[str], start: int, is_there: Callable[[str], bool]) -> Script | None:
    """Which of a launcher's flags take a value changes with its version. None of them takes a script."""
    for position, word in enumerate(command[start:], start):
        if word in _NO_SCRIPT_FOLLOWS:
            return None
        if _SCRIPT_NAME.fullmatch(word):
            return Script(word, position)
        before = command[position - 1]
        may_be_a_value = before.startswith("-") and "=" not in before
        may_be_the_script = not PurePath(word).suffix and is_there(word)
        if not word.startswith("-") and word != "launch" and (may_be_the_script or not may_be_a_value):
            return None
    return None


def _after_shell(command: Sequence[str], position: int, is_there: Callable[[str], bool]) -> Script | None:
    while position + 1 < len(command) and re.fullmatch(r"-[elux]+", command[position]):
        position += 1
    first, line = [*command[position : position + 2], "", ""][:2]
    if not first.startswith(("-", "+")):
        # A shell also looks for its script on the PATH.
        is_ours = "/" in first or (_SCRIPT_NAME.fullmatch(first) and not shutil.which(first, os.F_OK))
        return Script(first, position) if is_ours else None
    if not re.fullmatch(r"-[elux]*c", first) or re.search(r"[;&|\n`(<]", line):
        return None
    try:
        inner = script_of(shlex.split(line), is_there)
    except ValueError:
        return None
    return replace(inner, position=position + 1, is_wrapped=True) if inner else None
