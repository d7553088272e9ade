"""The secrets that this process knows, and the markers that stand in their place."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainflow.secret_rules import (
    MARKER,
    SHORTEST_MASKED,
    URL_PASSWORD,
    Secret,
    Span,
    is_secret,
    is_weak,
    last_two,
    spans_in,
)

_remembered: dict[Secret, None] = {}


def remember(secrets: Iterable[tuple[str, str]]) -> None:
    """Have these masked for as long as this process lives."""
    _remembered.update({Secret(name, value): None for name, value in secrets if value})


def known_secrets() -> list[Secret]:
    """As `known`, where two may have one name."""
    own = [Secret(name, value) for name, value in os.environ.items() if is_secret(name, value)]
    whole = [*_remembered.copy(), *own]
    parts = [Secret(f"{name}_PASSWORD", url["value"]) for name, value in whole for url in URL_PASSWORD.finditer(value)]
    return list(dict.fromkeys([*whole, *parts]))


def known() -> dict[str, str]:
    """The secrets of this process's environment, and of every run that it has opened. A name's second gets `_2`."""
    values: dict[str, str] = {}
    for secret in known_secrets():
        _add(values, secret)
    return values


def secrets_in(tree: Any) -> list[Secret]:
    """Those that a plain JSON or YAML value shows to be secrets, by a name or a look."""
    found: dict[Secret, None] = {}

    def note(text: str, spans: Iterator[Span]) -> str:
        found.update({Secret(span.name, text[span.start : span.end]): None for span in spans})
        return text

    _walk(tree, note)
    return list(found)


def separated(tree: Any) -> tuple[Any, dict[str, str]]:
    """What `hidden` gives, and the value of each marker that it has put in."""
    secrets, values = list(dict.fromkeys([*secrets_in(tree), *known_secrets()])), dict[str, str]()
    if not secrets:
        return _walk(tree, lambda text, _spans: text), values

    def hide(text: str, spans: Iterator[Span]) -> str:
        return _marked(text, [*spans, *_occurrences(text, secrets)], lambda secret: _add(values, secret))

    return _walk(tree, hide), values


def hidden(tree: Any) -> Any:
    """A copy of a plain JSON or YAML value, in which each secret is a marker, whether it is known or found there."""
    return separated(tree)[0]


def holds_a_secret(tree: Any) -> bool:
    return bool(separated(tree)[1])


def mode_for(tree: Any) -> int:
    """For a file that has to hold it as it is."""
    return 0o600 if holds_a_secret(tree) else 0o666


def nameless(tree: Any) -> Any:
    """For comparing: as `hidden`, with all markers alike."""
    return _walk(hidden(tree), lambda text, _spans: MARKER.sub("<secret>", text))


def markers_in(tree: Any) -> set[str]:
    """The names of the markers in it."""
    if isinstance(tree, dict | list | tuple):
        return set().union(*map(markers_in, tree.values() if isinstance(tree, dict) else tree))
    return set(MARKER.findall(tree)) if isinstance(tree, str) else set()


def hidden_in_file(text: str, secrets: Iterable[Secret], *, is_code: bool) -> str:
    """A file's text with markers for these secrets. In code, a weak value without quotes is a name."""
    return _marked(text, _occurrences(text, secrets, needs_quotes=is_code), lambda secret: secret.name)


def masked_forms(*, weak: bool = True) -> dict[str, str]:
    """Each known value that is long enough to mask, as it may be printed, with its name."""
    secrets = [secret for secret in reversed(known_secrets()) if len(secret.value) >= SHORTEST_MASKED]
    secrets = [secret for secret in secrets if weak or not is_weak(secret.value)]
    return {form: name for name, value in secrets for form in (value, json.dumps(value)[1:-1], repr(value)[1:-1])}


def masked_text(text: str) -> str:
    """For what only people read, such as a log line. Weak values go too, wherever they stand."""
    return str(masked_texts(text))


def masked_texts(tree: Any) -> Any:
    """As `masked_text`, for each text of a plain value."""
    secrets, forms = known_secrets(), masked_forms()

    def mask(text: str, _spans: Iterator[Span]) -> str:
        patterns = [(re.escape(form), name) for form, name in forms.items() if form in text]
        spans = [Span(*match.span(), name) for pattern, name in patterns for match in re.finditer(pattern, text)]
        return _marked(text, [*spans, *_occurrences(text, secrets)], lambda secret: secret.name)

    return _walk(tree, mask) if secrets else tree


def _walk(tree: Any, change: Callable[[str, Iterator[Span]], str], parent: str = "", key: str = "") -> Any:
    """A copy with each text changed. `change` is also told where the text itself shows a secret."""
    if isinstance(tree, dict):
        return {name: _walk(item, change, key, str(name)) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        flags = [item[2:] if isinstance(item, str) and re.fullmatch(r"--[\w.-]+", item) else "" for item in tree]
        keys = [flag if not str(item).startswith("-") else "" for flag, item in zip(["", *flags], tree, strict=False)]
        items = [_walk(item, change, *last_two(flag)) for flag, item in zip(keys, tree, strict=True)]
        return tuple(items) if isinstance(tree, tuple) else items
    return change(tree, spans_in(tree, parent, key)) if isinstance(tree, str) else tree


def _occurrences(text: str, secrets: Iterable[Secret], *, needs_quotes: bool = False) -> list[Span]:
    spans = []
    for name, value in secrets:
        if value not in text:
            continue
        patterns = [f"(?P<value>{re.escape(value)})"]
        if is_weak(value):
            names = "|".join(re.escape(one).replace("_", "[-_.]?") for one in (name, name.rpartition("_")[2]) if one)
            before, after = ("[\"']", "[\"']") if needs_quotes else (r"""[\s"'=:]""", r"""[\s"',;\]}]|$""")
            gap = r"(?:[\"']?\n *-)?[^\w\n/]{0,8}"  # In YAML, a flag's value may be the list's next line.
            named = rf"(?<!\w)(?i:{names}){gap}{before}{patterns[0]}(?={after})"
            patterns = [named, rf"://[^\s/:@]*:{patterns[0]}@"]
        spans += [Span(*match.span("value"), name) for pattern in patterns for match in re.finditer(pattern, text)]
    return spans


def _marked(text: str, spans: list[Span], name_for: Callable[[Secret], str]) -> str:
    """Of two that start together the longer counts, and then the first."""
    if not spans:
        return text
    kept, at = [], 0
    markers = [Span(*match.span(), "") for match in MARKER.finditer(text)]
    for start, end, name in sorted([*markers, *spans], key=lambda span: (span.start, -span.end)):
        if start >= at:
            part = text[start:end]
            kept += [text[at:start], f"<secret:{name_for(Secret(name, part))}>" if name else part]
            at = end
    return "".join([*kept, text[at:]])


def _add(values: dict[str, str], secret: Secret) -> str:
    """Returns the name that it has among them."""
    name, number = secret.name, 1
    while values.setdefault(name, secret.value) != secret.value:
        number += 1
        name = f"{secret.name}_{number}"
    return name
