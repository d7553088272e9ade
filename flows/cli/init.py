"""`trainflow init`"""

import shlex
from pathlib import Path

from flows.cli.output import JsonFlag, emit, out


def init(directory: Path, /, *, text: Path | None = None, as_json: JsonFlag = False) -> None:
    """Write a starter project: an experiment file, a small GPT, its data and a perplexity evaluation.

    Parameters
    ----------
    directory
        Where to write it. No file there is replaced.
    text
        A folder of UTF-8 text files to train on, or one file. The default is the source of Python's standard library.
    """
    from trainflow.config.paths import existing_path, local_path, naming
    from trainflow.starter import create

    with naming("DIRECTORY"):
        directory = local_path(directory)
    with naming("--text"):
        text = text and existing_path(text)
    experiment = create(directory, text)
    if as_json:
        emit({"experiment": experiment})
    else:
        shown = shlex.quote(str(directory / experiment.name))
        out.print(f"Wrote the starter to {directory}. Train it with:\n\n  trainflow pretrain {shown}", soft_wrap=True)
