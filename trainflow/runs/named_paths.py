"""The paths in a user's commands and params that will not lead where they are meant to.

Most are only warnings: a path may name an output, or a disk that only the nodes have. A script is sure to be missing
where the command starts in the frozen copy, and nothing could bring the file or change the folder before that.
"""

import os
import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

from trainflow.config.experiment import Experiment
from trainflow.config.params import param_values
from trainflow.config.program import Program, Trainer
from trainflow.config.slurm_flags import flags_among
from trainflow.config.validation import texts_in
from trainflow.placeholders import fill
from trainflow.runs.commands import Fault, UsersCommand, commands_of
from trainflow.runs.scripts import Script, script_of
from trainflow.runs.sources import Sources

_MOST_WARNINGS = 20
# No white space, and nothing that a placeholder, a format, a shell or a regular expression would fill in.
_WHOLE_PATH = re.compile(r"(\{config_dir\})?(/[^\s{}*?\[\]%$|^\\,:;]+)")
_FOR_A_SHELL = re.compile(r"(~|\$\w+|\$\{\w+\})/\S*")
_MAKES_NO_FILE = re.compile(
    r"\s*(#.*|(module|ml|source|\.|export|unset|ulimit|umask|set|spack load|(conda|mamba|micromamba) (de)?activate)"
    r"( [^;&|<>\n]*)?|\w+=[^\s;&|<>]*)?\s*"
)


def path_warnings(experiment: Experiment, sources: Sources) -> list[str]:
    """For the trainer, each evaluation and the converter. Their scripts are left to `script_faults`."""
    commands = list(commands_of(experiment))
    scripts = {fault.word for one in commands for fault in script_faults(one, experiment, sources)}
    words = sorted({word for one in commands for word in _words(one.program) if word and "\0" not in word} - scripts)
    warnings = [*_left_behind(words, sources), *_missing(words, experiment), *_unexpanded(words)]
    more = len(warnings) - _MOST_WARNINGS
    return [*warnings[:_MOST_WARNINGS], f"And {more:,} more such paths."] if more > 0 else warnings


def script_faults(command: UsersCommand, experiment: Experiment, sources: Sources) -> Iterator[Fault]:
    """Whether the script, or the module, that it runs is where it will be looked for."""
    program = command.program
    if program.entrypoint and (problem := _module_problem(program.entrypoint.partition(":")[0], sources)):
        yield Fault(command.key_of("entrypoint"), program.entrypoint, problem)
    if not program.command:
        return
    values = param_values(program, {"config_dir": str(experiment.config_dir)})
    words = [fill(word, values | {"config_dir": str(experiment.config_dir)}) for word in program.command]
    if words[0] in sources.files and words[0].endswith((".py", ".sh")) and "/" not in words[0]:
        starter = '"{python}"' if words[0].endswith(".py") else "bash"
        problem = f"{words[0]} is looked for on the PATH, and not in the code. Put {starter} before it."
        yield Fault(command.key_of("command.0"), program.command[0], problem)
    script = script_of(words, sources.files.__contains__)
    if not script or re.search(r"[{$*?\0]|^~", script.name):
        return
    key, word = command.key_of(f"command.{script.position}"), program.command[script.position]
    if script.is_module:
        if problem := _module_problem(script.name, sources):
            yield Fault(key, word, problem)
    elif problem := _script_problem(script.name, experiment, sources):
        yield Fault(key, word, problem, _is_sure(script, command, experiment))


def _script_problem(name: str, experiment: Experiment, sources: Sources) -> str | None:
    path = Path(os.path.normpath(name))
    if path.is_absolute():
        is_missing = path.is_relative_to(experiment.config_dir) and not os.path.lexists(path)
        meant = is_missing and _meant_file(os.path.relpath(path, sources.root), sources)
        return f"{path} does not exist. {meant or 'Correct the path.'}" if is_missing else None
    if _is_copied(str(path), sources):
        return None
    if not os.path.lexists(sources.root / path):
        remedy = _meant_file(str(path), sources) or "Write its path from there, or set code.root."
        return f"there is no {name} in {sources.root}, whose copy the command starts in. {remedy}"
    why = "it is outside code.root" if path.parts[0] == ".." else ".gitignore or code.exclude leaves it out"
    whole = os.path.relpath(sources.root / path, experiment.config_dir)
    return (
        f"{name} is not in the frozen copy of the code, since {why}. "
        f"Change that, or write {{config_dir}}/{whole} to run the file where it is."
    )


def _is_sure(script: Script, command: UsersCommand, experiment: Experiment) -> bool:
    resources = command.resources
    starts_elsewhere = any(flag in {"chdir", "-D"} for flag, _ in flags_among(resources.srun_args))
    if script.is_wrapped or resources.has_container or starts_elsewhere:
        return False
    if script.name.startswith("/"):
        is_output = any(map(Path(script.name).is_relative_to, [experiment.run_dir, experiment.checkpoint_dir]))
        # The setup runs in the config's folder, and a script that it sources may write there.
        return not resources.setup and not is_output
    lines = (line for lines in resources.setup for line in lines.splitlines())
    return not script.name.startswith("..") and all(map(_MAKES_NO_FILE.fullmatch, lines))


def _is_copied(path: str, sources: Sources) -> bool:
    """As a file, as a folder, or behind a link."""
    if path == "." or not sources.files.keys().isdisjoint([path, *map(str, Path(path).parents)]):
        return True
    return any(name.startswith(f"{path}/") for name in sources.files)


def _meant_file(path: str, sources: Sources) -> str:
    alike = [name for name in sources.files if Path(name).suffix == Path(path).suffix or name == f"{path}.py"]
    close = [name for name in alike if Path(name).name == Path(path).name] or get_close_matches(path, alike, 1, 0.7)
    return f"Did you mean {close[0]}?" if close else ""


def _module_problem(module: str, sources: Sources) -> str | None:
    """Only a near miss of one in the code: any other may be installed where the job runs."""
    path = module.replace(".", "/")
    if any(f"{path}{end}" in sources.files for end in (".py", "/__init__.py", "/__main__.py")):
        return None
    files = (name.removesuffix(".py").removesuffix("/__main__") for name in sources.files if name.endswith(".py"))
    own = {name.removesuffix("/__init__").replace("/", ".") for name in files}
    top = module.partition(".")[0]
    is_ours = any(name.partition(".")[0] == top for name in own)
    if any(f".{name}".endswith(f".{module}") for name in own) or not top.isidentifier():
        return None
    if not is_ours and (top == "__main__" or find_spec(top)):
        return None
    close = get_close_matches(module, own, 1, 0.8)
    return f"the code has no module {module}. Did you mean {close[0]}?" if close else None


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
