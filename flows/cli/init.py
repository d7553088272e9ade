"""`trainflow init`"""

import shlex
from dataclasses import asdict
from pathlib import Path

from flows.cli.output import JsonFlag, emit, out
from trainflow.errors import InputError, TrainflowError


def init(
    directory: Path | None = None,
    /,
    *,
    text: Path | None = None,
    from_sbatch: Path | None = None,
    as_json: JsonFlag = False,
) -> int:
    """Write a starter project (a small GPT, its data and an evaluation), or an experiment file from an sbatch script.

    Parameters
    ----------
    directory
        Where to write it. No file there is replaced. With --from-sbatch, the default is the script's folder.
    text
        A folder of UTF-8 text files to train on, or one file. The default is the source of Python's standard library.
    from_sbatch
        Write only experiment.yaml, from this script, which is not run. The exit status is 1 if a part was left out.
    """
    from trainflow.config.paths import existing_path, local_path, naming

    with naming("DIRECTORY"):
        directory = directory and local_path(directory)
    with naming("--text"):
        text = text and existing_path(text)
    with naming("--from-sbatch"):
        from_sbatch = from_sbatch and existing_path(from_sbatch)
    if from_sbatch and text:
        raise InputError("--text is the starter's data, and --from-sbatch writes no starter. Give one of them.")
    if from_sbatch:
        return _from_sbatch(from_sbatch, directory, as_json)
    if not directory:
        raise InputError("Give the DIRECTORY to write the starter to, or --from-sbatch with a script of your own.")
    _starter(directory, text, as_json)
    return 0


def _starter(directory: Path, text: Path | None, as_json: bool) -> None:
    from trainflow.starter import create

    experiment = create(directory, text)
    if as_json:
        emit({"experiment": experiment})
    else:
        shown = shlex.quote(str(directory / experiment.name))
        out.print(f"Wrote the starter to {directory}. Train it with:\n\n  trainflow pretrain {shown}", soft_wrap=True)


def _from_sbatch(script: Path, directory: Path | None, as_json: bool) -> int:
    from trainflow.sbatch import write_experiment

    written = write_experiment(script, directory)
    if as_json:
        emit({"experiment": written.path, "notes": list(map(asdict, written.notes)), "to_do": written.to_do})
    else:
        outcome = "" if written.is_whole else ", but it does not do all that the script did"
        look = f"See what it would submit with:\n\n  trainflow pretrain {shlex.quote(str(written.path))} --dry-run"
        out.print("\n".join([f"Wrote {written.path}{outcome}.", "", *written.report(), "", look]), soft_wrap=True)
    return 0 if written.is_whole else TrainflowError.exit_status
