"""YAML as people type it, with the place of every value.

PyYAML follows YAML 1.1, where `1e-4` is text, `12:00:00` is 43200, `no` is false and `010` is 8. So it only parses
here, and plain scalars get their meaning from the rules below.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from trainflow import disk
from trainflow.advice import option
from trainflow.errors import InputError

LARGEST = 4 * 2**20
MOST_VALUES = 200_000
_DEEPEST = 100
_TOO_DEEP = f"nested over {_DEEPEST} deep, or an alias holds itself. Nest less."
_SHORTEN = "Put long lists into files that the trainer reads."
_PLAIN = "plain"
_STANDARD = "tag:yaml.org,2002:"
_WORDS: dict[str, Any] = {"": None, "~": None, ".inf": float("inf"), "-.inf": -float("inf"), ".nan": float("nan")}
for _word, _meaning in ("null", None), ("true", True), ("false", False):
    _WORDS |= dict.fromkeys((_word, _word.title(), _word.upper()), _meaning)
_WHOLE = r"(?:0|[1-9][0-9]{0,400}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,133})"


@dataclass(frozen=True)
class Value:
    """A scalar, or a list or dict of `Value`s."""

    content: Any
    place: str
    text: str | None = None
    """A scalar as it was typed, for a key that wants text: `1.10` is not `1.1`."""

    @property
    def is_override(self) -> bool:
        """Whether it was given beside the file, and not in one."""
        return self.place.startswith(option("--set").removesuffix("`"))

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return {key: value.plain() for key, value in self.content.items()}
        if isinstance(self.content, list):
            return [value.plain() for value in self.content]
        return self.content

    def get(self, key: str | int) -> "Value | None":
        if isinstance(self.content, dict):
            return self.content.get(key)
        if isinstance(self.content, list) and str(key).isdecimal() and int(key) < len(self.content):
            found: Value = self.content[int(key)]
            return found
        return None

    def at(self, keys: Sequence[str | int]) -> "Value | None":
        found: Value | None = self
        for key in keys:
            found = found and found.get(key)
        return found

    def set(self, keys: Sequence[str | int], value: "Value | None") -> "Value":
        """A copy with the value at `keys` replaced, or removed if it is None."""
        if len(keys) > _DEEPEST:
            raise InputError(f"{(value or self).place[:80]}: this key has over {_DEEPEST} parts. Shorten it.")
        key, *rest = keys
        if rest:
            value = (self.get(key) or Value({}, (value or self).place)).set(rest, value)
        if isinstance(self.content, dict) or self.content is None:
            changed = {**(self.content or {}), key: value}
            return Value({name: item for name, item in changed.items() if item}, self.place)
        if value and self.get(key):
            return replace(self, content=[value if n == int(key) else item for n, item in enumerate(self.content)])
        raise InputError(f"{(value or self).place}: the value at {self.place} has no part {key!r}.")


def read_document(path: Path) -> Value:
    # A run's own copy has its aliases written out, and was launched already. No limit may lock that run out.
    is_stored = path.name == "config.yaml" and os.path.lexists(path.with_name("run.json"))

    def read(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(-1 if is_stored else LARGEST + 1)

    try:
        content = disk.afresh(read, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(content) > LARGEST and not is_stored:
        raise InputError(f"{path} is over {LARGEST // 2**20} MiB. {_SHORTEN}")
    return _parse(content, str(path), numbered=True, limited=not is_stored)


def parse_document(text: str, name: str) -> Value:
    """Read what `dump_document` wrote, however large it is."""
    return _parse(text, name, numbered=False, limited=False)


def apply_override(document: Value, override: str) -> Value:
    """Apply `KEY=VALUE`. The value is YAML if it opens with a bracket or a quote, and otherwise one scalar."""
    key, equals, text = override.partition("=")
    if not equals or not all(keys := key.strip().split(".")):
        raise InputError(
            f"{option('--set', override)}: write KEY=VALUE, such as {option('--set', 'resources.nodes=2')}."
        )
    place, text = option("--set", key), text.strip()
    is_yaml = text.startswith(("[", "{", '"', "'")) and not re.match(r"\{\w+\}", text)
    return document.set(keys, _parse(text, place, numbered=False) if is_yaml else Value(read_scalar(text), place, text))


def dump_document(content: Any, *, for_editing: bool = False) -> str:
    """YAML that means the same here and to a YAML 1.1 reader. `for_editing` keeps the lines of a text as lines."""
    dumper = _EditableDumper if for_editing else _Dumper
    return yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True, width=120)


def texts_in(value: Any) -> Iterator[str]:
    """Each text among plain values, however deep."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def read_scalar(text: str) -> Any:
    """What a word without quotes means."""
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(rf"[-+]?{_WHOLE}", text):
        return int(text)
    if re.fullmatch(rf"[-+]?(?:{_WHOLE}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", text):
        return float(text)
    return text


class _Parser(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if read_scalar(text) is text else "'"
        # In single quotes, PyYAML writes the line break U+0085 so that it is read back as a space.
        return self.represent_scalar(f"{_STANDARD}str", text, style='"' if "\x85" in text else style)


class _EditableDumper(_Dumper):
    def represent_lines(self, text: str) -> yaml.ScalarNode:
        if "\n" in text and text.replace("\n", "").isprintable():
            return self.represent_scalar(f"{_STANDARD}str", text, style="|")
        return self.represent_text(text)


_Dumper.add_representer(str, _Dumper.represent_text)
_EditableDumper.add_representer(str, _EditableDumper.represent_lines)


def _parse(source: bytes | str, name: str, numbered: bool, limited: bool = True) -> Value:
    builder = _Builder(name, numbered, limited)
    try:
        if limited:
            _refuse_too_many_values(source, builder)
        parser = _Parser(source)
        node = parser.get_single_node()
        return builder.build(node, depth=0) if node else Value(None, name)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = "Indent with spaces." if "\\t" in problem else 'Quote text that holds { } [ ] or ": ".'
        if (b"\xc2\xa0" if isinstance(source, bytes) else "\xa0") in source:  # type: ignore[operator]
            hint = "It has a non-breaking space, as text from a web page does. Replace that with a space."
        raise InputError(f"{builder.place(error.problem_mark)}: not valid YAML: {problem}. {hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: {str(error).splitlines()[0]}. Save the file as UTF-8 text.") from None
    except RecursionError:
        raise InputError(f"{builder.last_place}: {_TOO_DEEP}") from None
    except (ValueError, OverflowError) as error:  # PyYAML lets them through, as for the escape \UFFFFFFFF.
        place = builder.place(parser.get_mark())
        raise InputError(f"{place}: not valid YAML: {error}. Put the text in single quotes.") from None


def _refuse_too_many_values(source: bytes | str, builder: "_Builder") -> None:
    """libyaml counts them thirty times faster than PyYAML parses them. Its errors say less, so those are left."""
    count = depth = 0
    with suppress(yaml.YAMLError, UnicodeError):
        for event in yaml.parse(source, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif isinstance(event, yaml.NodeEvent):
                count += 1
                if count > MOST_VALUES:
                    raise InputError(f"{builder.place(event.start_mark)}: over {MOST_VALUES:,} values. {_SHORTEN}")
                if depth > _DEEPEST:
                    raise InputError(f"{builder.place(event.start_mark)}: {_TOO_DEEP}")
                if isinstance(event, yaml.CollectionStartEvent):
                    depth += 1


class _Builder:
    def __init__(self, name: str, numbered: bool, limited: bool) -> None:
        self._name, self._numbered, self._limited = name, numbered, limited
        self._built = self._characters = 0
        self.last_place = name

    def place(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if self._numbered and mark else self._name

    def build(self, node: yaml.Node, depth: int, place: str | None = None) -> Value:
        self.last_place = place = place or self.place(node.start_mark)
        if self._limited:
            self._count_built(node, depth, place)
        tag = node.tag.removeprefix(_STANDARD)
        if isinstance(node, yaml.MappingNode) and tag == "map":
            return Value(self._mapping(node, depth + 1), place)
        if isinstance(node, yaml.SequenceNode) and tag == "seq":
            return Value([self.build(item, depth + 1) for item in node.value], place)
        if isinstance(node, yaml.ScalarNode) and tag in {_PLAIN, "str", "int", "float", "bool", "null"}:
            content = node.value if tag == "str" else read_scalar(node.value)
            return Value(float(node.value) if tag == "float" and type(content) is int else content, place, node.value)
        raise InputError(f"{place}: the tag {node.tag.replace(_STANDARD, '!!')} is not allowed. Write a plain value.")

    def _count_built(self, node: yaml.Node, depth: int, place: str) -> None:
        self._built += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > _DEEPEST:
            raise InputError(f"{place}: {_TOO_DEEP}")
        if self._built > MOST_VALUES or self._characters > LARGEST:
            most = f"{MOST_VALUES:,} values or {LARGEST // 2**20} MiB of text"
            raise InputError(f"{place}: aliases expand to more than {most}. Nest fewer of them.")

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str | int, Value]:
        own: dict[str | int, Value] = {}
        merged: list[dict[str | int, Value]] = []
        for key_node, value_node in node.value:
            key = self.build(key_node, depth)
            if key.text is None:
                raise InputError(f'{key.place}: a key must be text. Quote a placeholder, as in "{{python}}".')
            value = self.build(value_node, depth, key.place)
            if key.text == "<<" and key_node.tag == _PLAIN:
                for source in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(source.content, dict):
                        raise InputError(f"{key.place}: << merges a mapping or a list of them, such as *defaults.")
                    merged.append(source.content)
                continue
            name = key.content if type(key.content) is int else key.text
            if name in own:
                raise InputError(f"{key.place}: {name} was already set at {own[name].place}. Remove one.")
            own[name] = value
        return {name: value for source in reversed(merged) for name, value in source.items()} | own
