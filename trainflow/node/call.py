"""Calls an `entrypoint`. This file is copied beside each submission and run by the job's Python, so it stands alone.

The function is passed, by keyword, each of these that it names: `params`, `resuming`, `on_signal`, and any value of the
environment's TRAINFLOW_ variables. A first parameter of another name gets `params`.
"""

import ast
import atexit
import functools
import importlib
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_NUMBERS = {"attempt", "local_rank", "master_port", "node_count", "node_rank", "rank", "step", "world_size"}
_NUMBERS |= {"local_world_size", "resume_step"}


class _Floats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id))  # inf and nan


def on_signal(callback: Callable[[], object]) -> None:
    """Call `callback` once, in the main thread, when it is time to save and exit."""

    def handle(_number: int, _frame: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        callback()

    numbers = _stop_signals()
    for number in numbers:
        signal.signal(number, handle)


def _stop_signals() -> set[signal.Signals]:
    # Slurm's own SIGTERM reaches the trainer too, whichever signal it asked for.
    return {signal.Signals[os.environ["TRAINFLOW_SIGNAL"]], signal.SIGTERM}


def _ignore_handled(numbers: set[signal.Signals]) -> None:
    """Python drops its handlers while it exits, and a late signal would then look like a crash."""
    for number in numbers:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)


def main() -> None:
    atexit.register(_ignore_handled, _stop_signals())  # First, so that it comes after the user's own.
    call = json.loads(Path(__file__).with_name("trainflow_arguments.json").read_text(encoding="utf-8"))
    prefix = "TRAINFLOW_"
    values: dict[str, Any] = {
        name.removeprefix(prefix).lower(): value or None
        for name, value in os.environ.items()
        if name.startswith(prefix)
    }
    values |= {name: int(values[name]) for name in _NUMBERS if values.get(name)}
    values |= {
        "params": ast.literal_eval(_Floats().visit(ast.parse(call["params"], mode="eval"))),
        "resuming": bool(values["resuming"]),
        "on_signal": on_signal,
    }
    sys.path[0] = str(Path.cwd())
    module, _, name = call["entrypoint"].partition(":")
    function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    positional, keywords = [], {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        wanted = call["arguments"].get(parameter.name, parameter.name)
        required = parameter.default is parameter.empty
        if parameter.kind in {parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD}:
            continue
        if wanted not in values and place == 0 and required:
            wanted = "params"
        if wanted in values and parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(values[wanted])
        elif wanted in values:
            keywords[parameter.name] = values[wanted]
        elif required or parameter.name in call["arguments"]:
            sys.exit(f"trainflow: {call['entrypoint']} wants `{wanted}`, which is none of {', '.join(sorted(values))}.")
    function(*positional, **keywords)


if __name__ == "__main__":
    main()
