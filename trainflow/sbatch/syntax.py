"""The statements of a shell script, with what is nested in them. Their words stay as they were typed."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from trainflow.sbatch.tokens import ASSIGNMENT, ShellSyntaxError, ShellToken, TokenKind, tokens

_CLOSER_OF = {"if": "fi", "case": "esac", "{": "}", "(": ")"} | dict.fromkeys(
    ("for", "while", "until", "select"), "done"
)
_DIVIDERS = {"then", "elif", "else", "do", ";;", ";&", ";;&", ")"}
_ENDS_A_BLOCK = {*_DIVIDERS, *_CLOSER_OF.values(), ""}
_JOINS = {"&&", "||", "|", "|&"}


@dataclass(frozen=True)
class Redirection:
    operator: str
    target: str
    document: str | None
    """The text of a here-document."""


@dataclass(frozen=True, eq=False)
class ShellCommand:
    """A simple command, or a compound one, which has blocks."""

    line: int
    text: str
    assignments: list[str]
    words: list[str]
    """Of a compound command: its keyword, and the name of a function."""
    redirections: list[Redirection]
    blocks: list[list["Statement"]]

    @property
    def name(self) -> str:
        return self.words[0] if self.words else ""


@dataclass(frozen=True, eq=False)
class Statement:
    """Commands that are joined by `&&`, `||` or pipes."""

    line: int
    text: str
    commands: list[ShellCommand]
    joins: list[str]
    """What stands between each command and the next."""
    in_background: bool = False

    def every_command(self) -> Iterator[ShellCommand]:
        """With the nested ones."""
        for command in self.commands:
            yield command
            for block in command.blocks:
                for statement in block:
                    yield from statement.every_command()

    def part(self, start: int, end: int) -> "Statement":
        commands, joins = self.commands[start:end], self.joins[start : end - 1]
        text = " ".join(f"{command.text} {join}" for command, join in zip(commands, [*joins, ""], strict=True))
        return Statement(commands[0].line, text.strip(), commands, joins)


def parse(text: str) -> list[Statement]:
    """Raises ShellSyntaxError."""
    parser = _Parser(text if text.endswith("\n") else f"{text}\n")
    try:
        statements = parser.block()
    except RecursionError:
        raise ShellSyntaxError(parser.next.start, "this is nested too deeply") from None
    if parser.next.kind is not TokenKind.END:
        raise ShellSyntaxError(parser.next.start, f"this {parser.next.text} belongs to nothing before it")
    return statements


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._breaks = [match.end() for match in re.finditer("\n", text)]
        try:
            self._tokens = tokens(text)
        except RecursionError:
            raise ShellSyntaxError(0, "its brackets are nested too deeply") from None

    @property
    def next(self) -> ShellToken:
        return self._tokens[self._at]

    def block(self) -> list[Statement]:
        statements = []
        self._skip("\n", ";")
        while self.next.text not in _ENDS_A_BLOCK:
            statements.append(self._statement())
            self._skip("\n", ";")
        return statements

    def _take(self) -> ShellToken:
        token = self.next
        if token.kind is TokenKind.END:
            raise ShellSyntaxError(token.start - 1, "the script ends in the middle of a command")
        self._at += 1
        return token

    def _skip(self, *texts: str) -> None:
        while self.next.text in texts:
            self._take()

    def _since(self, first: int) -> tuple[int, str]:
        """The line and the text of what has been taken since that token, with its here-documents."""
        taken = self._tokens[first : self._at]
        start, end = taken[0].start, taken[-1].end
        documents = [token.document for token in taken if token.document and token.document_start >= end]
        return bisect_right(self._breaks, start) + 1, "\n".join([self._text[start:end], *documents])

    def _statement(self) -> Statement:
        first = self._at
        commands, joins = [self._command()], []
        while self.next.text in _JOINS:
            joins.append(self._take().text)
            self._skip("\n")
            commands.append(self._command())
        if in_background := self.next.text == "&":
            self._take()
        elif self.next.text not in {"\n", ";", *_ENDS_A_BLOCK}:
            raise ShellSyntaxError(self.next.start, f"bash does not expect {self.next.text[:1]} here")
        return Statement(*self._since(first), commands, joins, in_background)

    def _command(self) -> ShellCommand:
        first, words, blocks, redirections = self._at, [], [], []
        self._skip("!")
        ahead = [token.text for token in self._tokens[self._at : self._at + 3]]
        if ahead[0] == "function" or (self.next.kind is TokenKind.WORD and ahead[1:] == ["(", ")"]):
            self._skip("function")
            words = ["function", self._take().text]
            if self._tokens[self._at + 1 :] and self._tokens[self._at + 1].text == ")":
                self._skip("(", ")")
            self._skip("\n")
            blocks = self._blocks()
        elif ahead[0] in _CLOSER_OF:
            words, blocks = [ahead[0]], self._blocks()
        elif ahead[0] == "[[":  # Its brackets, && and < are its own.
            while not words or words[-1] != "]]":
                words.append(self._take().text)
        while self.next.kind is TokenKind.REDIRECTION or (self.next.kind is TokenKind.WORD and not blocks):
            if (token := self._take()).kind is TokenKind.WORD:
                words.append(token.text)
            else:
                body = token.document and token.document.rpartition("\n")[0]
                redirections.append(Redirection(token.text, self._take().text, body))
        if self._at == first:
            raise ShellSyntaxError(self.next.start, f"a command is missing before {self.next.text!r}")
        assignments = list(takewhile(ASSIGNMENT.match, words))
        return ShellCommand(*self._since(first), assignments, words[len(assignments) :], redirections, blocks)

    def _blocks(self) -> list[list[Statement]]:
        """A condition, a loop's head and a pattern of `case` are each a block too."""
        opener = self._take()
        if opener.text not in _CLOSER_OF:
            raise ShellSyntaxError(opener.start, "a function's body is missing")
        blocks = [self.block()]
        while self.next.text != _CLOSER_OF[opener.text]:
            if self.next.text not in _DIVIDERS:
                raise ShellSyntaxError(opener.start, f"this {opener.text} has no {_CLOSER_OF[opener.text]}")
            self._take()
            blocks.append(self.block())
        self._take()
        return blocks
