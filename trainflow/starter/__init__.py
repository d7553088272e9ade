"""The starter project: the files in `template/`, and text packed into shards for them to train on."""

import shutil
import tempfile
from pathlib import Path

from trainflow.errors import InputError
from trainflow.starter.packing import pack, python_text, text_files

__all__ = ["EXPERIMENT", "create"]

EXPERIMENT = "experiment.yaml"

_TEMPLATE = Path(__file__).with_name("template")
_IGNORED = "/data/\n/runs/\n/store/\n__pycache__/\n"


def create(directory: Path, text: Path | None = None) -> Path:
    """Write the starter into `directory`, and return its experiment file. No file that is there is replaced.

    `text` is a folder of text files, or one file. The default is the source of Python's standard library.
    """
    directory = directory.absolute()
    # The experiment file goes last, so where it exists the whole starter does.
    files = [*sorted(_TEMPLATE.glob("*.py")), _TEMPLATE / EXPERIMENT]
    names = ["data", *(file.name for file in files)]
    try:
        if taken := [name for name in names if (directory / name).exists() or (directory / name).is_symlink()]:
            raise InputError(f"{directory} already has {', '.join(taken)}. Choose another folder, or move those away.")
        documents = python_text() if text is None else text_files(text)
        nearest = next(folder for folder in (directory, *directory.parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".trainflow-init-", dir=nearest) as scratch:
            pack(documents, Path(scratch, "data"))
            for file in files:
                shutil.copyfile(file, Path(scratch, file.name))
            directory.mkdir(parents=True, exist_ok=True)
            if not (directory / ".gitignore").exists():
                (directory / ".gitignore").write_text(_IGNORED)
            for name in names:
                Path(scratch, name).rename(directory / name)
    except OSError as error:
        raise InputError(f"Cannot write the starter to {directory}: {error}") from None
    return directory / EXPERIMENT
