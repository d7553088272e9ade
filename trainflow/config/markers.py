"""Markers such as `<secret:NAME>` in a document or an override: putting them in, and filling them again."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from trainflow.config.document import Value, apply_override
from trainflow.config.secret_file import SecretFile
from trainflow.errors import InputError
from trainflow.secret_rules import MARKER
from trainflow.secret_values import hidden, markers_in, remember, secrets_in


def filled(document: Value, stored: SecretFile, place: str = "") -> Value:
    """Each marker gets the run's own value, or else that of the variable of its name, or else stays."""
    if isinstance(content := document.content, dict):
        return Value({key: filled(item, stored, f"{place}.{key}") for key, item in content.items()}, document.place)
    if isinstance(content, list):
        return Value([filled(item, stored, f"{place}.{n}") for n, item in enumerate(content)], document.place)
    if not markers_in(content):
        return document

    def value_of(marker: re.Match[str]) -> str:
        if not (value := stored.values.get(marker[1]) or os.environ.get(marker[1])):
            return marker[0]
        remember([(marker[1], value)])
        return value

    there = stored.places.get(place.removeprefix("."), "")
    text = MARKER.sub(value_of, there if _unnumbered(there) == _unnumbered(content) else content)
    return Value(text, document.place, text)


def marked_places(tree: Any, place: str = "") -> Iterator[tuple[str, str]]:
    """Each text that has a marker, with its dotted key."""
    if isinstance(tree, dict | list):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from marked_places(item, f"{place}.{key}")
    elif markers_in(tree):
        yield place.removeprefix("."), tree


def require_filled(settings: Any, subject: str) -> None:
    """For settings that a job is about to be made of."""
    if names := sorted(markers_in(settings)):
        raise InputError(
            f"{subject} needs the secret {' and '.join(names)}, whose value is not here. "
            f"Export {' and '.join(names)} in the shell or worker that launches."
        )


def hidden_override(override: str) -> str:
    """`KEY=VALUE` with markers for its secrets, which are known from then on."""
    key = override.partition("=")[0]
    try:
        document = apply_override(Value({}, ""), override)
    except InputError:
        return str(hidden(override))
    remember(secrets_in(typed := _as_typed(document)))
    if (shown := hidden(typed)) == typed:
        return override
    for part in key.strip().split("."):
        document, shown = document.content[part], shown[part]
    return f"{key}={shown if isinstance(shown, str) and MARKER.fullmatch(shown) else _one_line(document, shown)}"


def _unnumbered(text: str) -> str:
    return re.sub(r"(<secret:\w+?)(_\d+)?>", r"\1>", text)


def _as_typed(value: Value) -> Any:
    """A variable's value is text, even if it is all digits."""
    if isinstance(value.content, dict):
        return {key: _as_typed(item) for key, item in value.content.items()}
    return [_as_typed(item) for item in value.content] if isinstance(value.content, list) else value.text


def _one_line(value: Value, shown: Any) -> str:
    """YAML that reads back as the value, but for the texts that `shown` has otherwise."""
    if isinstance(value.content, dict):
        pairs = (f"{json.dumps(key)}: {_one_line(item, shown[key])}" for key, item in value.content.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value.content, list):
        return f"[{', '.join(map(_one_line, value.content, shown))}]"
    is_text = isinstance(value.content, str) or shown != value.text
    return json.dumps(shown, ensure_ascii=False) if is_text else value.text or "null"
