"""The Python that a trainer runs in. Its job records it, so that nothing has to run the `setup` lines again."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainflow.jobs.folder import JobFolder
from trainflow.jobs.packages import record_packages
from trainflow.records import read_if_there, write_record

_RECORD = "python.json"
_PYTHON = re.compile(r"python[\d.]*")
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_OTHER_VARIABLES = ("PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE")


def record_python(
    folder: JobFolder, submission: int, command: Sequence[str], environment: Mapping[str, str], work_dir: str
) -> None:
    """For the task that starts the trainer. Training goes on whether or not this can be written."""
    with suppress(OSError):
        variables = {name: environment[name] for name in _OTHER_VARIABLES if name in environment}
        for name in filter(environment.get, _SEARCH_PATHS):
            variables[name] = ":".join(str(Path(work_dir, part)) for part in environment[name].split(":"))
        python = _python_of(command, environment.get("PATH"), work_dir)
        write_record(folder.records / _RECORD, {"python": python, "variables": variables}, make_folder=False)
        record_packages(folder, submission, python, {**environment, **variables})


def recorded_python(folder: JobFolder) -> list[str] | None:
    """The command that starts it, if a job has got as far as its trainer."""
    if not (record := read_if_there(folder.records / _RECORD)):
        return None
    return ["env", *(f"{name}={value}" for name, value in record["variables"].items()), record["python"]]


def _python_of(command: Sequence[str], search_path: str | None, work_dir: str) -> str:
    """One that the command names, that of a script such as torchrun, the one that a shell would find, or ours."""

    def find(program: str) -> str | None:
        return shutil.which(Path(work_dir, program) if "/" in program else program, path=search_path)

    with Path(find(command[0]) or os.devnull).open("rb") as script:
        shebang = script.read(4096).partition(b"\n")[0]
    words = [*command, *(os.fsdecode(shebang[2:]).split() if shebang.startswith(b"#!") else ()), "python"]
    return str(next(filter(None, (find(word) for word in words if _PYTHON.fullmatch(Path(word).name))), sys.executable))
