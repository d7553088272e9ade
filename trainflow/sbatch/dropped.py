"""The statements that an experiment has no place for, and why."""

import re

from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.outline import DECLARES, PRINTS, TESTS
from trainflow.sbatch.syntax import ShellCommand, Statement

_GOES_ON = "trainflow goes on after a time limit, a preemption or a crash."
_DOES_NO_WORK = {*PRINTS, *TESTS, *DECLARES, "", "wait", "exit", "sleep", "kill", "set", "break", "deactivate"}


def note_if_dropped(statement: Statement, script_name: str, notes: ScriptNotes) -> bool:
    """For a statement before the trainer's command. Returns whether it is to be kept out of `setup`."""
    commands, first = list(statement.every_command()), statement.commands[0]
    if first.name == "trap" and first.words[-1].upper() in {"EXIT", "0", "ERR"}:
        fate, why = Fate.LEFT_OUT, "no shell is left to run this when the trainer ends."
    elif first.name == "trap":
        fate, why = Fate.CHECK, "no trap runs. trainflow sends the trainer recovery.signal, and requeues the job."
    elif any(_resubmits(command, script_name) for command in commands):
        is_all = all(_resubmits(command, script_name) or _does_no_work(command) for command in commands)
        is_all &= first.name == "function" or not any(one.assignments or one.name in DECLARES for one in commands)
        fate, why = (Fate.REPLACED, _GOES_ON) if is_all else (Fate.LEFT_OUT, f"{_GOES_ON} The rest of this is not run.")
    elif any(command.name == "sbatch" for command in commands):
        fate, why = Fate.LEFT_OUT, "this would submit another job at each start. See `evaluations`."
    elif len(commands) == 1 and re.fullmatch(r"set( +([-+][euxvEo]+|pipefail|errexit|nounset|xtrace))+", first.text):
        fate, why = Fate.REPLACED, "`setup` ends the job at its first line that fails."
    elif len(commands) == 1 and _only_prints(first) and not re.search(r"\$\{\w+:?=", first.text):
        fate, why = Fate.REPLACED, "it only prints. The run's logs and `trainflow status` tell of each job."
    elif first.name == "shift" and all(map(_does_no_work, commands[1:])):
        fate, why = Fate.REPLACED, "`setup` has no arguments to shift."
    elif first.name == "exec" and len(first.words) == 1:
        fate, why = Fate.REPLACED, "the output goes to the run's folder. See `trainflow logs`."
    elif first.name.startswith("-"):
        fate, why = Fate.LEFT_OUT, "this is no command. The line before it does not end in a backslash."
    else:
        return False
    notes.add(statement.line, fate, statement.text, why)
    return True


def note_what_follows(statement: Statement, script_name: str, notes: ScriptNotes) -> None:
    """For a statement after the trainer's command. None is carried over."""
    commands, first = list(statement.every_command()), statement.commands[0]
    if first.name == "tee":
        fate, why = Fate.REPLACED, "the output goes to the run's folder. See `trainflow logs`."
    elif all(map(_does_no_work, commands)):
        fate, why = Fate.REPLACED, "trainflow waits for the trainer, and reports how it ended."
    elif all(_resubmits(command, script_name) or _does_no_work(command) for command in commands):
        fate, why = Fate.REPLACED, _GOES_ON
    elif first.name.startswith("-"):
        fate, why = Fate.LEFT_OUT, "bash did not pass this on either: the line before it does not end in a backslash."
    else:
        fate, why = Fate.LEFT_OUT, "nothing runs after the trainer. See `evaluations` and `store` for such work."
    notes.add(statement.line, fate, statement.text, why)


def _resubmits(command: ShellCommand, script_name: str) -> bool:
    is_this_script = re.search(rf"\$\{{?(0|BASH_SOURCE)\b|(?<![\w.-]){re.escape(script_name)}", command.text)
    return command.words[:2] == ["scontrol", "requeue"] or (command.name == "sbatch" and bool(is_this_script))


def _only_prints(command: ShellCommand) -> bool:
    starts_more = command.name == "env" and len(command.words) > 1
    starts_more |= command.name == "nvidia-smi" and not all(
        re.match("--query|--format|-L|topo|-m", word) for word in command.words[1:]
    )
    sets_a_variable = command.words[:2] == ["printf", "-v"]
    return command.name in PRINTS and not (starts_more or sets_a_variable or _writes_a_file(command))


def _does_no_work(command: ShellCommand) -> bool:
    if command.name in PRINTS:
        return _only_prints(command)
    return command.name in _DOES_NO_WORK or command.words[:2] == ["conda", "deactivate"]


def _writes_a_file(command: ShellCommand) -> bool:
    return any(not one.operator.endswith("&") and one.target != "/dev/null" for one in command.redirections)
