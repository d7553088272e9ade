"""The paths in a user's commands and params that will not lead where they are meant to.

These are only warnings: a path may name an output, or a disk that only the nodes have.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from trainflow.config.experiment import Experiment
from trainflow.config.program import Program, Trainer
from trainflow.config.validation import texts_in
from trainflow.runs.sources import Sources

_MOST_WARNINGS = 20
# No white space, and nothing that a placeholder, a format, a shell or a regular expression would fill in.
_WHOLE_PATH = re.compile(r"(\{config_dir\})?(/[^\s{}*?\[\]%$|^\\,:;]+)")
_FOR_A_SHELL = re.compile(r"(~|\$\w+|\$\{\w+\})/\S*")


def path_warnings(experiment: Experiment, sources: Sources) -> list[str]:
    """For the trainer and each evaluation."""
    programs = experiment.trainer, *experiment.evaluations
    words = sorted({word for program in programs for word in _words(program) if word and "\0" not in word})
    warnings = [*_left_behind(words, sources), *_missing(words, experiment), *_unexpanded(words)]
    more = len(warnings) - _MOST_WARNINGS
    return [*warnings[:_MOST_WARNINGS], f"And {more:,} more such paths."] if more > 0 else warnings


def _words(program: Program) -> Iterator[str]:
    yield from texts_in(program.params)
    further = (*program.start_args, *program.resume_args) if isinstance(program, Trainer) else ()
    for argument in (*(program.command or ()), *further):
        # A path may hold `=` itself, as Lightning's names do.
        yield argument if argument.startswith("/") else argument.partition("=")[2] or argument


def _left_behind(words: Collection[str], sources: Sources) -> Iterator[str]:
    """It exists in the source, and will not in the copy."""
    paths = {os.path.normpath(word) for word in words if not word.startswith("/")}
    found = {path for path in paths if os.path.lexists(sources.root / path)} - {"."}
    copied = {*sources.files, *(str(parent) for name in sources.files if found for parent in Path(name).parents)}
    for path in sorted(found):
        if path not in copied and sources.files.keys().isdisjoint(map(str, Path(path).parents)):
            yield (
                f"{path} is not in the frozen copy of the code, where commands start. "
                f"Write {{config_dir}}/{path} to reach it."
            )


def _missing(words: Collection[str], experiment: Experiment) -> Iterator[str]:
    """Many trainers start from nothing, and do not say so, if the checkpoint to start from is not there."""
    to_be_made = experiment.run_dir, experiment.checkpoint_dir
    for word in words:
        if not (match := _WHOLE_PATH.fullmatch(word)):
            continue
        path = Path(f"{experiment.config_dir if match[1] else ''}{match[2]}")
        if not os.path.exists(path) and not any(map(path.is_relative_to, to_be_made)):  # noqa: PTH110  Of any length.
            yield f"{path} does not exist on this machine. If it is to be read, correct the path."


def _unexpanded(words: Collection[str]) -> Iterator[str]:
    for match in filter(None, map(_FOR_A_SHELL.fullmatch, words)):
        yield f"No shell reads {match[0]}. Unless the program itself expands {match[1]}, write the path out."
