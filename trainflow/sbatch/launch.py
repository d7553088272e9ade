"""The command that trains: its variables, the flags of its `srun`, and its arguments."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trainflow.sbatch.expansion import Expander, OnlyTheJobKnows
from trainflow.sbatch.flags import ScriptFlag, leading_flags
from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.syntax import Redirection, ShellCommand, parse
from trainflow.sbatch.tokens import ShellSyntaxError
from trainflow.sbatch.words import Deferred, Part, Placeholder, Word, deferred_in, joined, text_of

_MOST_WRAPPERS = 10
_PRIVATE_USE = 0xF0000
_RENDEZVOUS_ID = re.compile(r"--rdzv[-_]id")
_IN_THE_LOGS = "the output goes to the run's folder. See `trainflow logs`."


@dataclass
class ScriptLaunch:
    words: list[Word] = field(default_factory=list)
    srun: dict[str, ScriptFlag] | None = None
    env: dict[str, Word] = field(default_factory=dict)
    is_a_shell_line: bool = False
    """The words are `bash -c` and a text that is more than one plain command."""


def read_launch(command: ShellCommand, expander: Expander, values: Mapping[str, str]) -> ScriptLaunch:
    """`values` are what the placeholders come to, for the flags of `srun`, which take none."""
    launch = ScriptLaunch()
    expander.line = command.line
    _take(command, expander, launch)
    for _ in range(_MOST_WRAPPERS):
        if not launch.words:
            break
        name = text_of(launch.words[0]).rpartition("/")[2]
        second = text_of(launch.words[1]) if launch.words[1:] else ""
        if name in {"time", "exec", "nohup"} and not second.startswith("-"):
            del launch.words[0]
        elif name == "timeout" and re.fullmatch(r"[\d.]+[smhd]?", second):
            why = "trainflow ends the trainer before the time limit. See recovery.grace."
            expander.notes.add(command.line, Fate.CHECK, f"timeout {second}", why)
            del launch.words[:2]
        elif name == "srun" and launch.srun is None:
            _take_srun(launch, command.line, values)
        elif not _unwrap_shell(launch, command, expander):
            break
    launch.words = _with_a_steady_id(launch.words, command.line, expander.notes)
    return launch


def _take(command: ShellCommand, expander: Expander, launch: ScriptLaunch) -> None:
    words = [word for source in command.words for word in expander.arguments(source)]
    env = {}
    for source in command.assignments:
        name, _, value = source.partition("=")
        if value != f"${{{name}}}":  # That is inherited, as a secret now is.
            env[name] = _value(value, expander)
    launch.words, launch.env = words, launch.env | env
    for redirection in command.redirections:
        if ">" in redirection.operator:
            expander.notes.add(expander.line, Fate.REPLACED, _text(redirection), _IN_THE_LOGS)
        elif redirection.document is not None and words and re.fullmatch(r"(.*/)?(ba)?sh", text_of(words[-1])):
            is_literal = re.search(r"""['"\\]""", redirection.target)
            launch.words += [
                ("-c",),
                (redirection.document,) if is_literal else expander.document(redirection.document),
            ]
        elif redirection.target != "/dev/null":
            problem = "the trainer has no standard input. Put this into a file, and name that in the command."
            expander.notes.add(expander.line, Fate.LEFT_OUT, _text(redirection), problem)


def _value(source: str, expander: Expander) -> Word:
    try:
        return expander.value(source)
    except OnlyTheJobKnows:
        if expander.is_in_a_task or expander.stand_ins:
            raise
    return expander.compute(source)


def _text(redirection: Redirection) -> str:
    return f"{redirection.operator}{redirection.target}"


def _take_srun(launch: ScriptLaunch, line: int, values: Mapping[str, str]) -> None:
    texts = [text_of(_from_this_environment(word), values) for word in launch.words[1:]]
    flags, taken = leading_flags(texts, line, of_srun=True)
    launch.srun, launch.words = {flag.name: flag for flag in flags}, launch.words[1 + taken :]


def _from_this_environment(word: Word) -> Word:
    """No shell reads `srun_args`, so a site's $SCRATCH is written out."""

    def known(part: Part) -> Part:
        name = part.variable if isinstance(part, Deferred) else None
        is_a_path = name and not name.startswith("SLURM") and os.environ.get(name, "").startswith("/")
        return os.environ[name] if name and is_a_path else part

    return tuple(map(known, word))


def _unwrap_shell(launch: ScriptLaunch, command: ShellCommand, expander: Expander) -> bool:
    """Replace `eval TEXT` or `bash -c TEXT` with the command in that text, if there is just one."""
    texts = [text_of(word) for word in launch.words]
    if is_eval := texts[0] == "eval":
        line = joined(part for word in launch.words[1:] for part in (*word, " "))
    elif len(texts) >= 3 and re.fullmatch(r"(.*/)?(ba)?sh", texts[0]) and re.fullmatch(r"-\w*c", texts[-2]):
        line = launch.words[-1]
    else:
        return False
    stand_ins = {chr(_PRIVATE_USE + at): part for at, part in enumerate(line) if not isinstance(part, str)}
    source = "".join(part if isinstance(part, str) else chr(_PRIVATE_USE + at) for at, part in enumerate(line))
    inner = expander.reading_again(stand_ins, in_a_task=not is_eval)
    reads_its_prefix = not launch.env.keys().isdisjoint(re.findall(r"\$\{?(\w+)", source))
    is_plain = is_eval or (len(texts) == 3 and "l" not in texts[1] and not reads_its_prefix)
    with suppress(ShellSyntaxError, OnlyTheJobKnows):
        if is_plain and (only := _only_command(source)):
            _take(only, inner, launch)
            if re.search(r"\|&?\s*tee\b", source):
                expander.notes.add(command.line, Fate.REPLACED, "| tee", _IN_THE_LOGS)
            return True
    if is_eval:
        launch.words = [("bash",), ("-c",), line]
    launch.is_a_shell_line = True
    return False


def _only_command(source: str) -> ShellCommand | None:
    statements = parse(source)
    if len(statements) != 1 or statements[0].in_background:
        return None
    first, *others = statements[0].commands
    only_logs = set(statements[0].joins) <= {"|", "|&"} and all(other.name == "tee" for other in others)
    is_known = first.words and not first.blocks
    # A whole command line that only the job knows has quotes and operators of its own.
    return first if only_logs and is_known and ord(first.name[0]) < _PRIVATE_USE else None


def _with_a_steady_id(words: Sequence[Word], line: int, notes: ScriptNotes) -> list[Word]:
    """torchrun's nodes need only agree on it, so no shell has to be started for a job's id or a random number."""
    steady: list[Word] = []
    for word in words:
        flag = _RENDEZVOUS_ID.match(text_of(word))
        if deferred_in([word]) and (flag or (steady and _RENDEZVOUS_ID.fullmatch(text_of(steady[-1])))):
            notes.add(line, Fate.REPLACED, "--rdzv_id", "its value is {attempt}, which every node agrees on.")
            word = joined([f"{flag[0]}=" if flag else "", Placeholder("attempt")])
        steady.append(word)
    return steady
