"""Where the words and operators of a shell script begin and end.

shlex knows nothing of `$( )` or here-documents, and forgets which quotes a word had. tree-sitter's grammar ends a word
at the second variable of `a/$B/$C`, and reports no error.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_BETWEEN_TOKENS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECTION = re.compile(r"\d*(?:<<<|<<-?|>>|[<>]&|>\||<>|[<>](?!\())|&>>?")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|)\n]|\((?!\()")
_PARAMETER = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`", re.DOTALL)
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<index>\[[^]]*\])?(?P<adds>\+?)=", re.ASCII)


class ShellSyntaxError(Exception):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


class TokenKind(Enum):
    WORD = auto()
    OPERATOR = auto()
    REDIRECTION = auto()
    END = auto()


@dataclass
class ShellToken:
    kind: TokenKind
    text: str
    start: int
    end: int
    document: str | None = None
    """For `<<`: the lines of the here-document, with the one that ends it."""
    document_start: int = 0


def tokens(text: str) -> list[ShellToken]:
    found: list[ShellToken] = []
    at = line_began = 0
    while (at := _skip_space(text, at)) < len(text):
        if match := _REDIRECTION.match(text, at):
            kind, end = TokenKind.REDIRECTION, match.end()
        elif match := _OPERATOR.match(text, at):
            kind, end = TokenKind.OPERATOR, match.end()
        else:
            kind, end = TokenKind.WORD, _word_end(text, at)
        found.append(ShellToken(kind, text[at:end], at, end))
        at = end
        if found[-1].text == "\n":
            at, line_began = _read_documents(text, at, found[line_began:]), len(found)
    return [*found, ShellToken(TokenKind.END, "", len(text), len(text))]


def pieces(word: str, *, in_quotes: bool = False) -> Iterator[str]:
    """Each quoted text, expansion, escape and other character."""
    at = 0
    while at < len(word):
        end = at + 1 if in_quotes and word[at] == '"' else _piece_end(word, at, in_quotes)
        yield word[at:end]
        at = end


def _skip_space(text: str, at: int) -> int:
    return match.end() if (match := _BETWEEN_TOKENS.match(text, at)) else at


def _word_end(text: str, start: int) -> int:
    at = start
    while at < len(text):
        if text.startswith(("<(", ">("), at):
            at = _bracket_end(text, at + 1)
        elif text[at] == "(" and (at == start or text[at - 1] in "=@?*+!"):  # Arithmetic, an array or a pattern.
            at = _bracket_end(text, at)
        elif text[at] in " \t\n;&|()<>":
            break
        else:
            at = _piece_end(text, at, in_quotes=False)
    return min(at, len(text))


def _piece_end(text: str, at: int, in_quotes: bool) -> int:
    if text[at] == "\\":
        return at + 2
    if text[at] == "`" or (text.startswith(("'", "$'"), at) and not in_quotes):
        if not (quoted := _QUOTED.match(text, at)):
            raise ShellSyntaxError(at, "this quote is never closed")
        return quoted.end()
    if text[at] == '"':
        end = at + 1
        while not text.startswith('"', end):
            if end >= len(text):
                raise ShellSyntaxError(at, "this quote is never closed")
            end = _piece_end(text, end, in_quotes=True)
        return end + 1
    if text.startswith(("$(", "${", "$["), at):
        return _bracket_end(text, at + 1)
    return parameter.end() if (parameter := _PARAMETER.match(text, at)) else at + 1


def _bracket_end(text: str, start: int) -> int:
    opener, at = text[start], start + 1
    while not text.startswith(_CLOSERS[opener], at):
        if at >= len(text):
            raise ShellSyntaxError(start, f"this {opener} is never closed")
        if text[at] == opener:
            at = _bracket_end(text, at)
        elif opener == "(" and text[at] == "#" and text[at - 1] in " \t\n(":
            at = _skip_space(text, at)
        else:
            at = _piece_end(text, at, in_quotes=False)
    return at + 1


def _read_documents(text: str, at: int, line: list[ShellToken]) -> int:
    """Give each `<<` of the line that has just ended its document, and return where the script goes on."""
    for token, following in pairwise(line):
        if token.kind is TokenKind.REDIRECTION and token.text.lstrip("0123456789") in {"<<", "<<-"}:
            mark = re.sub(r"""['"\\]""", "", following.text)
            indent = "\t*" if token.text.endswith("-") else ""
            if not (last := re.compile(rf"^{indent}{re.escape(mark)}$", re.MULTILINE).search(text, at)):
                raise ShellSyntaxError(token.start, "no line ends this here-document")
            token.document, token.document_start = text[at : last.end()], at
            at = last.end() + 1
    return min(at, len(text))
