"""What a statement before the trainer's command does, as far as its text shows."""

import re
from collections.abc import Iterator

from trainflow.sbatch.outline import DECLARES
from trainflow.sbatch.syntax import ShellCommand, Statement

_ACTIVATES = re.compile(r"activate|conda\.sh|mamba\.sh|bashrc|profile|setup-env\.sh|/init/")
_WRITES = {"mkdir", "cp", "mv", "ln", "tar", "unzip", "rsync", "touch", "wget"}


def sources_unknown_file(command: ShellCommand) -> bool:
    """One that may read and set any variable, unlike the activation of an environment."""
    return command.name in {"source", "."} and not _ACTIVATES.search(command.text)


def exports_all_from_now(command: ShellCommand) -> bool:
    return command.name == "set" and any(re.fullmatch(r"-\w*a\w*|allexport", word) for word in command.words)


def only_assigns(command: ShellCommand) -> bool:
    has_options = any(word.startswith(("-", "$", '"', "'")) for word in command.words[1:] if word != "-a")
    return command.name in {"", *DECLARES} and not has_options and not command.redirections


def names_set(statement: Statement) -> Iterator[str]:
    for command in statement.every_command():
        words = [] if command.words else command.assignments
        if command.name in {*DECLARES, "unset", "read", "mapfile", "readarray", "let"}:
            words = command.words[1:]
        elif command.name == "for" and command.blocks and command.blocks[0]:
            words = command.blocks[0][0].commands[0].words[:1]
        elif command.name.startswith("(("):
            words = re.findall(r"(\w+)\s*(?:[-+*/]?=(?!=)|\+\+|--)", command.name)
        elif command.words[:2] == ["printf", "-v"]:
            words = command.words[2:3]
        yield from (match[1] for word in words if (match := re.match(r"[\"']?([A-Za-z_]\w*)", word)))
        yield from re.findall(r"\$\{(\w+):?=", command.text)


def doubt_about(command: ShellCommand, is_first: bool) -> str | None:
    """What may turn out otherwise in `setup`. `is_first` says that it starts a statement of the top level."""
    targets = [one.target for one in command.redirections if one.operator.lstrip("12&") in {">", ">>"}]
    targets += command.words[-1:] if command.name in _WRITES else []
    if sources_unknown_file(command):
        return (
            "this file was not read. If it changes a variable that the script had set, the command has the old value."
        )
    if command.name in {"cd", "pushd", "popd"} and (not is_first or command.name == "popd"):
        return "this moves only `setup`. The trainer starts in the copy of code.root."
    if command.name == "rm":
        return "`setup` runs again at the start of every job, when there may be checkpoints."
    if any(not target.strip("\"'").startswith(("/", "$", "~")) for target in targets):
        return "this writes beside the source, and the trainer starts in a copy. Use {config_dir} to reach it."
    return None
