"""The statements before the trainer's command, as `resources.setup` and `trainer.env`.

They stay as they were typed, and in their order. One that only sets variables goes, once nothing needs it any more.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from trainflow.sbatch.dropped import note_if_dropped
from trainflow.sbatch.effects import doubt_about, exports_all_from_now, names_set, only_assigns, sources_unknown_file
from trainflow.sbatch.expansion import HOSTS, Expander, OnlyTheJobKnows
from trainflow.sbatch.notes import Fate
from trainflow.sbatch.redaction import is_secret
from trainflow.sbatch.syntax import ShellCommand, Statement
from trainflow.sbatch.tokens import ASSIGNMENT, TokenKind, tokens
from trainflow.sbatch.variables import SET_FOR_EACH_TASK, ShellVariable
from trainflow.sbatch.words import CONFIG_DIR, MASTER_ADDR, Deferred, Placeholder, Word, deferred_in, joined, text_of

_SEARCH_PATHS = {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH"}
_READS_NO_VARIABLE = {"cd", "pushd", "mkdir", "ulimit", "umask", "unset", "echo"}


@dataclass(frozen=True)
class _Step:
    text: str
    line: int
    sets: Collection[str] = ()
    is_command: bool = False
    """It does more than set variables."""
    reads_exported: bool = False
    reads_all: bool = False


@dataclass
class ScriptSetup:
    expander: Expander
    script_name: str
    folder_line: int = 0
    """That of the last `cd`."""
    python_paths: list[tuple[int, Word]] = field(default_factory=list)
    """Each value that PYTHONPATH is given, with its line."""
    _steps: list[_Step] = field(default_factory=list)
    _computed: int = 0
    _functions: dict[str, Statement] = field(default_factory=dict)
    _exports_all: bool = False

    def take(self, statement: Statement) -> None:
        """Note what the next statement does."""
        self.expander.line = statement.line
        first = statement.commands[0]
        if set(statement.joins) == {"&&"} and statement.commands[-1].name == "shift" and only_assigns(first):
            for at in range(len(statement.commands)):
                self.take(statement.part(at, at + 1))
            return
        self._record_python_paths(statement)
        if note_if_dropped(statement, self.script_name, self.expander.notes):
            for name in names_set(statement):
                self.expander.variables.set_to(name, None)
        elif len(statement.commands) == 1 and only_assigns(first):
            self._assign_all(first)
        elif first.name == "function" and first.blocks:
            self._functions[first.words[1]] = statement
            self._add(_Step(statement.text, statement.line, [first.words[1]]))
        else:
            self._take_command(statement)

    def start_in(self, folder: str, line: int) -> None:
        self.change_folder((folder,), line)
        self._add(_Step(f"cd {shlex.quote(folder)}", line, is_command=True))

    def change_folder(self, target: Word | None, line: int) -> None:
        variables, self.folder_line = self.expander.variables, line
        here = variables.get("PWD")
        if target and isinstance(target[0], str) and not target[0].startswith("/") and here:
            target = joined([*here.words[0], "/", *target])
        variables.given["PWD"] = target or (Deferred("$PWD"),)

    def finish(self, needed: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """`setup` and `env`. The command reads the variables `needed`."""
        self._add()
        live, settled, env = set(needed), set[str](), dict[str, str]()
        exported = self.expander.variables.exported - dict(self.expander.computed).keys()
        kept: list[_Step] = []
        later = _Step("", 0)  # What the kept steps after this one may read.
        for step in reversed(self._steps):
            exports = [name for name in step.sets if name in exported]
            fresh = [name for name in exports if name not in settled and self._is_for_tasks(name, step)]
            settled.update(exports)
            stays = step.is_command or not live.isdisjoint(step.sets) or (later.reads_all and bool(step.sets))
            stays |= later.reads_exported and any(not self._has_placeholder(name) for name in exports)
            stays |= any(not self._fits_env(name) for name in fresh)
            for name in reversed(fresh):
                if self._fits_env(name) and (not stays or self._has_placeholder(name)) and not step.is_command:
                    env[name] = text_of(self._value(name))
            if stays:
                kept.append(step)
                live.update(re.findall(r"\w+", step.text), re.findall(r"[\w-]+", step.text))
                reads_exported, reads_all = (
                    later.reads_exported or step.reads_exported,
                    later.reads_all or step.reads_all,
                )
                later = _Step("", 0, reads_exported=reads_exported, reads_all=reads_all)
            elif not exports and self.expander.used.isdisjoint(step.sets):
                self.expander.notes.add(step.line, Fate.REPLACED, step.text, "nothing that is carried over uses this.")
        lines = [*self._predefined(live), *(step.text for step in reversed(kept))]
        return lines, dict(reversed(env.items()))

    def sources_a_file(self) -> bool:
        return any(step.reads_all for step in self._steps)

    def _predefined(self, live: Collection[str]) -> Iterator[str]:
        """Slurm's variables that are not what they were, now that trainflow submits the job."""
        if "SLURM_SUBMIT_DIR" in live:
            yield "SLURM_SUBMIT_DIR=$PWD"
        for name in "SLURM_JOB_NAME", "SLURM_ARRAY_TASK_ID":
            if name in live and name in self.expander.numbers:
                yield f"{name}={shlex.quote(self.expander.numbers[name])}"

    def _is_for_tasks(self, name: str, step: _Step) -> bool:
        if name not in SET_FOR_EACH_TASK or (name == "MASTER_ADDR" and self._value(name) != (MASTER_ADDR,)):
            return True
        self.expander.notes.add(step.line, Fate.REPLACED, step.text, f"each task is given {name}.")
        return False

    def _value(self, name: str) -> Word:
        variable = self.expander.variables.get(name)
        return variable.words[0] if variable and variable.words else (Deferred(f"${name}"),)

    def _fits_env(self, name: str) -> bool:
        return not deferred_in([self._value(name)]) and not is_secret(name) and not re.search("TOKEN|SECRET|KEY", name)

    def _has_placeholder(self, name: str) -> bool:
        parts = self._value(name)
        return name in SET_FOR_EACH_TASK or any(isinstance(one, Placeholder) and one != CONFIG_DIR for one in parts)

    def _add(self, *steps: _Step) -> None:
        for name, source in self.expander.computed[self._computed :]:
            self._steps.append(_Step(f"export {name}={source}", self.expander.line, [name]))
            self.expander.used.add(name)
        self._computed = len(self.expander.computed)
        self._steps += steps

    def _assign_all(self, command: ShellCommand) -> None:
        names, words = [], [*command.assignments, *command.words[1:]]
        for word in words:
            assignment = ASSIGNMENT.match(word)
            name = assignment["name"] if assignment else word
            # What came with the environment stays exported.
            if command.name == "export" or self._exports_all or name in os.environ or name in _SEARCH_PATHS:
                self.expander.variables.exported.add(name)
            if assignment and word[assignment.end() :] == f"${{{name}}}" and len(words) == 1:
                return  # It is inherited, as a secret now is.
            if assignment:
                self._set(name, self._assigned(assignment, word[assignment.end() :]), word)
            if name == "IFS":
                self.expander.notes.add(
                    command.line, Fate.CHECK, word, "variables are split at white space all the same."
                )
            names.append(name)
        self._add(_Step(command.text, command.line, names))

    def _set(self, name: str, variable: ShellVariable | None, source: str) -> None:
        value = variable.words[0] if variable and variable.words else ()
        if name == "MASTER_ADDR" and value != (MASTER_ADDR,):
            if MASTER_ADDR in value or value in {("localhost",), ("127.0.0.1",)}:
                fate, why = Fate.CHECK, "{master_addr} is the first node's NodeAddr, and may be no name."
            else:
                fate, why = Fate.LEFT_OUT, "{master_addr}, the first node's NodeAddr, stands in for this address."
            self.expander.notes.add(self.expander.line, fate, source, why)
        self.expander.variables.set_to(name, variable)

    def _record_python_paths(self, statement: Statement) -> None:
        for command in statement.every_command():
            for word in () if command.name in {"echo", "printf"} else (*command.assignments, *command.words):
                if (assignment := ASSIGNMENT.match(word)) and assignment["name"] == "PYTHONPATH":
                    value: Word = (word[assignment.end() :],)
                    with suppress(OnlyTheJobKnows):
                        value = self.expander.value(text_of(value))
                    self.python_paths.append((command.line, value))

    def _assigned(self, assignment: re.Match[str], source: str) -> ShellVariable | None:
        old = self.expander.variables.get(assignment["name"]) if assignment["adds"] else ShellVariable(())
        if assignment["index"] or old is None or not old.is_whole:
            return None
        if re.fullmatch(rf"\(\s*(\$\(|`)\s*{HOSTS}\s*[)`]\s*\)", source):
            return ShellVariable(((MASTER_ADDR,),), is_whole=False)
        with suppress(OnlyTheJobKnows):
            if not source.startswith("("):
                return ShellVariable((joined([*(old.words or [()])[0], *self.expander.value(source)]), *old.words[1:]))
            sources = [token.text for token in tokens(source[1:-1]) if token.kind is TokenKind.WORD]
            words = [word for one in sources for word in self.expander.arguments(one)]
            if all(part.quoted and "[" not in part.source for part in deferred_in(words)):
                return ShellVariable((*old.words, *words))
        return None

    def _with_functions(self, statement: Statement) -> list[Statement]:
        """The statement, and each function that it may lead to."""
        reached = [statement]
        for one in reached:
            words = dict.fromkeys(word for inner in one.every_command() for word in re.findall(r"[\w-]+", inner.text))
            called = [self._functions[word] for word in words if word in self._functions]
            reached += [function for function in called if function not in reached]
        return reached

    def _take_command(self, statement: Statement) -> None:
        statements, first = self._with_functions(statement), statement.commands[0]
        commands = [command for one in statements for command in one.every_command()]
        for name in (names := [name for one in statements for name in names_set(one)]):
            self._set(name, None, statement.text)
        exported = [word for command in commands if command.name == "export" for word in command.words[1:]]
        self.expander.variables.exported.update(word.partition("=")[0] for word in exported)
        if first.name in {"cd", "pushd"}:
            target = None
            with suppress(OnlyTheJobKnows):
                target = self.expander.value(first.words[-1] if first.words[1:] else "~")
            self.change_folder(None if target == ("-",) else target, statement.line)
        for command in commands:
            self._exports_all |= exports_all_from_now(command)
            if doubt := doubt_about(command, is_first=command is first):
                self.expander.notes.add(command.line, Fate.CHECK, command.text, doubt)
        reads_all = any(map(sources_unknown_file, commands))
        reads_exported = any(command.name not in _READS_NO_VARIABLE | {"exit"} for command in commands)
        self._add(_Step(statement.text, statement.line, names, True, reads_exported, reads_all))
