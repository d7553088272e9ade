"""A command's arguments, as far as they are known before the job runs."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Placeholder:
    name: str


@dataclass(frozen=True)
class Deferred:
    """What only the job's shell can expand: `$NAME`, `${NAME[@]}`, or a character of a pattern."""

    source: str
    quoted: bool = False

    @property
    def variable(self) -> str | None:
        return match[0] if (match := re.search(r"\w+", self.source)) else None


Part = str | Placeholder | Deferred
Word = tuple[Part, ...]

CONFIG_DIR, MASTER_ADDR = Placeholder("config_dir"), Placeholder("master_addr")


def joined(parts: Iterable[Part]) -> Word:
    """With each run of texts made one, and no empty text."""
    word: list[Part] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        alike = list(run)
        word += filter(None, ["".join(map(str, alike))]) if is_text else alike
    return tuple(word)


def deferred_in(words: Iterable[Word]) -> list[Deferred]:
    return [part for word in words for part in word if isinstance(part, Deferred)]


def text_of(word: Word, values: Mapping[str, object] | None = None) -> str:
    """As an experiment file has it. `values` are written in place of their placeholders."""

    def written(part: Part) -> str:
        if isinstance(part, Placeholder):
            return str((values or {}).get(part.name, f"{{{part.name}}}"))
        return part.source if isinstance(part, Deferred) else part

    return "".join(map(written, word))


def as_command(words: Sequence[Word], first: Sequence[str] = ()) -> list[str]:
    """A list of arguments. It starts a shell only if something has to be expanded, or `first` has lines to run."""
    if not first and not deferred_in(words):
        return [text_of(word) for word in words]
    # "$@" passes on whatever is appended to this list.
    line = " ".join(["exec", *map(_for_a_shell, words), '"$@"'])
    return ["bash", "-c", "; ".join([*first, line]), "bash"]


def _for_a_shell(word: Word) -> str:
    text, follows_a_name = "", False
    for part in word:
        if isinstance(part, Deferred):
            written = f'"{part.source}"' if part.quoted else part.source
        elif isinstance(part, Placeholder):
            written = '"$TRAINFLOW_CONFIG_DIR"' if part == CONFIG_DIR else text_of((part,))
        else:
            written = shlex.quote(part)
        # Braces around the name would do, but `${rank}` holds a placeholder.
        text += f'""{written}' if follows_a_name and re.match(r"[\w{]", written) else written
        follows_a_name = bool(re.fullmatch(r"\$\w+", written))
    return text or "''"
