"""Reads a call to OneFlow's multi-launcher as one of ours."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from trainflow.errors import InputError

_RENAMED = {"--device-num": "--devices", "-n": "--slots", "--parallel-num": "--slots"}
_AUTO = "--auto-cuda-visible-devices"


def split_arguments(arguments: Sequence[str], switches: Collection[str]) -> tuple[list[str], list[str]]:
    """Separate our flags, in today's spelling, from the command. `switches` are the flags that take no value."""
    rest, flags, old_switches = list(arguments), list[tuple[str, str | None]](), set()
    while rest and rest[0].startswith("-") and rest[0] != "--":
        name, equals, value = rest.pop(0).partition("=")
        if name.startswith("-n") and len(name) > 2:
            name, equals, value = "-n", "=", name[2:]
        name = _RENAMED.get(name.replace("_", "-"), name.replace("_", "-"))
        if name in (_AUTO, "-m", "--module"):
            old_switches.add(name)
        elif equals or (name not in switches and rest and not rest[0].startswith("--")):
            flags.append((name, value if equals else rest.pop(0)))
            while name in ("--files", "--resources") and rest and _is_further_value(name, rest):
                flags.append((name, rest.pop(0)))
        else:
            flags.append((name, None))
    command = rest[1:]
    old_style = _AUTO in old_switches
    if rest and rest[0] != "--":
        if not all(part.isidentifier() for part in rest[0].split(".")) or any("{files}" in word for word in rest):
            raise InputError(f"Unexpected {rest[0]!r}. Write -- before the test command, and --files before each glob.")
        command, old_style = [sys.executable, "-m", rest[0], "--master_port", "{port}", *command], True
    if old_style:
        flags += [("--share", None)] if ("--share", None) not in flags else []
        flags += [("--set-devices", "false")] if _AUTO not in old_switches else []
    if ("--slots", "master_port") in flags:
        if not (ports := sum(name == "--master-port" for name, _ in flags)):
            raise InputError("-n master_port makes one slot for each --master_port, and there is none. Give some.")
        flags[flags.index(("--slots", "master_port"))] = ("--slots", str(ports))
    return [name if value is None else f"{name}={value}" for name, value in flags], command


def _is_further_value(flag: str, rest: Sequence[str]) -> bool:
    """Whether the next word belongs to a flag that takes several, or is the launcher module."""
    word = rest[0]
    if word.startswith("-"):
        return False
    is_module = all(part.isidentifier() for part in word.split(".")) and not word.endswith(".py")
    return not is_module or "--" in rest or (flag == "--files" and Path(word).is_file())
