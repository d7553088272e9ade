"""The flags of `#SBATCH` lines and of `srun`, by their long names."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from trainflow.config.slurm_flags import full_name, is_sbatch_switch, is_srun_switch
from trainflow.sbatch.notes import Fate, ScriptNotes

_LETTERS = """
    A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency e=error F=nodefile
    G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters m=distribution N=nodes n=ntasks O=overcommit
    o=output p=partition Q=quiet q=qos S=core-spec s=oversubscribe t=time v=verbose W=wait w=nodelist x=exclude
    E=preserve-env I=immediate K=kill-on-bad-exit l=label r=relative T=threads u=unbuffered X=disable-status
    Z=no-allocate
"""
_SHORT = dict(pair.split("=") for pair in _LETTERS.split())
_OLD_NAMES = {"workdir": "chdir", "cpu_bind": "cpu-bind"}


@dataclass(frozen=True)
class ScriptFlag:
    name: str
    value: str | None
    line: int

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


def directives(text: str, notes: ScriptNotes) -> dict[str, ScriptFlag]:
    """As sbatch reads them: from the start of a line, up to the first command, and the last of a name counts."""
    flags: dict[str, ScriptFlag] = {}
    is_past_a_command = False
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.lstrip().startswith("#"):
            is_past_a_command |= bool(line.strip())
        elif line.startswith("#SBATCH") and not is_past_a_command:
            for flag in _flags_of_line(line, number, notes):
                if (earlier := flags.get(flag.name)) and earlier.value != flag.value:
                    notes.add(earlier.line, Fate.REPLACED, str(earlier), f"line {number} overrides it, for Slurm too.")
                flags[flag.name] = flag
        elif re.match(r"\s*#!?\s*SBATCH\s+-", line, re.IGNORECASE):
            why = "after the first command" if line.startswith("#SBATCH") else "that does not start with #SBATCH"
            notes.add(number, Fate.CHECK, line, f"Slurm ignores a line {why}, so it is not carried over.")
        elif re.match(r"#(PBS|BSUB|\$)\s+-", line):
            notes.add(number, Fate.LEFT_OUT, line, "this is another scheduler's. Write it under `resources`.")
    return flags


def _flags_of_line(line: str, number: int, notes: ScriptNotes) -> list[ScriptFlag]:
    try:
        words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
    except ValueError as error:
        notes.add(number, Fate.LEFT_OUT, line, f"{str(error).lower()}. Write it under `resources`.")
        return []
    flags, taken = leading_flags(words, number, of_srun=False)
    if words[taken:] and words[taken] in {"hetjob", "packjob"}:
        problem = "a run is one job with one kind of node, so the flags after this replace those before it."
        notes.add(number, Fate.LEFT_OUT, line, problem)
    elif words[taken:]:
        notes.add(number, Fate.LEFT_OUT, line, f"{words[taken]!r} is no flag. Write this line under `resources`.")
        return []
    return flags


def leading_flags(words: Sequence[str], line: int, *, of_srun: bool) -> tuple[list[ScriptFlag], int]:
    """The flags before the first other word, and how many words they take up."""
    is_switch = is_srun_switch if of_srun else is_sbatch_switch
    flags, at = [], 0
    while at < len(words) and re.match(r"--\w|-[A-Za-z]", words[at]):
        word, at = words[at], at + 1
        if word.startswith("--"):
            spelling, equals, attached = word[2:].partition("=")
            name, value = full_name(_OLD_NAMES.get(spelling, spelling)), attached if equals else None
        else:
            while is_switch(name := _SHORT.get(word[1], word[1])) and word[2:3].isalpha():  # As in -lu.
                flags.append(ScriptFlag(name, None, line))
                word = f"-{word[2:]}"
            value = word[2:] or None
        if value is None and not is_switch(name) and at < len(words) and not words[at].startswith("-"):
            value, at = words[at], at + 1
        flags.append(ScriptFlag(name, value, line))
    return flags, at + 1 if list(words[at : at + 1]) == ["--"] else at
