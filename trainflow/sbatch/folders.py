"""Where a script was submitted from, and where its trainer started."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainflow.config.paths import escape, local_path
from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.words import CONFIG_DIR, Deferred, Word, text_of


def submit_folder(script: Path, start: Word, command: Sequence[Word], line: int, notes: ScriptNotes) -> Path:
    """The script's own folder, unless the command's program is found from another, as for `sbatch slurm/job.sh`."""
    programs = [word for word in command if _is_program(word) and (word[0] == CONFIG_DIR or _is_relative(word))]
    if not programs or start[:1] != (CONFIG_DIR,):
        return script.parent
    name = text_of(programs[0])
    for folder in script.parent, Path.cwd(), *script.parents[1:3]:
        if os.path.lexists(Path(*(text_of(word, {"config_dir": folder}) for word in (start, programs[0])))):
            if folder != script.parent:
                notes.add(line, Fate.CHECK, name, f"the script is taken to be submitted from {folder}.")
            return folder
    notes.add(line, Fate.CHECK, name, "this is not found from the script's folder. Set code.root to its own.")
    return script.parent


def in_the_copy(command: Sequence[Word], start: Word, submitted_from: Path) -> list[Word]:
    """With each program under code.root as a relative path. One that is not there yet is not in the copy either."""

    def path_of(word: Word) -> Path:
        return Path(os.path.normpath(os.path.expandvars(text_of(word, {"config_dir": submitted_from}))))

    words, root = list(command), path_of(start)
    for at, word in enumerate(command):
        if (
            _is_program(word)
            and not _is_relative(word)
            and (path := path_of(word)).is_relative_to(root)
            and os.path.lexists(path)
        ):
            words[at] = (f"./{path.relative_to(root)}",)  # PATH is searched for a bare name.
    return words


def note_live_code(
    command: tuple[int, Sequence[Word]],
    python_paths: Sequence[tuple[int, Word]],
    start: Word,
    submitted_from: Path,
    notes: ScriptNotes,
) -> None:
    """Of what still leads to the source itself. The command and each PYTHONPATH come with their lines."""
    folders = "|".join(re.escape(text_of(word, {"config_dir": submitted_from})) for word in (start, (CONFIG_DIR,)))
    live = rf"(?:\{{config_dir\}}|{folders})(?![\w.-])"
    why = "this is outside the copy of the code, so later edits reach the run. Write it relative to code.root."
    for word in command[1]:
        if program := re.search(rf"{live}\S{{0,500}}\.(py|sh)\b", text_of(word)):
            notes.add(command[0], Fate.CHECK, program[0], why)
    for line, value in python_paths:
        if re.search(rf"{live}|\b(PWD|pwd|SLURM_SUBMIT_DIR|realpath|readlink|dirname)\b", text_of(value)):
            notes.add(line, Fate.CHECK, f"PYTHONPATH={text_of(value)}", why)


def _is_program(word: Word) -> bool:
    return text_of(word).endswith((".py", ".sh"))


def _is_relative(word: Word) -> bool:
    return text_of(word)[0] not in "-/${"


def code_root(start: Word, submitted_from: Path, directory: Path, line: int, notes: ScriptNotes) -> str:
    """As the experiment file in `directory` is to have it."""
    parts = (f"${{{part.variable}}}" if isinstance(part, Deferred) else part for part in start)
    written = [escape(part) if part in start and isinstance(part, str) else part for part in parts]
    text = text_of(tuple(written), {"config_dir": escape(submitted_from)})
    try:
        if Deferred("$PWD") in start:
            raise ValueError
        folder = local_path(text, submitted_from)
    except ValueError:
        notes.add(line, Fate.LEFT_OUT, "cd", "only the job would know this folder. Set code.root to it.")
        return from_folder(submitted_from, directory)
    if not os.path.isdir(folder):  # noqa: PTH112  Of any length.
        notes.add(line, Fate.CHECK, text_of(start), "this is code.root now, and no folder on this machine.")
    return from_folder(folder, directory) if start[:1] == (CONFIG_DIR,) else text


def from_folder(path: Path, directory: Path) -> str:
    """Relative if one holds the other, so that the project can be moved."""
    is_near = path.is_relative_to(directory) or directory.is_relative_to(path)
    return escape(os.path.relpath(path, directory) if is_near else path)
