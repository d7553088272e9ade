"""Where a script was submitted from, and where its trainer started."""

import os
from collections.abc import Sequence
from pathlib import Path

from trainflow.config.paths import escape, local_path
from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.words import CONFIG_DIR, Deferred, Word, text_of


def submit_folder(script: Path, start: Word, command: Sequence[Word], line: int, notes: ScriptNotes) -> Path:
    """The script's own folder, unless the command's program is found from another, as for `sbatch slurm/job.sh`."""
    programs = [text for text in map(text_of, command) if text.endswith((".py", ".sh")) and text[0] not in "-/${"]
    if not programs or start[:1] != (CONFIG_DIR,):
        return script.parent
    for folder in script.parent, Path.cwd(), *script.parents[1:3]:
        if os.path.lexists(Path(text_of(start, {"config_dir": folder}), programs[0])):
            if folder != script.parent:
                notes.add(line, Fate.CHECK, programs[0], f"the script is taken to be submitted from {folder}.")
            return folder
    notes.add(line, Fate.CHECK, programs[0], "this is not found from the script's folder. Set code.root to its own.")
    return script.parent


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
