"""From the text of an sbatch script to the settings of an experiment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainflow.errors import InputError
from trainflow.sbatch.dropped import note_what_follows
from trainflow.sbatch.expansion import Expander
from trainflow.sbatch.flags import ScriptFlag, directives
from trainflow.sbatch.folders import code_root, from_folder, in_the_copy, note_live_code, submit_folder
from trainflow.sbatch.launch import ScriptLaunch, read_launch
from trainflow.sbatch.notes import ScriptNote, ScriptNotes
from trainflow.sbatch.outline import Outline, outline
from trainflow.sbatch.redaction import redacted
from trainflow.sbatch.setup import ScriptSetup
from trainflow.sbatch.shape import JobShape, allocated_shape, started_shape
from trainflow.sbatch.slurm_settings import OF_THE_JOB, SlurmSettings
from trainflow.sbatch.syntax import parse
from trainflow.sbatch.tokens import ShellSyntaxError
from trainflow.sbatch.trainer import trainer_of
from trainflow.sbatch.variables import SIZES, ShellVariables, given_variables

_MOST_FLAGS = 200


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any]
    notes: list[ScriptNote]
    to_do: list[str]
    """What only the user can do."""


def translate(text: str, script: Path, directory: Path) -> Translation:
    """For an experiment file in `directory`. Nothing of the script is run."""
    notes = ScriptNotes()
    text = redacted(text, notes)
    try:
        return _translate(text, script, directory, notes)
    except ShellSyntaxError as error:
        line = f":{text.count(chr(10), 0, error.position) + 1}" if error.position >= 0 else ""
        raise InputError(f"{script}{line}: {error}. Correct that, or write the experiment file by hand.") from None
    except RecursionError:
        raise InputError(f"{script}: it is nested too deeply. Write the experiment file by hand.") from None


def _translate(text: str, script: Path, directory: Path, notes: ScriptNotes) -> Translation:
    flags = directives(text, notes)
    if not (parts := outline(parse(text), notes)):
        raise InputError(f"{script}: no command in it starts a trainer, as srun, torchrun or python would.")
    line = parts.launch.line

    # A first reading finds the flags of srun. They decide whether $SLURM_NTASKS is the number of tasks that start.
    _, trial = _read(parts, flags, script, ScriptNotes(), follows_the_job=True)
    if len(flags) + len(trial.srun or ()) > _MOST_FLAGS:
        raise InputError(f"{script} gives Slurm over {_MOST_FLAGS} flags. Remove those that it does not know.")
    if trial.srun and not flags:
        flags = {name: flag for name, flag in trial.srun.items() if name in OF_THE_JOB}
    job = allocated_shape(flags, notes)
    shape = started_shape(job, trial.srun, notes)
    setup, launch = _read(parts, flags, script, notes, (job.nodes, job.tasks) == (shape.nodes, shape.tasks))
    if not launch.words:
        raise InputError(f"{script}:{line}: this starts no program that can be told from the script. Write it out.")
    for statement in parts.after:
        note_what_follows(statement, script.name, notes)

    slurm = SlurmSettings(notes)
    slurm.take_shape(shape)
    slurm.take_directives(flags, shape)
    slurm.take_srun({name: flag for name, flag in (launch.srun or {}).items() if flags.get(name) != flag})
    if folder := (launch.srun or {}).get("chdir"):
        setup.change_folder((folder.value or ".",), line)
    start = setup.expander.variables.given["PWD"]
    submitted_from = submit_folder(script, start, launch.words, line, notes)
    launch.words = in_the_copy(launch.words, start, submitted_from)
    python_paths = [*setup.python_paths, (line, launch.env.get("PYTHONPATH", ()))]
    note_live_code((line, launch.words), python_paths, start, submitted_from, notes)
    trainer = trainer_of(launch, setup, shape, line)
    if trainer.setup and not re.search(r"^\s*set +-\w*e|^set -o errexit|\A#!.* -\w*e", text, re.MULTILINE):
        trainer.to_do.append("A line of `setup` that fails ends the job. Put `|| true` after one that may.")
    root = code_root(start, submitted_from, directory, setup.folder_line, notes)
    settings = {
        "name": _name(flags, script),
        "config_dir": from_folder(submitted_from, directory) if submitted_from != directory else None,
        "code": {"root": root} if root != "." else None,
        "trainer": _given({"command": trainer.command, "env": trainer.env}),
        "resources": _given({**slurm.resources, "setup": trainer.setup}),
        "recovery": slurm.recovery,
    }
    return Translation(_given(settings), notes.in_order(), trainer.to_do)


def _read(
    parts: Outline, flags: Mapping[str, ScriptFlag], script: Path, notes: ScriptNotes, follows_the_job: bool
) -> tuple[ScriptSetup, ScriptLaunch]:
    numbers = _slurm_variables(allocated_shape(flags, ScriptNotes()), flags, script)
    expander = Expander(ShellVariables(given_variables(numbers, follows_the_job)), numbers, notes)
    setup = ScriptSetup(expander, script.name)
    if folder := flags.get("chdir"):
        setup.start_in(folder.value or ".", folder.line)
    for statement in parts.before:
        setup.take(statement)
    values = {placeholder: numbers[name] for name, placeholder in SIZES.items() if name in numbers}
    return setup, read_launch(parts.launch, expander, values | {"config_dir": str(script.parent)})


def _slurm_variables(job: JobShape, flags: Mapping[str, ScriptFlag], script: Path) -> dict[str, str]:
    name = flags.get("job-name")
    variables = job.variables() | {"SLURM_JOB_NAME": (name and name.value) or script.name}
    for flag, variable in ("gpus", "SLURM_GPUS"), ("gpus-per-task", "SLURM_GPUS_PER_TASK"):
        if flag in flags:
            variables[variable] = flags[flag].value or ""
    if "array" in flags and (first := re.match(r"\d+", flags["array"].value or "")):
        variables["SLURM_ARRAY_TASK_ID"] = first[0]
    return variables


def _name(flags: Mapping[str, ScriptFlag], script: Path) -> str:
    given = flags["job-name"].value if "job-name" in flags else None
    return re.sub(r"[^\w.+=@-]+", "-", given or script.stem).lstrip(".+=@-")[:120] or "run"


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value}
