"""Which command of a script trains, and what comes before and after it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.syntax import ShellCommand, Statement
from trainflow.sbatch.tokens import ASSIGNMENT

PRINTS = {"echo", "clear", "printf", "date", "hostname", "pwd", "nvidia-smi", "env", "printenv", "which", ":", "true"}
TESTS = {"[", "[[", "test", "if", "{", "(", "function"}
DECLARES = {"export", "declare", "typeset", "readonly", "local"}
_NEVER_TRAINS = {
    *(PRINTS - {"env"} | TESTS | DECLARES),
    *("", ".", "source", "module", "ml", "cd", "pushd", "popd", "set", "unset", "shopt", "ulimit", "umask", "trap"),
    *("wait", "sleep", "exit", "return", "break", "continue", "shift", "kill", "read", "sbatch", "scontrol", "squeue"),
    *("mkdir", "cp", "mv", "rm", "ln", "ls", "cat", "tee", "touch", "chmod", "tar", "unzip", "rsync", "grep", "sed"),
    *("awk", "head", "tail", "git", "pip", "pip3", "wget", "curl", "aws", "wandb", "spack", "deactivate", "sacct"),
}
_NO_TRAINING = re.compile(
    r"^(\S*python\S* (-c|-V|--version|-m (pip|venv))|(conda|mamba|micromamba|uv|poetry|pixi) (?!run)|env$|eval \$\()"
    r"|^(?!.*(python|torchrun|\.py\b))"
    r"srun( +-\S+( +[^-\s]\S*)??)* +(hostname|nvidia-smi|mkdir|cp|rsync|echo|tar|ls|rm)\b"
)
LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed |mpirun|mpiexec)")
_SIGNS = (
    (re.compile(r"(^|[ /])srun "), 2),
    (LAUNCHER, 3),
    (re.compile(r"python|\.py\b|\.sh\b|singularity|apptainer"), 1),
)
_PROGRAM = re.compile(r"[\w.-]+\.py\b|[\w.-]+\.sh\b|(?<=-m )(?!torch\.)[\w.]+")
_LONGEST = 4000


@dataclass
class Outline:
    launch: ShellCommand
    before: list[Statement] = field(default_factory=list)
    after: list[Statement] = field(default_factory=list)


def outline(statements: Sequence[Statement], notes: ScriptNotes) -> Outline | None:
    """None if no command looks as if it could train."""
    scores = _scores(statements)
    if not scores:
        return None
    best = max(scores.values())
    likeliest = [command for command, score in scores.items() if score == best]
    found = Outline(likeliest[0] if best > 0 else likeliest[-1])
    if best <= 0 and len(scores) > 1:
        notes.add(found.launch.line, Fate.CHECK, found.launch.text, "this is taken for the command that trains.")
    _divide(statements, found, notes)
    for statement in found.before:
        if statement.commands[0].name != "function" and any(scores.get(one) for one in statement.every_command()):
            problem = "this is in `setup` now, so it runs again at the start of every job."
            notes.add(statement.line, Fate.CHECK, statement.text, problem)
    return found


def _scores(statements: Sequence[Statement]) -> dict[ShellCommand, float]:
    """How much each command looks like a trainer's, with the text of its variables put in."""
    commands = [command for statement in statements for command in statement.every_command()]
    functions = {command.words[1] for command in commands if command.name == "function" and command.blocks}
    heads = [command.blocks[0] for command in commands if command.name in {"for", "case", "select"} and command.blocks]
    no_commands = {command for block in heads for statement in block for command in statement.commands}
    texts: dict[str, str] = {}

    def written_out(text: str) -> str:
        text = re.sub(r"\$\{?(\w+)(\[.\])?\}?", lambda match: texts.get(match[1], match[0]), text[:_LONGEST])
        return " ".join(re.sub(r"""["'\\]""", "", text[:_LONGEST]).split())

    scores: dict[ShellCommand, float] = {}
    for command in commands:
        for word in command.words if command.name in DECLARES else command.assignments:
            if assignment := ASSIGNMENT.match(word):
                texts[assignment["name"]] = written_out(word[assignment.end() :]).strip("( )")
        text = re.sub(r"^(time|exec|nohup|timeout \w+) ", "", written_out(" ".join(command.words)))
        name = text.partition(" ")[0]
        is_flag_or_sum = name.startswith(("-", "(("))
        if command.blocks or command in no_commands or name in _NEVER_TRAINS or name in functions or is_flag_or_sum:
            continue
        if not _NO_TRAINING.search(text[:500]):
            documents = "".join(f" {one.document}" for one in command.redirections if one.document)
            scores[command] = _score(text + documents[:_LONGEST])
    return scores


def _score(text: str) -> float:
    score: float = sum(points for sign, points in _SIGNS if sign.search(text))
    program = match[0] if (match := _PROGRAM.search(text)) else ""
    if re.search("prepar|preproc|download|eval|convert|tokeniz|test|check", program):
        score /= 4
    elif re.search("train|finetun", program):
        score += 2
    # Of two branches that differ in this, the one that starts a run.
    return score - 0.1 if score and "resume" in text else score


def _divide(statements: Sequence[Statement], found: Outline, notes: ScriptNotes) -> None:
    """Sort a block that holds the launch into what comes before and after it."""
    place = next(place for place, one in enumerate(statements) if found.launch in one.every_command())
    statement, later = statements[place], list(statements[place + 1 :])
    found.before += statements[:place]
    at = next(at for at in range(len(statement.commands)) if found.launch in statement.part(at, at + 1).every_command())
    if at and set(statement.joins[:at]) == {"&&"}:
        found.before += [statement.part(one, one + 1) for one in range(at)]
    elif at:
        problem = "the command neither depends on this nor reads from it."
        notes.add(statement.line, Fate.LEFT_OUT, statement.part(0, at).text, problem)
    if (holder := statement.commands[at]) is not found.launch:
        if holder.name == "function":  # It runs where it is called.
            name = holder.words[1]
            call = next((one for one in later if any(name in inner.words for inner in one.every_command())), None)
            if call:
                found.before += later[: later.index(call)]
                later = later[later.index(call) + 1 :]
                notes.add(call.line, Fate.CHECK, call.text, "the function's body stands in for this, and runs once.")
        _enter(holder, found, notes)
    if statement.in_background:
        notes.add(statement.line, Fate.REPLACED, "&", "trainflow waits for the trainer, and passes signals on.")
    found.after += [statement.part(one, one + 1) for one in range(at + 1, len(statement.commands))]
    found.after += later


def _enter(holder: ShellCommand, found: Outline, notes: ScriptNotes) -> None:
    block = next(block for block in holder.blocks if any(found.launch in one.every_command() for one in block))
    head, chosen = holder.text.partition("\n")[0], f"only the command at line {found.launch.line} is carried over"
    if holder.name == "for":
        found.before += [_first_value(one) for one in holder.blocks[0] if one.commands[0].words[1:2] == ["in"]]
        notes.add(holder.line, Fate.LEFT_OUT, head, f"{chosen}, with the first value. Write a `sweep` for the others.")
    elif holder.name in {"while", "until"}:
        notes.add(holder.line, Fate.LEFT_OUT, head, f"{chosen}. trainflow restarts a trainer that crashes.")
    elif holder.name not in {"{", "(", "function"}:
        notes.add(holder.line, Fate.LEFT_OUT, head, f"{chosen}, with no condition and no other branch.")
    _divide(block, found, notes)


def _first_value(head: Statement) -> Statement:
    """The head of a `for`, as a statement that gives its variable the first value."""
    command = head.commands[0]
    name, _, *values = command.words
    if counted := re.fullmatch(r"\{(\d+)\.\.[\d.]+\}|\$\(seq (\d+) .*", "".join(values[:1])):
        values = [counted[1] or counted[2]]
    text = f"{name}=({' '.join(values)})"  # With no index, an array is its first value.
    return Statement(head.line, text, [replace(command, text=text, assignments=[text], words=[])], [])
