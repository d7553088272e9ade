"""An experiment file from an sbatch script. The script is read, and never run."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainflow.config import load_experiment
from trainflow.config.document import dump_document
from trainflow.errors import InputError
from trainflow.sbatch.notes import Fate, ScriptNote
from trainflow.sbatch.translation import translate

__all__ = ["Fate", "ScriptNote", "WrittenExperiment", "write_experiment"]

_LARGEST = 2**17
_HEADINGS = {Fate.LEFT_OUT: "Not carried over", Fate.CHECK: "To check", Fate.REPLACED: "Replaced, or not needed"}


@dataclass(frozen=True)
class WrittenExperiment:
    path: Path
    notes: list[ScriptNote]
    to_do: list[str]

    @property
    def is_whole(self) -> bool:
        """Whether it does all that the script did."""
        return all(note.fate is not Fate.LEFT_OUT for note in self.notes)

    def report(self) -> list[str]:
        lines = []
        for fate, heading in _HEADINGS.items():
            if notes := [f"  line {note.line}: {note.text}" for note in self.notes if note.fate is fate]:
                lines += [f"{heading}:", *notes, ""]
        return [*lines, "Before the first launch:", *(f"  {text}" for text in self.to_do)]


def write_experiment(script: Path, directory: Path | None = None) -> WrittenExperiment:
    """Write experiment.yaml into `directory`, or beside the script. No file is replaced."""
    script = script.absolute()
    directory = (directory or script.parent).absolute()
    translation = translate(_read(script), script, directory)
    written = WrittenExperiment(directory / "experiment.yaml", translation.notes, translation.to_do)
    comments = [f"Written from {script.name!a}. The line numbers are that script's.", "", *written.report()]
    text = "".join(f"# {line}".rstrip() + "\n" for line in comments)
    _create(written.path, f"{dump_document(translation.settings, for_editing=True)}\n{text}")
    try:
        load_experiment(written.path)
    except InputError as error:
        written.path.unlink()
        raise InputError(f"{script}: the experiment file would not load, so none was written.\n{error}") from None
    return written


def _read(script: Path) -> str:
    try:
        with script.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise InputError(f"{script}: {error.strerror}. Give the path of an sbatch script.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{script} is not UTF-8 text. Save it as that.")
    if len(text) > _LARGEST:
        raise InputError(f"{script} is over {_LARGEST // 2**10} KiB. Move what is no command into another file.")
    shebang = text.partition("\n")[0]
    if shebang.startswith("#!") and not re.search(r"\b(ba|da|z|k)?sh\b", shebang):
        raise InputError(f"{script}:1: this is no script for bash or sh. Write the experiment file by hand.")
    return text


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path.parent}: {error.strerror}. Give another DIRECTORY.") from None
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists, and is not replaced. Move it away, or give another DIRECTORY.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another DIRECTORY.") from None
