"""Run the user's own converter or validation."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainflow.convert.errors import ExportRejected
from trainflow.errors import InputError
from trainflow.placeholders import fill

_TAIL_LINES = 20
_LONGEST_LINE = 2000


def run_command(role: str, command: Sequence[str], values: Mapping[str, object], cwd: Path | None) -> None:
    """Each value is a `{name}` placeholder and a `TRAINFLOW_NAME` variable. The output goes to standard error."""
    arguments = [fill(argument, values) for argument in command]
    environment = os.environ | {f"TRAINFLOW_{name.upper()}": str(value) for name, value in values.items()}
    try:
        process = subprocess.Popen(
            arguments,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise InputError(f"Cannot start the {role} {arguments[0]}: {error.strerror}.") from None
    tail: deque[str] = deque(maxlen=_TAIL_LINES)
    with process:
        try:
            while process.stdout and (line := process.stdout.readline(_LONGEST_LINE)):
                sys.stderr.write(line)
                tail.append(line)
        except BaseException:
            process.kill()
            raise
    if status := process.returncode:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise ExportRejected(f"The {role} {arguments[0]} {ending}, so no export was made.\n{''.join(tail)}".rstrip())
