"""What bash would make of a word, worked out without running anything."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from trainflow.sbatch.arithmetic import calculate
from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.tokens import ShellSyntaxError, pieces
from trainflow.sbatch.variables import PER_TASK, SIZES, ShellVariable, ShellVariables
from trainflow.sbatch.words import MASTER_ADDR, Deferred, Part, Word, deferred_in, joined, text_of

_MOST_CHARACTERS = 2**21
_REFERENCE = re.compile(
    r"\$(?P<bare>\w+|[@*])|\$\{(?P<name>\w+|[@*])(?:\[(?P<index>\$?\w+|[@*])\])?(?:(?P<sign>:?-|:?\?)(?P<default>.*))?\}",
    re.ASCII | re.DOTALL,
)
_SOME_ARGUMENTS = r"\$\{[@*]:(?![-=?+])[^}]+\}"
_BRACES = re.compile(r"\{[^{}]*,[^{}]*\}|\{\w+\.\.\w+(\.\.\d+)?\}")
HOSTS = r"""scontrol\s+show\s+hostnames?(\s+"?\$\{?SLURM_(JOB_|STEP_)?NODELIST\}?"?)?"""
_FIRST_HOST = re.compile(
    rf"""{HOSTS}(\s*\|\s*sort[^|]*)?\s*\|\s*(head\s+(-n\s*|-)1|sed\s+-n\s+['"]?1p['"]?)"""
    r"|(srun\s[^|;]*\s)?(/bin/)?hostname(\s+(-[sfi]|--ip-address|--fqdn))?"
)


class OnlyTheJobKnows(Exception):
    """The value of this expansion."""


@dataclass
class Expander:
    variables: ShellVariables
    numbers: Mapping[str, str]
    """Slurm's variables, as the directives fix them."""
    notes: ScriptNotes
    line: int = 0
    stand_ins: Mapping[str, Part] = field(default_factory=dict)
    """For text that is read a second time, as by `bash -c`: the characters that stand for what is not text."""
    is_in_a_task: bool = False
    computed: list[tuple[str, str]] = field(default_factory=list)
    """New variables for `setup` to compute, each with its expansion. The script's shell did so once for all tasks."""
    used: set[str] = field(default_factory=set)
    _characters: int = 0

    def value(self, source: str) -> Word:
        """Of an assignment. Raises OnlyTheJobKnows."""
        if ":~" in source:
            raise OnlyTheJobKnows
        return joined(" " if part is None else part for part in self._parts(source, splits=False))

    def document(self, source: str) -> Word:
        """Of a here-document whose mark has no quotes."""
        parts = self._quoted(source.replace('\\"', '\\\\"'), computes=True)
        return joined(" " if part is None else part for part in parts)

    def arguments(self, source: str) -> list[Word]:
        """Of a word in a command or an array. Raises OnlyTheJobKnows in a task."""
        found: list[list[Part]] = [[]]
        for part in self._parts(source, splits=True):
            if part is None:
                found.append([])
            else:
                found[-1].append(part)
        return [joined(parts) for parts in found if parts]

    def compute(self, source: str) -> Word:
        """Leave a value to `setup`, and refer to it."""
        name = f"VALUE_{len(self.computed) + 1}"
        self.computed.append((name, source))
        self.variables.exported.add(name)
        self.variables.set_to(name, None)
        return (Deferred(f"${name}", quoted=True),)

    def reading_again(self, stand_ins: Mapping[str, Part], in_a_task: bool) -> "Expander":
        """For the text that `eval` is given, or a task's `bash -c`."""
        variables = self.variables.of_a_task() if in_a_task else self.variables
        return replace(self, variables=variables, stand_ins=stand_ins, is_in_a_task=in_a_task)

    def _parts(self, source: str, splits: bool) -> Iterator[Part | None]:
        """None ends an argument."""
        if (tilde := re.match(r"(\w+=)?~(?=/|$)", source)) and "HOME" in self.variables.given:
            source = f'{tilde[1] or ""}"$HOME"{source[tilde.end() :]}'
        elif source.startswith("~"):
            self._note(Fate.CHECK, source, "~ is not expanded. Write the path out.")
        found = list(pieces(source))
        if splits and "(" in found:  # As in <(command).
            self._note(Fate.LEFT_OUT, source, "this is passed on as text. Write what it stands for.")
        has_braces = _BRACES.search("".join(piece if len(piece) == 1 else "\0" for piece in found))
        for piece in found:
            if len(piece) == 1:
                is_pattern = splits and (piece == "*" or (has_braces and piece in "{}"))
                yield Deferred(piece) if is_pattern else self.stand_ins.get(piece, piece)
            elif piece[0] == "\\":
                yield from self._literal(piece[1:]) if piece != "\\\n" else ()
            elif piece[0] == "'":
                yield from self._literal(piece[1:-1]) or [""]
            elif piece[0] == '"':
                yield from self._quoted(piece[1:-1], computes=splits)
            elif splits and not piece.startswith("$'"):
                yield from _split(self._expansion(piece, computes=True))
            else:
                yield from _in_quotes(self._expansion(piece, computes=splits), " ")

    def _quoted(self, inner: str, computes: bool) -> Iterator[Part | None]:
        # These may come to no argument at all.
        if not re.fullmatch(rf"\$@|\$\{{(@|\w+\[@\])\}}|(?=..@){_SOME_ARGUMENTS}", inner):
            yield ""
        for piece in pieces(inner, in_quotes=True):
            if len(piece) == 1:
                yield from self._literal(piece)
            elif piece[0] == "\\":
                yield from self._literal(piece[1].strip("\n") if piece[1] in '$`"\\\n' else piece)
            else:
                yield from _in_quotes(self._expansion(piece, computes), None if "@" in piece else " ")

    def _literal(self, text: str) -> Word:
        parts = (self.stand_ins.get(character, character) for character in text)
        return tuple(replace(part, quoted=True) if isinstance(part, Deferred) else part for part in parts)

    def _expansion(self, source: str, computes: bool) -> tuple[Word, ...]:
        try:
            words = self._known(source)
        except OnlyTheJobKnows:
            if not computes or self.is_in_a_task or self.stand_ins.keys() & set(source):
                raise
            return (self.compute(source),)
        self._characters += sum(len(text_of(word)) + 1 for word in words)
        if self._characters > _MOST_CHARACTERS:
            raise ShellSyntaxError(-1, f"its variables expand to over {_MOST_CHARACTERS:,} characters")
        return words

    def _known(self, source: str) -> tuple[Word, ...]:
        if reference := _REFERENCE.fullmatch("$@" if re.fullmatch(_SOME_ARGUMENTS, source) else source):
            return self._referenced(reference)
        if arithmetic := re.fullmatch(r"\$\(\((.*)\)\)|\$\[(.*)\]", source, re.DOTALL):
            return ((self._calculated(source, arithmetic[1] or arithmetic[2] or ""),),)
        command = source[2 if source.startswith("$") else 1 : -1].strip() if source[-1] in ")`" else ""
        if command == "pwd":
            return self._known("$PWD")
        if _FIRST_HOST.fullmatch(command) and not (self.is_in_a_task and "scontrol" not in command):
            self._note(Fate.REPLACED, source, "this is {master_addr}, the address of the job's first node.")
            return ((MASTER_ADDR,),)
        raise OnlyTheJobKnows

    def _referenced(self, reference: re.Match[str]) -> tuple[Word, ...]:
        name, index, default = reference["bare"] or reference["name"], reference["index"] or "0", reference["default"]
        has_default = (reference["sign"] or "").endswith("-")
        if name.isdigit() or name in "@*":
            if self.is_in_a_task or name == "0":
                raise OnlyTheJobKnows
            if name in "@*" or has_default:
                self._note(Fate.CHECK, reference[0], "taken as if the script were given no arguments.")
            else:
                self._note(Fate.LEFT_OUT, reference[0], "the script's own argument is not known. Write its value in.")
            return (self._default(default),) if has_default else ()
        variable = self._variable(name)
        if variable is None and has_default and default and name not in os.environ and not name.startswith("SLURM"):
            self._note(Fate.CHECK, reference[0], f"the default is taken, as if {name} were not set at the launch.")
            return (self._default(default),)
        if variable is None:
            variable = ShellVariable(((Deferred(f"${name}"),),), is_whole=False)
        if index in "@*" and not reference["sign"]:
            return variable.words if variable.is_whole else ((Deferred(f"${{{name}[{index}]}}"),),)
        if not index.isdigit():
            index = text_of(self.value("$" + index.lstrip("$")))
        if not re.fullmatch("0|[1-9][0-9]{0,5}", index) or (index != "0" and not variable.is_whole):
            raise OnlyTheJobKnows
        words = variable.words[int(index) : int(index) + 1]
        if reference["sign"] and (deferred_in(words) or not any(words)):
            raise OnlyTheJobKnows
        return words

    def _default(self, source: str) -> Word:
        if "'" in source:  # It is a quote or a character, by the quotes around the whole.
            raise OnlyTheJobKnows
        return self.value(source)

    def _variable(self, name: str) -> ShellVariable | None:
        self.used.add(name)
        if name in {"RANDOM", "SECONDS", "BASH_SOURCE"}:
            raise OnlyTheJobKnows
        if name in self.variables.own:
            if self.is_in_a_task and name not in self.variables.exported:
                raise OnlyTheJobKnows
        elif name in PER_TASK and not self.is_in_a_task:
            self._note(Fate.CHECK, f"${name}", f"this is {{{PER_TASK[name]}}} now. The script gave 0 to every task.")
        elif name in self.variables.given and name in self.numbers and name not in SIZES:
            self._note(Fate.REPLACED, f"${name}", f"written out as {self.numbers[name]}.")
        return self.variables.get(name)

    def _calculated(self, source: str, expression: str) -> str:
        sizes = {placeholder: self.numbers[name] for name, placeholder in SIZES.items() if name in self.numbers}
        text = text_of(self.value(f'"{expression}"'), sizes)
        number = calculate(text, lambda name: text_of(self.value(f"${{{name}}}"), sizes))
        if number is None:
            raise OnlyTheJobKnows
        self._note(Fate.REPLACED, source, f"written out as {number}, which will not follow a change of resources.")
        return str(number)

    def _note(self, fate: Fate, source: str, text: str) -> None:
        self.notes.add(self.line, fate, source, text)


def _in_quotes(words: tuple[Word, ...], separator: str | None) -> Iterator[Part | None]:
    for place, word in enumerate(words):
        if place:
            yield separator
        yield ""
        for part in word:
            yield replace(part, quoted=True) if isinstance(part, Deferred) and part.variable else part


def _split(words: tuple[Word, ...]) -> Iterator[Part | None]:
    for part in _in_quotes(words, " "):
        if not isinstance(part, str):
            yield replace(part, quoted=False) if isinstance(part, Deferred) else part
            continue
        for text in filter(None, re.split(r"([ \t\n]+|\*)", part)):
            if text == "*":
                yield Deferred(text)
            else:
                yield text if text.strip(" \t\n") else None
