"""What a user has to be told about the lines of their script."""

from dataclasses import dataclass
from enum import StrEnum

_LONGEST_QUOTE = 70


class Fate(StrEnum):
    LEFT_OUT = "left_out"
    """The script did this, and the experiment does not."""
    CHECK = "check"
    """It is carried over, and may not mean the same."""
    REPLACED = "replaced"
    """trainflow does this itself."""


@dataclass(frozen=True)
class ScriptNote:
    line: int
    fate: Fate
    text: str


class ScriptNotes:
    def __init__(self) -> None:
        self._notes: dict[ScriptNote, None] = {}

    def add(self, line: int, fate: Fate, source: str, text: str) -> None:
        """`source` is the part of the script that the note is about."""
        quote = " ".join(source.replace("\\\n", " ").split())
        if len(quote) > _LONGEST_QUOTE:
            quote = f"{quote[: _LONGEST_QUOTE - 3]}..."
        printable = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in f"`{quote}`: {text}")
        self._notes[ScriptNote(line, fate, printable)] = None

    def in_order(self) -> list[ScriptNote]:
        return sorted(self._notes, key=lambda note: note.line)
